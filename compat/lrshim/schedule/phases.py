"""Readable constructors for phases, where t is a position and v a value. A phase of no length holds its final value."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from lrshim.schedule.curve import Curve, Phase


def constant(value: float) -> Phase:
    return Phase(float(value))


def line(t0: float, v0: float, t1: float, v1: float, clamp: float = 0.0) -> Phase:
    """Return the line through (t0, v0) and (t1, v1)."""
    if t0 == t1:
        return constant(max(v1, clamp))
    return Phase(float(v0), v1 - v0, origin=t0, span=t1 - t0, clamp=float(clamp))


def cosine(t0: float, v0: float, t1: float, v1: float, cycles: float = 0.5, clamp: float = 0.0) -> Phase:
    """Return a cosine between v0, its value at t0, and v1, that has run through `cycles` periods by t1."""
    if t0 == t1 or cycles == 0:
        return constant(max(v1 if cycles else v0, clamp))
    return Phase(float(v1), v0 - v1, "cos", 2.0 * abs(cycles), t0, t1 - t0, float(clamp))


def polynomial(t0: float, v0: float, t1: float, v1: float, power: float) -> Phase:
    """Return the phase v1 + (v0 - v1) * ((t1 - t) / (t1 - t0)) ** power."""
    if t0 == t1 or power == 1:
        return line(t0, v0, t1, v1)
    return Phase(float(v1), v0 - v1, "power", power, t1, t0 - t1) if power else constant(v0)


def root(t0: float, v0: float, t1: float, v1: float) -> Phase:
    """Return the phase v0 + (v1 - v0) * sqrt((t - t0) / (t1 - t0))."""
    return polynomial(t1, v1, t0, v0, 0.5) if t0 != t1 else constant(v1)


def inverse_sqrt(t0: float, v0: float, pole: float = 0, clamp: float = 0.0) -> Phase:
    """Return the phase v0 * sqrt((t0 - pole) / (t - pole))."""
    return Phase(0.0, v0, "power", -0.5, pole, t0 - pole, float(clamp))


def exponential(
    t0: float, v0: float, ratio: float, every: float = 1, towards: float = 0.0, clamp: float = 0.0
) -> Phase:
    """Return the phase towards + (v0 - towards) * ratio ** ((t - t0) / every)."""
    if every == 0 or ratio == 1:
        return constant(max(v0, clamp))
    return Phase(float(towards), v0 - towards, "exp", ratio, t0, every, float(clamp))


def stairs(v0: float, ratio: float, every: float) -> Phase:
    """Return the step decay v0 * ratio ** (t // every)."""
    return Phase(0.0, v0, "stairs", ratio, 0, every)


def logarithm(v0: float, t1: float, v1: float) -> Phase:
    """Return the phase v0 + (v1 - v0) * ln t / ln t1."""
    return Phase(float(v0), (v1 - v0) / math.log(t1), "log")


def restarting(t0: float, v0: float, t1: float, v1: float, cycles: float = 1) -> Phase:
    """Return a cosine decay from v0 to v1 with hard restarts: `cycles` of them from t0 to t1, and more after t1."""
    return Phase(float(v1), v0 - v1, "saw", cycles, t0, t1 - t0)


def triangles(period: float, rising: float) -> Phase:
    """Return a triangle wave that rises from 0 to 1 for the fraction `rising` of each period, and then falls."""
    return Phase(0.0, 1.0, "triangle", rising, 0, period)


def product(factors: Iterable[Phase]) -> Phase:
    held = [factor.before(math.inf) for factor in factors]
    level = math.prod(factor.offset for factor in held if not factor.scale)
    moving = tuple(factor for factor in held if factor.scale)
    if len(moving) > 1:
        return Phase(0.0, level, "product", factors=moving)
    return moving[0].scaled(level) if moving else constant(level)


def product_of(curves: Sequence[Curve]) -> Curve:
    starts = sorted({stretch.start for curve in curves for stretch in curve.stretches()})
    stops = [*starts[1:], math.inf]
    return Curve.of(
        *(product(c.phase_at(start) for c in curves).before(stop) for start, stop in zip(starts, stops, strict=True))
    )
