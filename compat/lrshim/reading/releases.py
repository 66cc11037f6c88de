"""Finds which release of a framework saved a source, and settles the facts that depend on the release."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lrshim.errors import missing
from lrshim.reading.ledger import GIVEN, contradiction
from lrshim.run.config import TrainingConfig
from lrshim.run.facts import ABSENT, Fact, combine, first_known
from lrshim.run.overrides import Overrides
from lrshim.run.saved_run import SavedRun
from lrshim.schedule.clock import Clock
from lrshim.schedule.values import is_number
from lrshim.scheduler import Scheduler, releases
from lrshim.scheduler.releases import Release


def of_source(
    scheduler: Scheduler, saved: SavedRun, overrides: Overrides, config: TrainingConfig
) -> Fact[Sequence[Release]]:
    """Return the releases that the source can be from, if the user or the source's saved arguments say."""
    known = scheduler.launcher.releases
    if not known:
        return ABSENT
    shown = first_known(saved.config.releases, config.releases)
    able = scheduler.launcher.releases_that_save(saved.scheduler.groups, shown.value or known)
    if shown.is_set or len(able) == 1:
        shown = Fact(able, shown.origin or "the optimizer's groups")
    if overrides.from_version is None:
        return shown
    named = releases.named(overrides.from_version, known)
    if shown.value and named not in shown.value:
        recorded = Fact(releases.described(shown.value, known), shown.origin)
        raise contradiction("from_version", Fact(overrides.from_version, GIVEN), recorded)
    return Fact((named,), GIVEN)


def by_counters(scheduler: Scheduler, config: TrainingConfig, step: int | None, counter: float | None) -> list[Release]:
    """Return the releases that can run a launch, without those whose batches would not have led to these counters."""
    able = list(config.possible_releases.value or scheduler.launcher.releases)
    ramps, batch_size = config.batch_ramp.by_release, config.batch_size.value
    if not (ramps and is_number(batch_size) and step and counter):
        return able
    clocks = {r: ramps[r].value or Clock("sample", batch_size) for r in able if not ramps[r].question}
    return [release for release, clock in clocks.items() if clock.advance(0, step) == counter] or able


def settle(config: TrainingConfig, among: Sequence[Release]) -> TrainingConfig:
    """Return the config on these releases, or on the oldest if there are none.

    A fact on which they differ is unknown.
    """

    def choose(name: str, facts: Sequence[Fact[Any]]) -> Fact[Any]:
        (fact,) = facts
        if not fact.by_release:
            return fact
        first, *others = (fact.by_release[release] for release in among or [min(fact.by_release)])
        if all(map(first.agrees_with, others)):
            return replace(first, is_assumed=fact.is_assumed) if first.is_set else first
        cause = f"Releases differ in the {name} that they take from {fact.origin}"
        question = missing("from_version", cause, f"the release that the run used, such as {among[-1]}")
        return Fact(None, fact.origin, fact.is_assumed, question)

    return combine([config], choose)
