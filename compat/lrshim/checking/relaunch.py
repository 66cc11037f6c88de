"""What new launch settings would do to a checkpoint's schedule, in the stock framework."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from lrshim.checking import ignored
from lrshim.checking.next_launch import NextLaunch, Outcome, failing
from lrshim.errors import ContradictionError, LrshimError, SettingsError, missing_settings
from lrshim.reading.ledger import same
from lrshim.run import registry
from lrshim.run.facts import SETTING
from lrshim.run.snapshot import Snapshot
from lrshim.schedule import compare
from lrshim.schedule.clock import Clock
from lrshim.schedule.state import State
from lrshim.schedule.values import DECOUPLED, EXACT, plain
from lrshim.scheduler import Scheduler, Setup
from lrshim.scheduler.launcher import Finding, Relaunch

_LEFTOVER = "Keep only one of the two. If the other came from `lrshim convert`, take the fraction out."
_REPLAN = (
    "Launch with the old settings, or re-plan from the current rate with `lrshim replan CHECKPOINT --end N -o OUT`."
)
_FRESH = "Drop it, or launch with the flags of `lrshim convert --fresh`."


#: Any launch depends on these.
_DECISIVE = ("scheduler", "suggested", "policy", "skips_scheduler", "refusal", "collision", "decoupled", "until")


def outcome(setup: Setup | None, state: State, launch: NextLaunch) -> Outcome:
    """`setup` is None for a carried curve, which the launch's own settings do not shape."""
    if cause := launch.known.get("collision"):
        result = Outcome([Finding("warmup-leftover", f"{cause}.", _LEFTOVER)])
        result.loads = "refusal" not in launch.known
        return result
    if "refusal" in launch.known:
        return failing(launch.known["refusal"])
    launch.require(_needed(setup, launch))
    if launch.known.get("skips_scheduler"):
        return _restarted(setup, state, launch)
    result = _loaded(setup, state, launch)
    if result.findings and (leftover := launch.known.get("leftover")):
        result.findings.append(Finding("warmup-leftover", f"{leftover}.", _LEFTOVER))
    if result.loads:
        result.findings += ignored.settings(launch)
        iteration = launch.snapshot.progress.iteration
        result.updates = launch.updates_from(state.step if iteration is None else iteration)
    return result


def _needed(setup: Setup | None, launch: NextLaunch) -> list[str]:
    names = [*_DECISIVE, *ignored.ASKED, *(["ranks"] if "needs_ranks" in launch.saved else [])]
    scheduler = launch.scheduler
    if setup and scheduler:
        scheduler = setup.scheduler if setup.scheduler.name.startswith(launch.known.get("scheduler", "")) else scheduler
        names += [SETTING + name for name in scheduler.formula.setting_names]
        names += ["batch_size", "batch_ramp"] if scheduler.formula.unit == "sample" else []
        names += ["built_lr"] if scheduler.formula.default_lr_setting else []
        names += (
            []
            if scheduler.formula.stepped_per_process or SETTING + scheduler.formula.peak_setting in launch.found
            else ["lr"]
        )
    if launch.known.get("policy") != "checkpoint" or launch.known.get("skips_scheduler"):
        return names
    # The saved lengths win, so the launch need not have any.
    absent = {name for name, fact in launch.found.items() if not fact.is_known and fact.value.variables is None}
    return [name for name in names if name not in absent or not name.endswith(("_steps", "until"))]


def _loaded(setup: Setup | None, state: State, launch: NextLaunch) -> Outcome:
    if setup and any(name == "scheduler" or name.startswith(SETTING) for name in launch.found):
        scheduler = _scheduler(setup.scheduler, launch.known.get("scheduler"), launch.snapshot)
        return launch.refusal(scheduler) or _resumed(setup, state, scheduler, launch)
    if (refused := launch.refusal(None)) or not setup:
        return refused or Outcome()
    if setup.scheduler.formula.stepped_per_process or not setup.scheduler.launcher.launch(setup):
        return Outcome(notes=["The config names no scheduler, so the script's own goes on."])
    cause = f"The config names no scheduler, and {setup.scheduler.name} would no longer move the rate."
    return Outcome(
        [Finding("scheduler-skipped", cause, "Put its section back, unless your script passes the scheduler itself.")]
    )


