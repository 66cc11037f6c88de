"""Finds a curve's highest value among the positions that optimizer steps really land on."""

from __future__ import annotations

import math
from collections.abc import Iterator

from lrshim.schedule.clock import Clock
from lrshim.schedule.curve import Curve


def highest(curve: Curve, clock: Clock, first: float, last: float) -> float:
    """Return the curve's highest value over the optimizer steps from position `first` through position `last`."""
    turns = {math.floor(clock.steps_between(first, position)) for position in _turning_points(curve, first, last)}
    positions = (clock.advance(first, turn + near) for turn in turns for near in (-1, 0, 1) if turn + near >= 0)
    return float(max(curve.at(position) for position in positions if position == first or position <= last))


def _turning_points(curve: Curve, first: float, last: float) -> Iterator[float]:
    yield first
    for start, stop, phase in curve.stretches(first):
        if start > last:
            return
        yield start
        if (end := min(stop, last)) < math.inf:
            yield end
        yield from phase.turns(start, end)
