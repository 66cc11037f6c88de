"""Applies the user's facts to a State that is already whole."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from lrshim.errors import ContradictionError, SettingsError
from lrshim.reading.ledger import GIVEN, contradiction, same
from lrshim.run import registry
from lrshim.run.facts import SETTING, Fact, Facts
from lrshim.run.given import Given
from lrshim.schedule.regroup import regrouped, with_weight_decay
from lrshim.schedule.state import State
from lrshim.schedule.values import FrozenMap, plain
from lrshim.scheduler.releases import ByRelease

#: The facts that describe a curve, which a whole State has no use for.
OF_THE_CURVE = ("scheduler", "settings", "lr", "batch_ramp")
_SOURCE = "the source"


def confirmed(state: State, given: Given, config: Facts) -> State:
    """A State's curve cannot be described anew, so each fact about it must be one that it has."""
    own = registry.named(state.scheduler)[0] if state.scheduler else None
    if given.scheduler and own not in registry.named(given.scheduler):
        raise contradiction("scheduler", Fact(given.scheduler, GIVEN), Fact(state.scheduler, _SOURCE))
    launched = {name.removeprefix(SETTING): fact for name, fact in config.items() if name.startswith(SETTING)}
    stated = {name: fact for name, fact in launched.items() if fact.is_known and not fact.assumed}
    claims = {name: f for name, f in stated.items() if name in state.settings and not isinstance(f.value, ByRelease)}
    settings = own.formula.normalise(given.settings) if own else given.settings
    unused = {*own.formula.ignored_arguments} - {*own.formula.setting_names} if own else set()
    claims |= {name: Fact(value, GIVEN) for name, value in settings.items() if name not in unused}
    for name, claim in claims.items():
        if name not in state.settings:
            raise _unusable(name)
        if not same(plain(claim.value), plain(state.settings[name])):
            raise contradiction(name, claim, Fact(state.settings[name], _SOURCE))
    if given.lr is not None:
        peak = state.settings.get(own.formula.peak_setting) if own else None
        bases = [group.options.get("initial_lr", peak or group.rate.peak) for group in state.groups]
        if not same(given.lr, bases) and not any(same(given.lr, base) for base in bases):
            raise contradiction("lr", Fact(given.lr, GIVEN), Fact(bases, _SOURCE))
    if given.batch_ramp is not None:
        steady = replace(state.clock, ramp=())
        clock = own.launcher.ramped(given.batch_ramp, steady) if own and steady.unit == "sample" else None
        if clock is None or clock.legs(state.position) != state.clock.legs(state.position):
            raise _unusable("batch_ramp")
    if stated and not stated.keys() & state.settings.keys():
        state = state.noting("The source is a whole curve, so the config's settings were not used.")
    return with_counts(state, given)


def _unusable(name: str) -> ContradictionError:
    return ContradictionError(
        f"{name} was given, but the source is a whole curve that does not have it. Leave it out; to change the "
        "schedule, re-plan it."
    )


def with_counts(state: State, given: Given) -> State:
    """Add what the user says of the run's sizes."""
    if given.step not in (None, state.step) and state.clock.per_update is not None:
        raise contradiction("step", Fact(given.step, GIVEN), Fact(state.step, _SOURCE))
    if given.batch_size and state.clock.unit == "sample":
        if state.clock.per_update is None:
            state = state.rebatched(given.batch_size)
        if given.batch_size != state.clock.size:
            raise contradiction("batch_size", Fact(given.batch_size, GIVEN), Fact(state.clock.size, _SOURCE))
    names = ("batch_size", "processes", "steps_per_epoch", "until", "from_version")
    return replace(state, **{name: getattr(given, name) for name in names if getattr(given, name)})


def from_here_on(state: State, given: Given) -> State:
    """Apply the facts that describe how the run goes on."""
    if given.to_batch_size and (given.to_batch_size != state.batch_size or state.clock.ramps_after(state.position)):
        state = replace(state, until=None if given.until else state.until).rebatched(given.to_batch_size)
    if given.until is not None and given.until < state.step:
        raise SettingsError(f"until is {given.until}, but the run is at update {state.step}. Count it from the start.")
    if given.until and state.known_until is not None and given.until > state.update_at(state.known_until) + 1:
        raise state.past_its_end(given.until - 1)
    if given.weight_decay is not None:
        state = with_weight_decay(state, given.weight_decay)
    state = replace(
        state,
        until=given.until or state.until,
        processes=given.to_processes or state.processes,
        to_version=given.to_version or state.to_version,
    )
    if isinstance(given.groups, Sequence):
        state = replace(state, sources=FrozenMap({**state.sources, "groups": GIVEN}))
    return state if given.groups is None else regrouped(state, given.groups)
