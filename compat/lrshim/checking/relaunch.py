"""Predicts the schedule that a launch resumes in the stock framework, and compares that with the saved schedule."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from lrshim.checking import ignored
from lrshim.checking.next_launch import NextLaunch, Outcome, failing, require_known
from lrshim.errors import ContradictionError, LrshimError, Problem, SettingsError, missing_settings
from lrshim.launch.load_rules import Relaunch, rules_for
from lrshim.reading.ledger import same
from lrshim.run.config import SchedulerSkip, TrainingConfig
from lrshim.run.facts import ABSENT, Fact
from lrshim.run.saved_run import SavedRun
from lrshim.schedule import compare
from lrshim.schedule.clock import Clock
from lrshim.schedule.state import State
from lrshim.schedule.values import DECOUPLED, EXACT, plain
from lrshim.scheduler import Scheduler, Setup, lookup

_REPLAN = (
    "Launch with the settings that the checkpoint was trained with, or that lrshim printed when it wrote it. For a new "
    "plan, run `lrshim replan CHECKPOINT --end N -o OUT`."
)
_FRESH = "Drop it, or launch with the flags of `lrshim convert --fresh`."


def outcome(setup: Setup | None, state: State, launch: NextLaunch) -> Outcome:
    """`setup` is the saved scheduler. It is None for a carried curve, which the launch's own settings do not shape."""
    resume = launch.config.resume
    if resume.conflict.value:
        return Outcome([resume.conflict.value], loads=not resume.refusal.is_known)
    if resume.refusal.value:
        return failing(resume.refusal.value)
    require_known(_needed_facts(setup, launch))
    if resume.skips_scheduler.value:
        return _restarted(setup, state, launch, resume.skips_scheduler.value)
    result = _loaded(setup, state, launch)
    if result.findings and resume.likely_cause.value:
        result.findings.append(resume.likely_cause.value)
    if result.loads:
        result.findings += ignored.settings(launch)
        iteration = launch.saved.progress.iteration
        result.updates = launch.steps_from(state.step if iteration is None else iteration)
    return result


def _needed_facts(setup: Setup | None, launch: NextLaunch) -> Iterator[Fact[Any]]:
    """Yield each of the launch's facts on which the resumed schedule depends."""
    config, resume, scheduler = launch.config, launch.config.resume, launch.scheduler
    uses_saved_lengths = resume.policy.value == "checkpoint" and not resume.skips_scheduler.value

    def length(fact: Fact[Any]) -> Fact[Any]:
        """If the saved lengths win, the launch need not have any."""
        return ABSENT if uses_saved_lengths and fact.question and fact.question.variables is None else fact

    yield from (config.scheduler, config.likely_scheduler, resume.policy, resume.skips_scheduler, resume.refusal)
    yield from (resume.conflict, config.embedding_lr, length(config.until), *resume.overwritten.values())
    if launch.saved.config.ranks_for_the_shards.is_known:
        yield config.ranks
    if not (setup and scheduler):
        return
    formula = (setup.scheduler if setup.scheduler.name.startswith(config.scheduler.value or "") else scheduler).formula
    for name in formula.setting_names:
        argument = config.scheduler_args.get(name, ABSENT)
        yield length(argument) if name.endswith("_steps") else argument
    if formula.unit == "sample":
        yield from (config.batch_size, config.batch_ramp)
    if formula.default_lr_setting:
        yield config.default_lr
    if not (formula.stepped_per_process or formula.peak_setting in config.scheduler_args):
        yield config.lr


def _loaded(setup: Setup | None, state: State, launch: NextLaunch) -> Outcome:
    config = launch.config
    if setup and (config.scheduler.is_set or config.scheduler_args):
        scheduler = _scheduler_built(setup.scheduler, config.scheduler.value, launch.saved)
        return launch.refusal(scheduler) or _resumed(setup, state, scheduler, launch)
    if (refused := launch.refusal(None)) or not setup:
        return refused or Outcome()
    if setup.scheduler.formula.stepped_per_process or not setup.scheduler.launcher.launch(setup):
        return Outcome(notes=["The config names no scheduler, so the script's own goes on."])
    cause = f"The config names no scheduler, and {setup.scheduler.name} would no longer move the learning rate."
    fix = "Put its section back, unless your script passes the scheduler itself."
    return Outcome([Problem("scheduler-skipped", cause, fix)])


class _Settings(NamedTuple):
    """A scheduler's settings as the launch builds it and after the load, and how the launch's differ from the saved."""

    built: dict[str, Any]
    loaded: dict[str, Any]
    changes: str


