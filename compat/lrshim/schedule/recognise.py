"""Turns a value for each tick into a curve: a few known shapes if those give every value, and otherwise a table."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from lrshim.schedule import fitting, phases
from lrshim.schedule.curve import Curve, Floats, Phase
from lrshim.schedule.table import Table
from lrshim.schedule.values import EXACT

_MOST_LEVELS, _MOST_MOVING, _MOST_SHORT, _MOST_BENDS = 64, 12, 3, 12


def curve_of(values: Floats, first: int) -> Curve:
    """`values[0]` is at tick `first`."""
    with np.errstate(all="ignore"):
        found = _Samples(values, first).shapes()
    found = found or Curve.of(Phase(0.0, 1.0, "table", origin=first, table=Table(values.tobytes())))
    # A shape says nothing of the ticks before its values, and may have a pole there.
    return Curve.of(phases.constant(float(values[0]))).then(first, found)


def is_table(curve: Curve) -> bool:
    return any(phase.table for phase in curve.phases)


class _Samples:
    def __init__(self, values: Floats, first: int) -> None:
        self.values, self.first = values, first
        # Half of what is allowed, so that an export has the other half.
        self.slack = EXACT / 2 * float(values.max())

    def shapes(self) -> Curve | None:
        found: list[Phase] = []
        start, short, count = 0, 0, len(self.values)
        while start < count:
            # Neighbours share the tick where they meet, which the later one is then described from.
            shared = self._longest(start - 1) if found else None
            begin, (stop, phase) = start, self._longest(start)
            if shared and shared[0] >= stop and shared[0] > start + 1:
                begin, (stop, phase) = start - 1, shared
                found[-1] = found[-1].before(self.first + begin)
            found.append(phase.before(self.first + stop))
            short += stop - begin < 3 or (bool(phase.scale) and stop - begin < count // 2000)
            if short > _MOST_SHORT or len(found) > _MOST_LEVELS or sum(bool(p.scale) for p in found) > _MOST_MOVING:
                return None
            start = stop
        return Curve.of(*found)

    def _fits(self, phase: Phase, start: int, stop: int) -> bool:
        evaluate = phase.evaluator(np)
        for stride in ((stop - start) // 16 + 1, 1):
            ticks = np.arange(start, stop, stride)
            if not (np.abs(evaluate(ticks + float(self.first)) - self.values[ticks]) <= self.slack).all():
                return False
        return True

    def _longest(self, start: int) -> tuple[int, Phase]:
        best = self._straight(start)
        for stop in self._bends(best[0]):
            if stop - start < 5:
                break
            with suppress(ArithmeticError, ValueError, np.linalg.LinAlgError):
                for phase in fitting.guesses(self.values[start:stop], self.first + start):
                    if self._fits(phase, start, stop):
                        return stop, phase
        return best

    def _line(self, start: int, stop: int) -> Phase:
        ends = (float(self.values[start]), float(self.values[stop - 1]))
        if ends[0] == ends[1]:
            return phases.constant(ends[0])
        return phases.line(self.first + start, ends[0], self.first + stop - 1, ends[1])

    def _straight(self, start: int) -> tuple[int, Phase]:
        """The longest level stretch or line from there."""
        rest = self.values[start:]
        level = int(np.argmax(np.append(rest != rest[0], True)))
        if level > 1:
            return start + level, phases.constant(float(rest[0]))
        low, high = start + 1, len(self.values)
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if self._fits(self._line(start, middle), start, middle) else (low, middle - 1)
        return low, self._line(start, low)

    def _bends(self, after: int) -> Iterator[int]:
        """Where a smooth stretch may end, the furthest first: at a kink, or where a level stretch begins."""
        rest, ends = self.values[after:], {len(self.values)}
        if len(rest) > 3:
            kinks = np.abs(np.diff(rest, 3))
            sharp = np.flatnonzero(kinks > max(self.slack / 100, 30 * float(np.median(kinks))))
            ends |= {after + int(index) + near for index in sharp[:_MOST_BENDS] for near in (1, 2, 3)}
            is_level = np.diff(rest) == 0
            ends |= {after + int(index) + 2 for index in np.flatnonzero(is_level[1:] & ~is_level[:-1])[-3:]}
        return iter(sorted((end for end in ends if end > after), reverse=True))


def scaled_copy(curve: Curve, values: Floats, others: Floats) -> Curve | None:
    """The curve of `others`, if they are a multiple of the values that gave this one."""
    factor = float(others.max() / values.max()) if values.max() else math.nan
    return curve.scaled(factor) if np.abs(values * factor - others).max() <= EXACT / 10 * others.max() else None
