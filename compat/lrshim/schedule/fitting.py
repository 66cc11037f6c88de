"""Guesses the formula behind a series of consecutive values.

Each guess is fitted to only a few of the values, so the caller has to verify it.
"""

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
    """Yield candidate phases for `values`, whose first item is at position `first`."""
    picks = np.unique(np.linspace(0, len(values) - 1, 33).round().astype(int))
    for family in (_guess_cosines, _guess_exponentials, _guess_roots, _guess_inverse_roots, _guess_polynomials):
        with suppress(ArithmeticError, ValueError):
            fits = [
                _fit_offset_and_scale(shape, picks + float(first), values[picks]) for shape in family(values, first)
            ]
            yield from chain.from_iterable(zip(*filter(None, fits), strict=True))


def _fit_offset_and_scale(shape: Phase, positions: Floats, values: Floats) -> tuple[Phase, ...]:
    """Return `shape` with its best-fitting offset and scale: first rounded, as people choose them, then unrounded."""
    kernel = replace(shape, offset=0.0, scale=1.0).formula(np)(positions)
    if not np.isfinite(kernel).all():
        return ()
    (offset, scale), *_ = np.linalg.lstsq(np.stack([np.ones_like(kernel), kernel], 1), values, rcond=None)
    digits = 11 - math.floor(math.log10(values.max()))
    low, high = (round(float(value), digits) for value in (offset, offset + scale))
    return replace(shape, offset=low, scale=high - low), replace(shape, offset=float(offset), scale=float(scale))


def _spaced_differences(values: Floats) -> tuple[int, float, float, float]:
    """Return a stride, and the three differences between four values that are that stride apart."""
    stride = (len(values) - 1) // 3
    first, second, third = np.diff(values[: 3 * stride + 1 : stride]).tolist()
    return stride, first, second, third


def _guess_cosines(values: Floats, first: int) -> Iterator[Phase]:
    stride, a, b, c = _spaced_differences(values)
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


def _guess_exponentials(values: Floats, first: int) -> Iterator[Phase]:
    stride, a, _, c = _spaced_differences(values)
    if values[0] > 0 < values[-1]:
        yield phases.exponential(first, 1, float(values[-1] / values[0]), len(values) - 1)
    if a * c > 0:
        yield phases.exponential(first, 1, math.sqrt(c / a), stride)


def _guess_roots(values: Floats, first: int) -> Iterator[Phase]:
    """Yield 1-sqrt decays. In such a decay the position is a parabola in the value, with its vertex at the start."""
    last, middle = len(values) - 1, len(values) // 2
    drops = (values[0] - values[[middle, last]]).tolist()
    curvature = (last / drops[1] - middle / drops[0]) / (drops[1] - drops[0])
    start = first - round((middle / drops[0] - curvature * drops[0]) ** 2 / (4 * curvature))
    if start <= first:
        for end in (first + last, first + last + 1):
            yield phases.root(start, 1, end, 0)


def _guess_inverse_roots(values: Floats, first: int) -> Iterator[Phase]:
    if 0 < values[-1] < values[0] and (back := round((len(values) - 1) / ((values[0] / values[-1]) ** 2 - 1))):
        yield phases.inverse_sqrt(first, 1, first - back)


def _guess_polynomials(values: Floats, first: int) -> Iterator[Phase]:
    last = first + len(values) - 1
    middle = (first + last) // 2
    share = (values[0] - values[middle - first]) / (values[0] - values[-1])
    for end in (last, last + 1):
        # Bisect on the power: the larger it is, the more of the decay is over by the middle.
        low, high = 0.01, 64.0
        for _ in range(60):
            power = (low + high) / 2
            half, whole = (1 - ((end - position) / (end - first)) ** power for position in (middle, last))
            low, high = (power, high) if half < share * whole else (low, power)
        yield phases.polynomial(first, 1, end, 0, round(low, 6))
