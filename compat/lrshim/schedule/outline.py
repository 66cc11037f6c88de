"""Describes the rest of a curve in the terms that schedulers are configured in: warm-up, peak, decay, minimum."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from itertools import takewhile

from lrshim.schedule import phases
from lrshim.schedule.curve import Curve, Phase, Stretch
from lrshim.schedule.values import snap, tidy

_MOST_LEVELS = 1000


@dataclass(frozen=True)
class Outline:
    """A warm-up (`rise`) to the peak, a plateau, a decay (`fall`) and a minimum learning rate (`floor`).

    Any of the four may be absent. Every field has a usable value whatever the curve, so that each target scheduler can
    propose its nearest settings. Positions are in scheduler steps.
    """

    now: float
    #: Scheduler steps per optimizer step.
    size: float
    #: The position at which the run ends.
    last: float
    peak: float
    fall_start: float
    fall_end: float
    #: The value that the decay would have at `fall_end` without its clamp.
    bottom: float
    #: The minimum learning rate, and the position from which it is held.
    floor: float
    held_from: float | None = None
    #: The warm-up's shape: linear, cosine, 1-sqrt or log.
    rise: str | None = None
    #: The warm-up's value at position 0.
    rise_from: float = 0.0
    rise_end: float = 0
    #: The decay's shape: linear, cosine, power, 1-sqrt, inverse-sqrt, exponential or log.
    fall: str | None = None
    power: float = 1.0
    pole: float = 0
    half_life: float = 1
    asymptote: float = 0.0
    #: How many times the decay runs, restarting from the peak.
    cycles: int = 1
    #: The position at which the first cycle began, if some cycles are already over.
    first_cycle: float | None = None
    #: (position, value) for each future jump of a piecewise-constant curve.
    levels: tuple[tuple[float, float], ...] = ()

    @property
    def warmup(self) -> float:
        """The warm-up length to give a scheduler that has no plateau between its warm-up and its decay."""
        return self.fall_start if self.fall else self.rise_end

    @property
    def far(self) -> float:
        """A position that the run will never reach."""
        return snap(self.size * 10 ** math.ceil(math.log10(1000 * max(1, self.last / self.size))))

    def ratio(self, value: float) -> float:
        """Return a learning rate as a fraction of the peak."""
        return tidy(value / self.peak) if self.peak else 1.0

    def reaches(self, value: float) -> float:
        """Return the position at which a linear decay, extended if necessary, reaches this value."""
        if self.peak <= self.bottom:
            return self.far
        length = self.fall_end - self.fall_start
        return snap(self.fall_start + length * (self.peak - value) / (self.peak - self.bottom))

    def started_at(self, position: float) -> Outline | None:
        """Return the same decay, described as starting at another position; None if its shape does not allow that."""
        t0, v0 = self.fall_start, self.peak
        if self.rise or not t0 < position <= self.now or position >= self.fall_end:
            return None
        if self.fall in ("linear", "power"):
            phase = phases.polynomial(t0, v0, self.fall_end, self.bottom, self.power)
        elif self.fall == "inverse-sqrt":
            phase = phases.inverse_sqrt(t0, v0, self.pole)
        elif self.fall == "exponential":
            phase = phases.exponential(t0, v0, 0.5, self.half_life, self.asymptote)
        else:
            return None
        return replace(self, fall_start=position, peak=tidy(phase.formula()(position)))


def outline(curve: Curve, now: float, size: float, last: float, seen_until: float = math.inf) -> Outline:
    """Return the Outline of a curve from position `now` on, ignoring phases that begin at `seen_until` or later."""
    ahead = _future_stretches(_approximate_odd_shapes(curve, now, last), now, size, seen_until)
    moving = [stretch for stretch in ahead if stretch.phase.scale and stretch.phase.kernel != "stairs"]
    level = curve.at(now)
    shape = Outline(now, size, last, level, 0, last, level, level)
    if moving and not moving[0].phase.falls:
        shape = _with_rise(shape, moving[0].phase)
        ahead = ahead[ahead.index(moving[0]) + 1 :]
    fall = next((stretch for stretch in moving if stretch.phase.falls), None)
    shape = _with_fall(shape, ahead[ahead.index(fall) :]) if fall else _with_levels(shape, ahead)
    if fall and fall.phase.kernel == "cos":
        first = next((phase for phase in curve.phases if _same_shape(phase, fall.phase)), fall.phase)
        shape = replace(shape, first_cycle=snap(first.origin) if first.origin < fall.phase.origin else None)
    rates = ("peak", "bottom", "floor", "rise_from", "asymptote")
    return replace(shape, **{name: tidy(getattr(shape, name)) for name in rates})  # type: ignore[arg-type]


def _approximate_odd_shapes(curve: Curve, now: float, last: float) -> Curve:
    """Replace shapes that no scheduler's settings describe by a line up to their highest value and a line down."""
    odd = next((s.start for s in curve.stretches(now) if s.phase.kernel in ("triangle", "product", "table")), None)
    if odd is None:
        return curve
    if odd >= last:
        return curve.then(odd, Curve.of(phases.constant(curve.at(odd))))
    turns = (
        t for start, stop, p in curve.stretches(odd) for t in (start, *p.turns(start, min(stop, last))) if t < last
    )
    top = snap(max(turns, key=curve.at))
    rise = phases.line(odd, curve.at(odd), top, curve.at(top)).before(top)
    fall = phases.line(top, curve.at(top), last, curve.at(last)).before(last)
    return curve.then(odd, Curve.of(rise, fall, phases.constant(curve.at(last))))


