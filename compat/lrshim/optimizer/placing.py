"""Finds each line of a target's weights among the source's."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from lrshim.formats.tensors import Tensor, Values
from lrshim.optimizer.lines import SINGLES, Catalogue, Cut, Index, cuts_of

#: What stands in a line's place for its number: it has no match, it has several, or it was added at the end.
ABSENT, TIED, PADDING = -1, -2, -3


@dataclass
class Placement:
    """For each line of one target tensor, the number of the source's."""

    cut: Cut
    precision: str
    hashes: Values
    numbers: Values
    index: Index | None = None

    @property
    def is_settled(self) -> bool:
        return not np.isin(self.numbers, (ABSENT, TIED)).any()

    def forget_hashes(self) -> None:
        self.hashes, self.index = np.empty(0, np.uint64), None

    def accepts(self, numbers: Values, source: Catalogue) -> bool:
        """Whether those lines of the source's have its values. Padding may have any."""
        real = numbers >= 0
        return bool((source.hashes_at(numbers[real], self.precision) == self.hashes[real]).all())


def looked_up(name: str, tensor: Tensor, precision: str, source: Catalogue) -> Placement:
    """By whichever cut leaves the fewest lines without a match."""
    best, hashes = None, {}
    for stage in source.STAGES:
        for cut in cuts_of(name, tensor.shape):
            if (index := source.index(cut.width, precision, stage)) is None:
                continue
            if cut not in hashes:
                hashes[cut] = cut.hashes(tensor, precision)
            low, high = (np.searchsorted(index.hashes, hashes[cut], side) for side in ("left", "right"))
            only = index.numbers[np.minimum(low, len(index.numbers) - 1)]
            found = Placement(
                cut, precision, hashes[cut], np.select([high == low, high > low + 1], [ABSENT, TIED], only), index
            )
            if best is None or _absent_share(found) < _absent_share(best):
                best = found
            if not _absent_share(best):
                return best
    return best or Placement(Cut(name, tensor.shape), precision, np.zeros(1, np.uint64), np.full(1, ABSENT))


def _absent_share(placement: Placement) -> float:
    return float((placement.numbers == ABSENT).mean())


def mark_padding(placement: Placement, source: Catalogue) -> None:
    """After a whole tensor of the source's, lines that are nobody else's were added: zeros, copies or noise."""
    numbers = placement.numbers
    if not len(known := np.flatnonzero(numbers >= 0)):
        return
    cut = source.cut_of(int(numbers[known[0]]))
    first, rest = source.first_of[cut], numbers[cut.count :]
    is_own = (rest < 0) | ((rest >= first) & (rest < first + cut.count))
    if len(rest) and is_own.all() and (source.hashes(cut, placement.precision) == placement.hashes[: cut.count]).all():
        placement.numbers = np.concatenate([first + np.arange(cut.count), np.full(len(rest), PADDING)])


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


def following(
    name: str,
    tensor: Tensor,
    precision: str,
    beside: Iterable[Placement],
    source: Catalogue,
    singles: Mapping[str, list[Cut]],
) -> Placement | None:
    """A bias has a value for each line of its matrix, and goes where those go."""
    found = []
    for matrix in beside:
        if matrix.cut.name == name or matrix.cut.count != tensor.size or not matrix.is_settled:
            continue
        cut = Cut(name, tensor.shape, SINGLES)
        own = Placement(cut, precision, cut.hashes(tensor, precision), matrix.numbers.copy())
        real = np.flatnonzero(own.numbers >= 0)
        cuts, which, lines = source.located(own.numbers[real])
        for index, origin in enumerate(cuts):
            here, there = real[which == index], lines[which == index]
            sized = (bias for bias in singles[parent_of(origin.name)] if bias.count == origin.count)
            fitting = [bias for bias in sized if (source.hashes(bias, precision)[there] == own.hashes[here]).all()]
            own.numbers[here] = source.first_of[fitting[0]] + there if len(fitting) == 1 else ABSENT
        found += [own] if own.is_settled else []
    return found[0] if len({own.numbers.tobytes() for own in found}) == 1 else None
