"""Fits a State to a target's counter and to its optimizer's groups."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from lrshim.dialects import releases
from lrshim.dialects.releases import Release
from lrshim.dialects.scheduler import Scheduler, require
from lrshim.errors import missing
from lrshim.schedule.carried import Carried
from lrshim.schedule.clock import Clock
from lrshim.schedule.state import Group, State
from lrshim.schedule.values import DECOUPLED, FrozenMap
from lrshim.translate.position import epoch_clock


def counter_for(state: State, scheduler: Scheduler) -> tuple[Clock, float]:
    """The target's clock, and what its counter would read had it run from the start."""
    if scheduler.unit == state.clock.unit != "step":
        return state.clock, state.position
    if scheduler.unit == "sample":
        clock = Clock("sample", state.known_batch_size())
    elif scheduler.unit == "epoch":
        clock = epoch_clock(state.steps_per_epoch)
        return clock, state.step / round(1 / clock.size)
    else:
        clock = Clock("step", (state.processes or 1) if scheduler.per_process else 1)
    state.clock.size  # noqa: B018 - asks for the source's batch size if that is missing
    return clock, state.step * clock.size


def release_for(state: State, scheduler: Scheduler) -> Release | None:
    """The target's release: the one given, or the source's if it stays in its framework."""
    version = state.to_version or (state.from_version if state.framework == scheduler.framework else None)
    return releases.named(version, scheduler.releases) if version and scheduler.releases else None


def on_one_rate(state: State) -> State:
    """The State with the embeddings on the main curve."""
    return replace(
        state,
        groups=tuple(replace(g, rate=state.main.rate) if g.decoupled else g for g in state.groups),
        settings=FrozenMap(),
    )


def regrouped(state: State, groups: int | Sequence[int]) -> State:
    """The State for a number of groups, or for groups that each follow the source group named."""
    have = len(state.groups)
    if not isinstance(groups, int):
        require(max(groups) < have, f"groups names source group {max(groups)}, but they run from 0 to {have - 1}")
        return replace(state, groups=tuple(state.groups[index] for index in groups))
    if groups == have:
        return state
    if not state.shares_one_curve:
        cause = f"The source has {have} groups on different curves, and the target has {groups}"
        raise missing("groups", cause, f"the source group, from 0 to {have - 1}, that each target group follows")
    decayed = max(state.groups, key=lambda group: group.options.get("weight_decay", 0))
    options = FrozenMap({key: value for key, value in decayed.options.items() if key not in ("wd_mult", DECOUPLED)})
    return replace(state, groups=(replace(decayed, options=options),) * groups)


def carry(state: State, scheduler: Scheduler, groups: Sequence[Mapping[str, Any]] | None) -> Carried:
    """Put a State on a scheduler's counter, for an optimizer with these groups if they are known."""
    clock, counter = counter_for(state, scheduler)
    return Carried(fitted(state, groups) if groups else state, scheduler.name, clock, counter)


def fitted(state: State, groups: Sequence[Mapping[str, Any]]) -> State:
    """The State with one group for each of an optimizer's."""
    decays = any(group.get("weight_decay") for group in groups)
    pairs = zip(regrouped(state, len(groups)).groups, groups, strict=True)
    return replace(state, groups=tuple(_with_multiplier(source, target, decays) for source, target in pairs))


def _with_multiplier(source: Group, target: Mapping[str, Any], some_decay: bool) -> Group:
    """The target knows best which of its groups are exempt from weight decay."""
    if source.weight_decay is None:
        return source
    share = source.options.get("wd_mult", 1.0)
    if "wd_mult" in target:
        share = target["wd_mult"]
    elif some_decay:
        share = (share or 1.0) if target.get("weight_decay") else 0.0
    return replace(source, options=FrozenMap({**source.options, "wd_mult": share}))
