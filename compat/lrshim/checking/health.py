"""Checks whether a checkpoint is whole, and whether a launch goes on with the same run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from lrshim.checking import length, loading, next_release, optimizer_state, relaunch, run_settings, samples
from lrshim.checking import saved as saved_checks
from lrshim.checking.next_launch import NextLaunch, Outcome
from lrshim.checking.report import Report
from lrshim.checkpoint import finding
from lrshim.checkpoint.assembly import RanksDisagreeError
from lrshim.checkpoint.reader import CheckpointReader
from lrshim.errors import (
    CheckpointError,
    DamagedFileError,
    LrshimError,
    MissingFactError,
    Problem,
    SettingsError,
    about,
    missing,
)
from lrshim.formats.files import as_path
from lrshim.launch.arguments import ResumedCheckpoint
from lrshim.launch.load_rules import rules_for
from lrshim.launch.user_launch import UserLaunch
from lrshim.reading import adjust, releases, resolve, sources
from lrshim.reading.saved_lrs import Reading
from lrshim.reading.sources import Source
from lrshim.run.config import NO_CONFIG, TrainingConfig
from lrshim.run.facts import ABSENT, Fact
from lrshim.run.launch_record import NO_REQUIREMENTS
from lrshim.run.overrides import Overrides
from lrshim.run.progress import NO_PROGRESS
from lrshim.run.saved_run import SavedRun
from lrshim.schedule.state import State

if TYPE_CHECKING:
    from lrshim.logs.points import Log


#: With one of these, where the run ends on the saved curve is beside the point.
_OFF_THE_CURVE = ("position-ahead", "position-behind", "rate-jump", "curve-changes")
_MOST_EPOCHS_TRIED = 64
_FROM_THE_LAUNCH = (
    "The checkpoint does not record its whole schedule, so the rest was taken from the launch, and a change in that "
    "part does not show. To compare it too, give the run's own settings with --scheduler and --set."
)
#: The findings about what a checkpoint has or lacks, which do not matter if a launch loads none of that.
_OF_THE_SAVED_STATE = (
    *("scheduler-skipped", "group-bounds", "group-rate"),
    *(optimizer_state.MISSING, optimizer_state.INCOMPLETE),
)


def check(path: Path, overrides: Overrides, log_path: Path | None, command: Sequence[str] = ()) -> Report:
    """The command or --config is the next launch. That launch also supplies what the checkpoint lacks of its curve."""
    launch, overrides = _next_launch(overrides, command), overrides._replace(config=None)
    log = log_path and _log_at(log_path)
    if launch and launch.broken_lines:
        return Report(findings=launch.broken_lines, loads=not any(program.stray for program in launch.programs))
    with about(path):
        try:
            source = sources.open_checkpoint(path, overrides)
            reading, doubts = _read(source, overrides, launch)
        except (RanksDisagreeError, DamagedFileError) as error:
            if isinstance(error, DamagedFileError) and not path.is_dir():
                raise
            return Report(findings=[error.problem])
        except LrshimError:
            if report := _without_a_curve(finding.open_checkpoint(path, overrides), overrides, launch):
                return report
            raise
        report = _Check(source, reading, overrides).run(launch, bool(command))
        report.doubts[:0] = doubts
        if log:
            from lrshim.checking import logged

            progress = source.content.progress if isinstance(source.content, SavedRun) else NO_PROGRESS
            logged.compare_with(reading, progress, log, report)
        report.ask()
    return report


class _Check:
    def __init__(self, source: Source, reading: Reading, overrides: Overrides) -> None:
        self.checkpoint, self.reading, self.overrides = source.checkpoint, reading, overrides
        self.saved = source.content if isinstance(source.content, SavedRun) else SavedRun(source.label)
        self.state = adjust.from_here_on(reading.state, overrides)
        self.report = Report(self.state, [*self.saved.problems, *saved_checks.rates(reading, self.state)])

    def run(self, launch: UserLaunch | None, is_a_command: bool) -> Report:
        self._check_the_checkpoint()
        if launch is None:
            self.report.findings += self._length(self.state, self.report.findings)
            return self.report
        if self.reading.by_epochs:
            raise LrshimError("No launcher that lrshim knows steps a scheduler once an epoch.", "Leave out --config.")
        config = _read_launch(launch, self.saved, self.checkpoint, self.overrides)
        self._check_the_schedule(launch, config)
        if self.checkpoint:
            self._check_the_rest(self.checkpoint, launch, config, is_a_command)
        return self.report

    def _check_the_checkpoint(self) -> None:
        report, saved = self.report, self.saved
        causes = {problem.cause for problem in report.findings}
        report.notes = [note for note in self.state.notes if note not in causes]
        if self.reading.setup:
            saved_checks.position(self.state, self.reading.setup, saved.progress, report)
        elif saved.scheduler.state:
            if loading.CARRY_LOST not in self.overrides.ignore:
                report.findings += saved_checks.carried_by_items(saved)
            report.notes.append(
                "The curve is carried: resume with lrshim's scheduler or callback, since a stock one ignores it."
            )
        if self.checkpoint:
            optimizer_state.examine(self.checkpoint, report, self.overrides)
            damaged = list(_damaged_files(self.checkpoint)) if saved.scheduler.groups else []
            # Some optimizers are read with the help of the weights, whose damage is no fault of the optimizer's.
            paths = {problem.path for problem in damaged} - {None}
            report.findings = [*(problem for problem in report.findings if problem.path not in paths), *damaged]

    def _length(self, state: State, earlier: Sequence[Problem]) -> list[Problem]:
        if any(problem.code in _OFF_THE_CURVE for problem in earlier):
            return []
        return list(length.findings(state, self.reading))

    def _check_the_schedule(self, launch: UserLaunch, config: TrainingConfig) -> None:
        counts = config.possible_steps_per_epoch.value or ()
        if 1 < len(counts) <= _MOST_EPOCHS_TRIED and not self.overrides.until:
            outcome = self._for_each_epoch_length(launch, counts)
        else:
            outcome = self._outcome(config)
        if config.resume.skips_scheduler.is_set and not outcome.findings:
            self.report.findings = [p for p in self.report.findings if p.code not in _OF_THE_SAVED_STATE]
        self.report.add(outcome)

    def _for_each_epoch_length(self, launch: UserLaunch, counts: Sequence[int]) -> Outcome:
        each = (self.overrides._replace(steps_per_epoch=count) for count in counts)
        outcomes = [self._outcome(_read_launch(launch, self.saved, self.checkpoint, overrides)) for overrides in each]
        span = f"An epoch of the launch has {counts[0]} to {counts[-1]} optimizer steps, by the checkpoint's counters"
        if len({bool(outcome.findings) for outcome in outcomes}) > 1:
            raise missing("steps_per_epoch", f"{span}, and the learning rate depends on which", "the right one")
        outcomes[-1].notes.append(f"{span}. The verdict holds for each, and the figures are for {counts[-1]}.")
        return outcomes[-1]

    def _outcome(self, config: TrainingConfig) -> Outcome:
        setup, state = self.reading.setup, self.state
        own = setup.scheduler if setup else None
        saved = self.saved
        if self.checkpoint:  # a conversion may have given the run another optimizer than the saved arguments name
            saved = saved._replace(config=replace(saved.config, optimizer=self.checkpoint.config.optimizer))
        outcome = next_release.on_each(partial(relaunch.outcome, setup, state), own, config, saved, self.overrides)
        if outcome.loads and not config.resume.skips_scheduler.is_set:
            until = state.until if outcome.updates is None else state.step + outcome.updates
            outcome.findings += self._length(replace(state, until=until), [*self.report.findings, *outcome.findings])
        return outcome

    def _check_the_rest(
        self, checkpoint: CheckpointReader, launch: UserLaunch, config: TrainingConfig, is_a_command: bool
    ) -> None:
        """Check all that a launch must keep besides the schedule."""
        ignored, load = self.overrides.ignore, config.resume.load.value
        # A single file is loaded by a script's own code, and not by a launcher's setting.
        if load and checkpoint.root.is_dir() and loading.OTHER not in ignored:
            loading.examine(load, checkpoint, is_a_command, self.report)
        if self.saved.scheduler.state and not self.reading.setup and loading.CARRY_LOST not in ignored:
            loading.examine_carrier(checkpoint, launch, self.report)
        # A launch that loads only the weights starts a run of its own.
        if not config.resume.skips_scheduler.is_known:
            settled = releases.settle(config, ())
            run_settings.examine(settled, checkpoint.config, ignored, self.report)
            samples.examine(checkpoint, self.state, launch, settled, self.overrides, self.report)


def _damaged_files(checkpoint: CheckpointReader) -> Iterator[Problem]:
    from lrshim.formats import integrity

    for path in dict.fromkeys(checkpoint.loaded_files()):
        try:
            integrity.require_whole(path)
        except CheckpointError as error:
            fix = error.fix or "Copy the checkpoint again."
            yield error.problem._replace(code=DamagedFileError.finding_code, fix=fix)


def _log_at(path: Path) -> Log:
    from lrshim.logs import parse

    return parse.read(path)


def _next_launch(overrides: Overrides, command: Sequence[str]) -> UserLaunch | None:
    if command and overrides.config:
        raise SettingsError("There are two launches: --config, and the command after the checkpoint.", "Give one.")
    if command:
        return replace(UserLaunch.from_words(command, overrides), is_next_launch=True)
    if overrides.config:
        return replace(UserLaunch.from_path(as_path(overrides.config), overrides), is_next_launch=True)
    return None


def _read_launch(
    launch: UserLaunch, saved: SavedRun, checkpoint: CheckpointReader | None, overrides: Overrides
) -> TrainingConfig:
    resumed = ResumedCheckpoint(saved.config, NO_REQUIREMENTS)
    if checkpoint:
        requires = checkpoint.record.requires if checkpoint.record else NO_REQUIREMENTS
        config = requires.applied_to(saved.config) if checkpoint.record else saved.config
        resumed = ResumedCheckpoint(config, requires, checkpoint.own_folder, saved.progress.iteration)
    return launch.read(overrides.for_the_next_launch(), resumed)


def _without_a_curve(checkpoint: CheckpointReader, overrides: Overrides, launch: UserLaunch | None) -> Report | None:
    """That the scheduler will be skipped is worth knowing even if its curve is not known."""
    saved = checkpoint.saved
    skipped = [problem for problem in saved.problems if problem.code == "scheduler-skipped"]
    if not (skipped and launch):
        return Report(findings=skipped) if skipped else None
    config, report = _read_launch(launch, saved, checkpoint, overrides), Report()
    report.add(next_release.on_each(partial(_from_weights, skipped), None, config, saved, overrides))
    return report


def _from_weights(skipped: list[Problem], launch: NextLaunch) -> Outcome:
    """With no schedule to load, a launch is sound if it means to start one, and not from a warm-up left at 0."""
    scheduler, skip = launch.scheduler, launch.config.resume.skips_scheduler.value
    if scheduler and (refused := launch.refusal(scheduler)):
        return refused
    new = relaunch.started_afresh(launch, [{}], skip) if skip and skip.restarts_the_run else None
    if new is None or scheduler is None:
        return Outcome(skipped)
    start = launch.config.scheduler_args.get(rules_for(scheduler).initial_lr_setting, ABSENT)
    if not new.next_rates[0] and (not start.is_set or start.is_assumed):
        return Outcome(skipped)
    note = (
        f"The checkpoint has no schedule, and the launch starts its own at the learning rate {new.next_rates[0]:.6g}, "
        "with the data from its beginning. To compare that with a run, give the run's checkpoint with this config."
    )
    return Outcome(notes=[note])


def _read(source: Source, overrides: Overrides, launch: UserLaunch | None) -> tuple[Reading, list[str]]:
    """Return the saved curve, and a doubt if the launch that is to be checked had to supply some of that curve."""
    if isinstance(source.content, State):
        return Reading(adjust.confirm(source.content, overrides, NO_CONFIG)), []
    try:
        reading = resolve.resolve(source.content, overrides, NO_CONFIG)
        reading.state.clock.require_size()
    except MissingFactError:
        if not launch:
            raise
        # Only what the checkpoint lacks is taken from the launch, so that the rest can still be compared.
        config = launch.read(overrides.for_the_source_launch())
        with sources.explaining_variables(config):
            assumed = replace(config.map(Fact.assumed), releases=ABSENT)
            return resolve.resolve(source.content, overrides, assumed), [_FROM_THE_LAUNCH]
    return reading, []
