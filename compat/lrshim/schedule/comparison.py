"""Compares two runs: by optimizer step or, if their batch sizes differ, by the samples that they have consumed."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from lrshim.schedule import compare
from lrshim.schedule.clock import Clock
from lrshim.schedule.state import State


@dataclass(frozen=True)
class Comparison:
    """The result of comparing two runs over `count` optimizer steps from `start`, numbered as in the first run."""

    gap: compare.Gap
    start: int
    count: int
    #: Each run's learning rate where the gap is largest.
    rates: tuple[float, ...]
    by: str = "updates"
    notes: tuple[str, ...] = ()


def of(a: State, b: State) -> Comparison:
    """Compare the rest of two runs' schedules, by samples if their batch sizes are known to differ."""
    by_updates = _compare_by_steps(a, b)
    if not (a.batch_size and b.batch_size) or a.batch_size == b.batch_size:
        return by_updates
    found = _compare_by_samples(a.in_samples(), b.in_samples())
    notes = [f"A's batch is {a.batch_size} samples and B's {b.batch_size}, so they are compared by samples."]
    if by_updates.gap.exact and not found.gap.exact:
        notes.append("Step for step, their learning rates are the same.")
    return replace(found, by="samples", notes=(*notes, *found.notes))


def _compare_by_steps(a: State, b: State) -> Comparison:
    start = max(a.step, b.step)
    found = _compare_from_next_steps(a.at(start), b.at(start))
    if found.gap.exact or a.step == b.step:
        return found
    unaligned = _compare_from_next_steps(a, b)
    if unaligned.gap.exact:
        note = "The runs number their steps differently, so each is compared from its own next step."
        return replace(unaligned, notes=(note,))
    return found


def _compare_by_samples(a: State, b: State) -> Comparison:
    """Compare two runs at the optimizer steps of the larger batch, since a learning rate only applies at a step."""
    clock = Clock("sample", max(a.clock.size, b.clock.size))
    later = max(0.0, (b.samples or 0) - (a.samples or 0))

    def on_shared_clock(state: State, ahead: float) -> State:
        position = state.position + ahead
        left = state.until and state.until > state.step and state.position_at(state.until) - position
        return replace(
            state, clock=clock, position=position, step=0, until=math.ceil(left / clock.size) if left else None
        )

    found = _compare_from_next_steps(
        on_shared_clock(a, later), on_shared_clock(b, max(0.0, (a.samples or 0) - (b.samples or 0)))
    )
    if not found.gap.exact:
        unaligned = _compare_from_next_steps(on_shared_clock(a, 0), on_shared_clock(b, 0))
        if unaligned.gap.exact:
            note = "The runs have consumed different amounts of data, and follow the same schedule from there."
            later, found = 0, replace(unaligned, notes=(note,))

    def step_of_a(offset: int) -> int:
        return math.floor(a.step_at(a.position + later + offset * clock.size))

    gap = found.gap
    if gap.update is not None:
        gap = replace(gap, update=step_of_a(gap.update))
    if gap.parts_at is not None:
        gap = replace(gap, parts_at=step_of_a(gap.parts_at))
    return replace(found, gap=gap, start=step_of_a(0), count=step_of_a(found.count) - step_of_a(0))


def _compare_from_next_steps(a: State, b: State) -> Comparison:
    """Compare two runs from their own next steps until the later run ends or, if that is unknown, the later curve."""
    ends = [compare.remaining(state) for state in (a, b) if state.until and state.until > state.step]
    bounded = [compare.remaining(replace(state, until=None)) for state in (a, b) if state.horizon]
    count = max(ends or bounded or [compare.remaining(a)])
    gap = compare.gap(a, b, count)
    rates: tuple[float, ...] = ()
    if gap.update is not None and gap.error != math.inf:
        offset = gap.update - a.step
        rates = tuple(state.lr(state.step + offset, gap.group % len(state.groups)) for state in (a, b))
    return Comparison(gap, a.step, count, rates)
