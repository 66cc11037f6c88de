"""Whether a checkpoint has all of Adam's state."""

from __future__ import annotations

from collections.abc import Collection

from lrshim.check.report import Report
from lrshim.errors import CheckpointError
from lrshim.optimizer.kinds import ADAMS, IncompleteError
from lrshim.run.launcher import Finding
from lrshim.run.snapshot import Snapshot
from lrshim.run.store import store_of

MISSING, INCOMPLETE = "optimizer-missing", "optimizer-incomplete"


def examine(snapshot: Snapshot, report: Report, ignored: Collection[str]) -> None:
    store = store_of(snapshot)
    if not (store and store.kind in ADAMS and report.state and report.state.step):
        return
    try:
        adam = store.examined()
    except IncompleteError as error:
        cause, _, fix = str(error).rpartition(". ")
        report.findings.append(Finding(INCOMPLETE, cause + ".", fix))
        return
    except CheckpointError as error:
        report.notes.append(f"Adam's moments were not examined. {str(error).rpartition('. ')[0]}.")
        return
    idle = [p.name or f"number {index}" for index, p in enumerate(adam.parameters) if not p.first] if adam else []
    if not (adam and idle):
        return
    if adam.step:
        code, cause = INCOMPLETE, f"Adam has no moments for {len(idle)} of its parameters, from {idle[0]}."
        fix = f"Use another copy of the checkpoint. If those never get a gradient, give --ignore {code}."
    else:
        code, cause = MISSING, "The optimizer has no moments, so Adam starts over."
        fix = f"Convert the run with --optimizer. To go on without them, give --ignore {code}."
    # A script may hand Adam its frozen parameters too, and a conversion without --optimizer means Adam to start over.
    is_meant = not snapshot.own_loop if adam.step else "exported" in snapshot.slot.stamp.get("facts", {})
    if is_meant or code in ignored:
        report.notes.append(cause)
    else:
        report.findings.append(Finding(code, cause, fix))
