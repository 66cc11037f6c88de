"""Which release of a framework saved a source, and what that settles."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from lrshim.dialects import releases
from lrshim.dialects.releases import ByRelease, Release
from lrshim.dialects.scheduler import Scheduler
from lrshim.errors import missing
from lrshim.schedule.clock import Clock
from lrshim.schedule.values import is_number
from lrshim.translate.evidence import Evidence, Found
from lrshim.translate.facts import Facts
from lrshim.translate.ledger import GIVEN, contradiction


def of_source(scheduler: Scheduler, evidence: Evidence, facts: Facts, config: Mapping[str, Found]) -> Found | None:
    """The releases that the source can be from, if the user or its saved arguments say."""
    if not scheduler.releases:
        return None
    shown = evidence.found.get("release") or config.get("release")
    able = scheduler.releases_that_save(evidence.groups)
    if shown:
        shown = shown._replace(value=tuple(release for release in shown.value if release in able) or shown.value)
    elif len(able) == 1:
        shown = Found(able, "the optimizer's groups")
    if facts.from_version is None:
        return shown
    given = releases.named(facts.from_version, scheduler.releases)
    if shown and given not in shown.value:
        recorded = Found(releases.described(shown.value, scheduler.releases), shown.origin)
        raise contradiction("from_version", Found(facts.from_version, GIVEN), recorded)
    return Found((given,), GIVEN)


def by_counters(
    scheduler: Scheduler, found: Mapping[str, Found], step: int | None, counter: float | None
) -> list[Release]:
    """The releases on which a launch can run, less those whose batches would not have led to these counters."""
    able = list(found["possible_releases"].value if "possible_releases" in found else scheduler.releases)
    ramp, batch_size = (found[name].value if name in found else None for name in ("batch_ramp", "batch_size"))
    if not (isinstance(ramp, ByRelease) and is_number(batch_size) and step and counter):
        return able
    clocks = {release: ramp[release] or Clock("sample", batch_size) for release in able}
    return [r for r, clock in clocks.items() if isinstance(clock, Clock) and clock.advance(0, step) == counter] or able


def settled(found: Mapping[str, Found], among: Sequence[Release]) -> dict[str, Found]:
    """The facts on any of these releases; one on which they differ is asked for. With none, on the oldest."""
    facts = {}
    for name, fact in found.items():
        value = fact.value
        if isinstance(value, ByRelease) and (not among or value.agree(among)):
            value = value[among[0] if among else min(value)]
        elif isinstance(value, ByRelease):
            cause = f"Releases differ in the {name.rpartition('.')[2]} that they take from {fact.origin}"
            value = missing("from_version", cause, f"the release that the run used, such as {among[-1]}")
        if value is not None or fact.value is None:
            facts[name] = fact._replace(value=value)
    return facts
