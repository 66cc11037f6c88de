"""Settles lines that have the same values as others. What none of these rules settles is refused."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from lrshim.formats.tensors import Values
from lrshim.optimizer.lines import Catalogue, Cut
from lrshim.optimizer.names import parameter_key
from lrshim.optimizer.placing import ABSENT, TIED, Placement


def settle(placements: Sequence[Placement], source: Catalogue, are_alike: Callable[[Values], bool]) -> None:
    """`are_alike` says whether some lines of the source's have the same moments too, so that any will do."""
    if not (tied := [placement for placement in placements if (placement.numbers == TIED).any()]):
        return
    for placement in tied:
        _between_neighbours(placement, source)
    _among_the_rest(tied, placements, source, lambda free: len(free) == 1)
    # These go by one side alone, so nothing is inferred from them in turn.
    for placement in tied:
        _as_one_slice(placement, source)
    for placement in tied:
        if not placement.is_settled:
            _like_its_namesakes(placement, placements, source)
    _among_the_rest(tied, placements, source, lambda free: len(free) > 1 and are_alike(free))


def _between_neighbours(placement: Placement, source: Catalogue) -> None:
    """The lines on both sides of a gap are as far apart in the source."""
    numbers = placement.numbers
    known = np.flatnonzero(numbers >= 0)
    for left in np.flatnonzero((np.diff(known) > 1) & (np.diff(known) == np.diff(numbers[known]))):
        start, stop = known[left], known[left + 1]
        run = numbers[start] + np.arange(stop - start + 1)
        is_one_tensor = source.cut_of(int(run[0])) == source.cut_of(int(run[-1]))
        if is_one_tensor and (source.hashes_at(run, placement.precision) == placement.hashes[start : stop + 1]).all():
            numbers[start : stop + 1] = run


def _as_one_slice(placement: Placement, source: Catalogue) -> None:
    """All that is known of it is one stretch of one tensor, which goes on to its ends."""
    known = np.flatnonzero(placement.numbers >= 0)
    if len(known) < 2 or len(offsets := np.unique(placement.numbers[known] - known)) > 1:
        return
    run, cut = offsets[0] + np.arange(len(placement.numbers)), source.cut_of(int(placement.numbers[known[0]]))
    if source.first_of[cut] <= run[0] and run[-1] < source.first_of[cut] + cut.count and placement.accepts(run, source):
        placement.numbers = run


def _pattern(name: str) -> tuple[str, list[str]]:
    return re.sub(r"\d+", "#", parameter_key(name)), re.findall(r"\d+", name)


def _like_its_namesakes(placement: Placement, everyone: Sequence[Placement], source: Catalogue) -> None:
    """It goes as the same tensor of the other layers does; or, with no such, to the source's of its own name."""
    pattern, digits = _pattern(placement.cut.name)
    alike = [p for p in everyone if p.is_settled and _pattern(p.cut.name)[0] == pattern and p is not placement]
    proposed = [_by_analogy(other, digits, placement, source) for other in alike]
    if not alike:
        own = (
            cut
            for cut in source.cuts
            if replace(cut, name=parameter_key(cut.name))
            == replace(placement.cut, name=parameter_key(placement.cut.name))
        )
        proposed = [source.first_of[cut] + np.arange(cut.count) for cut in own]
    if proposed and proposed[0] is not None and all(np.array_equal(proposed[0], other) for other in proposed):  # type: ignore[arg-type]
        known = placement.numbers >= 0
        if (proposed[0][known] == placement.numbers[known]).all() and placement.accepts(proposed[0], source):
            placement.numbers = proposed[0]


def _by_analogy(other: Placement, digits: list[str], placement: Placement, source: Catalogue) -> Values | None:
    if replace(other.cut, name="") != replace(placement.cut, name="") or (other.numbers < 0).any():
        return None
    cuts, which, lines = source.located(other.numbers)
    firsts = [source.first_of.get(_renumbered(cut, _pattern(other.cut.name)[1], digits), ABSENT) for cut in cuts]
    return None if ABSENT in firsts else np.asarray(firsts)[which] + lines


def _renumbered(cut: Cut, old: list[str], new: list[str]) -> Cut:
    """With the first number in its name, which is the layer's, changed as the target's is."""
    if not old or old[1:] != new[1:] or _pattern(cut.name)[1][:1] != old[:1]:
        return replace(cut, name="")
    return replace(cut, name=re.sub(r"\d+", new[0], cut.name, count=1))


def _among_the_rest(
    tied: Sequence[Placement], everyone: Sequence[Placement], source: Catalogue, any_will_do: Callable[[Values], bool]
) -> None:
    taken = np.unique(np.concatenate([placement.numbers for placement in everyone]))
    for (_, _, wanted), claims in _claims(tied):
        candidates = np.unique(np.concatenate([p.index.candidates(wanted) for p, _ in claims if p.index]))
        # A tensor is cut in one way only, so its lines in another cut are not free.
        used = {cut.name: cut for cut in source.located(taken[taken >= 0])[0]}
        cuts, which, _ = source.located(candidates)
        is_open = np.asarray([used.get(cut.name, cut) == cut for cut in cuts])[which]
        free = candidates[is_open & ~np.isin(candidates, taken)]
        if sum(len(lines) for _, lines in claims) == len(free) and any_will_do(free):
            for placement, lines in claims:
                placement.numbers[lines], free = free[: len(lines)], free[len(lines) :]


def _claims(tied: Sequence[Placement]) -> Iterator[tuple[tuple[int, str, int], list[tuple[Placement, Values]]]]:
    """The unsettled lines, by their values."""
    found: dict[tuple[int, str, int], list[tuple[Placement, Values]]] = {}
    for placement in tied:
        is_tied = placement.numbers == TIED
        for wanted in np.unique(placement.hashes[is_tied]).tolist():
            lines = np.flatnonzero(is_tied & (placement.hashes == np.uint64(wanted)))
            found.setdefault((placement.cut.width, placement.precision, wanted), []).append((placement, lines))
    return iter(found.items())