def _settings(scheduler: Scheduler, launch: NextLaunch) -> _Settings:
    config, formula, state = launch.config, scheduler.formula, launch.saved.scheduler.state
    saved, launched = scheduler.saved.parse(state).settings if state else {}, launch.settings(scheduler)
    if formula.default_lr_setting and config.default_lr.is_known:
        launched[formula.default_lr_setting] = config.default_lr.value
    built = {**formula.defaults, **launched}
    compared = built if rules_for(scheduler).compares_defaults else launched
    changes = "; ".join(
        f"{name} {saved[name]!r} -> {value!r}"
        for name, value in compared.items()
        if name in saved and plain(saved[name]) != plain(value) and not config.scheduler_args.get(name, ABSENT).question
    )
    loaded = {**saved, **built} if config.resume.policy.value == "launch" else {**built, **saved}
    return _Settings({**saved, **built}, loaded, changes)


def _resumed(setup: Setup, state: State, scheduler: Scheduler, launch: NextLaunch) -> Outcome:
    config, formula, rules = launch.config, scheduler.formula, rules_for(scheduler)
    settings, policy = _settings(scheduler, launch), config.resume.policy.value
    needed = scheduler.saved.needed_settings(settings.loaded, setup.counter, None)
    if absent := [name for name in needed if name not in settings.loaded]:
        return _lacks_settings(scheduler, absent, config)
    formula.check_values({name: value for name, value in settings.loaded.items() if name in formula.setting_names})
    groups = setup.groups
    if not (launch.saved.scheduler.groups and rules.keeps_saved_groups):
        groups = _groups_built(setup, scheduler, settings.loaded, config.lr)
    loaded = rules.load(
        replace(setup, scheduler=scheduler, settings=settings.loaded, groups=groups, release=launch.release),
        Relaunch(settings.built, config, launch.saved),
    )
    if settings.changes and policy == "equal":
        return _fails_the_equality_check(scheduler, settings.changes, would_load=loaded.setup is not None)
    result = Outcome([*(config.resume.skipped_state.value or ()), *loaded.problems], loads=loaded.setup is not None)
    if loaded.setup is None:
        return result
    overridden = f"The checkpoint's values win over the launch's, which has {settings.changes}."
    if settings.changes and policy == "checkpoint":  # the launch has asked for that
        result.notes.append(overridden)
    elif settings.changes and policy != "launch":
        result.findings.append(Problem("setting-ignored", overridden, ignored.REPLAN))
    try:
        new = scheduler.saved.complete_setup(loaded.setup, [])[0].state()
    except SettingsError as error:
        return failing(str(error).rstrip("."))
    _compare(state, _on_the_launchs_clock(new, state, setup, launch), scheduler, launch, loaded.notes, result)
    return result


def _lacks_settings(scheduler: Scheduler, absent: Sequence[str], config: TrainingConfig) -> Outcome:
    # Such a launcher hands the constructor exactly the settings that were read.
    if config.forwarded_args.is_set or config.default_lr.is_set:
        return failing(f"{scheduler.name} needs {', '.join(absent)}")
    wanted = {name: scheduler.formula.describe_setting(name) for name in absent}
    raise missing_settings(f"The config does not set {', '.join(absent)}", wanted)


def _fails_the_equality_check(scheduler: Scheduler, changes: str, would_load: bool) -> Outcome:
    cause = f"The launch fails the scheduler's equality check: {changes}."
    way = ", or set the use-checkpoint flag to keep the saved curve" if would_load else ""
    fix = f"Launch with the saved values, which `lrshim convert CHECKPOINT --to {scheduler.framework}` prints{way}."
    return Outcome([Problem("equality-check", cause, fix)], loads=False)


def _on_the_launchs_clock(new: State, state: State, setup: Setup, launch: NextLaunch) -> State:
    if new.clock.unit == "sample":
        lead = (launch.saved.progress.samples or new.position) - new.position
        return replace(new, clock=launch.clock(lead) or state.clock)
    return replace(new, clock=state.clock, position=state.position) if state.clock.unit == setup.clock.unit else new


def _compare(
    old: State, new: State, scheduler: Scheduler, launch: NextLaunch, explanation: Sequence[str], result: Outcome
) -> None:
    """Add to `result` how the resumed schedule differs from the saved one."""
    count = launch.steps_from(launch.saved.progress.iteration)
    if count is not None and old.until and count != old.until - old.step:
        result.notes.append(f"The launch makes {count} more steps, where the run had {old.until - old.step} left.")
    first_is_saved = scheduler.launcher.first_lr_is_saved and bool(launch.saved.scheduler.groups)
    for problem in _differences(old, new, count, first_is_saved):
        result.findings.append(problem._replace(cause=" ".join([problem.cause, *explanation])))


def started_afresh(
    launch: NextLaunch, groups: list[dict[str, Any]], skip: SchedulerSkip, scheduler: Scheduler | None = None
) -> State | None:
    """Return the schedule that the launch's settings alone give from its beginning, or None if they leave it open."""
    config, scheduler = launch.config, scheduler or launch.scheduler
    if scheduler is None or any(fact.question for fact in config.scheduler_args.values()):
        return None
    formula = scheduler.formula
    settings = {**formula.defaults, **launch.settings(scheduler)}
    lead = 0 if skip.restarts_the_run else launch.saved.progress.samples or 0
    clock = launch.clock(lead) if formula.unit == "sample" else Clock(formula.unit)
    if clock is None or not formula.peak_setting or any(name not in settings for name in formula.required):
        return None
    embeddings = config.embedding_lr.value or {}
    try:
        formula.check_values(settings)
        setup = Setup(scheduler, settings, [{**embeddings, **g} if g.get(DECOUPLED) else g for g in groups], clock, 0)
        return scheduler.saved.complete_setup(setup, [])[0].state()
    except LrshimError:
        return None


