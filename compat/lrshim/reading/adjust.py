"""Applies the user's overrides to a State that is already resolved."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from lrshim.errors import ContradictionError, SettingsError
from lrshim.reading.ledger import GIVEN, contradiction, same
from lrshim.run.config import TrainingConfig
from lrshim.run.facts import Fact
from lrshim.run.overrides import Overrides
from lrshim.schedule.regroup import regroup_schedule, with_weight_decay
from lrshim.schedule.state import State
from lrshim.schedule.values import FrozenMap, plain
from lrshim.scheduler import Scheduler, lookup

_SOURCE = "the source"


def confirm(state: State, overrides: Overrides, config: TrainingConfig) -> State:
    """A State's curve cannot be described anew, so each fact about the curve must be one that the State has."""
    own = lookup.named(state.scheduler)[0] if state.scheduler else None
    if overrides.scheduler and own not in lookup.named(overrides.scheduler):
        raise contradiction("scheduler", Fact(overrides.scheduler, GIVEN), Fact(state.scheduler, _SOURCE))
    launched = {name: fact for name, fact in config.scheduler_args.items() if fact.is_known and not fact.is_assumed}
    _confirm_settings(state, own, launched, overrides.settings)
    if overrides.lr is not None:
        _confirm_lr(state, own, overrides.lr)
    if overrides.batch_ramp is not None:
        _confirm_ramp(state, own, overrides.batch_ramp)
    if launched and not launched.keys() & state.settings.keys():
        state = state.with_notes("The source is a whole curve, so the config's settings were not used.")
    return with_counts(state, overrides)


def _confirm_settings(
    state: State, own: Scheduler | None, launched: Mapping[str, Fact[Any]], given: Mapping[str, Any]
) -> None:
    claims = {name: fact for name, fact in launched.items() if name in state.settings and not fact.by_release}
    settings = own.formula.normalise(given) if own else given
    unused = {*own.formula.ignored_arguments} - {*own.formula.setting_names} if own else set()
    claims |= {name: Fact(value, GIVEN) for name, value in settings.items() if name not in unused}
    for name, claim in claims.items():
        if name not in state.settings:
            raise _unusable(name)
        if not same(plain(claim.value), plain(state.settings[name])):
            raise contradiction(name, claim, Fact(state.settings[name], _SOURCE))


def _confirm_lr(state: State, own: Scheduler | None, lr: object) -> None:
    peak = state.settings.get(own.formula.peak_setting) if own else None
    bases = [group.options.get("initial_lr", peak or group.rate.peak) for group in state.groups]
    if not same(lr, bases) and not any(same(lr, base) for base in bases):
        raise contradiction("lr", Fact(lr, GIVEN), Fact(bases, _SOURCE))


def _confirm_ramp(state: State, own: Scheduler | None, ramp: object) -> None:
    steady = replace(state.clock, ramp=())
    clock = own.launcher.ramped(ramp, steady) if own and steady.unit == "sample" else None
    if clock is None or clock.legs(state.position) != state.clock.legs(state.position):
        raise _unusable("batch_ramp")


def _unusable(name: str) -> ContradictionError:
    return ContradictionError(
        f"{name} was given, but the source is a whole curve that does not have it.",
        "Leave it out; to change the schedule, re-plan it.",
    )


def with_counts(state: State, overrides: Overrides) -> State:
    """Return the State with the run's sizes that the user has given."""
    if overrides.step not in (None, state.step) and state.clock.per_update is not None:
        raise contradiction("step", Fact(overrides.step, GIVEN), Fact(state.step, _SOURCE))
    if overrides.batch_size and state.clock.unit == "sample":
        if state.clock.per_update is None:
            state = state.with_batch_size(overrides.batch_size)
        if overrides.batch_size != state.clock.size:
            raise contradiction("batch_size", Fact(overrides.batch_size, GIVEN), Fact(state.clock.size, _SOURCE))
    names = ("batch_size", "processes", "steps_per_epoch", "until", "from_version")
    return replace(state, **{name: getattr(overrides, name) for name in names if getattr(overrides, name)})


def from_here_on(state: State, overrides: Overrides) -> State:
    """Return the State with the overrides that describe how the run goes on, such as a new batch size."""
    if overrides.to_batch_size and (
        overrides.to_batch_size != state.batch_size or state.clock.ramps_after(state.position)
    ):
        state = replace(state, until=None if overrides.until else state.until).with_batch_size(overrides.to_batch_size)
    if overrides.until is not None and overrides.until < state.step:
        raise SettingsError(
            f"until is {overrides.until}, but the run is at step {state.step}.", "Count it from the start."
        )
    if overrides.until and state.known_until is not None and overrides.until > state.step_at(state.known_until) + 1:
        raise state.past_its_end(overrides.until - 1)
    if overrides.weight_decay is not None:
        state = with_weight_decay(state, overrides.weight_decay)
    state = replace(
        state,
        until=overrides.until or state.until,
        processes=overrides.to_processes or state.processes,
        to_version=overrides.to_version or state.to_version,
    )
    if isinstance(overrides.groups, Sequence):
        state = replace(state, sources=FrozenMap({**state.sources, "groups": GIVEN}))
    return state if overrides.groups is None else regroup_schedule(state, overrides.groups)
