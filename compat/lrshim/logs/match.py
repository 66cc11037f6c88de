"""Compares a curve with the learning rates that a run logged."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from lrshim.logs.points import Log, Points
from lrshim.schedule.curve import Curve, Floats
from lrshim.schedule.state import State

_MOST_NEW_LAG, _FIRST_WINDOW = 2000, 64


class Miss(NamedTuple):
    """The first logged learning rate that does not fit the curve."""

    step: int
    logged: float
    expected: float


class Match(NamedTuple):
    compared: int
    #: The number of logged points that lie where the curve is not known.
    unknown: int
    #: How many optimizer steps the scheduler was behind the log's step, at the last point that fit.
    lag: int
    miss: Miss | None = None


def match(
    log: Log, blocks: Iterable[Points], rates: Callable[[Points, Floats], Floats], most_lag: Callable[[Points], int]
) -> Match:
    """Compare the logged learning rates with a curve, up to the first that does not fit.

    A skipped optimizer step leaves the scheduler lagging behind the log's step for good. So each point is fitted at the
    smallest lag that is not below the previous point's, up to `most_lag(point)`.

    `rates(points, lags)` returns the curve's values for several points at one lag, or for one point at several lags,
    with NaN where the curve is not known.
    """
    compared, unknown, lag, window = 0, 0, 0, _FIRST_WINDOW
    for block in blocks:
        slack, done = log.slack(block.rates), 0
        while done < len(slack):
            ahead = block.part(slice(done, done + window))
            expected = rates(ahead, np.array([float(lag)]))
            misses = np.abs(expected - ahead.rates) > slack[done : done + window]
            fitting = int(misses.argmax()) if misses.any() else len(misses)
            blind = int(np.isnan(expected[:fitting]).sum())
            compared, unknown, done = compared + fitting - blind, unknown + blind, done + fitting
            window = min(2 * window, 1 << 16)
            if fitting == len(misses):
                continue
            point = block.part(slice(done, done + 1))
            later = np.arange(lag + 1.0, min(most_lag(point), lag + _MOST_NEW_LAG) + 1)
            fits = later[np.abs(rates(point, later) - point.rates) <= slack[done]] if len(later) else later
            if not len(fits):
                miss = Miss(int(point.steps[0]), float(point.rates[0]), float(expected[fitting]))
                return Match(compared, unknown, lag, miss)
            compared, done, lag, window = compared + 1, done + 1, int(fits[0]), _FIRST_WINDOW
    return Match(compared, unknown, lag)


def in_any_order(values_at: Callable[[Floats], Floats], places: Floats) -> Floats:
    """Return `values_at(places)` for unsorted `places`, where `values_at` takes only ascending arrays."""
    order = places.argsort(kind="stable")
    values = np.empty_like(places)
    values[order] = values_at(places[order])
    return values


def by_updates(log: Log, state: State) -> Iterator[Points]:
    """Return the log's blocks with their steps in optimizer steps, even if the log counts samples."""
    batch_size = state.known_batch_size() if log.counts_samples else 1
    return (block._replace(steps=block.steps // batch_size) for block in log.blocks())


def behind(curve: Curve, offset: int = 0, ticks: float = 1) -> Callable[[Points, Floats], Floats]:
    """Return the `rates` function for `match`, for a curve at position `ticks * (logged step - lag - offset)`."""
    return lambda points, lags: in_any_order(curve.over, ticks * np.maximum(0, points.steps - lags - offset))
