"""Whether a checkpoint has all of its optimizer's state, of the same step as the rest."""

from __future__ import annotations

from lrshim.checking.report import Report
from lrshim.errors import CheckpointError, DamagedFileError
from lrshim.optimizer.adam import Adam
from lrshim.optimizer.kinds import ADAMS, IncompleteError
from lrshim.run import counters
from lrshim.run.given import Given
from lrshim.run.launch_record import RESTARTED
from lrshim.run.snapshot import Snapshot
from lrshim.run.store import Store, store_of
from lrshim.scheduler.launcher import Finding

MISSING, INCOMPLETE = "optimizer-missing", "optimizer-incomplete"


def examine(snapshot: Snapshot, report: Report, given: Given) -> None:
    store = store_of(snapshot)
    if not (store and report.state and report.state.step):
        return
    if store.kind not in ADAMS:
        return _step(store, snapshot.progress.optimizer_steps, False, report, given)
    try:
        adam = store.examined()
    except (IncompleteError, DamagedFileError) as error:
        cause, _, fix = str(error).rpartition(". ")
        return report.findings.append(Finding(INCOMPLETE, cause + ".", fix))
    except CheckpointError as error:
        return report.doubts.append(f"Adam's moments were not examined. {error}")
    if not (any(parameter.first for parameter in adam.parameters) if adam else store.has_moments):
        return _missing(store, report, given)
    if adam:
        _idle(store, adam, report, given)
        _step(store, adam.step, bool(adam.loss_scale), report, given)
    return None


def _missing(store: Store, report: Report, given: Given) -> None:
    cause, record = "The optimizer has no moments, so Adam starts over.", store.checkpoint.record
    if MISSING in given.ignore or (record and record.optimizer_state == RESTARTED):
        report.notes.append(cause)
    else:
        fix = f"Convert the run from a checkpoint that has them. To go on without them, give --ignore {MISSING}."
        report.findings.append(Finding(MISSING, cause, fix))


def _idle(store: Store, adam: Adam, report: Report, given: Given) -> None:
    idle = [p.name or f"number {index}" for index, p in enumerate(adam.parameters) if not p.first]
    if not idle:
        return
    cause = f"Adam has no moments for {len(idle)} of its parameters, from {idle[0]}."
    # A script may hand Adam its frozen parameters too.
    # So does a conversion, with the members that had no moments in its source.
    if INCOMPLETE in given.ignore or not store.checkpoint.own_loop or store.checkpoint.record:
        report.notes.append(cause)
    else:
        fix = f"Use another copy of the checkpoint. If those never get a gradient, give --ignore {INCOMPLETE}."
        report.findings.append(Finding(INCOMPLETE, cause, fix))


def _step(store: Store, step: int | None, is_scaled: bool, report: Report, given: Given) -> None:
    """Counters that were saved in one file cannot be of two saves, so the run goes on as it was."""
    slot = store.checkpoint.slot
    is_in_one_file = {place.path for place in store.holders} <= {place.path for place in slot.state_at}
    if step and report.state and not is_in_one_file:
        finding = counters.disagreement(store, step, report.state.step, is_scaled, given)
        report.findings += [finding] if finding else []
