"""Phases that may give some consecutive values. Each is a guess from a few of them, for the caller to verify."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain

import numpy as np

from lrshim.schedule import phases
from lrshim.schedule.curve import Floats, Phase


def guesses(values: Floats, first: int) -> Iterator[Phase]:
    picks = np.unique(np.linspace(0, len(values) - 1, 33).round().astype(int))
    for family in (_cosines, _exponentials, _roots, _inverse_roots, _powers):
        with suppress(ArithmeticError, ValueError):
            fits = [_levelled(shape, picks + float(first), values[picks]) for shape in family(values, first)]
            yield from chain.from_iterable(zip(*filter(None, fits), strict=True))


def _levelled(shape: Phase, ticks: Floats, values: Floats) -> tuple[Phase, ...]:
    """With the offset and the scale that fit best: as round numbers, which people choose, and then as they come."""
    kernel = replace(shape, offset=0.0, scale=1.0).formula(np)(ticks)
    if not np.isfinite(kernel).all():
        return ()
    (offset, scale), *_ = np.linalg.lstsq(np.stack([np.ones_like(kernel), kernel], 1), values, rcond=None)
    digits = 11 - math.floor(math.log10(values.max()))
    low, high = (round(float(value), digits) for value in (offset, offset + scale))
    return replace(shape, offset=low, scale=high - low), replace(shape, offset=float(offset), scale=float(scale))


def _steps(values: Floats) -> tuple[int, float, float, float]:
    """A stride, and the differences of four values that far apart."""
    stride = (len(values) - 1) // 3
    first, second, third = np.diff(values[: 3 * stride + 1 : stride]).tolist()
    return stride, first, second, third


def _cosines(values: Floats, first: int) -> Iterator[Phase]:
    stride, a, b, c = _steps(values)
    half_wave = math.pi * stride / math.acos((a + c) / (2 * b))
    for length in (round(half_wave), half_wave):
        angles = np.arange(4) * (stride * math.pi / length)
        terms = np.stack([np.ones(4), np.cos(angles), np.sin(angles)], 1)
        (_, along, across), *_ = np.linalg.lstsq(terms, values[: 3 * stride + 1 : stride], rcond=None)
        crest = first + math.atan2(across, along) * length / math.pi
        if values[-1] > values[0]:  # a rise is described from its trough
            crest += -length if crest > first else length
        for origin in (round(crest), crest):
            yield phases.cosine(origin, 1, origin + length, 0)


def _exponentials(values: Floats, first: int) -> Iterator[Phase]:
    stride, a, _, c = _steps(values)
    if values[0] > 0 < values[-1]:
        yield phases.exponential(first, 1, float(values[-1] / values[0]), len(values) - 1)
    if a * c > 0:
        yield phases.exponential(first, 1, math.sqrt(c / a), stride)


def _roots(values: Floats, first: int) -> Iterator[Phase]:
    """The ticks are a parabola in the values, whose vertex is where the fall began."""
    last, middle = len(values) - 1, len(values) // 2
    drops = (values[0] - values[[middle, last]]).tolist()
    curvature = (last / drops[1] - middle / drops[0]) / (drops[1] - drops[0])
    start = first - round((middle / drops[0] - curvature * drops[0]) ** 2 / (4 * curvature))
    for end in (first + last, first + last + 1) if start <= first else ():
        yield phases.root(start, 1, end, 0)


def _inverse_roots(values: Floats, first: int) -> Iterator[Phase]:
    if 0 < values[-1] < values[0] and (back := round((len(values) - 1) / ((values[0] / values[-1]) ** 2 - 1))):
        yield phases.inverse_sqrt(first, 1, first - back)


def _powers(values: Floats, first: int) -> Iterator[Phase]:
    last = first + len(values) - 1
    middle = (first + last) // 2
    share = (values[0] - values[middle - first]) / (values[0] - values[-1])
    for end in (last, last + 1):
        # The larger the power, the more of the fall is over by the middle.
        low, high = 0.01, 64.0
        for _ in range(60):
            power = (low + high) / 2
            half, whole = (1 - ((end - tick) / (end - first)) ** power for tick in (middle, last))
            low, high = (power, high) if half < share * whole else (low, power)
        yield phases.polynomial(first, 1, end, 0, round(low, 6))
