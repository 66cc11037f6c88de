"""What is wrong with a checkpoint by itself: its saved rates, its position and the rest of its curve."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from lrshim.check.report import Report
from lrshim.errors import LrshimError
from lrshim.export.target import release_for
from lrshim.reading.saved_rates import Reading
from lrshim.run.launcher import Finding
from lrshim.run.progress import Progress
from lrshim.schedule import compare
from lrshim.schedule.state import State

_REWRITE = "`lrshim convert CHECKPOINT --to FRAMEWORK --into CHECKPOINT -o OUT`"


def rates(read: Reading, state: State) -> Iterator[Finding]:
    if read.scheduler_mismatch:
        fix = (
            "The settings are not those that the run used. Restore them, or name the real ones with "
            "--scheduler and --set."
        )
        yield Finding("saved-rate", read.scheduler_mismatch + ".", fix)
    elif read.optimizer_mismatch:
        cause = f"{read.optimizer_mismatch}. The first update after a resume can use the optimizer's."
        yield Finding("group-rate", cause, f"If the curve is right, {_REWRITE} rewrites the groups.")
    if read.setup:
        yield from read.setup.scheduler.launcher.faults(
            replace(read.setup, release=release_for(state, read.setup.scheduler))
        )


def position(state: State, progress: Progress, report: Report) -> None:
    iteration = progress.iteration
    if iteration is None:
        return
    own, loops, unit = state.step, iteration, "updates"
    if state.clock.unit == "sample":
        own, unit = round(state.position), "samples"
        loops = round(state.clock.advance(0, iteration)) if progress.samples is None else progress.samples
    if own > loops:
        twice = (
            " That is twice as many: a load has added the saved position to the current one."
            if own == 2 * loops
            else ""
        )
        cause = f"The scheduler has counted {own} {unit}, and the run only {loops}.{twice}"
        fix = "Step it once an update and load it once. Convert an earlier checkpoint, or set its counter back."
        report.findings.append(Finding("position-ahead", cause, fix))
    elif lag := iteration - state.step:
        cause = f"The scheduler is {lag} updates behind the run's {iteration}"
        if progress.skips_explain(state.step):
            report.notes.append(
                f"{cause}, as after updates skipped for overflow. The scheduler's position is the right one."
            )
        else:
            fix = (
                "It was probably restarted by an earlier resume. Convert the checkpoint from before that, with --into."
            )
            report.findings.append(Finding("position-behind", f"{cause}, more than skipped updates explain.", fix))


def shape(state: State, read: Reading) -> Iterator[Finding]:
    if state.end is None:
        return
    end, until, size = state.update_at(state.end), state.until, state.clock.size
    replan = "Re-plan the rest with `lrshim convert --end`."
    resting = not any(group.rate.moves_after(state.end + size) for group in state.groups)
    at_zero = not any(group.rate.at(state.end + size) for group in state.groups)
    several = state.clock.unit == "step" and size > 1
    early = end <= (0.9 if at_zero else 0.6) * until if until else several and state.step >= end
    if early and resting and any(group.rate.at(state.end + size) < group.rate.peak for group in state.groups):
        of_run = f", at {end / until:.0%} of the run's {until}" if until else ""
        why = (
            f" The scheduler ticks {size} times an update, so its lengths needed multiplying by {size}."
            if several
            else ""
        )
        cause = (
            f"The curve ends at update {math.ceil(end)}{of_run}, and the rate stays at "
            f"{state.lr(max(state.step, math.ceil(end) + 1)):g}.{why}"
        )
        yield Finding("ends-early", cause, replan)
    stop = max(until or 0, state.step + (until is None or until < state.step))
    climb = compare.climb(state)
    if stop > end + 1 and not resting and climb is not None and (climb < stop or state.step > end):
        yield Finding(
            "climbs",
            f"The curve ends at update {math.ceil(end)} and climbs again, as at update {climb}.",
            replan,
        )
    if read.setup and not read.by_epochs and stop > state.step:
        try:
            lowest = min(read.setup.state(stock=True).at(stop - 1).next_rates)
        except LrshimError:
            return
        if lowest < 0:
            cause = f"The stock scheduler goes negative past its end, to {lowest:g} at update {stop - 1}."
            yield Finding(
                "negative",
                cause,
                f"Import it from lrshim.{state.framework}, which holds the last level. {replan}",
            )
