"""Checks whether a checkpoint has all of its optimizer's state, from the same step as its other counters."""

from __future__ import annotations

from lrshim.checking.report import Report
from lrshim.checkpoint import counters
from lrshim.checkpoint.reader import CheckpointReader
from lrshim.errors import CheckpointError, DamagedFileError, Problem
from lrshim.optimizer.incomplete import IncompleteError
from lrshim.optimizer.recognition import DECLARED
from lrshim.optimizer.state import OptimizerState
from lrshim.run.launch_record import RESTARTED
from lrshim.run.overrides import Overrides
from lrshim.schedule.state import State

MISSING, INCOMPLETE = "optimizer-missing", "optimizer-incomplete"


def examine(checkpoint: CheckpointReader, report: Report, overrides: Overrides) -> None:
    files = checkpoint.optimizer_files
    if not (files and report.state and report.state.step):
        return
    if files.kind not in DECLARED:
        report.doubts.append(f"The optimizer is {files.kind}, so lrshim could not check that its state is all there.")
        report.findings += _step(checkpoint, checkpoint.saved.progress.optimizer_steps, False, report.state, overrides)
        return
    optimizer = None
    try:
        if files.is_quick_to_read:
            optimizer = checkpoint.optimizer
        else:
            files.require_complete()
    except (IncompleteError, DamagedFileError) as error:
        report.findings.append(error.problem._replace(code=INCOMPLETE))
        return
    except CheckpointError as error:
        report.doubts.append(f"The optimizer's state was not examined. {error}")
        return
    if optimizer and not optimizer.keeps_state:
        return
    if not (any(parameter.has_state for parameter in optimizer.parameters) if optimizer else files.has_moments):
        _report_no_moments(checkpoint, report, overrides)
    elif optimizer:
        _report_idle_parameters(checkpoint, optimizer, report, overrides)
        report.findings += _step(checkpoint, optimizer.step, bool(optimizer.loss_scale), report.state, overrides)


def _report_no_moments(checkpoint: CheckpointReader, report: Report, overrides: Overrides) -> None:
    cause, record = "The optimizer has no moments, so it starts over.", checkpoint.record
    if MISSING in overrides.ignore or (record and record.optimizer_state == RESTARTED):
        report.notes.append(cause)
    else:
        fix = f"Convert the run from a checkpoint that has them. To go on without them, give --ignore {MISSING}."
        report.findings.append(Problem(MISSING, cause, fix))


def _report_idle_parameters(
    checkpoint: CheckpointReader, optimizer: OptimizerState, report: Report, overrides: Overrides
) -> None:
    idle = [p.name or f"number {index}" for index, p in enumerate(optimizer.parameters) if not p.has_state]
    if not idle:
        return
    cause = f"The optimizer has no moments for {len(idle)} of its parameters, from {idle[0]}."
    # A script may hand Adam its frozen parameters too, and a conversion keeps the members that had no moments.
    if INCOMPLETE in overrides.ignore or not checkpoint.saved.has_stock_loop or checkpoint.record:
        report.notes.append(cause)
    else:
        fix = f"Use another copy of the checkpoint. If those never get a gradient, give --ignore {INCOMPLETE}."
        report.findings.append(Problem(INCOMPLETE, cause, fix))


def _step(
    checkpoint: CheckpointReader, step: int | None, is_scaled: bool, state: State, overrides: Overrides
) -> list[Problem]:
    """Counters that were saved in one file cannot be a mix of two saves, so they are not compared."""
    assert checkpoint.optimizer_files
    scheduler_files = {place.path for place in checkpoint.saved.scheduler.state_at}
    if not step or {place.path for place in checkpoint.optimizer_files.places} <= scheduler_files:
        return []
    problem = counters.disagreement(checkpoint, step, state.step, is_scaled, overrides)
    return [problem] if problem else []
