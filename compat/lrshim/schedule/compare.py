"""Measures how far apart two schedules are, each counted from its own next optimizer step.

An "offset" here is a number of optimizer steps after a State's next step.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from lrshim.schedule.curve import Curve, Floats
from lrshim.schedule.phases import constant
from lrshim.schedule.state import State
from lrshim.schedule.values import EXACT

#: A comparison of more optimizer steps than this checks only evenly spaced steps and those near phase boundaries.
EVERY_STEP_LIMIT = 20_000_000
_CHUNK = 1 << 16


@dataclass(frozen=True)
class Gap:
    """The largest difference between two schedules, as a fraction of the peak, and where it occurs.

    Optimizer steps are numbered as in the first of the two States.
    """

    error: float = 0.0
    update: int | None = None
    group: int = 0
    quantity: str = "rate"
    #: The first optimizer step at which the schedules differ at all.
    parts_at: int | None = None

    @property
    def exact(self) -> bool:
        return self.error <= EXACT


def remaining(state: State) -> int:
    """Return how many optimizer steps a comparison covers: up to the horizon, or very many if there is none."""
    if state.until is not None and state.until > state.step:
        return state.until - state.step
    if state.end is not None and state.end > state.position:
        return math.floor(state.step_at(state.end)) - state.step + 1
    boundaries = [s.start for curve in {group.rate for group in state.groups} for s in curve.stretches(state.position)]
    return max(100_000, 10 * math.ceil(state.step_at(max(boundaries))))


def values(state: State, curve: Curve, offsets: Floats) -> Floats:
    """Return a curve's values at ascending offsets, in optimizer steps, from the State's next step."""
    return curve.over(state.clock.advance_all(state.position, offsets))


def probes(states: Iterable[State], start: int, stop: int, spread: int = 200) -> Floats:
    """Return a sample of the offsets in [start, stop): evenly spaced, the first three, and around phase boundaries."""
    picks = [np.linspace(start, stop - 1, spread).round(), start + np.arange(3.0)]
    for state in states:
        curves = {curve for group in state.groups for curve in group.curves if curve}
        positions = {stretch.start for curve in curves for stretch in curve.stretches(state.position)}
        boundaries = np.floor([state.clock.steps_between(state.position, position) for position in positions])
        picks += [boundaries - 1, boundaries, boundaries + 1]
    offsets = np.array(sorted(set(np.concatenate(picks).tolist())))  # np.unique would import numpy.ma, which is slow
    return offsets[(offsets >= start) & (offsets < stop)]


def gap_at(a: State, b: State, chunks: Iterable[Floats]) -> Gap:
    """Return the largest gap at the given offsets, in learning rate or in scheduled weight decay or momentum."""
    pairs = _curve_pairs(a, b)
    worst, parts_at = Gap(), None
    for offsets in chunks:
        positions_a = a.clock.advance_all(a.position, offsets)
        positions_b = b.clock.advance_all(b.position, offsets)
        for (curve_a, curve_b), (group, quantity, peak) in pairs.items():
            with np.errstate(all="ignore"):
                errors = np.abs(curve_a.over(positions_a) - curve_b.over(positions_b)) / peak
            index = int(errors.argmax())  # argmax stops at the first NaN
            error = math.inf if math.isnan(errors[index]) else float(errors[index])
            if error > worst.error:
                worst = Gap(error, a.step + int(offsets[index]), group, quantity)
            if error > EXACT:
                first = a.step + int(offsets[(errors <= EXACT).argmin()])
                parts_at = first if parts_at is None else min(parts_at, first)
    return Gap(worst.error, worst.update, worst.group, worst.quantity, parts_at)


def gap(a: State, b: State, count: int) -> Gap:
    """Return the largest gap between two schedules over their next `count` optimizer steps."""
    return gap_at(a, b, _offset_chunks(a, b, count))


def climb(state: State) -> int | None:
    """Return a future optimizer step, past the schedule's end, at which the learning rate rises; else None."""
    if state.end is None:
        return None
    start = max(0, math.ceil(state.step_at(state.end)) - state.step)
    offsets = probes([state], start, start + max(100, state.step + start))
    for (curve, _), (_, quantity, _) in _curve_pairs(state, state).items():
        if quantity != "rate":
            continue
        rises = values(state, curve, offsets + 1) - values(state, curve, offsets) > EXACT * state.peak
        if rises.any():
            return state.step + int(offsets[rises.argmax()]) + 1
    return None


def _offset_chunks(a: State, b: State, count: int) -> Iterator[Floats]:
    stride = math.ceil(count / EVERY_STEP_LIMIT)
    if stride > 1:
        yield probes((a, b), 0, count)
    for start in range(0, count, _CHUNK * stride):
        yield np.arange(start, min(count, start + _CHUNK * stride), stride, dtype=np.float64)


def _curve_pairs(a: State, b: State) -> dict[tuple[Curve, Curve], tuple[int, str, float]]:
    """Map each distinct pair of curves to compare to its group's index, its quantity, and the peak to divide by."""
    pairs: dict[tuple[Curve, Curve], tuple[int, str, float]] = {}
    by_shape: dict[object, tuple[float, int, Curve, Curve]] = {}
    peak = a.peak or b.peak or 1.0
    schedules_weight_decay = a.moves_weight_decay or b.moves_weight_decay
    for index in range(max(len(a.groups), len(b.groups))):
        one, other = a.groups[index % len(a.groups)], b.groups[index % len(b.groups)]
        # Of groups that differ only in scale, the highest has the largest error.
        size = max(abs(phase.offset) + abs(phase.scale) for phase in one.rate.phases) or 1.0
        shape = (_shape_key(one.rate, size), _shape_key(other.rate, size))
        if size > by_shape.get(shape, (0,))[0]:
            by_shape[shape] = (size, index, one.rate, other.rate)
        others = [("weight decay", one.weight_decay, other.weight_decay)] if schedules_weight_decay else []
        others.append(("momentum", one.momentum, other.momentum))
        for quantity, ours, theirs in others:
            if scheduled := ours or theirs:
                # If only one run schedules this quantity, the other is taken to hold its current value.
                held = Curve.of(constant(scheduled.at((a if ours else b).position)))
                pairs.setdefault((ours or held, theirs or held), (index, quantity, scheduled.peak or 1.0))
    return {**{(ours, theirs): (index, "rate", peak) for _, index, ours, theirs in by_shape.values()}, **pairs}


def _shape_key(curve: Curve, size: float) -> tuple[object, ...]:
    """Return a key that is equal for curves that agree to 1e-14 once each is divided by its `size`."""
    levels = (round(value / size, 14) for p in curve.phases for value in (p.offset, p.scale, p.clamp))
    rest = (
        (p.kernel, p.param, p.origin, p.span, p.gain, p.until, p.inclusive, p.factors, p.table) for p in curve.phases
    )
    return (*levels, *rest)
