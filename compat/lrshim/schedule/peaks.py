"""The highest value of a curve at the ticks that updates really land on."""

from __future__ import annotations

import math
from collections.abc import Iterator

from lrshim.schedule.clock import Clock
from lrshim.schedule.curve import Curve


def highest(curve: Curve, clock: Clock, first: float, last: float) -> float:
    """Over the updates from one tick through another."""
    turns = {math.floor(clock.updates_between(first, tick)) for tick in _turning_points(curve, first, last)}
    ticks = (clock.advance(first, turn + near) for turn in turns for near in (-1, 0, 1) if turn + near >= 0)
    return float(max(curve.at(tick) for tick in ticks if tick == first or tick <= last))


def _turning_points(curve: Curve, first: float, last: float) -> Iterator[float]:
    yield first
    for start, stop, phase in curve.stretches(first):
        if start > last:
            return
        yield start
        if (end := min(stop, last)) < math.inf:
            yield end
        yield from phase.turns(start, end)
