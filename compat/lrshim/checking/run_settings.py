"""Checks whether a launch keeps the batch size, processes, clipping, precision and data order."""

from __future__ import annotations

from collections.abc import Collection

from lrshim.checking.report import Report
from lrshim.errors import MissingFactError, Problem, missing
from lrshim.launch.changes import BATCH_CHANGED
from lrshim.run.config import TrainingConfig

#: A launch cannot mean to fail, or to have a setting ignored.
_NEVER_MEANT = ("load-fails", "setting-ignored")
_PROCESSES = "the processes of the next launch, on all nodes"


def examine(launch: TrainingConfig, saved: TrainingConfig, ignored: Collection[str], report: Report) -> None:
    for change in launch.resume.changes.values():
        if change.question:
            report.questions.append(_question(change.question))
        elif change.value and _counts(change.value, ignored, report):
            report.findings.append(change.value)
            report.loads = report.loads and change.value.code != "load-fails"
    _processes(launch, saved, report)


def _counts(finding: Problem, ignored: Collection[str], report: Report) -> bool:
    # A scheduler that counts samples has already found the other batch.
    counts_samples = report.state and report.state.clock.unit == "sample"
    is_reported = counts_samples and any(other.code in ("equality-check", "curve-changes") for other in report.findings)
    if finding.code == BATCH_CHANGED and is_reported:
        return False
    return finding.code in _NEVER_MEANT or finding.code not in ignored


def _question(error: MissingFactError) -> MissingFactError:
    fact = "env" if error.variables else error.fact or "config"
    return MissingFactError(f"{str(error).rstrip('.')}.", fact, error.variables)


def _processes(launch: TrainingConfig, saved: TrainingConfig, report: Report) -> None:
    ranks, planned = launch.ranks.value, saved.ranks_for_the_curve.value
    if ranks and planned and ranks != planned:
        cause = (
            f"The scheduler is stepped once for each process, and its lengths are for {planned}. On the launch's "
            f"{ranks} it would go along its curve at another speed."
        )
        fix = f"Launch {planned} processes, or convert the run with --to-processes {ranks}."
        report.findings.append(Problem("processes-changed", cause, fix))
    elif launch.resume.assumed_ranks.is_known:
        cause = "The launch does not say how many processes it starts, and its global batch depends on that"
        report.questions.append(missing("to_processes", cause, _PROCESSES))
    elif ranks is None and report.loads and (needed := planned or saved.ranks_for_the_shards.value):
        cause = f"The launch does not say how many processes it starts, and the run goes on only on {needed}"
        report.questions.append(missing("to_processes", cause, _PROCESSES))
