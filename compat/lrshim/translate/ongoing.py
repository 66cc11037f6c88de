"""Applies the facts that describe a run from here on to a State that is already whole."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from lrshim.errors import SettingsError
from lrshim.schedule.state import State
from lrshim.schedule.values import FrozenMap
from lrshim.translate.evidence import Found
from lrshim.translate.facts import Facts
from lrshim.translate.ledger import GIVEN, contradiction
from lrshim.translate.target import regrouped


def stated(state: State, facts: Facts) -> State:
    """Add the user's facts to a State that is already whole."""
    if facts.step not in (None, state.step) and state.clock.per_update is not None:
        raise contradiction("step", Found(facts.step, GIVEN), Found(state.step, "the source"))
    if facts.batch_size and state.clock.unit == "sample":
        if state.clock.per_update is None:
            state = state.rebatched(facts.batch_size)
        if facts.batch_size != state.clock.size:
            raise contradiction("batch_size", Found(facts.batch_size, GIVEN), Found(state.clock.size, "the source"))
    names = ("batch_size", "processes", "steps_per_epoch", "until", "from_version")
    return replace(state, **{name: getattr(facts, name) for name in names if getattr(facts, name)})


def with_facts(state: State, facts: Facts) -> State:
    """Apply the facts that describe the run from here on."""
    if facts.to_batch_size and (facts.to_batch_size != state.batch_size or state.clock.ramps_after(state.position)):
        state = replace(state, until=None if facts.until else state.until).rebatched(facts.to_batch_size)
    if facts.until is not None and facts.until < state.step:
        raise SettingsError(f"until is {facts.until}, but the run is at update {state.step}. Count it from the start.")
    if facts.weight_decay is not None:
        held = max(group.options.get("weight_decay", 0) for group in state.groups)
        shares = [group.options.get("weight_decay", held) / held if held else 1 for group in state.groups]
        groups = (
            replace(group, options=FrozenMap({**group.options, "weight_decay": facts.weight_decay * share}))
            for group, share in zip(state.groups, shares, strict=True)
        )
        state = replace(state, groups=tuple(groups))
    state = replace(state, until=facts.until or state.until, processes=facts.to_processes or state.processes)
    state = replace(state, to_version=facts.to_version or state.to_version)
    if isinstance(facts.groups, Sequence):
        state = replace(state, sources=FrozenMap({**state.sources, "groups": GIVEN}))
    return state if facts.groups is None else regrouped(state, facts.groups)
