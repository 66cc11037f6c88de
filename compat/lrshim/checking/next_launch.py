"""A launch as `check` holds it against a checkpoint, and what comes of that."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from lrshim.errors import MissingFactError, SettingsError
from lrshim.run import facts, registry
from lrshim.run.facts import SETTING, Fact
from lrshim.run.snapshot import Snapshot
from lrshim.schedule.clock import Clock
from lrshim.scheduler import Scheduler
from lrshim.scheduler.launcher import Finding
from lrshim.scheduler.releases import Release

_WRITE_IT = "Write the value in the launch, or give the launch's own words to `lrshim check CHECKPOINT -- COMMAND`"


@dataclass
class Outcome:
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: False if the launch stops with an error.
    loads: bool = True
    #: How many updates it makes, if it says.
    updates: int | None = None


def failing(cause: str) -> Outcome:
    fix = "Correct that, or launch with the flags of `lrshim convert`."
    return Outcome([Finding("load-fails", f"The launch does not start: {cause}.", fix)], loads=False)


@dataclass(frozen=True)
class NextLaunch:
    """A launch on one release, and the checkpoint that it is given."""

    found: Mapping[str, Fact]
    release: Release | None
    snapshot: Snapshot

    @cached_property
    def known(self) -> dict[str, Any]:
        return facts.known(self.found)

    @cached_property
    def saved(self) -> dict[str, Any]:
        return facts.known(self.snapshot.launch)

    @property
    def scheduler(self) -> Scheduler | None:
        name = self.known.get("suggested") or self.known.get("scheduler")
        return registry.named(name)[0] if name else None

    def settings(self, scheduler: Scheduler) -> dict[str, Any]:
        return {
            name: self.known[SETTING + name] for name in scheduler.formula.setting_names if SETTING + name in self.known
        }

    def require(self, names: Iterable[str]) -> None:
        """Ask for all of these that the launch leaves open."""
        errors = [self.found[name].value for name in names if name in self.found and name not in self.known]
        if not errors:
            return
        variables = tuple(dict.fromkeys(name for error in errors for name in error.variables or ()))
        causes = ". ".join(dict.fromkeys(str(error).rstrip(".") for error in errors))
        fact = "env" if variables else next((error.fact for error in errors if error.fact), "")
        way = "" if fact else f" {_WRITE_IT}."
        raise MissingFactError(f"What the launch will do is not known: {causes}.{way}", fact or "config", variables)

    def refusal(self, scheduler: Scheduler | None) -> Outcome | None:
        """How it ends if it does not get as far as its first update."""
        cause = self.known.get("refusal") or self._other_ranks() or self._other_optimizer()
        if not cause and scheduler and scheduler.launcher.checks_at_start:
            cause = self._refused_settings(scheduler)
        return failing(cause) if cause else None

    def _other_ranks(self) -> str | None:
        needed, ranks = self.saved.get("needs_ranks"), self.known.get("ranks")
        if needed and ranks and ranks != needed:
            return (
                f"it has {ranks} processes, and the optimizer's shards load only on {needed} until the checkpoint is "
                "made universal"
            )
        return None

    def _other_optimizer(self) -> str | None:
        before, now = self.saved.get("optim"), self.known.get("optim")
        if before and now and before != now and not self.known.get("skips_scheduler"):
            return f"its optimizer is {now}, which cannot use the saved state of {before}"
        return None

    def _refused_settings(self, scheduler: Scheduler) -> str | None:
        settings = self.settings(scheduler)
        unread = any(SETTING + name in self.found for name in scheduler.formula.setting_names if name not in settings)
        if unread or not settings.keys() >= set(scheduler.formula.required):
            return None
        scheduler.formula.check_values(settings)
        try:
            scheduler.formula.check_constraints({**scheduler.formula.defaults, **settings})
        except SettingsError as error:
            return str(error).rstrip(".")
        return None

    def clock(self, lead: float) -> Clock | None:
        """Its batches, for a scheduler that is `lead` samples behind the data."""
        if "batch_size" not in self.known:
            return None
        clock: Clock = self.known.get("batch_ramp") or Clock("sample", self.known["batch_size"])
        return clock.delayed(-lead)

    def updates_from(self, iteration: int | None) -> int | None:
        until = self.known.get("until")
        return None if until is None or iteration is None else max(0, until - iteration)
