"""Whether the rates that a run logged are on its curve."""

from __future__ import annotations

from functools import partial

from lrshim.check.report import Report
from lrshim.errors import MissingFactError
from lrshim.logs.match import Log, Point, match
from lrshim.reading.saved_rates import Reading
from lrshim.run.launcher import Finding
from lrshim.run.progress import Progress, likely_skips
from lrshim.schedule.curve import Curve


def compare_with(read: Reading, progress: Progress, log: Log, report: Report) -> None:
    state, iteration = read.state, progress.iteration
    # A carried curve numbers updates as its source did, which the new loop may not.
    shift = state.step - iteration if iteration is not None and not read.setup else 0
    behind = None if iteration is None else max(0, iteration + shift - state.step)
    reported, total = {}, 0
    for point in log.points:
        total = reported[point.step] = total + (point.skipped or 0)
    counts_skips = any(point.skipped is not None for point in log.points)

    def most_lag(point: Point) -> int:
        may_skip = behind is None or (point.step > (iteration or 0) and (behind or progress.loss_scaling))
        unseen = likely_skips(point.step) if may_skip and not counts_skips else 0
        # Some loops log the rate that a step used instead of the next one's.
        return max(behind or 0, reported[point.step], unseen) + (point.samples is None)

    def tick(point: Point, lag: int) -> float | None:
        if point.samples is not None and state.clock.unit == "sample":
            at = max(0, point.samples - lag * state.clock.legs(point.samples)[0].size)
            return at if at >= state.known_from else None
        update = max(0, point.step + shift - lag)
        return state.tick_at(update) if update >= state.first_known else None

    def rate(curve: Curve, point: Point, lag: int) -> float | None:
        at = tick(point, lag)
        return None if at is None else curve.at(at)

    # A log has one group's rate, and does not say which.
    tries = (match(log, partial(rate, curve), most_lag) for curve in dict.fromkeys(g.rate for g in state.groups))
    best = max(tries, key=lambda found: (found.miss is None, found.compared))
    if best.miss:
        cause = (
            f"At step {best.miss.step} the log has the rate {best.miss.rate!r}, where the curve has "
            f"{best.expected:.6g}."
        )
        fix = (
            "If a restart changed the schedule on purpose, check only the log since then. Otherwise compare each "
            "restart's settings, and see that the log is this run's and counts updates."
        )
        report.findings.append(Finding("log-mismatch", cause, fix))
    elif not best.compared:
        raise MissingFactError(
            "Every logged step lies where the curve is not known. Give --config or --set for the warm-up.",
            "settings",
        )
    else:
        lag = f", with the scheduler up to {best.lag} behind the log's step" if best.lag else ""
        note = f"{best.compared} logged rates are on the curve{lag}."
        if others := len(log.points) - best.compared:
            note += f" The other {others} lie where it is not known."
        report.notes.append(note)