def _resumed(setup: Setup, state: State, scheduler: Scheduler, launch: NextLaunch) -> Outcome:
    snapshot, launched = launch.snapshot, launch.settings(scheduler)
    saved = scheduler.saved.parse(snapshot.slot.state).settings if snapshot.slot.state else {}
    policy = launch.known.get("policy")
    if scheduler.formula.default_lr_setting and "built_lr" in launch.known:
        launched[scheduler.formula.default_lr_setting] = launch.known["built_lr"]
    built = {**scheduler.formula.defaults, **launched}
    compared = built if scheduler.launcher.releases else launched
    compared = {k: v for k, v in compared.items() if SETTING + k in launch.known or SETTING + k not in launch.found}
    changes = [f"{k} {saved[k]!r} -> {v!r}" for k, v in compared.items() if k in saved and plain(saved[k]) != plain(v)]
    settings = {**saved, **built} if policy == "launch" else {**built, **saved}
    if absent := [
        name for name in scheduler.saved.needed_settings(settings, setup.counter, None) if name not in settings
    ]:
        if "passes_on" in launch.found or "built_lr" in launch.found:
            return failing(f"{scheduler.name} needs {', '.join(absent)}")
        wanted = {name: scheduler.formula.describe_setting(name) for name in absent}
        raise missing_settings(f"The config does not set {', '.join(absent)}", wanted)
    scheduler.formula.check_values(
        {name: value for name, value in settings.items() if name in scheduler.formula.setting_names}
    )
    groups = (
        setup.groups
        if snapshot.slot.groups and scheduler.launcher.releases
        else _groups(setup, scheduler, settings, launch.known)
    )
    loaded = scheduler.launcher.loaded(
        replace(setup, scheduler=scheduler, settings=settings, groups=groups, release=launch.release),
        Relaunch({**saved, **built}, launch.known, launch.saved, bool(snapshot.slot.groups), snapshot.progress.samples),
    )
    if changes and policy == "equal":
        cause = f"The launch fails the scheduler's equality check: {'; '.join(changes)}."
        way = ", or set the use-checkpoint flag to keep the saved curve" if loaded.setup else ""
        fix = f"Launch with the saved values, which `lrshim convert CHECKPOINT --to {scheduler.framework}` prints{way}."
        return Outcome([Finding("equality-check", cause, fix)], loads=False)
    if loaded.setup is None:
        return Outcome(list(loaded.findings), loads=False)
    result = Outcome(list(loaded.findings))
    if changes and policy != "launch":
        cause = f"The checkpoint's values win over the launch's, which has {'; '.join(changes)}."
        if policy == "checkpoint":  # the launch has asked for that
            result.notes.append(cause)
        else:
            result.findings.append(Finding("setting-ignored", cause, ignored.REPLAN))
    try:
        new = scheduler.saved.complete_setup(loaded.setup, [])[0].state()
    except SettingsError as error:
        return failing(str(error).rstrip("."))
    count = launch.updates_from(snapshot.progress.iteration)
    if new.clock.unit == "sample":
        new = replace(
            new, clock=launch.clock((snapshot.progress.samples or new.position) - new.position) or state.clock
        )
    elif state.clock.unit == setup.clock.unit:
        new = replace(new, clock=state.clock, position=state.position)
    if count is not None and state.until and count != state.until - state.step:
        result.notes.append(
            f"The launch makes {count} more updates, where the run had {state.until - state.step} left."
        )
    differences = _difference(state, new, count, scheduler.launcher.first_rate_is_saved and bool(snapshot.slot.groups))
    result.findings += [f._replace(cause=" ".join([f.cause, *loaded.notes])) for f in differences]
    return result


def started_afresh(
    launch: NextLaunch, groups: list[dict[str, Any]], scheduler: Scheduler | None = None
) -> State | None:
    """The schedule that the flags alone give, from its beginning; None if they leave that open."""
    scheduler = scheduler or launch.scheduler
    if scheduler is None or any(name.startswith(SETTING) and name not in launch.known for name in launch.found):
        return None
    settings = {**scheduler.formula.defaults, **launch.settings(scheduler)}
    keeps_data = launch.known.get("skips_scheduler") != "finetune"
    lead = (launch.snapshot.progress.samples or 0) if keeps_data else 0
    clock = launch.clock(lead) if scheduler.formula.unit == "sample" else Clock(scheduler.formula.unit)
    if (
        clock is None
        or not scheduler.formula.peak_setting
        or any(name not in settings for name in scheduler.formula.required)
    ):
        return None
    own = launch.known.get("decoupled", {})
    try:
        scheduler.formula.check_values(settings)
        setup = Setup(scheduler, settings, [{**own, **g} if g.get(DECOUPLED) else g for g in groups], clock, 0)
        return scheduler.saved.complete_setup(setup, [])[0].state()
    except LrshimError:
        return None


def _restarted(setup: Setup | None, state: State, launch: NextLaunch) -> Outcome:
    """The scheduler is not loaded, which does no harm if the flags describe the rest of the curve."""
    flag, named = launch.known["skips_scheduler"], launch.scheduler
    scheduler = setup.scheduler if setup and (named is None or named.framework == setup.scheduler.framework) else named
    if refused := launch.refusal(scheduler):
        return refused
    marks = [{DECOUPLED: 1} if group.decoupled else {} for group in state.groups]
    new = started_afresh(launch, marks, scheduler)
    iteration = 0 if flag == "finetune" else launch.snapshot.progress.iteration
    count, left = launch.updates_from(iteration), state.horizon and state.horizon - state.step
    cause = f"The launch has {flag}, with which the scheduler is not loaded"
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
        scheduler for scheduler in named if snapshot.slot.state is None or scheduler.saved.matches(snapshot.slot.state)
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
    if not scheduler.formula.peak_setting and not scheduler.formula.stepped_per_process and "lr" in known:
        return [{**group, "initial_lr": known["lr"]} for group in groups]
    return [{"initial_lr": known.get("lr", setup.base_lrs[0]), **group} for group in groups]


@lru_cache(maxsize=8)  # most releases do the same with a launch
def _difference(old: State, new: State, count: int | None, first_is_saved: bool = False) -> tuple[Finding, ...]:
    """Over the updates that both the run and the launch have."""
    count = compare.remaining(old) if count is None else min(count, compare.remaining(old))
    if first_is_saved:
        old, new, count = old.at(old.step + 1), new.at(new.step + 1), count - 1
    if count <= 0:
        return ()
    for before, after in zip(old.next_rates, new.next_rates, strict=False):
        if abs(before - after) > EXACT * old.peak:
            cause = f"With this launch the rate jumps: update {old.step} uses {after:.6g}, not {before:.6g}."
            return (Finding("rate-jump", cause, _REPLAN),)
    gap = compare.gap(old, new, count)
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
