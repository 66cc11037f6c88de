"""What new launch settings would do to a checkpoint's schedule, in the stock framework."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

from lrshim.errors import ContradictionError, LrshimError, SettingsError, missing_settings
from lrshim.reading.ledger import same
from lrshim.run import facts, registry
from lrshim.run.facts import SETTING, Fact
from lrshim.run.launcher import Finding, Relaunch
from lrshim.run.releases import Release
from lrshim.run.scheduler import Scheduler, Setup
from lrshim.run.snapshot import Snapshot
from lrshim.schedule import compare
from lrshim.schedule.clock import Clock
from lrshim.schedule.state import State
from lrshim.schedule.values import DECOUPLED, EXACT, plain

_REPLAN = "Launch with the old settings, or re-plan from the current rate with `lrshim convert --end`."
_FRESH = "Drop it, or launch with the flags of `lrshim convert --fresh`."


@dataclass
class Outcome:
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: False if the launch stops with an error.
    loads: bool = True


@dataclass(frozen=True)
class NextLaunch:
    """A launch on one release, and the checkpoint that it is given."""

    found: Mapping[str, Fact]
    release: Release | None
    snapshot: Snapshot

    @cached_property
    def known(self) -> dict[str, Any]:
        return facts.known(self.found)

    def settings(self, scheduler: Scheduler) -> dict[str, Any]:
        return {name: self.known[SETTING + name] for name in scheduler.parameters if SETTING + name in self.known}

    def refusal(self, scheduler: Scheduler) -> Outcome | None:
        """How it ends if it does not get as far as the checkpoint."""
        cause, settings = self.known.get("refusal"), self.settings(scheduler)
        if not scheduler.launcher.releases:
            return None
        unread = any(SETTING + name in self.found for name in scheduler.parameters if name not in settings)
        if not cause and not unread and settings.keys() >= set(scheduler.required):
            scheduler.check_values(settings)
            try:
                scheduler.check({**scheduler.defaults, **settings})
            except SettingsError as error:
                cause = str(error).rstrip(".")
        fix = "Correct that, or launch with the flags of `lrshim convert`."
        return (
            Outcome([Finding("load-fails", f"The launch does not start: {cause}.", fix)], loads=False)
            if cause
            else None
        )

    def clock(self, lead: float) -> Clock | None:
        """Its batches, for a scheduler that is `lead` samples behind the data."""
        if "batch_size" not in self.known or ("batch_ramp" in self.found and "batch_ramp" not in self.known):
            return None
        clock: Clock = self.known.get("batch_ramp") or Clock("sample", self.known["batch_size"])
        return clock.delayed(-lead)

    def updates_from(self, iteration: int | None) -> int | None:
        until = self.known.get("until")
        return None if until is None or iteration is None else max(0, until - iteration)


def outcome(setup: Setup, state: State, launch: NextLaunch) -> Outcome:
    if launch.known.get("skips_scheduler"):
        return _restarted(setup, state, launch)
    if not any(name == "scheduler" or name.startswith(SETTING) for name in launch.found):
        if setup.scheduler.per_process or not setup.scheduler.launcher.launch(setup):
            return Outcome(notes=["The config names no scheduler, so the script's own goes on."])
        cause = f"The config names no scheduler, and {setup.scheduler.name} would no longer move the rate."
        fix = "Put its section back, unless your script passes the scheduler itself."
        return Outcome([Finding("scheduler-skipped", cause, fix)])
    scheduler = _scheduler(setup.scheduler, launch.known.get("scheduler"), launch.snapshot)
    return launch.refusal(scheduler) or _resumed(setup, state, scheduler, launch)


def _resumed(setup: Setup, state: State, scheduler: Scheduler, launch: NextLaunch) -> Outcome:
    snapshot, launched = launch.snapshot, launch.settings(scheduler)
    unread = [name.removeprefix(SETTING) for name in launch.found if name not in launch.known]
    assumed = [name for name in unread if name in (*scheduler.parameters, "decoupled")]
    assumed += [name for name in unread if name in ("batch_size", "batch_ramp") and scheduler.unit == "sample"]
    notes = [f"The config leaves {', '.join(assumed)} open, so the checkpoint's values are assumed."] if assumed else []
    saved = scheduler.parse(snapshot.slot.state).settings if snapshot.slot.state else {}
    policy = launch.known.get("policy", "checkpoint")
    built = {**scheduler.defaults, **{k: setup.settings[k] for k in unread if k in setup.settings}, **launched}
    compared = built if scheduler.launcher.releases else launched
    changes = [f"{k} {saved[k]!r} -> {v!r}" for k, v in compared.items() if k in saved and plain(saved[k]) != plain(v)]
    settings = {**saved, **built} if policy == "launch" else {**built, **saved}
    if absent := [name for name in scheduler.needed(settings, setup.counter, None) if name not in settings]:
        wanted = {name: scheduler.describe(name) for name in absent}
        raise missing_settings(f"The config does not set {', '.join(absent)}", wanted)
    scheduler.check_values({name: value for name, value in settings.items() if name in scheduler.parameters})
    groups = (
        setup.groups
        if snapshot.slot.groups and scheduler.launcher.releases
        else _groups(setup, scheduler, settings, launch.known)
    )
    saved_facts = {name: found.value for name, found in snapshot.launch.items()}
    loaded = scheduler.launcher.loaded(
        replace(setup, scheduler=scheduler, settings=settings, groups=groups, release=launch.release),
        Relaunch(
            {**saved, **built}, launch.known, unread, saved_facts, bool(snapshot.slot.groups), snapshot.progress.samples
        ),
    )
    if changes and policy == "equal":
        cause = f"The launch fails the scheduler's equality check: {'; '.join(changes)}."
        way = ", or set the use-checkpoint flag to keep the saved curve" if loaded.setup else ""
        return Outcome([Finding("equality-check", cause, f"Launch with the saved values{way}.")], notes, loads=False)
    if loaded.setup is None:
        return Outcome(list(loaded.findings), notes, loads=False)
    if changes and policy == "checkpoint":
        notes.append(f"The checkpoint's values win over the launch's, which has {'; '.join(changes)}.")

    new = scheduler.complete(loaded.setup, [])[0].state()
    count = None
    if new.clock.unit == "sample":
        clock = launch.clock((snapshot.progress.samples or new.position) - new.position)
        new, count = replace(new, clock=clock or state.clock), launch.updates_from(snapshot.progress.iteration)
        if count is not None and state.until and count != state.until - state.step:
            notes.append(f"The launch makes {count} more updates, where the run had {state.until - state.step} left.")
    elif state.clock.unit == setup.clock.unit:
        new = replace(new, clock=state.clock, position=state.position)
    differences = [f._replace(cause=" ".join([f.cause, *loaded.notes])) for f in _difference(state, new, count)]
    return Outcome([*loaded.findings, *differences], notes)


def started_afresh(
    launch: NextLaunch, groups: list[dict[str, Any]], scheduler: Scheduler | None = None
) -> State | None:
    """The schedule that the flags alone give, from its beginning; None if they leave that open."""
    scheduler = scheduler or launched_scheduler(launch)
    if scheduler is None or any(name.startswith(SETTING) and name not in launch.known for name in launch.found):
        return None
    settings = {**scheduler.defaults, **launch.settings(scheduler)}
    keeps_data = launch.known.get("skips_scheduler") != "finetune"
    lead = (launch.snapshot.progress.samples or 0) if keeps_data else 0
    clock = launch.clock(lead) if scheduler.unit == "sample" else Clock(scheduler.unit)
    if clock is None or not scheduler.peak_setting or any(name not in settings for name in scheduler.required):
        return None
    own = launch.known.get("decoupled", {})
    try:
        scheduler.check_values(settings)
        setup = Setup(scheduler, settings, [{**own, **g} if g.get(DECOUPLED) else g for g in groups], clock, 0)
        return scheduler.complete(setup, [])[0].state()
    except LrshimError:
        return None


def launched_scheduler(launch: NextLaunch) -> Scheduler | None:
    name = launch.known.get("suggested") or launch.known.get("scheduler")
    return registry.named(name)[0] if name else None


def _restarted(setup: Setup, state: State, launch: NextLaunch) -> Outcome:
    """The scheduler is not loaded, which does no harm if the flags describe the rest of the curve."""
    flag, named = launch.known["skips_scheduler"], launched_scheduler(launch)
    scheduler = setup.scheduler if named is None or named.framework == setup.scheduler.framework else named
    if refused := launch.refusal(scheduler):
        return refused
    marks = [{DECOUPLED: 1} if group.decoupled else {} for group in state.groups]
    new = started_afresh(launch, marks, scheduler)
    iteration = 0 if flag == "finetune" else launch.snapshot.progress.iteration
    count, left = launch.updates_from(iteration), state.horizon and state.horizon - state.step
    cause = f"The launch sets {flag}, with which the scheduler is not loaded"
    if new is None:
        return Outcome([Finding("scheduler-skipped", f"{cause} and the warm-up restarts.", _FRESH)])
    if differences := _difference(state, new, count):
        return Outcome([Finding("scheduler-skipped", f"{cause} and starts over. {differences[0].cause}", _FRESH)])
    if count is not None and left and count < left:
        cause += f". The rate holds, but the run stops after {count} of its {left} remaining updates."
        return Outcome([Finding("scheduler-skipped", cause, "Launch with the flags of `lrshim convert --fresh`.")])
    over = "Adam's state and the data start" if flag == "finetune" else "Adam's state starts"
    return Outcome(notes=[f"{cause}, and its flags give the rest of the curve. {over} over."])


def _scheduler(old: Scheduler, name: str | None, snapshot: Snapshot) -> Scheduler:
    named = registry.named(name) if name else [old]
    if old in named:
        return old
    fitting = [
        scheduler for scheduler in named if snapshot.slot.state is None or scheduler.matches(snapshot.slot.state)
    ]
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


@lru_cache(maxsize=8)  # most releases do the same with a launch
def _difference(old: State, new: State, count: int | None) -> tuple[Finding, ...]:
    """Over the updates that both the run and the launch have."""
    for before, after in zip(old.next_rates, new.next_rates, strict=False):
        if abs(before - after) > EXACT * old.peak:
            return (
                Finding("rate-jump", f"With this launch the rate jumps from {before:.6g} to {after:.6g}.", _REPLAN),
            )
    gap = compare.gap(old, new, min(compare.remaining(old), count or compare.remaining(old)))
    if gap.exact:
        return ()
    cause = (
        f"With this launch the {gap.quantity} leaves its curve at update {gap.parts_at}, by up to "
        f"{gap.error:.3g} of the peak."
    )
    if old.clock.unit == new.clock.unit == "sample" and old.clock.legs(old.position) != new.clock.legs(old.position):
        fix = f"Launch with the old batch size, or say that the change is meant with --to-batch-size {new.clock.size}."
        return (Finding("curve-changes", f"{cause} Its batches are not those that the run would have had.", fix),)
    return (Finding("curve-changes", cause, _REPLAN),)