def _restarted(setup: Setup | None, state: State, launch: NextLaunch, skip: SchedulerSkip) -> Outcome:
    """The scheduler is not loaded, which does no harm if the launch's settings describe the rest of the curve."""
    named = launch.scheduler
    scheduler = setup.scheduler if setup and (named is None or named.framework == setup.scheduler.framework) else named
    if refused := launch.refusal(scheduler):
        return refused
    groups = [{DECOUPLED: 1} if group.decoupled else {} for group in state.groups]
    new = started_afresh(launch, groups, skip, scheduler)
    count = launch.steps_from(0 if skip.restarts_the_run else launch.saved.progress.iteration)
    left = state.horizon and state.horizon - state.step
    cause = f"The launch has {skip.setting}, with which the scheduler is not loaded"
    if new is None:
        return Outcome([Problem("scheduler-skipped", f"{cause} and the warm-up restarts.", _FRESH)])
    if differences := _differences(state, new, count):
        return Outcome([Problem("scheduler-skipped", f"{cause} and starts over. {differences[0].cause}", _FRESH)])
    if count is not None and left and count < left:
        cause += f". The learning rate holds, but the run stops after {count} of its {left} remaining steps."
        return Outcome([Problem("scheduler-skipped", cause, "Launch with the flags of `lrshim convert --fresh`.")])
    over = "Adam's state and the data start" if skip.restarts_the_run else "Adam's state starts"
    return Outcome(notes=[f"{cause}, and its flags give the rest of the curve. {over} over."])


def _scheduler_built(old: Scheduler, name: str | None, saved: SavedRun) -> Scheduler:
    named, state = lookup.named(name) if name else [old], saved.scheduler.state
    if old in named:
        return old
    fitting = [scheduler for scheduler in named if state is None or scheduler.saved.matches(state)]
    if not fitting:
        cause = f"The config is for {name}, which cannot load the state of {old.name}."
        raise ContradictionError(cause, "Use `lrshim convert`.")
    return fitting[0]


def _groups_built(
    setup: Setup, scheduler: Scheduler, settings: Mapping[str, Any], lr: Fact[Any]
) -> list[dict[str, Any]]:
    """Return the saved groups without the options that only repeated the old settings."""
    groups = [
        {k: v for k, v in g.items() if not (k in settings and same(v, setup.settings.get(k)))} for g in setup.groups
    ]
    if lr.is_known and not (scheduler.formula.peak_setting or scheduler.formula.stepped_per_process):
        if isinstance(lr.value, list):
            # A launch that builds its groups from patterns does not show which group has which learning rate.
            added = [value for value in lr.value if value not in setup.base_lrs]
            bases = [base if base in lr.value else (added or lr.value)[0] for base in setup.base_lrs]
            if added and bases == setup.base_lrs:
                bases[-1] = added[0]
            return [{**group, "initial_lr": base} for group, base in zip(groups, bases, strict=True)]
        return [{**group, "initial_lr": lr.value} for group in groups]
    return [{"initial_lr": lr.value if lr.is_known else setup.base_lrs[0], **group} for group in groups]


@lru_cache(maxsize=8)  # most releases do the same with a launch
def _differences(old: State, new: State, count: int | None, first_is_saved: bool = False) -> tuple[Problem, ...]:
    """Compare two schedules over the optimizer steps that both the run and the launch have."""
    count = compare.remaining(old) if count is None else min(count, compare.remaining(old))
    if first_is_saved:
        old, new, count = old.at(old.step + 1), new.at(new.step + 1), count - 1
    if count <= 0:
        return ()
    for before, after in zip(old.next_rates, new.next_rates, strict=False):
        if abs(before - after) > EXACT * old.peak:
            cause = f"With this launch the learning rate jumps: step {old.step} uses {after:.6g}, not {before:.6g}."
            return (Problem("rate-jump", cause, _REPLAN),)
    gap = compare.gap(old, new, count)
    if gap.exact:
        return ()
    cause = (
        f"With this launch the {gap.quantity} leaves its curve at step {gap.parts_at}, by up to "
        f"{gap.error:.3g} of the peak."
    )
    if old.clock.unit == new.clock.unit == "sample" and old.clock.legs(old.position) != new.clock.legs(old.position):
        fix = f"Launch with the old batch size, or say that the change is meant with --to-batch-size {new.clock.size}."
        return (Problem("curve-changes", f"{cause} Its batches are not those that the run would have had.", fix),)
    return (Problem("curve-changes", cause, _REPLAN),)
