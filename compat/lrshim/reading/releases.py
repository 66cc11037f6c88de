"""Which release of a framework saved a source, and what that settles."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from lrshim.errors import missing
from lrshim.reading.ledger import GIVEN, contradiction
from lrshim.run.facts import Fact
from lrshim.run.given import Given
from lrshim.run.snapshot import Snapshot
from lrshim.schedule.clock import Clock
from lrshim.schedule.values import is_number
from lrshim.scheduler import Scheduler, releases
from lrshim.scheduler.releases import ByRelease, Release


def of_source(scheduler: Scheduler, snapshot: Snapshot, given: Given, config: Mapping[str, Fact]) -> Fact | None:
    """The releases that the source can be from, if the user or its saved arguments say."""
    if not scheduler.launcher.releases:
        return None
    shown = snapshot.launch.get("release") or config.get("release")
    able = scheduler.launcher.releases_that_save(
        snapshot.slot.groups, shown.value if shown else scheduler.launcher.releases
    )
    if shown or len(able) == 1:
        shown = Fact(able, shown.origin if shown else "the optimizer's groups")
    if given.from_version is None:
        return shown
    named = releases.named(given.from_version, scheduler.launcher.releases)
    if shown and named not in shown.value:
        recorded = Fact(releases.described(shown.value, scheduler.launcher.releases), shown.origin)
        raise contradiction("from_version", Fact(given.from_version, GIVEN), recorded)
    return Fact((named,), GIVEN)


def by_counters(
    scheduler: Scheduler, found: Mapping[str, Fact], step: int | None, counter: float | None
) -> list[Release]:
    """The releases on which a launch can run, less those whose batches would not have led to these counters."""
    able = list(found["possible_releases"].value if "possible_releases" in found else scheduler.launcher.releases)
    ramp, batch_size = (found[name].value if name in found else None for name in ("batch_ramp", "batch_size"))
    if not (isinstance(ramp, ByRelease) and is_number(batch_size) and step and counter):
        return able
    clocks = {release: ramp[release] or Clock("sample", batch_size) for release in able}
    return [r for r, clock in clocks.items() if isinstance(clock, Clock) and clock.advance(0, step) == counter] or able


def settled(found: Mapping[str, Fact], among: Sequence[Release]) -> dict[str, Fact]:
    """The facts on any of these releases; one on which they differ is asked for. With none, on the oldest."""
    chosen = {}
    for name, fact in found.items():
        value = fact.value
        if isinstance(value, ByRelease) and (not among or value.agree(among)):
            value = value[among[0] if among else min(value)]
        elif isinstance(value, ByRelease):
            cause = f"Releases differ in the {name.rpartition('.')[2]} that they take from {fact.origin}"
            value = missing(
                "from_version", cause, f"the release that the run used, such as {among[-1]}", [str(among[-1])]
            )
        if value is not None or fact.value is None:
            chosen[name] = fact._replace(value=value)
    return chosen
