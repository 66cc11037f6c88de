"""Checks whether the learning rates that a run logged are on its curve."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from lrshim.checking.report import Report
from lrshim.errors import MissingFactError, Problem
from lrshim.logs.match import by_updates, in_any_order, match
from lrshim.logs.points import Log, Points
from lrshim.reading.saved_lrs import Reading
from lrshim.run.progress import Progress, likely_skips
from lrshim.schedule.curve import Curve, Floats
from lrshim.schedule.state import State


def compare_with(read: Reading, progress: Progress, log: Log, report: Report) -> None:
    state, iteration = read.state, progress.iteration
    # A carried curve numbers steps as its source did, which the new loop may not.
    shift = state.step - iteration if iteration is not None and not read.setup else 0
    behind = None if iteration is None else max(0, iteration + shift - state.step)

    def most_lag(point: Points) -> int:
        step = int(point.steps[0])
        may_skip = behind is None or (step > (iteration or 0) and (behind or progress.loss_scaling))
        unseen = likely_skips(step) if may_skip and not log.counts_skips else 0
        # Some loops log the learning rate that a step used instead of the next one's.
        return max(behind or 0, int(point.skipped[0]), unseen) + math.isnan(point.samples[0])

    def rates(curve: Curve, points: Points, lags: Floats) -> Floats:
        ticks = _positions(state, points, shift, lags)
        return np.where(np.isnan(ticks), math.nan, in_any_order(curve.over, np.nan_to_num(ticks)))

    # A log has one group's learning rate, and does not say which.
    curves = dict.fromkeys(group.rate for group in state.groups)
    tries = (match(log, by_updates(log, state), partial(rates, curve), most_lag) for curve in curves)
    best = max(tries, key=lambda found: (found.miss is None, found.compared))
    if best.miss:
        cause = "At step {} the log has the learning rate {!r}, where the curve has {:.6g}.".format(*best.miss)
        fix = (
            "If a restart changed the schedule on purpose, check only the log since then. Otherwise compare each "
            "restart's settings, and see that the log is this run's and counts optimizer steps."
        )
        report.findings.append(Problem("log-mismatch", cause, fix))
    elif not best.compared:
        raise MissingFactError(
            "Every logged step lies where the curve is not known. Give --config or --set for the warm-up.",
            "settings",
        )
    else:
        lag = f", with the scheduler up to {best.lag} behind the log's step" if best.lag else ""
        others = f" The other {best.unknown} lie where it is not known." if best.unknown else ""
        report.notes.append(f"{best.compared} logged learning rates are on the curve{lag}.{others}")


def _positions(state: State, points: Points, shift: int, lags: Floats) -> Floats:
    """Return the scheduler's position at each logged point, or NaN where the curve is not known."""
    clock, updates = state.clock, np.maximum(0, points.steps + shift - lags)
    past = in_any_order(partial(clock.advance_all, 0), updates)
    future = in_any_order(partial(clock.advance_all, state.position), updates - state.step)
    ticks = np.where(updates >= state.step, future, np.where(updates >= state.first_known, past, math.nan))
    if clock.unit == "sample":
        stops, sizes = zip(*clock.ramp, (math.inf, clock.size), strict=True)
        batches = np.array(sizes)[np.searchsorted(stops[:-1], points.samples, side="right")]
        counted = np.maximum(0, points.samples - lags * batches)
        ticks = np.where(np.isnan(counted), ticks, np.where(counted >= state.known_from, counted, math.nan))
    return ticks if state.known_until is None else np.where(ticks <= state.known_until, ticks, math.nan)
