"""Whether a checkpoint will resume on the right rate."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from lrshim.checking import length, loading, moments, next_release, relaunch, run_settings, saved
from lrshim.checking.next_launch import NextLaunch, Outcome
from lrshim.checking.report import Report
from lrshim.errors import (
    CheckpointError,
    DamagedFileError,
    LrshimError,
    MissingFactError,
    SettingsError,
    about,
    missing,
)
from lrshim.reading import adjust, layouts, sources, weigh
from lrshim.reading.releases import settled
from lrshim.reading.saved_rates import Reading
from lrshim.run.assembly import RanksDisagreeError
from lrshim.run.checkpoint import Checkpoint
from lrshim.run.config import Config
from lrshim.run.facts import SETTING, Fact, Facts, known
from lrshim.run.given import Given
from lrshim.run.snapshot import Snapshot
from lrshim.schedule.state import State
from lrshim.scheduler.launcher import Finding

if TYPE_CHECKING:
    from lrshim.logs.points import Log

#: With one of these, where the run ends on the saved curve is beside the point.
_OFF_THE_CURVE = ("position-ahead", "position-behind", "rate-jump", "curve-changes")
_MOST_EPOCHS_TRIED = 64
_DAMAGED = "file-damaged"
_FROM_THE_LAUNCH = (
    "The checkpoint does not record its whole schedule, so the rest was taken from the launch, and a change in that "
    "part does not show. To compare it too, give the run's own settings with --scheduler and --set."
)


def check(path: Path, given: Given, log_path: Path | None, command: Sequence[str] = ()) -> Report:
    """A config is taken as the next launch. It also stands in for what the checkpoint lacks of its own curve."""
    config, given = _next_launch(given, command), replace(given, config=None)
    log = log_path and _log_at(log_path)
    if config and config.breaks:
        return Report(findings=config.breaks, loads=not any(launch.stray for launch in config.launches))
    with about(path):
        try:
            snapshot = sources.snapshot_of(path, given)
            read, doubts = _read(snapshot, given, config)
        except RanksDisagreeError as error:
            cause, _, fix = str(error).rpartition(". ")
            return Report(findings=[Finding("ranks-disagree", cause + ".", fix)])
        except DamagedFileError as error:
            if not path.is_dir():
                raise
            return Report(findings=[Finding(_DAMAGED, error.cause, error.fix)])
        except LrshimError:
            if report := _without_a_curve(layouts.open_checkpoint(path, given), given, config):
                return report
            raise
        snapshot = snapshot if isinstance(snapshot, Snapshot) else Snapshot(label=str(path))
        state = adjust.from_here_on(read.state, given)
        report = Report(state, [*snapshot.findings, *saved.rates(read, state)], doubts=doubts)
        report.notes = [note for note in state.notes if all(note != finding.cause for finding in report.findings)]
        if read.setup:
            saved.position(state, read.setup, snapshot.progress, report)
        elif snapshot.slot.state:
            report.findings += () if "carry-lost" in given.ignore else saved.carried_by_items(snapshot)
            report.notes.append(
                "The curve is carried: resume with lrshim's scheduler or callback, since a stock one ignores it."
            )
        moments.examine(snapshot, report, given)
        if isinstance(snapshot, Checkpoint) and snapshot.slot.groups:
            report.findings += _damaged_files(snapshot)
        if config and read.by_epochs:
            raise LrshimError("No launcher that lrshim knows steps a scheduler once an epoch. Leave out --config.")
        if config:
            found = _facts(config, snapshot, given)
            _try_launch(read, state, snapshot, given, config, found, report)
            if isinstance(snapshot, Checkpoint):
                _hold_to_the_run(snapshot, read, config, found, bool(command), given, report)
        else:
            report.findings += _length(state, read, report.findings)
        if log:
            from lrshim.checking import logged

            logged.compare_with(read, snapshot.progress, log, report)
        report.ask()
    return report


def _damaged_files(checkpoint: Checkpoint) -> Iterator[Finding]:
    from lrshim.formats import integrity

    for path in dict.fromkeys(checkpoint.loaded_files()):
        try:
            integrity.require_whole(path)
        except DamagedFileError as error:
            yield Finding(_DAMAGED, error.cause, error.fix)
        except CheckpointError as error:
            yield Finding(_DAMAGED, str(error), "Copy the checkpoint again.")


def _hold_to_the_run(
    checkpoint: Checkpoint,
    read: Reading,
    config: Config,
    found: Facts,
    is_a_command: bool,
    given: Given,
    report: Report,
) -> None:
    """All that a launch must keep besides the schedule."""
    launch = known(found)
    # A single file is loaded by a script's own code, and not by a launcher's setting.
    if (load := launch.get("load")) and checkpoint.root.is_dir() and loading.OTHER not in given.ignore:
        loading.examine(load, checkpoint, is_a_command, report)
    if checkpoint.slot.state and not read.setup and loading.CARRY_LOST not in given.ignore:
        loading.examine_carrier(checkpoint, config, report)
    # A launch that loads only the weights starts a run of its own.
    if "skips_scheduler" not in launch:
        run_settings.examine(settled(found, ()), checkpoint.settings, given.ignore, report)


def _log_at(path: Path) -> Log:
    from lrshim.logs import parse

    return parse.read(path)


def _next_launch(given: Given, command: Sequence[str]) -> Config | None:
    if command and given.config:
        raise SettingsError("There are two launches: --config, and the command after the checkpoint. Give one.")
    config = Config.typed(command, given) if command else given.config and Config.at(Path(given.config), given)
    return replace(config, doubts_arguments=True) if config else None


def _facts(config: Config, snapshot: Snapshot, given: Given) -> dict[str, Fact]:
    """Of what the user has said, only what is about the run from here on counts for the launch."""
    told = {name: getattr(given, name) for name in ("until", "steps_per_epoch", "to_processes", "to_version")}
    saved = {"label": snapshot.label, **known(snapshot.launch)}
    if isinstance(snapshot, Checkpoint):
        place = {"folder": snapshot.own_folder, "iteration": snapshot.progress.iteration}
        saved = {"label": snapshot.label, **snapshot.settings, **place}
    return config.facts({**told, "batch_size": given.to_batch_size}, saved)


def _length(state: State, read: Reading, findings: Sequence[Finding]) -> list[Finding]:
    return [] if any(finding.code in _OFF_THE_CURVE for finding in findings) else list(length.findings(state, read))


def _try_launch(
    read: Reading, state: State, snapshot: Snapshot, given: Given, config: Config, found: Facts, report: Report
) -> None:
    def attempt(found: Mapping[str, Fact]) -> Outcome:
        own = read.setup.scheduler if read.setup else None
        outcome = next_release.on_each(partial(relaunch.outcome, read.setup, state), own, found, snapshot, given)
        if outcome.loads and "skips_scheduler" not in found:
            until = state.until if outcome.updates is None else state.step + outcome.updates
            outcome.findings += _length(replace(state, until=until), read, [*report.findings, *outcome.findings])
        return outcome

    counts = known(found).get("possible_epochs", ())
    if not 1 < len(counts) <= _MOST_EPOCHS_TRIED or given.until:
        outcome = attempt(found)
    else:
        outcomes = [attempt(_facts(config, snapshot, replace(given, steps_per_epoch=count))) for count in counts]
        span = f"An epoch of the launch has {counts[0]} to {counts[-1]} updates, by the checkpoint's counters"
        if len({bool(outcome.findings) for outcome in outcomes}) > 1:
            raise missing("steps_per_epoch", f"{span}, and the rate depends on which", "the right one")
        outcome = outcomes[-1]
        outcome.notes.append(f"{span}. The verdict holds for each, and the figures are for {counts[-1]}.")
    if "skips_scheduler" in found and not outcome.findings:
        # Nothing that the checkpoint has, or lacks, is then loaded.
        report.findings = [
            f
            for f in report.findings
            if f.code not in ("scheduler-skipped", "group-bounds", "group-rate", moments.MISSING, moments.INCOMPLETE)
        ]
    report.add(outcome)


def _without_a_curve(opened: Snapshot, given: Given, config: Config | None) -> Report | None:
    """That the scheduler will be skipped is worth knowing even if its curve is not."""
    skipped = [finding for finding in opened.findings if finding.code == "scheduler-skipped"]
    if not (skipped and config):
        return Report(findings=skipped) if skipped else None
    report = Report()
    report.add(
        next_release.on_each(partial(_from_weights, skipped), None, _facts(config, opened, given), opened, given)
    )
    return report


def _from_weights(skipped: list[Finding], launch: NextLaunch) -> Outcome:
    """With no schedule to load, a launch is sound if it means to start one, and not from a warm-up left at 0."""
    scheduler = launch.scheduler
    if scheduler and (refused := launch.refusal(scheduler)):
        return refused
    new = relaunch.started_afresh(launch, [{}]) if launch.known.get("skips_scheduler") == "finetune" else None
    start = launch.found.get(SETTING + "init_lr")
    if new is None or (not new.next_rates[0] and (start is None or start.assumed)):
        return Outcome(skipped)
    note = (
        f"The checkpoint has no schedule, and the launch starts its own at the rate {new.next_rates[0]:.6g}, with the "
        "data from its beginning. To compare that with a run, give the run's checkpoint with this config."
    )
    return Outcome(notes=[note])


def _read(snapshot: Snapshot | State, given: Given, config: Config | None) -> tuple[Reading, list[str]]:
    """The saved curve, and a doubt if the launch that is to be checked had to supply some of that curve."""
    if isinstance(snapshot, State):
        return Reading(adjust.confirmed(snapshot, given, {})), []
    try:
        read = weigh.weigh(snapshot, given, {})
        read.state.clock.require_size()
    except MissingFactError:
        if not config:
            raise
        # Only what the checkpoint lacks is taken from the config, so that the rest can still be compared.
        found = config.facts(given.told())
        with sources.naming_variables(found):
            read = weigh.weigh(
                snapshot, given, {k: v._replace(assumed=True) for k, v in found.items() if k != "release"}
            )
        return read, [_FROM_THE_LAUNCH]
    return read, []
