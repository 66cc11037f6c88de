"""What new launch settings would do to a checkpoint's schedule, in the stock framework."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lrshim.dialects import registry
from lrshim.dialects.scheduler import Scheduler, Setup
from lrshim.errors import ContradictionError, MissingFactError, missing_settings
from lrshim.schedule import compare
from lrshim.schedule.state import State
from lrshim.schedule.values import EXACT
from lrshim.translate.evidence import SETTING, Evidence, Finding, Found
from lrshim.translate.ledger import same

_REPLAN = "Launch with the old settings, or re-plan from the current rate with `lrshim convert --end`."


def consequences(
    setup: Setup, state: State, evidence: Evidence, launch: Mapping[str, Found]
) -> tuple[list[Finding], list[str]]:
    known = {name: found.value for name, found in launch.items() if not isinstance(found.value, MissingFactError)}
    if flag := known.get("skips_scheduler"):
        cause = f"The launch sets {flag}, with which the scheduler is not loaded and the warm-up restarts."
        return [
            Finding("scheduler-skipped", cause, "Drop it, or launch with the flags of `lrshim convert --fresh`.")
        ], []
    if not any(name == "scheduler" or name.startswith(SETTING) for name in launch):
        if setup.scheduler.per_process or not setup.scheduler.launch(setup):
            return [], ["The config names no scheduler, so the script's own goes on."]
        cause = f"The config names no scheduler, and {setup.scheduler.name} would no longer move the rate."
        return [
            Finding("scheduler-skipped", cause, "Put its section back, unless your script passes the scheduler itself.")
        ], []
    scheduler = _scheduler(setup.scheduler, known.get("scheduler"), evidence)
    launched = {name: known[SETTING + name] for name in scheduler.parameters if SETTING + name in known}
    unread = [name for name in scheduler.parameters if SETTING + name in launch and name not in launched]
    notes = [f"The config leaves {', '.join(unread)} open, so the checkpoint's values are assumed."] * bool(unread)
    saved = scheduler.parse(evidence.state).settings if evidence.state else {}
    changes = [f"{k} {saved[k]!r} -> {v!r}" for k, v in launched.items() if k in saved and not same(saved[k], v)]
    policy = known.get("policy", "checkpoint")
    if changes and policy == "equal":
        cause = f"The launch fails the scheduler's equality check: {'; '.join(changes)}."
        return [
            Finding(
                "equality-check",
                cause,
                "Launch with the saved values, or set the use-checkpoint flag to keep the saved curve.",
            )
        ], notes
    if changes and policy == "checkpoint":
        notes.append(f"The checkpoint's values win over the launch's, which has {'; '.join(changes)}.")

    kept = {name: setup.settings[name] for name in unread if name in setup.settings}
    settings = {
        **scheduler.defaults,
        **kept,
        **({**saved, **launched} if policy == "launch" else {**launched, **saved}),
    }
    if absent := [name for name in scheduler.needed(settings, setup.counter, None) if name not in settings]:
        raise missing_settings(
            f"The config does not set {', '.join(absent)}",
            {name: scheduler.describe(name) for name in absent},
        )
    scheduler.check_values({name: value for name, value in settings.items() if name in scheduler.parameters})
    groups, findings = _groups(setup, scheduler, settings, known), []
    if policy == "launch" and any(
        key in group and not same(group[key], settings[key])
        for group in setup.groups
        for key in launched
        if not same(saved.get(key), launched[key])
    ):
        cause = (
            "The optimizer's saved groups keep the old bounds. Megatron up to 0.18 goes on using them, and later "
            "ones refuse to load."
        )
        findings.append(
            Finding(
                "group-bounds",
                cause,
                "Put the new schedule in with `lrshim convert --end ... --into`, which rewrites the groups.",
            )
        )
    new = scheduler.complete(replace(setup, scheduler=scheduler, settings=settings, groups=groups), [])[0].state()
    new = replace(new, clock=state.clock, position=state.position) if state.clock.unit == setup.clock.unit else new
    return [*findings, *_difference(state, new)], notes


def _scheduler(old: Scheduler, name: str | None, evidence: Evidence) -> Scheduler:
    named = registry.named(name) if name else [old]
    if old in named:
        return old
    fitting = [scheduler for scheduler in named if evidence.state is None or scheduler.matches(evidence.state)]
    if not fitting:
        raise ContradictionError(
            f"The config is for {name}, which cannot load the state of {old.name}. Use `lrshim convert`."
        )
    return fitting[0]


def _groups(
    setup: Setup, scheduler: Scheduler, settings: Mapping[str, Any], known: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """The groups, less what they only repeated of the old settings."""
    groups = [
        {k: v for k, v in g.items() if not (k in settings and same(v, setup.settings.get(k)))} for g in setup.groups
    ]
    if not scheduler.peak_setting and not scheduler.per_process and "lr" in known:
        return [{**group, "initial_lr": known["lr"]} for group in groups]
    return [{"initial_lr": known.get("lr", setup.scheduler.base_lrs(setup)[0]), **group} for group in groups]


def _difference(old: State, new: State) -> list[Finding]:
    for before, after in zip(old.next_rates, new.next_rates, strict=False):
        if abs(before - after) > EXACT * old.peak:
            return [Finding("rate-jump", f"With this launch the rate jumps from {before:.6g} to {after:.6g}.", _REPLAN)]
    gap = compare.gap(old, new, compare.remaining(old))
    if gap.exact:
        return []
    cause = (
        f"With this launch the {gap.quantity} leaves its curve at update {gap.parts_at}, by up to "
        f"{gap.error:.3g} of the peak."
    )
    return [Finding("curve-changes", cause, _REPLAN)]
