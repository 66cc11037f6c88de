"""Two runs side by side: by their updates or, where their batches differ, by the data that they have used."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from lrshim.schedule import compare
from lrshim.schedule.clock import Clock
from lrshim.schedule.state import State


@dataclass(frozen=True)
class Comparison:
    """Its updates are numbered as the first run's."""

    gap: compare.Gap
    start: int
    count: int
    #: Each run's rate where the gap is largest.
    rates: tuple[float, ...]
    by: str = "updates"
    notes: tuple[str, ...] = ()


def of(a: State, b: State) -> Comparison:
    by_updates = _by_updates(a, b)
    if not (a.batch_size and b.batch_size) or a.batch_size == b.batch_size:
        return by_updates
    found = _by_samples(a.in_samples(), b.in_samples())
    notes = [f"A's batch is {a.batch_size} samples and B's {b.batch_size}, so they are compared by samples."]
    if by_updates.gap.exact and not found.gap.exact:
        notes.append("Update for update, their rates are the same.")
    return replace(found, by="samples", notes=(*notes, *found.notes))


def _by_updates(a: State, b: State) -> Comparison:
    start = max(a.step, b.step)
    found = _from_their_next(a.at(start), b.at(start))
    if not found.gap.exact and a.step != b.step and (own := _from_their_next(a, b)).gap.exact:
        return replace(
            own, notes=("They number their updates differently, so each is compared from its own next one.",)
        )
    return found


def _by_samples(a: State, b: State) -> Comparison:
    """At the larger batch's updates, since a rate is defined only where an update uses it."""
    clock = Clock("sample", max(a.clock.size, b.clock.size))
    later = max(0.0, (b.samples or 0) - (a.samples or 0))

    def on_the_clock(state: State, ahead: float) -> State:
        position = state.position + ahead
        left = state.until and state.until > state.step and state.tick_at(state.until) - position
        return replace(
            state, clock=clock, position=position, step=0, until=math.ceil(left / clock.size) if left else None
        )

    found = _from_their_next(on_the_clock(a, later), on_the_clock(b, max(0.0, (a.samples or 0) - (b.samples or 0))))
    if not found.gap.exact and (own := _from_their_next(on_the_clock(a, 0), on_the_clock(b, 0))).gap.exact:
        later, found = 0, replace(own, notes=("They have used different amounts of data, and go on alike from there.",))

    def update(offset: int) -> int:
        return math.floor(a.update_at(a.position + later + offset * clock.size))

    places = {name: update(at) for name in ("update", "parts_at") if (at := getattr(found.gap, name)) is not None}
    return replace(found, gap=replace(found.gap, **places), start=update(0), count=update(found.count) - update(0))  # type: ignore[arg-type]


def _from_their_next(a: State, b: State) -> Comparison:
    """Up to the later of the ends of the runs or, if neither is known, of the curves."""
    ends = [compare.remaining(state) for state in (a, b) if state.until and state.until > state.step]
    bounded = [compare.remaining(replace(state, until=None)) for state in (a, b) if state.horizon]
    count = max(ends or bounded or [compare.remaining(a)])
    gap = compare.gap(a, b, count)
    worst = () if gap.update is None or gap.error == math.inf else (gap.update - a.step,)
    rates = tuple(s.lr(s.step + ahead, gap.group % len(s.groups)) for ahead in worst for s in (a, b))
    return Comparison(gap, a.step, count, rates)
