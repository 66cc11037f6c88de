"""Chooses the source row for a target's row that has the same values as several, such as a norm weight of all ones.

A row that none of these rules resolves stays ambiguous, and the move is then refused.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from lrshim.formats.tensors import Values
from lrshim.optimizer.names import parameter_key
from lrshim.optimizer.row_matching import AMBIGUOUS, RowMatch
from lrshim.optimizer.rows import Slicing, SourceRows

#: A row's width, the dtype in which it is compared, and its hash.
_RowValues = tuple[int, str, int]
#: Weights of the target's, each with the indexes of some of its rows.
_TargetRows = list[tuple[RowMatch, Values]]


def resolve_ambiguous_rows(
    matches: Sequence[RowMatch], source: SourceRows, are_interchangeable: Callable[[Values], bool]
) -> None:
    """Fill in the source's row for each ambiguous row that a rule decides. `matches` are changed in place.

    `are_interchangeable` says whether some source rows have the same optimizer state too, so that any choice is right.
    """
    ambiguous = [match for match in matches if (match.row_ids == AMBIGUOUS).any()]
    if not ambiguous:
        return
    for match in ambiguous:
        _fill_gaps(match, source)
    _assign_unused_rows(ambiguous, matches, source, lambda unused: len(unused) == 1)
    # The next two rules rest on evidence from one side alone, so elimination does not run again on their results.
    for match in ambiguous:
        _extend_slice(match, source)
    for match in ambiguous:
        if not match.is_resolved:
            _follow_names(match, matches, source)
    _assign_unused_rows(ambiguous, matches, source, lambda unused: len(unused) > 1 and are_interchangeable(unused))


def _fill_gaps(match: RowMatch, source: SourceRows) -> None:
    """Fill a gap between two matched rows, if they are as far apart in one source tensor and the rows between agree."""
    row_ids = match.row_ids
    matched = np.flatnonzero(row_ids >= 0)
    for gap in np.flatnonzero((np.diff(matched) > 1) & (np.diff(matched) == np.diff(row_ids[matched]))):
        first, last = matched[gap], matched[gap + 1]
        proposed = row_ids[first] + np.arange(last - first + 1)
        is_one_tensor = source.slicing_of(int(proposed[0])) == source.slicing_of(int(proposed[-1]))
        if is_one_tensor and (source.hash_rows(proposed, match.precision) == match.hashes[first : last + 1]).all():
            row_ids[first : last + 1] = proposed


def _extend_slice(match: RowMatch, source: SourceRows) -> None:
    """If a weight's matched rows all lie in one slice of a source tensor, take the whole weight for that slice."""
    matched = np.flatnonzero(match.row_ids >= 0)
    offsets = np.unique(match.row_ids[matched] - matched)
    if len(matched) < 2 or len(offsets) > 1:
        return
    proposed = offsets[0] + np.arange(len(match.row_ids))
    slicing = source.slicing_of(int(match.row_ids[matched[0]]))
    is_inside = source.first_id[slicing] <= proposed[0] and proposed[-1] < source.first_id[slicing] + slicing.row_count
    if is_inside and match.equals_rows(proposed, source):
        match.row_ids = proposed


def _without_numbers(name: str) -> str:
    return re.sub(r"\d+", "#", parameter_key(name))


def _numbers_in(name: str) -> list[str]:
    return re.findall(r"\d+", name)


def _follow_names(match: RowMatch, matches: Sequence[RowMatch], source: SourceRows) -> None:
    """Match a weight as the same weight of the other layers is matched, if those all agree.

    If no other layer has the weight resolved, match it to the source's weight of the same name.
    """
    pattern = _without_numbers(match.name)
    other_layers = [m for m in matches if m.is_resolved and _without_numbers(m.name) == pattern and m is not match]
    proposals: Sequence[Values | None]
    if other_layers:
        proposals = [_propose_like_layer(match, other, source) for other in other_layers]
    else:
        proposals = _propose_same_name(match, source)
    proposed = proposals[0] if proposals else None
    if proposed is None or any(other is None or not np.array_equal(proposed, other) for other in proposals):
        return
    is_matched = match.row_ids >= 0
    if (proposed[is_matched] == match.row_ids[is_matched]).all() and match.equals_rows(proposed, source):
        match.row_ids = proposed


