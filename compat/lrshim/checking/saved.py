"""Finds what is wrong with a checkpoint by itself: its saved learning rates and its scheduler's position."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from lrshim.checking.report import Report
from lrshim.errors import Problem
from lrshim.export.target_counter import release_for
from lrshim.reading.saved_lrs import Reading
from lrshim.run.progress import Progress
from lrshim.run.saved_run import SavedRun
from lrshim.schedule.state import State
from lrshim.scheduler import Setup

_REWRITE = "`lrshim convert CHECKPOINT --to FRAMEWORK --into CHECKPOINT --no-optimizer -o OUT`"


def rates(read: Reading, state: State) -> Iterator[Problem]:
    if read.mismatch and not read.setup:
        cause = f"The checkpoint carries the curve of {state.scheduler}, and the run has not been following it."
        yield Problem("carry-lost", cause, "Resume with lrshim's drop-in or callback. A stock scheduler ignores it.")
    if read.scheduler_mismatch:
        fix = (
            "The settings are not those that the run used. Restore them, or name the real ones with "
            "--scheduler and --set."
        )
        yield Problem("saved-rate", read.scheduler_mismatch + ".", fix)
    elif read.optimizer_mismatch:
        cause = f"{read.optimizer_mismatch}. The first step after a resume can use the optimizer's."
        yield Problem("group-rate", cause, f"If the curve is right, {_REWRITE} rewrites the groups.")
    if read.setup:
        yield from read.setup.scheduler.launcher.faults(
            replace(read.setup, release=release_for(state, read.setup.scheduler))
        )


def carried_by_items(saved: SavedRun) -> Iterator[Problem]:
    """Report a carried curve in a distributed checkpoint, which loads only the keys that a scheduler already has."""
    if any(place.path.is_dir() and not place.item for place in saved.scheduler.state_at):
        cause = "The checkpoint carries a curve, which torch.distributed.checkpoint does not load into a new scheduler."
        fix = "Call lrshim.resume(scheduler, this folder) after the load. If the script does, give --ignore carry-lost."
        yield Problem("carry-lost", cause, fix)


def position(state: State, setup: Setup, progress: Progress, report: Report) -> None:
    iteration = progress.iteration
    if iteration is None:
        return
    own, loops, unit = state.step, iteration, "updates"
    if state.clock.unit == "sample":
        own, unit = round(state.position), "samples"
        loops = round(state.clock.advance(0, iteration)) if progress.samples is None else progress.samples
    if own > loops:
        cause = f"The scheduler has counted {own} {unit}, and the run only {loops}."
        fix = (
            "Step it once per optimizer step and load it once. Convert an earlier checkpoint, or set its counter back."
        )
        if unit == "updates" and loops and own % loops == 0:
            cause = (
                f"The scheduler has taken {own} scheduler steps in the run's {loops} optimizer steps: {own // loops} "
                "scheduler steps per optimizer step."
            )
            cause += (
                " A wrapper may step it once for each process." if setup.scheduler.formula.stepped_per_process else ""
            )
            fix = f"Step it once per optimizer step, or multiply its lengths by {own // loops}. Then re-plan the rest."
        elif own == 2 * loops:
            cause += " That is twice as many: a load has added the saved position to the current one."
        report.findings.append(Problem("position-ahead", cause, fix))
    elif lag := iteration - state.step:
        cause = f"The scheduler is {lag} optimizer steps behind the run's {iteration}"
        if progress.skips_explain(state.step):
            report.notes.append(
                f"{cause}, as after optimizer steps skipped for overflow. The scheduler's position is the right one."
            )
        else:
            fix = (
                "The scheduler was probably restarted by an earlier resume. Convert the checkpoint from before that, "
                "with --into."
            )
            report.findings.append(Problem("position-behind", f"{cause}, more than skipped steps explain.", fix))
