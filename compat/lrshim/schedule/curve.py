"""A curve is a sequence of phases, each with one formula (its kernel). Every kernel's formula is here, once."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import accumulate, takewhile
from typing import TYPE_CHECKING, Any, NamedTuple

from lrshim.errors import GrowthError
from lrshim.schedule.values import rounding_of, snap

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from lrshim.schedule.table import Table

    Floats = NDArray[np.float64]
else:
    Floats = Any

KERNELS = ("power", "cos", "exp", "log", "stairs")
#: Kernels that version 1 of the stored format does not have.
LATER_KERNELS = ("saw", "triangle", "product", "table")
_MOST_TURNS = 64


def _checked_power(base: Any, exponent: Any) -> Any:
    try:
        return base**exponent
    except OverflowError:
        raise GrowthError(
            "The learning rate grows until it overflows.",
            "Check the schedule's settings, or give an earlier end with --until.",
        ) from None


@dataclass(frozen=True)
class Phase:
    """One piece of a curve. At the scheduler's position t, with x = (t - origin) / span, its value is

        gain(t) * max(clamp, offset + scale * kernel(x))

    The kernels are:

        power     x ** param
        cos       (1 + cos(pi * param * x)) / 2
        exp       param ** x
        log       ln x
        stairs    param ** floor(x)
        saw       the falling half wave of cos, restarted `param` times in each unit of x
        triangle  rises for the fraction `param` of each unit of x, and then falls
        product   the product of `factors`
        table     entry floor(x) of `table`

    The phase applies while t < until, or t <= until if it is inclusive.
    """

    offset: float
    scale: float = 0.0
    kernel: str = "power"
    param: float = 1.0
    origin: float = 0.0
    span: float = 1.0
    clamp: float = 0.0
    #: A linear multiplier, as (a position, the multiplier at that position, its slope).
    gain: tuple[float, float, float] | None = None
    until: float = math.inf
    inclusive: bool = False
    factors: tuple[Phase, ...] = ()
    table: Table | None = None
    #: Lets an adapter's hook find its part of the curve.
    name: str = field(default="", compare=False)

    def formula(self, xp: Any = math) -> Callable[[Any], Any]:
        """Return the function from position to value, before clamp and gain. `xp` is math, or numpy for arrays."""
        offset, scale, param, origin, span = self.offset, self.scale, self.param, self.origin, self.span
        if scale == 0:
            return lambda t: offset
        if self.kernel == "cos":
            cos, turn, half = xp.cos, math.pi * param, scale / 2
            return lambda t: offset + half * (1.0 + cos(turn * ((t - origin) / span)))
        if self.kernel == "exp":
            return lambda t: offset + scale * _checked_power(param, (t - origin) / span)
        if self.kernel == "stairs":
            # After a change of unit the span is a fraction, and a step on an edge must not round to the stair before.
            return lambda t: offset + scale * _checked_power(param, (t - origin + rounding_of(t)) // span)
        if self.kernel == "log":
            return lambda t: offset + scale * xp.log((t - origin) / span)
        if self.kernel in LATER_KERNELS:
            kernel = self._later_kernel(xp)
            return lambda t: offset + scale * kernel(t)
        if param == 1:
            return lambda t: offset + scale * ((t - origin) / span)
        return lambda t: offset + scale * _checked_power(abs((t - origin) / span), param)

    def _later_kernel(self, xp: Any) -> Callable[[Any], Any]:
        param, origin, span = self.param, self.origin, self.span
        if self.kernel == "product":
            factors = [factor.evaluator(xp) for factor in self.factors]
            return lambda t: math.prod(factor(t) for factor in factors)
        if self.table:
            values, last = self.table.values, len(self.table) - 1
            if xp is math:
                return lambda t: values[min(last, max(0, int((t - origin + rounding_of(t)) // span)))]
            return lambda t: xp.frombuffer(values)[((t - origin + rounding_of(t)) // span).clip(0, last).astype(int)]
        if self.kernel == "triangle":
            # These operations are in torch's order, because the rounding shows after many cycles.
            lowest = min if xp is math else xp.minimum

            def triangle(t: Any) -> Any:
                x = 1.0 + (t - origin) / span
                x = x - xp.floor(x)
                return lowest(x / param, (x - 1) / (param - 1)) if param < 1 else x

            return triangle
        if param == 1:
            return lambda t: (
                (1.0 + xp.cos(math.pi * ((t - origin + rounding_of(t)) % span - rounding_of(t)) / span)) / 2
            )
        return lambda t: (1.0 + xp.cos(math.pi * (param * ((t - origin) / span) % 1.0))) / 2

    def turns(self, start: float, stop: float) -> Iterator[float]:
        """Yield the positions in [start, stop] at or beside which the phase may be highest.

        A periodic phase yields only its first `_MOST_TURNS` turning points.
        """
        if self.table:
            first, last = (
                math.floor(min(len(self.table), (position - self.origin) / self.span)) for position in (start, stop)
            )
            yield max(start, self.origin + self.span * self.table.highest(first, last))
        elif self.factors:
            yield from (position for factor in self.factors for position in factor.turns(start, stop))
            reach = min(stop, start + 1e4 * max(abs(factor.span) for factor in self.factors)) - start
            yield from (start + round(reach * share / 512) for share in range(512))
        elif self.kernel in ("cos", "saw", "triangle") and self.scale and self.param:
            apart = abs(self.span if self.kernel == "triangle" else self.span / self.param)
            turn = self.origin + (self.param * self.span if self.kernel == "triangle" else 0)
            for crest in (turn, self.origin) if self.kernel == "triangle" else (turn,):
                ahead = (start + (crest - start) % apart + index * apart for index in range(_MOST_TURNS))
                yield from takewhile(float(stop).__gt__, ahead)

    def evaluator(self, xp: Any = math) -> Callable[[Any], Any]:
        """Return the function from position to value, with clamp and gain. `xp` is math, or numpy for arrays."""
        formula, clamp = self.formula(xp), self.clamp

        def clamp_scalar(t: float) -> float:
            value: float = formula(t)
            return value if value > clamp else clamp

        clamped = clamp_scalar if xp is math else lambda t: xp.maximum(formula(t), clamp)
        if not self.scale and self.offset >= clamp:
            clamped = formula
        if self.gain is None:
            return clamped
        position, level, slope = self.gain
        return lambda t: clamped(t) * (level + slope * (t - position))

    @property
    def falls(self) -> bool:
        """True if the phase is a decay. A cosine counts as a decay even where it has begun to rise again."""
        if self.kernel in ("cos", *LATER_KERNELS):
            return self.scale > 0
        growth = {"exp": self.param - 1, "stairs": self.param - 1, "log": 1}.get(self.kernel, self.param)
        return self.scale * growth * self.span < 0

    def rests_from(self, position: float) -> bool:
        """Return True if the phase is constant, or is a decay that has reached its clamp by this position for good."""
        return not self.scale or (
            self.falls and self.kernel not in ("cos", *LATER_KERNELS) and self.formula()(position) <= self.clamp
        )

    def before(self, position: float) -> Phase:
        """Return this phase, ending just before the given position."""
        return replace(self, until=position, inclusive=False)

    def through(self, position: float) -> Phase:
        """Return this phase, ending at the given position and including it."""
        return replace(self, until=position, inclusive=True)

    def called(self, name: str) -> Phase:
        return replace(self, name=name)

    def scaled(self, factor: float) -> Phase:
        return replace(self, offset=self.offset * factor, scale=self.scale * factor, clamp=self.clamp * factor)


class Stretch(NamedTuple):
    """The range of positions, start <= t < stop, in which a phase applies."""

    start: float
    stop: float
    phase: Phase


@dataclass(frozen=True)
class Curve:
    """A value for each position of a scheduler. The first phase that has not ended applies; the last never ends."""

    phases: tuple[Phase, ...]

    @classmethod
    def of(cls, *phases: Phase) -> Curve:
        return cls((*phases[:-1], phases[-1].before(math.inf)))

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash(self.phases)

    def __getstate__(self) -> dict[str, Any]:
        # The cached evaluators are closures, which cannot be pickled.
        return {item.name: getattr(self, item.name) for item in fields(self)}

    @cached_property
    def _stops(self) -> list[float]:
        ends = (math.nextafter(p.until, math.inf) if p.inclusive else p.until for p in self.phases[:-1])
        return list(accumulate(ends, max))

    @cached_property
    def at(self) -> Callable[[float], float]:
        """`curve.at(t)` is the value at position t. It is a cached closure because every training step calls it."""
        stops, evaluators = self._stops, [phase.evaluator() for phase in self.phases]
        if not stops:
            return evaluators[0]
        return lambda t: evaluators[bisect_right(stops, t)](t)

    def over(self, positions: Floats) -> Floats:
        """Return the curve's values at an ascending array of positions."""
        import numpy as np

        values = np.empty_like(positions)
        cuts = [0, *np.searchsorted(positions, self._stops).tolist(), len(positions)]
        with np.errstate(all="ignore"):
            for phase, start, stop in zip(self.phases, cuts, cuts[1:], strict=False):
                if start < stop:
                    values[start:stop] = phase.evaluator(np)(positions[start:stop])
        return values

    def phase_at(self, position: float) -> Phase:
        return self.phases[bisect_right(self._stops, position)]

    def stretches(self, since: float = 0) -> Iterator[Stretch]:
        """Yield each phase that applies at or after position `since`, with the range in which it applies."""
        start = since
        for stop, phase in zip([*self._stops, math.inf], self.phases, strict=True):
            if stop > start:
                yield Stretch(start, stop, phase)
                start = stop

    def part(self, name: str) -> Curve:
        """Return a curve made of only the phases with this name, the last of which never ends."""
        return Curve.of(*(phase for phase in self.phases if phase.name == name))

    @cached_property
    def peak(self) -> float:
        """The curve's highest value, found at the ends of each phase and inside phases that rise and fall."""
        ends = [(s.phase, t) for s in self.stretches() for t in (s.start, max(s.start, s.phase.until))]
        ends += [
            (p, t) for start, stop, p in self.stretches() if p.kernel in LATER_KERNELS for t in p.turns(start, stop)
        ]
        return float(max(phase.evaluator()(position) for phase, position in ends if position < math.inf))

    def moves_after(self, position: float) -> bool:
        """Return True if the curve's value changes anywhere after this position."""
        level = self.at(position)
        return any(
            not s.phase.rests_from(s.start) or s.phase.gain or self.at(s.start) != level
            for s in self.stretches(position)
        )

    def scaled(self, factor: float) -> Curve:
        return Curve(tuple(phase.scaled(factor) for phase in self.phases))

    def moved(self, old: float, new: float, stretch: float = 1) -> Curve:
        """Return the curve shifted and rescaled: position `old` becomes `new`, and lengths grow by `stretch` times."""

        def place(position: float) -> float:
            return snap(new + (position - old) * stretch)

        def move(p: Phase) -> Phase:
            gain = p.gain and (place(p.gain[0]), p.gain[1], p.gain[2] / stretch)
            span = snap(p.span * stretch) or p.span * stretch
            return replace(
                p,
                origin=place(p.origin),
                span=span,
                until=place(p.until),
                gain=gain,
                factors=tuple(map(move, p.factors)),
            )

        return Curve(tuple(move(phase) for phase in self.phases))

    def then(self, position: float, later: Curve) -> Curve:
        """Return a curve that follows this curve before the given position, and `later` from there on."""
        earlier = (
            s.phase if s.stop <= position else s.phase.before(position) for s in self.stretches() if s.start < position
        )
        return Curve((*earlier, *later.phases))

    def times(self, multiplier: Curve) -> Curve:
        """Return the product of this curve and `multiplier`, whose phases must all be constants or lines."""
        phases = []
        for start, stop, factor in multiplier.stretches():
            for stretch in self.stretches(start):
                phase = stretch.phase if stretch.stop <= stop else stretch.phase.before(stop)
                gain = (factor.origin, factor.offset, factor.scale / factor.span)
                phases.append(replace(phase, gain=gain) if factor.scale else phase.scaled(factor.offset))
                if stretch.stop >= stop:
                    break
        return Curve.of(*phases)
