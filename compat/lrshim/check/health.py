"""Whether a checkpoint will resume on the right rate."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from lrshim.check import logged, next_release, relaunch, saved
from lrshim.check.report import Report
from lrshim.errors import LrshimError, MissingFactError, about
from lrshim.logs import parse
from lrshim.reading import adjust, layouts, sources, weigh
from lrshim.reading.saved_rates import Reading
from lrshim.run.assembly import RanksDisagreeError
from lrshim.run.facts import SETTING, Fact
from lrshim.run.given import Given
from lrshim.run.launcher import Finding
from lrshim.run.releases import ByRelease
from lrshim.run.scheduler import Setup
from lrshim.run.snapshot import Snapshot
from lrshim.schedule.state import State


def check(path: Path, given: Given, log_path: Path | None) -> Report:
    """A config is taken as the next launch, unless the curve cannot be read without it."""
    config, log = sources.config_facts(given), log_path and parse.read(log_path)
    with about(path):
        try:
            snapshot = sources.snapshot_of(path, replace(given, config=None))
            read, launch = _read(snapshot, given, config)
        except RanksDisagreeError as error:
            cause, _, fix = str(error).rpartition(". ")
            return Report(findings=[Finding("ranks-disagree", cause + ".", fix)])
        except LrshimError:
            # That the scheduler will be skipped is worth knowing even if its curve is not.
            opened = layouts.open_checkpoint(path, given)
            skipped = [finding for finding in opened.findings if finding.code == "scheduler-skipped"]
            if not skipped:
                raise
            if not config:
                return Report(findings=skipped)
            report = Report()
            report.add(next_release.on_each(partial(_from_weights, skipped), None, config, opened, given))
            return report
        snapshot = snapshot if isinstance(snapshot, Snapshot) else Snapshot(label=str(path))
        state = adjust.from_here_on(read.state, given)
        report = Report(state, [*snapshot.findings, *saved.rates(read, state)])
        report.notes = [note for note in state.notes if all(note != finding.cause for finding in report.findings)]
        if read.setup:
            saved.position(state, snapshot.progress, report)
        elif snapshot.slot.state:
            report.notes.append(
                "The curve is carried: resume with lrshim's scheduler or callback, since a stock one ignores it."
            )
        # From a wrong position, the curve's end is misplaced too, and that is no second fault.
        if not any(finding.code.startswith("position") for finding in report.findings):
            report.findings += saved.shape(state, read)
        if launch and read.by_epochs:
            raise LrshimError("No launcher that lrshim knows steps a scheduler once an epoch. Leave out --config.")
        if launch and read.setup:
            _try_launch(read.setup, state, snapshot, given, launch, report)
        if log:
            logged.compare_with(read, snapshot.progress, log, report)
    return report


def _try_launch(
    setup: Setup, state: State, snapshot: Snapshot, given: Given, config: Mapping[str, Fact], report: Report
) -> None:
    cluster = snapshot.launch.get("cluster")
    # A script does not say how many ranks it gets, and its batch can depend on that.
    if cluster and (placed := sources.config_facts(given, cluster.value)) and _unread(placed) < _unread(config):
        config, (name, size) = placed, next(iter(cluster.value.items()))
        report.notes.append(f"This is for a launch with the checkpoint's {name}, {size}.")
    outcome = next_release.on_each(partial(relaunch.outcome, setup, state), setup.scheduler, config, snapshot, given)
    if "skips_scheduler" in config and not outcome.findings:
        # Nothing that the checkpoint has, or lacks, is then loaded.
        report.findings = [
            f for f in report.findings if f.code not in ("scheduler-skipped", "group-bounds", "group-rate")
        ]
    report.add(outcome)


def _unread(config: Mapping[str, Fact]) -> int:
    values = (fact.value for fact in config.values())
    each = (one for value in values for one in (value.values() if isinstance(value, ByRelease) else [value]))
    return sum(isinstance(value, MissingFactError) for value in each)


def _from_weights(skipped: list[Finding], launch: relaunch.NextLaunch) -> relaunch.Outcome:
    """With no schedule to load, a launch is sound if it means to start one, and not from a warm-up left at 0."""
    scheduler = relaunch.launched_scheduler(launch)
    if scheduler and (refused := launch.refusal(scheduler)):
        return refused
    new = relaunch.started_afresh(launch, [{}]) if launch.known.get("skips_scheduler") == "finetune" else None
    start = launch.found.get(SETTING + "init_lr")
    if new is None or (not new.next_rates[0] and (start is None or start.assumed)):
        return relaunch.Outcome(skipped)
    note = (
        f"The checkpoint has no schedule, and the launch starts its own at the rate {new.next_rates[0]:.6g}, with the "
        "data from its beginning. To compare that with a run, give the run's checkpoint with this config."
    )
    return relaunch.Outcome(notes=[note])


def _read(snapshot: Snapshot | State, given: Given, config: Mapping[str, Fact]) -> tuple[Reading, Mapping[str, Fact]]:
    """The reading, and the config if it is left over to stand for the next launch."""
    if isinstance(snapshot, State):
        return Reading(adjust.confirmed(snapshot, given, {})), {}
    try:
        read = weigh.weigh(snapshot, given, {})
        read.state.clock.require_size()
    except MissingFactError:
        if not config:
            raise
        # Only what the checkpoint lacks is taken from the config, so that the rest can still be compared.
        read = weigh.weigh(
            snapshot, given, {name: found._replace(assumed=True) for name, found in config.items() if name != "release"}
        )
    return read, config
