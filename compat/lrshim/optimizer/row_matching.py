"""Finds each row of a target's weights among the source's rows, by its values."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from lrshim.formats.tensors import Tensor, Values
from lrshim.optimizer.rows import ELEMENTS, SEARCH_STAGES, HashIndex, Slicing, SourceRows, list_slicings

#: These stand in place of a source row's id, for a target's row that equals no source row, that equals several, or
#: that a converter has added at the end of the weight.
UNMATCHED, AMBIGUOUS, PADDING = -1, -2, -3


@dataclass
class RowMatch:
    """What is known so far of where the rows of one of the target's weights come from."""

    slicing: Slicing
    #: The dtype in which rows are compared.
    precision: str
    #: The hash of each of the weight's rows.
    hashes: Values
    #: For each of the weight's rows, the id of the source's row, or UNMATCHED, AMBIGUOUS or PADDING.
    row_ids: Values
    #: The index that the rows were looked up in, which has the candidates for an ambiguous row.
    index: HashIndex | None = None

    @property
    def name(self) -> str:
        return self.slicing.name

    @property
    def is_resolved(self) -> bool:
        """True if every row is padding or has exactly one source row."""
        return not np.isin(self.row_ids, (UNMATCHED, AMBIGUOUS)).any()

    @property
    def unmatched_share(self) -> float:
        return float((self.row_ids == UNMATCHED).mean())

    def free_hashes(self) -> None:
        self.hashes, self.index = np.empty(0, np.uint64), None

    def equals_rows(self, row_ids: Values, source: SourceRows) -> bool:
        """Return whether the weight's rows have the values of these source rows. Padding may have any values."""
        is_real = row_ids >= 0
        return bool((source.hash_rows(row_ids[is_real], self.precision) == self.hashes[is_real]).all())


def match_rows(name: str, weight: Tensor, precision: str, source: SourceRows) -> RowMatch:
    """Look up a weight's rows in the source, and return the match of the slicing that leaves the fewest unmatched."""
    best: RowMatch | None = None
    hashes: dict[Slicing, Values] = {}
    for stage in SEARCH_STAGES:
        for slicing in list_slicings(name, weight.shape):
            index = source.get_index(slicing.width, precision, stage)
            if index is None:
                continue
            if slicing not in hashes:
                hashes[slicing] = slicing.hash_rows(weight, precision)
            match = RowMatch(slicing, precision, hashes[slicing], _look_up(hashes[slicing], index), index)
            if best is None or match.unmatched_share < best.unmatched_share:
                best = match
            if not best.unmatched_share:
                return best
    return best or RowMatch(Slicing(name, weight.shape), precision, np.zeros(1, np.uint64), np.full(1, UNMATCHED))


def _look_up(hashes: Values, index: HashIndex) -> Values:
    """Return the id of the only source row that has each hash, or UNMATCHED or AMBIGUOUS."""
    start = np.searchsorted(index.hashes, hashes, "left")
    stop = np.searchsorted(index.hashes, hashes, "right")
    first_candidate = index.row_ids[np.minimum(start, len(index.row_ids) - 1)]
    return np.select([stop == start, stop > start + 1], [UNMATCHED, AMBIGUOUS], first_candidate)


def mark_padding(match: RowMatch, source: SourceRows) -> None:
    """If a weight starts with a whole tensor of the source's, mark the rows after that tensor as padding.

    Padding may be zeros, noise, or copies of that tensor's rows. A row of another source tensor is not padding.
    """
    matched = np.flatnonzero(match.row_ids >= 0)
    if not len(matched):
        return
    slicing = source.slicing_of(int(match.row_ids[matched[0]]))
    first_id, count = source.first_id[slicing], slicing.row_count
    extra = match.row_ids[count:]
    may_be_padding = (extra < 0) | ((extra >= first_id) & (extra < first_id + count))
    if not (len(extra) and may_be_padding.all()):
        return
    if (source.hash_slicing(slicing, match.precision) == match.hashes[:count]).all():
        match.row_ids = np.concatenate([first_id + np.arange(count), np.full(len(extra), PADDING)])


def module_of(name: str) -> str:
    """Return the name of the module that holds a parameter, such as "mlp.up" for "mlp.up.bias"."""
    return name.rpartition(".")[0]


def match_bias(
    name: str,
    bias: Tensor,
    precision: str,
    siblings: Iterable[RowMatch],
    source: SourceRows,
    source_biases: Mapping[str, list[Slicing]],
) -> RowMatch | None:
    """Match a bias by its matrix: the bias has an element for each row, and a converter moves the two alike.

    `siblings` are the matches of the weights in the same module. `source_biases` has, for each of the source's
    modules, its tensors sliced by element. Return None unless exactly one way fits the bias's values.
    """
    slicing, resolved = Slicing(name, bias.shape, ELEMENTS), []
    for matrix in siblings:
        if matrix.name == name or matrix.slicing.row_count != bias.size or not matrix.is_resolved:
            continue
        match = RowMatch(slicing, precision, slicing.hash_rows(bias, precision), matrix.row_ids.copy())
        _replace_rows_with_elements(match, source, source_biases)
        if match.is_resolved:
            resolved.append(match)
    return resolved[0] if len({match.row_ids.tobytes() for match in resolved}) == 1 else None


def _replace_rows_with_elements(
    match: RowMatch, source: SourceRows, source_biases: Mapping[str, list[Slicing]]
) -> None:
    """Replace each id of a source matrix's row with the id of the same element of that matrix's bias."""
    real = np.flatnonzero(match.row_ids >= 0)
    matrices, which, rows = source.locate(match.row_ids[real])
    for index, matrix in enumerate(matrices):
        target_rows, source_rows = real[which == index], rows[which == index]
        equal_biases = [
            bias
            for bias in source_biases[module_of(matrix.name)]
            if bias.row_count == matrix.row_count
            and (source.hash_slicing(bias, match.precision)[source_rows] == match.hashes[target_rows]).all()
        ]
        if len(equal_biases) == 1:
            match.row_ids[target_rows] = source.first_id[equal_biases[0]] + source_rows
        else:
            match.row_ids[target_rows] = UNMATCHED
