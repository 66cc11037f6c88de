"""The launch that `check` compares with a checkpoint, and the outcome of that comparison."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lrshim.errors import MissingFactError, Problem, SettingsError
from lrshim.run.config import TrainingConfig
from lrshim.run.facts import Fact, known_values
from lrshim.run.saved_run import SavedRun
from lrshim.schedule.clock import Clock
from lrshim.scheduler import Scheduler, lookup
from lrshim.scheduler.releases import Release

_WRITE_IT = "Write the value in the launch, or give the launch's own words to `lrshim check CHECKPOINT -- COMMAND`"


@dataclass
class Outcome:
    findings: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: False if the launch stops with an error.
    loads: bool = True
    #: The optimizer steps that the launch makes, if it says.
    updates: int | None = None


def failing(
    cause: str, fix: str = "Correct that. For an output of lrshim, launch with the printed settings."
) -> Outcome:
    return Outcome([Problem("load-fails", f"The launch does not start: {cause}.", fix)], loads=False)


class NextLaunch(NamedTuple):
    """A launch on one release of its framework, and the saved run that it is given."""

    config: TrainingConfig
    release: Release | None
    saved: SavedRun

    @property
    def scheduler(self) -> Scheduler | None:
        name = self.config.likely_scheduler.value or self.config.scheduler.value
        return lookup.named(name)[0] if name else None

    def settings(self, scheduler: Scheduler) -> dict[str, Any]:
        """Return the known values of the scheduler's constructor arguments."""
        known = known_values(self.config.scheduler_args)
        return {name: known[name] for name in scheduler.formula.setting_names if name in known}

    def refusal(self, scheduler: Scheduler | None) -> Outcome | None:
        """Return the outcome of a launch that does not get as far as its first optimizer step, or None."""
        cause = self.config.resume.refusal.value
        if not cause and (other_ranks := self._other_ranks()):
            return failing(other_ranks, "Run `lrshim convert CHECKPOINT -o OUT`, whose output loads on any number.")
        cause = cause or self._other_optimizer()
        if not cause and scheduler and scheduler.launcher.checks_at_start:
            cause = self._refused_settings(scheduler)
        return failing(cause) if cause else None

    def _other_ranks(self) -> str | None:
        needed, ranks = self.saved.config.ranks_for_the_shards.value, self.config.ranks.value
        if needed and ranks and ranks != needed:
            return f"the optimizer's shards load only on {needed} processes, and the launch has {ranks}"
        return None

    def _other_optimizer(self) -> str | None:
        before, now = self.saved.config.optimizer.value, self.config.optimizer.value
        if before and now and before != now and not self.config.resume.skips_scheduler.value:
            return f"its optimizer is {now}, which cannot use the saved state of {before}"
        return None

    def _refused_settings(self, scheduler: Scheduler) -> str | None:
        formula, settings = scheduler.formula, self.settings(scheduler)
        is_unread = any(name in self.config.scheduler_args for name in formula.setting_names if name not in settings)
        if is_unread or not settings.keys() >= set(formula.required):
            return None
        formula.check_values(settings)
        try:
            formula.check_constraints({**formula.defaults, **settings})
        except SettingsError as error:
            return str(error).rstrip(".")
        return None

    def clock(self, lead: float) -> Clock | None:
        """Return the clock of the launch's batches, for a scheduler that is `lead` samples behind the data."""
        if not self.config.batch_size.is_known:
            return None
        return (self.config.batch_ramp.value or Clock("sample", self.config.batch_size.value)).delayed(-lead)

    def steps_from(self, iteration: int | None) -> int | None:
        """Return the optimizer steps that the launch makes if its loop resumes at this iteration."""
        until = self.config.until.value
        return None if until is None or iteration is None else max(0, until - iteration)


def require_known(facts: Iterable[Fact[Any]]) -> None:
    """Ask for all of these facts that the launch sets to something unreadable."""
    errors = [fact.question for fact in facts if fact.question]
    if not errors:
        return
    variables = tuple(dict.fromkeys(name for error in errors for name in error.variables or ()))
    causes = ". ".join(dict.fromkeys(str(error).rstrip(".") for error in errors))
    fact = "env" if variables else next((error.fact for error in errors if error.fact), "")
    cause = f"What the launch will do is not known: {causes}."
    raise MissingFactError(cause, fact or "config", variables, fix="" if fact else f"{_WRITE_IT}.")
