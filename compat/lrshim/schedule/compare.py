"""How far apart two schedules run, each from its own next update on."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from lrshim.schedule.curve import Curve, Floats
from lrshim.schedule.phases import constant
from lrshim.schedule.state import State
from lrshim.schedule.values import EXACT

#: Past this many updates, evenly spread ones and those around each phase's ends stand for all.
EVERY_UPDATE_LIMIT = 20_000_000
_CHUNK = 1 << 16


@dataclass(frozen=True)
class Gap:
    """The largest difference, as a fraction of the peak. Updates are numbered as in the first state."""

    error: float = 0.0
    update: int | None = None
    group: int = 0
    quantity: str = "rate"
    #: The first update that differs at all.
    parts_at: int | None = None

    @property
    def exact(self) -> bool:
        return self.error <= EXACT


def remaining(state: State) -> int:
    """How many updates a comparison covers: those to the horizon, or very many if there is none."""
    if state.until is not None and state.until > state.step:
        return state.until - state.step
    if state.end is not None and state.end > state.position:
        return math.floor(state.update_at(state.end)) - state.step + 1
    bends = [s.start for curve in {group.rate for group in state.groups} for s in curve.stretches(state.position)]
    return max(100_000, 10 * math.ceil(state.update_at(max(bends))))


def values(state: State, curve: Curve, offsets: Floats) -> Floats:
    """A curve's values at ascending numbers of updates after the state's next."""
    return curve.over(state.clock.advance_all(state.position, offsets))


def probes(states: Iterable[State], start: int, stop: int, spread: int = 200) -> Floats:
    """Some offsets in a range that stand for all of it."""
    picks = [np.linspace(start, stop - 1, spread).round(), start + np.arange(3.0)]
    for state in states:
        curves = {curve for group in state.groups for curve in group.curves if curve}
        ticks = {stretch.start for curve in curves for stretch in curve.stretches(state.position)}
        bends = np.floor([state.clock.updates_between(state.position, tick) for tick in ticks])
        picks += [bends - 1, bends, bends + 1]
    offsets = np.unique(np.concatenate(picks))
    return offsets[(offsets >= start) & (offsets < stop)]


def gap_at(a: State, b: State, chunks: Iterable[Floats]) -> Gap:
    """Compare the rates, and any weight decay or momentum that moves, at the given offsets."""
    pairs = _pairs(a, b)
    worst, parts_at = Gap(), None
    for offsets in chunks:
        ticks_a = a.clock.advance_all(a.position, offsets)
        ticks_b = b.clock.advance_all(b.position, offsets)
        for (curve_a, curve_b), (group, quantity, peak) in pairs.items():
            with np.errstate(all="ignore"):
                errors = np.abs(curve_a.over(ticks_a) - curve_b.over(ticks_b)) / peak
            index = int(errors.argmax())  # argmax stops at the first NaN
            error = math.inf if math.isnan(errors[index]) else float(errors[index])
            if error > worst.error:
                worst = Gap(error, a.step + int(offsets[index]), group, quantity)
            if error > EXACT:
                first = a.step + int(offsets[(errors <= EXACT).argmin()])
                parts_at = first if parts_at is None else min(parts_at, first)
    return Gap(worst.error, worst.update, worst.group, worst.quantity, parts_at)


def gap(a: State, b: State, count: int) -> Gap:
    """Compare the next `count` updates."""
    return gap_at(a, b, _chunks(a, b, count))


def climb(state: State) -> int | None:
    """An update, from the next on and past the curve's end, whose rate is above the one before."""
    if state.end is None:
        return None
    start = max(0, math.ceil(state.update_at(state.end)) - state.step)
    offsets = probes([state], start, start + max(100, state.step + start))
    for curve in (pair[0] for pair, (_, quantity, _) in _pairs(state, state).items() if quantity == "rate"):
        rises = values(state, curve, offsets + 1) - values(state, curve, offsets) > EXACT * state.peak
        if rises.any():
            return state.step + int(offsets[rises.argmax()]) + 1
    return None


def _chunks(a: State, b: State, count: int) -> Iterator[Floats]:
    stride = math.ceil(count / EVERY_UPDATE_LIMIT)
    if stride > 1:
        yield probes((a, b), 0, count)
    for start in range(0, count, _CHUNK * stride):
        yield np.arange(start, min(count, start + _CHUNK * stride), stride, dtype=np.float64)


def _pairs(a: State, b: State) -> dict[tuple[Curve, Curve], tuple[int, str, float]]:
    """Each distinct pair of curves, with its group, what it sets, and the peak to measure it by."""
    pairs: dict[tuple[Curve, Curve], tuple[int, str, float]] = {}
    by_shape: dict[object, tuple[float, int, Curve, Curve]] = {}
    peak = a.peak or b.peak or 1.0
    moving = a.moves_weight_decay or b.moves_weight_decay
    for index in range(max(len(a.groups), len(b.groups))):
        one, other = a.groups[index % len(a.groups)], b.groups[index % len(b.groups)]
        # Of groups that differ only in scale, the highest has the largest error.
        size = max(abs(phase.offset) + abs(phase.scale) for phase in one.rate.phases) or 1.0
        shape = (_shape(one.rate, size), _shape(other.rate, size))
        if size > by_shape.get(shape, (0,))[0]:
            by_shape[shape] = (size, index, one.rate, other.rate)
        others = [("weight decay", one.weight_decay, other.weight_decay)] * moving
        for quantity, ours, theirs in (*others, ("momentum", one.momentum, other.momentum)):
            if scheduled := ours or theirs:
                # A side with no schedule of its own keeps the value that the other starts from.
                held = Curve.of(constant(scheduled.at((a if ours else b).position)))
                pairs.setdefault((ours or held, theirs or held), (index, quantity, scheduled.peak or 1.0))
    return {**{(ours, theirs): (index, "rate", peak) for _, index, ours, theirs in by_shape.values()}, **pairs}


def _shape(curve: Curve, size: float) -> tuple[object, ...]:
    """Equal for curves that are alike to 1e-14 once each is divided by its size."""
    levels = (round(value / size, 14) for p in curve.phases for value in (p.offset, p.scale, p.clamp))
    rest = (
        (p.kernel, p.param, p.origin, p.span, p.gain, p.until, p.inclusive, p.factors, p.table) for p in curve.phases
    )
    return (*levels, *rest)
