"""Checks a launch on the framework release that it is for, or on every release that it could be for."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from lrshim.checking.next_launch import NextLaunch, Outcome
from lrshim.errors import Problem, missing
from lrshim.reading.releases import of_source, settle
from lrshim.run.config import NO_CONFIG, TrainingConfig
from lrshim.run.overrides import Overrides
from lrshim.run.saved_run import SavedRun
from lrshim.scheduler import Scheduler, releases
from lrshim.scheduler.releases import Release


def on_each(
    attempt: Callable[[NextLaunch], Outcome],
    own: Scheduler | None,
    config: TrainingConfig,
    saved: SavedRun,
    overrides: Overrides,
) -> Outcome:
    """Call `attempt` for each possible release, and combine the outcomes. `own` is the checkpoint's scheduler."""
    scheduler = NextLaunch(settle(config, ()), None, saved).scheduler
    if own and (scheduler is None or scheduler.framework == own.framework):
        scheduler = own
    if scheduler is None or not scheduler.launcher.releases:
        return attempt(NextLaunch(settle(config, ()), None, saved))
    candidates, taken_from = _candidates(scheduler, config, saved, overrides)
    outcomes = {release: attempt(NextLaunch(settle(config, [release]), release, saved)) for release in candidates}
    outcome = _combined(outcomes, scheduler)
    if taken_from:
        outcome.notes.append(
            f"This is for {scheduler.framework} {releases.described(candidates, scheduler.launcher.releases)}, as "
            f"{taken_from} shows. For a launch on another release, give --to-version."
        )
    return outcome


def _candidates(
    scheduler: Scheduler, config: TrainingConfig, saved: SavedRun, overrides: Overrides
) -> tuple[Sequence[Release], str]:
    """Return the releases that the launch may be for, and what showed them if the user did not name one."""
    if overrides.to_version:
        return (releases.named(overrides.to_version, scheduler.launcher.releases),), ""
    if config.releases.value:
        return config.releases.value, config.releases.origin
    shown = of_source(scheduler, saved, overrides, NO_CONFIG)
    if shown.value:
        return shown.value, "--from-version" if overrides.from_version else shown.origin
    return config.possible_releases.value or scheduler.launcher.releases, ""


def _combined(outcomes: Mapping[Release, Outcome], scheduler: Scheduler) -> Outcome:
    def on(some: list[Release]) -> str:
        return f"On {scheduler.framework} {releases.described(some, scheduler.launcher.releases)}"

    seen: dict[Problem, list[Release]] = {}
    for release, outcome in outcomes.items():
        for finding in outcome.findings:
            seen.setdefault(finding, []).append(release)
    if seen and (fine := [release for release, outcome in outcomes.items() if not outcome.findings]):
        finding, releases_with = next(iter(seen.items()))
        cause = f"{on(fine)} this launch is fine. {on(releases_with)}: {finding.cause} Nothing shows which it is for"
        raise missing("to_version", cause, f"its release, such as {max(outcomes)}")
    findings: dict[str, Problem] = {}
    for finding, some in seen.items():
        cause = finding.cause if len(some) == len(outcomes) else f"{on(some)}: {finding.cause}"
        earlier = findings.get(finding.code)
        findings[finding.code] = finding._replace(cause=f"{earlier.cause} {cause}" if earlier else cause)
    notes = dict.fromkeys(note for outcome in outcomes.values() for note in outcome.notes)
    loads = all(outcome.loads for outcome in outcomes.values())
    return Outcome(list(findings.values()), list(notes), loads, outcomes[max(outcomes)].updates)
