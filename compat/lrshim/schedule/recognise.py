"""Turns one value per scheduler step into a curve: a few formulas if they give every value, and otherwise a table."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from lrshim.schedule import fitting, phases
from lrshim.schedule.curve import Curve, Floats, Phase
from lrshim.schedule.table import Table
from lrshim.schedule.values import EXACT

#: A table is used instead past this many phases, non-constant phases or very short phases. The last limit is on the
#: kinks that are tried as the end of one phase.
_MOST_LEVELS, _MOST_MOVING, _MOST_SHORT, _MOST_BENDS = 64, 12, 3, 12


def curve_of(values: Floats, first: int) -> Curve:
    """Return a curve that reproduces `values`, whose first item is at position `first`."""
    with np.errstate(all="ignore"):
        found = _PhaseFitter(values, first).fit_curve()
    found = found or Curve.of(Phase(0.0, 1.0, "table", origin=first, table=Table(values.tobytes())))
    # Hold the first value before `first`: a fitted formula says nothing there, and may have a pole.
    return Curve.of(phases.constant(float(values[0]))).then(first, found)


def is_table(curve: Curve) -> bool:
    return any(phase.table for phase in curve.phases)


class _PhaseFitter:
    """Splits a series of values into phases, greedily taking the longest phase that fits."""

    def __init__(self, values: Floats, first: int) -> None:
        self.values, self.first = values, first
        # Use half of the tolerance, so that an export has the other half.
        self.slack = EXACT / 2 * float(values.max())

    def fit_curve(self) -> Curve | None:
        """Return a curve of formulas that gives every value, or None if that takes too many phases."""
        found: list[Phase] = []
        start, short, count = 0, 0, len(self.values)
        while start < count:
            begin = start
            stop, phase = self._longest_phase(start)
            if found:
                # Neighbouring phases often share the point where they meet. Start the later phase there if it can.
                shared_stop, shared_phase = self._longest_phase(start - 1)
                if shared_stop >= stop and shared_stop > start + 1:
                    begin, stop, phase = start - 1, shared_stop, shared_phase
                    found[-1] = found[-1].before(self.first + begin)
            found.append(phase.before(self.first + stop))
            if stop - begin < 3 or (phase.scale and stop - begin < count // 2000):
                short += 1
            if short > _MOST_SHORT or len(found) > _MOST_LEVELS or sum(bool(p.scale) for p in found) > _MOST_MOVING:
                return None
            start = stop
        return Curve.of(*found)

    def _fits(self, phase: Phase, start: int, stop: int) -> bool:
        evaluate = phase.evaluator(np)
        for stride in ((stop - start) // 16 + 1, 1):
            positions = np.arange(start, stop, stride)
            if not (np.abs(evaluate(positions + float(self.first)) - self.values[positions]) <= self.slack).all():
                return False
        return True

    def _longest_phase(self, start: int) -> tuple[int, Phase]:
        """Return the longest phase that fits the values from index `start`, as (stop index, phase)."""
        best = self._longest_line(start)
        for stop in self._candidate_ends(best[0]):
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

    def _longest_line(self, start: int) -> tuple[int, Phase]:
        """Return the index at which the longest constant or line from index `start` stops, and that phase."""
        rest = self.values[start:]
        level = int(np.argmax(np.append(rest != rest[0], True)))
        if level > 1:
            return start + level, phases.constant(float(rest[0]))
        low, high = start + 1, len(self.values)
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if self._fits(self._line(start, middle), start, middle) else (low, middle - 1)
        return low, self._line(start, low)

    def _candidate_ends(self, after: int) -> Iterator[int]:
        """Return the indexes at which a smooth phase may end, furthest first: kinks, and starts of constant runs."""
        rest, ends = self.values[after:], {len(self.values)}
        if len(rest) > 3:
            kinks = np.abs(np.diff(rest, 3))
            sharp = np.flatnonzero(kinks > max(self.slack / 100, 30 * float(np.median(kinks))))
            ends |= {after + int(index) + near for index in sharp[:_MOST_BENDS] for near in (1, 2, 3)}
            is_level = np.diff(rest) == 0
            ends |= {after + int(index) + 2 for index in np.flatnonzero(is_level[1:] & ~is_level[:-1])[-3:]}
        return iter(sorted((end for end in ends if end > after), reverse=True))


def scaled_copy(curve: Curve, values: Floats, others: Floats) -> Curve | None:
    """Return `curve`, which gives `values`, scaled to give `others`; None if `others` is no multiple of `values`."""
    factor = float(others.max() / values.max()) if values.max() else math.nan
    return curve.scaled(factor) if np.abs(values * factor - others).max() <= EXACT / 10 * others.max() else None
