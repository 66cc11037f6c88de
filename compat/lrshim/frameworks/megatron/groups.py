"""Megatron's parameter groups, and the embeddings' group (--decoupled-lr) among them.

A group's *bounds* are its `max_lr` and `min_lr`. They override the scheduler's settings of the same names.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lrshim.errors import Problem, missing
from lrshim.frameworks.megatron import history
from lrshim.schedule.values import DECOUPLED, FrozenMap
from lrshim.scheduler import Settings, Setup
from lrshim.scheduler.releases import Release

if TYPE_CHECKING:
    from lrshim.schedule.state import Group, State

BOUNDS = ("max_lr", "min_lr")
#: The key with which Megatron 0.15 and earlier flags the embeddings' group.
FLAGGED = "is_decoupled_lr"
#: Marks an embeddings' group of a target checkpoint, whose bounds must differ from those of the main group.
_KEPT_APART = "kept_apart"


def bounds(group: Settings, settings: Settings) -> tuple[float, float]:
    """Return a group's (max_lr, min_lr), taking from the scheduler's settings whichever the group lacks."""
    return group.get("max_lr", settings["max_lr"]), group.get("min_lr", settings["min_lr"])


def marked(groups: Sequence[Settings], decoupled: Settings | None) -> list[dict[str, Any]]:
    """Return copies of the groups, with the DECOUPLED option set on the embeddings' groups.

    `decoupled` holds the embeddings' bounds if the launch had --decoupled-lr, and is None otherwise.
    """
    if not groups:
        return [{}, {**decoupled, DECOUPLED: 1}] if decoupled else []
    chosen = [group for group in groups if group.get(FLAGGED)]
    if decoupled and not chosen:
        own = [group for group in groups if not group.get("default_config")]
        alike = [group for group in own if group.get("max_lr") == decoupled["max_lr"]]
        chosen = alike or [group for group in own if "default_config" in group]
        chosen = chosen if len(chosen) < len(groups) else []
    return [{**group, DECOUPLED: 1} if group in chosen else dict(group) for group in groups]


def decoupled_bounds(setup: Setup) -> tuple[float, float] | None:
    """Return the (max_lr, min_lr) of the embeddings' group, or None if the setup has no such group."""
    return next((bounds(group, setup.settings) for group in setup.groups if group.get(DECOUPLED)), None)


def adopt_bounds(setup: Setup, source: State) -> Setup:
    """Return the setup with the scheduler's bounds set to a main group's, and the embeddings' group marked."""
    marks = [{key: 1 for key in (DECOUPLED, FLAGGED) if key in group.options} for group in source.groups]
    groups = [{**group, **mark} for group, mark in zip(setup.groups, marks, strict=True)]
    main = [bounds(group, setup.settings) for group in groups if not group.get(DECOUPLED)]
    own = bounds({}, setup.settings)
    own = main[0] if main and own not in main else own
    for group, origin in zip(groups, source.groups, strict=True):
        if origin.options.get(_KEPT_APART) and bounds(group, setup.settings) == own:
            # Megatron finds each saved group by its bounds, so it would confuse two groups with equal bounds.
            group["max_lr"] = math.nextafter(own[0], math.inf)
    return replace(setup, settings={**setup.settings, **dict(zip(BOUNDS, own, strict=True))}, groups=groups)


def matched(state: State, target: Sequence[Settings]) -> State:
    """Return the State with one group for each of a target checkpoint's groups.

    The checkpoint's embeddings follow the source's embeddings, and its other groups follow the source's main curve.
    """
    has_decoupled = any(group.get(DECOUPLED) for group in target)
    if state.shares_one_curve and not has_decoupled and not any(group.decoupled for group in state.groups):
        return state
    groups = []
    for source, group in zip(_choose_source_groups(state, target), target, strict=True):
        options = {key: value for key, value in source.options.items() if key not in (DECOUPLED, FLAGGED, "wd_mult")}
        if group.get(DECOUPLED):
            options |= {DECOUPLED: 1, _KEPT_APART: 1}
            if FLAGGED in group:
                options[FLAGGED] = 1
        groups.append(replace(source, options=FrozenMap(options)))
    return replace(state, groups=tuple(groups))


def _choose_source_groups(state: State, target: Sequence[Settings]) -> list[Group]:
    """Return the source group that each target group follows: by its kind if possible, and otherwise by position."""
    has_decoupled = any(group.get(DECOUPLED) for group in target)
    rest = [group for group in state.groups if not group.decoupled]
    by_kind = len({group.rate for group in rest}) == 1 and (has_decoupled or not state.decouples)
    if by_kind and ("groups" not in state.sources or len(state.groups) == 1):
        main = max(rest, key=lambda group: group.options.get("weight_decay", 0))
        embeddings = next((group for group in state.groups if group.decoupled), main)
        return [embeddings if group.get(DECOUPLED) else main for group in target]
    followed = [state.groups[0]] * len(target) if len(state.groups) == 1 else list(state.groups)
    _require_launchable(followed, target, state)
    return followed


def _require_launchable(followed: Sequence[Group], target: Sequence[Settings], state: State) -> None:
    """Ask for --groups if the counts differ, or if groups that the launch gives the same bounds need two curves."""
    kinds = [(group.get(DECOUPLED), *map(group.get, BOUNDS)) for group in target]
    curves = {(kind, source.rate) for kind, source in zip(kinds, followed, strict=False)}
    if len(followed) != len(target) or len(curves) > len(set(kinds)):
        cause = (
            f"The source has {len(state.groups)} groups on different curves, which do not fit the {len(target)} that "
            "this checkpoint's launch builds. Only a checkpoint saved with --decoupled-lr has a second learning rate, "
            "for the embeddings"
        )
        raise missing("groups", cause, f"the source group, from 0 to {len(state.groups) - 1}, that each group follows")


def confusion(groups: Sequence[Settings], release: Release | None) -> Problem | None:
    """Return a finding if this release cannot tell the embeddings' saved group from the main group."""
    if release is None or not any(group.get(DECOUPLED) for group in groups):
        return None
    flagged = any(group.get(FLAGGED) for group in groups)
    if (release <= history.FLAGS_DECOUPLED) if flagged else (release >= history.MATCHES_BOUNDS):
        return None
    cause = (
        f"Megatron {release} cannot tell the embeddings' saved group from the main group. The load fails or, with the "
        "distributed optimizer, silently gives both groups the same learning rate."
    )
    fit = history.FLAGS_DECOUPLED if flagged else history.MATCHES_BOUNDS
    way = "earlier" if flagged else "later"
    return Problem("group-bounds", cause, f"Resume on {fit} or {way}, and say so with --to-version {fit}.")