def _future_stretches(curve: Curve, now: float, size: float, seen_until: float) -> list[Stretch]:
    """Return the future stretches in which an optimizer step lands, each trimmed to start at its first such step."""
    ahead: list[Stretch] = []
    for start, stop, phase in curve.stretches(now):
        first = now + math.floor((start - now) / size) * size
        first = first if first >= start else first + size
        if first >= stop or (ahead and first >= seen_until):
            continue
        if phase.gain:
            phase = replace(phase, gain=None).scaled(phase.gain[1])
        if phase.scale and phase.rests_from(first):
            phase = phases.constant(phase.clamp).before(phase.until)
        ahead.append(Stretch(first, stop, phase))
    # A phase's last position often has the next phase's value too. Such a phase adds nothing, so drop it.
    while len(ahead) > 1 and ahead[0].stop <= now + size and _agrees_at(ahead[1].phase, curve, now):
        del ahead[0]
    return ahead


def _agrees_at(phase: Phase, curve: Curve, position: float) -> bool:
    try:
        return bool(abs(phase.evaluator()(position) - curve.at(position)) <= 1e-14 * curve.peak)
    except (ArithmeticError, ValueError):
        return False


def _with_rise(shape: Outline, phase: Phase) -> Outline:
    kind = {"cos": "cosine", "log": "log"}.get(phase.kernel, "1-sqrt" if phase.param == 0.5 else "linear")
    end = phase.until if phase.until < math.inf else shape.last
    value = phase.formula()
    peak = value(end)
    start = phase.offset if kind == "log" else value(0)
    start = 0.0 if abs(start) <= 1e-14 * peak else start
    return replace(shape, rise=kind, rise_from=start, rise_end=end, peak=peak, bottom=peak, floor=peak)


def _with_levels(shape: Outline, ahead: list[Stretch]) -> Outline:
    levels: list[tuple[float, float]] = []
    for start, stop, phase in ahead:
        positions = _stair_starts(phase, start, min(stop, shape.last), shape.size) if phase.kernel == "stairs" else []
        levels += [(position, phase.evaluator()(position)) for position in (start, *positions)]
    before = [shape.peak] + [value for _, value in levels]
    jumps = tuple(level for level, old in zip(levels, before, strict=False) if not math.isclose(level[1], old))
    final = jumps[-1][1] if jumps else shape.peak
    end = max(shape.last, shape.rise_end + shape.size)
    return replace(
        shape, levels=jumps, fall_start=shape.rise_end, fall_end=end, bottom=final, floor=final, half_life=end
    )


def _stair_starts(phase: Phase, start: float, stop: float, size: float) -> list[float]:
    """Return the position of the first optimizer step on each later stair of a step decay.

    After a change of batch size, the stairs' edges fall between optimizer steps.
    """
    first = start + phase.span - (start - phase.origin) % phase.span
    edges = (first + index * phase.span for index in range(_MOST_LEVELS))
    positions = (start + math.ceil(snap((edge - start) / size)) * size for edge in edges)
    return list(takewhile(lambda position: position < stop, positions))


def _same_shape(a: Phase, b: Phase) -> bool:
    return (a.kernel, a.scale, a.offset) == (b.kernel, b.scale, b.offset)


def _with_fall(shape: Outline, ahead: list[Stretch]) -> Outline:
    phase = ahead[0].phase
    value = phase.formula()
    falls = list(takewhile(lambda stretch: _same_shape(stretch.phase, phase), ahead))
    after = ahead[len(falls)].phase if len(falls) < len(ahead) else None
    held = after.offset if after and not after.scale else None
    floor = phase.clamp if held is None else held
    held_from = None if held is None else falls[-1].phase.until
    start, end = sorted((phase.origin, phase.origin + phase.span))
    shape = replace(shape, floor=floor, held_from=held_from, half_life=(end - start) / 2)

    if phase.kernel == "log":  # a warm-up that starts above its end
        start, end = phase.origin + phase.span, phase.until
        shape = replace(shape, fall="log")
    elif phase.kernel == "cos":
        start, end = phase.origin, phase.origin + abs(phase.span) / phase.param
        shape = replace(shape, fall="cosine", cycles=len(falls), floor=max(floor, phase.offset))
    elif phase.kernel == "saw":
        wave = phase.span / phase.param
        start = phase.origin + max(0, math.floor((shape.now - phase.origin) / wave)) * wave
        shape = replace(shape, fall="cosine", cycles=2, floor=max(floor, phase.offset), first_cycle=phase.origin)
        return replace(
            shape,
            fall_start=snap(start),
            fall_end=snap(start + wave),
            peak=phase.offset + phase.scale,
            bottom=phase.offset,
        )
    elif phase.kernel == "exp":
        half_life = -phase.span / math.log2(phase.param) if phase.param else shape.size / 64
        start, end = phase.origin, held_from or shape.last
        shape = replace(shape, fall="exponential", half_life=snap(half_life), asymptote=phase.offset)
    elif phase.param < 0:
        start, end = phase.origin + phase.span, held_from or shape.last
        shape = replace(shape, fall="inverse-sqrt", pole=phase.origin, half_life=3 * abs(phase.span))
    elif phase.param == 1:
        crossing = phase.origin + phase.span * (floor - phase.offset) / phase.scale
        end = crossing if crossing > start else end
        shape = replace(shape, fall="linear")
    else:
        shape = replace(shape, fall="1-sqrt" if phase.span > 0 else "power", power=phase.param)

    end = end if end > start else start + shape.size
    peak, bottom = value(start), value(end)
    bottom = floor if abs(bottom - floor) <= 1e-14 * peak else max(bottom, 0.0)
    return replace(shape, fall_start=snap(start), fall_end=snap(end), peak=peak, bottom=bottom)