def _propose_same_name(match: RowMatch, source: SourceRows) -> list[Values]:
    """Return the row ids of each source tensor that has the weight's key, shape and slicing."""
    wanted = replace(match.slicing, name=parameter_key(match.name))
    same = (slicing for slicing in source.slicings if replace(slicing, name=parameter_key(slicing.name)) == wanted)
    return [source.first_id[slicing] + np.arange(slicing.row_count) for slicing in same]


def _propose_like_layer(match: RowMatch, other: RowMatch, source: SourceRows) -> Values | None:
    """Return the row ids that another layer's match `other` would have in this layer, or None if there are none."""
    if replace(other.slicing, name=match.name) != match.slicing or (other.row_ids < 0).any():
        return None
    slicings, which, rows = source.locate(other.row_ids)
    first_ids = []
    for slicing in slicings:
        counterpart = _change_layer(slicing, _numbers_in(other.name), _numbers_in(match.name))
        if counterpart is None or counterpart not in source.first_id:
            return None
        first_ids.append(source.first_id[counterpart])
    proposed: Values = np.asarray(first_ids)[which] + rows
    return proposed


def _change_layer(slicing: Slicing, old: list[str], new: list[str]) -> Slicing | None:
    """Return a source's slicing with its layer changed, as the numbers in a target's name change from `old` to `new`.

    The layer is the first number in a name. Return None if another number changes, or the slicing is of another layer.
    """
    if not old or old[1:] != new[1:] or _numbers_in(slicing.name)[:1] != old[:1]:
        return None
    return replace(slicing, name=re.sub(r"\d+", new[0], slicing.name, count=1))


def _assign_unused_rows(
    ambiguous: Sequence[RowMatch], matches: Sequence[RowMatch], source: SourceRows, may_assign: Callable[[Values], bool]
) -> None:
    """Resolve rows by elimination, where as many ambiguous rows have some values as unused source rows do.

    `may_assign` gets the ids of those source rows, and says whether they may be handed out in order.
    """
    used_ids = np.unique(np.concatenate([match.row_ids for match in matches]))
    for (_, _, row_hash), target_rows in _group_ambiguous_rows(ambiguous).items():
        candidates = np.unique(np.concatenate([m.index.find_rows(row_hash) for m, _ in target_rows if m.index]))
        unused = _drop_used_rows(candidates, used_ids, source)
        if sum(len(rows) for _, rows in target_rows) == len(unused) and may_assign(unused):
            for match, rows in target_rows:
                match.row_ids[rows] = unused[: len(rows)]
                unused = unused[len(rows) :]


def _drop_used_rows(candidates: Values, used_ids: Values, source: SourceRows) -> Values:
    """Return the candidates that no weight has taken.

    A converter slices a tensor in one way only, so the rows of a used tensor's other slicings are taken too.
    """
    used_slicings = {slicing.name: slicing for slicing in source.locate(used_ids[used_ids >= 0])[0]}
    slicings, which, _ = source.locate(candidates)
    is_available = np.asarray([used_slicings.get(slicing.name, slicing) == slicing for slicing in slicings])[which]
    unused: Values = candidates[is_available & ~np.isin(candidates, used_ids)]
    return unused


def _group_ambiguous_rows(matches: Sequence[RowMatch]) -> dict[_RowValues, _TargetRows]:
    groups: dict[_RowValues, _TargetRows] = {}
    for match in matches:
        is_ambiguous = match.row_ids == AMBIGUOUS
        for row_hash in np.unique(match.hashes[is_ambiguous]).tolist():
            rows = np.flatnonzero(is_ambiguous & (match.hashes == np.uint64(row_hash)))
            groups.setdefault((match.slicing.width, match.precision, row_hash), []).append((match, rows))
    return groups
