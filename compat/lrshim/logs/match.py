"""Compares a curve with the rates that a run logged."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from lrshim.schedule.values import EXACT


class Point(NamedTuple):
    step: int
    rate: float
    samples: int | None = None
    #: Updates skipped since the point before, where the log says.
    skipped: int | None = None


@dataclass(frozen=True)
class Log:
    points: tuple[Point, ...]
    #: The most significant digits that any rate is printed with.
    digits: int
    #: The most decimal places that any rate is printed to.
    decimals: int

    @cached_property
    def peak(self) -> float:
        return max(point.rate for point in self.points)

    @cached_property
    def _single_precision(self) -> bool:
        # TensorBoard stores float32.
        return all(
            math.isclose(struct.unpack("f", struct.pack("f", p.rate))[0], p.rate, rel_tol=1e-14) for p in self.points
        )

    def slack(self, rate: float) -> float:
        """How far a logged rate may be from the true one."""
        # Round rates have few digits without having been rounded, and no logger keeps fewer than four.
        digits = max(self.digits, 4)
        printed = 0.51 * 10.0 ** (math.floor(math.log10(rate)) - digits + 1) if rate > 0 and digits < 15 else 0.0
        stored = 1.2e-7 * rate if self._single_precision or 6 < digits < 11 else 0.0
        place = 10.0**-self.decimals
        rounded = 0.51 * place if digits < 15 and place <= 1e-3 * self.peak else 0.0
        return max(printed, rounded) + stored + EXACT * self.peak


class Match(NamedTuple):
    compared: int
    #: How many updates the scheduler was behind the log's step, at the last point that fit.
    lag: int = 0
    miss: Point | None = None
    expected: float = 0.0


def match(log: Log, rate: Callable[[Point, int], float | None], most_lag: Callable[[Point], int]) -> Match:
    """Fit each point at the least lag that is not below the last, since a skipped update is never made up.

    `rate` is the curve's value for a point at a lag, or None where the curve is not known.
    """
    compared, lag = 0, 0
    for point in log.points:
        expected = rate(point, lag)
        if expected is None:
            continue
        slack = log.slack(point.rate)
        tried = ((later, rate(point, later)) for later in range(lag, max(lag, min(most_lag(point), lag + 2000)) + 1))
        found = next((later for later, value in tried if value is not None and abs(value - point.rate) <= slack), None)
        if found is None:
            return Match(compared, lag, point, expected)
        compared, lag = compared + 1, found
    return Match(compared, lag)
