"""Whether a launch keeps the settings outside the schedule: the batch, the processes, clipping, precision and data."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from lrshim.checking.report import Report
from lrshim.errors import MissingFactError, missing
from lrshim.run.facts import Facts, known
from lrshim.run.training import BATCH_CHANGED, CHANGE, SAVED
from lrshim.scheduler.launcher import Finding

#: A launch cannot mean to fail, or to have a setting ignored.
_NEVER_MEANT = ("load-fails", "setting-ignored")
_PROCESSES = "the processes of the next launch, on all nodes"


def examine(found: Facts, saved: Mapping[str, Any], ignored: Collection[str], report: Report) -> None:
    """`found` has the launch's facts, and `saved` the checkpoint's."""
    for name, fact in found.items():
        if not name.startswith(CHANGE):
            continue
        if not fact.is_known:
            report.questions.append(_question(fact.value))
        elif _counts(fact.value, ignored, report):
            report.findings.append(fact.value)
            report.loads = report.loads and fact.value.code != "load-fails"
    _processes(found, saved, report)


def _counts(finding: Finding, ignored: Collection[str], report: Report) -> bool:
    # A scheduler that counts samples has already found the other batch.
    counts_samples = report.state and report.state.clock.unit == "sample"
    is_reported = counts_samples and any(other.code in ("equality-check", "curve-changes") for other in report.findings)
    if finding.code == BATCH_CHANGED and is_reported:
        return False
    return finding.code in _NEVER_MEANT or finding.code not in ignored


def _question(error: MissingFactError) -> MissingFactError:
    fact = "env" if error.variables else error.fact or "config"
    return MissingFactError(f"{str(error).rstrip('.')}.", fact, error.variables)


def _processes(found: Facts, saved: Mapping[str, Any], report: Report) -> None:
    launch = known(found)
    ranks, ticks = launch.get("ranks"), saved.get(f"{SAVED}processes")
    if ranks and ticks and ranks != ticks:
        cause = (
            f"The scheduler is stepped once for each process, and its lengths are for {ticks}. On the launch's {ranks} "
            "it would go along its curve at another speed."
        )
        fix = f"Launch {ticks} processes, or convert the run with --to-processes {ranks}."
        report.findings.append(Finding("processes-changed", cause, fix))
    elif "assumes_ranks" in launch:
        cause = "The launch does not say how many processes it starts, and its global batch depends on that"
        report.questions.append(missing("to_processes", cause, _PROCESSES))
    elif ranks is None and (needed := ticks or saved.get("needs_ranks")):
        cause = f"The launch does not say how many processes it starts, and the run goes on only on {needed}"
        report.questions.append(missing("to_processes", cause, _PROCESSES))
