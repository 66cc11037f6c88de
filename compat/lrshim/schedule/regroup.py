"""Fits a State to the parameter groups of another optimizer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from lrshim.errors import missing, require
from lrshim.schedule.state import Group, State
from lrshim.schedule.values import DECOUPLED, FrozenMap


def on_one_lr(state: State) -> State:
    """Return the State with the embeddings' own learning-rate curve replaced by the main curve."""
    return replace(
        state,
        groups=tuple(replace(g, rate=state.main.rate) if g.decoupled else g for g in state.groups),
        settings=FrozenMap(),
    )


def regroup_schedule(state: State, groups: int | Sequence[int]) -> State:
    """Return the State for other parameter groups.

    `groups` is either their number or, for each of them, the index of the source group that it follows.
    """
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


def with_weight_decay(state: State, value: float) -> State:
    """Return the State with `value` as its largest weight decay. The other groups keep their proportion to it."""
    held = max(group.options.get("weight_decay", 0) for group in state.groups)
    shares = [group.options.get("weight_decay", held) / held if held else 1 for group in state.groups]
    groups = (
        replace(group, options=FrozenMap({**group.options, "weight_decay": value * share}))
        for group, share in zip(state.groups, shares, strict=True)
    )
    return replace(state, groups=tuple(groups))


def fitted(state: State, groups: Sequence[Mapping[str, Any]]) -> State:
    """Return the State with one group for each of an optimizer's `param_groups`."""
    decays = any(group.get("weight_decay") for group in groups)
    pairs = zip(regroup_schedule(state, len(groups)).groups, groups, strict=True)
    return replace(state, groups=tuple(_adopt_wd_mult(source, target, decays) for source, target in pairs))


def _adopt_wd_mult(source: Group, target: Mapping[str, Any], some_decay: bool) -> Group:
    """Return the source group with the target's `wd_mult`, since the target knows which groups skip weight decay."""
    if source.weight_decay is None:
        return source
    share = source.options.get("wd_mult", 1.0)
    if "wd_mult" in target:
        share = target["wd_mult"]
    elif some_decay:
        share = (share or 1.0) if target.get("weight_decay") else 0.0
    return replace(source, options=FrozenMap({**source.options, "wd_mult": share}))
