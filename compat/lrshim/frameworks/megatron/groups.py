"""Megatron's optimizer groups, whose bounds outrank the scheduler's, and the embeddings' group among them."""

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
    from lrshim.schedule.state import State

BOUNDS = ("max_lr", "min_lr")
#: Set on the groups that releases up to 0.15 saved, and on a target's group that must differ from its main one.
FLAGGED, KEPT_APART = "is_decoupled_lr", "kept_apart"


def bounds(group: Settings, settings: Settings) -> tuple[float, float]:
    return group.get("max_lr", settings["max_lr"]), group.get("min_lr", settings["min_lr"])


def marked(groups: Sequence[Settings], decoupled: Settings | None) -> list[dict[str, Any]]:
    """The groups with the embeddings' one marked. `decoupled` has its bounds, if the launch asked for one."""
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
    return next((bounds(group, setup.settings) for group in setup.groups if group.get(DECOUPLED)), None)


def adopted(setup: Setup, source: State) -> Setup:
    """An export whose own bounds are its main group's, and that knows which group is the embeddings'."""
    marks = [{key: 1 for key in (DECOUPLED, FLAGGED) if key in group.options} for group in source.groups]
    groups = [{**group, **mark} for group, mark in zip(setup.groups, marks, strict=True)]
    main = [bounds(group, setup.settings) for group in groups if not group.get(DECOUPLED)]
    own = bounds({}, setup.settings)
    own = main[0] if main and own not in main else own
    for group, origin in zip(groups, source.groups, strict=True):
        if origin.options.get(KEPT_APART) and bounds(group, setup.settings) == own:
            # Megatron finds each saved group by its bounds, so equal ones would be taken for one.
            group["max_lr"] = math.nextafter(own[0], math.inf)
    return replace(setup, settings={**setup.settings, **dict(zip(BOUNDS, own, strict=True))}, groups=groups)


def matched(state: State, target: Sequence[Settings]) -> State:
    """The State on a checkpoint's groups: the embeddings' curve for theirs, and the main one for the rest."""
    has_decoupled = any(group.get(DECOUPLED) for group in target)
    if state.shares_one_curve and not has_decoupled and not any(group.decoupled for group in state.groups):
        return state
    rest = [group for group in state.groups if not group.decoupled]
    by_kind = len({group.rate for group in rest}) == 1 and (has_decoupled or not state.decouples)
    if by_kind and ("groups" not in state.sources or len(state.groups) == 1):
        main = max(rest, key=lambda group: group.options.get("weight_decay", 0))
        embeddings = next((group for group in state.groups if group.decoupled), main)
        followed = [embeddings if group.get(DECOUPLED) else main for group in target]
    else:
        followed = list(state.groups) * (len(target) if len(state.groups) == 1 else 1)
        _require_launchable(followed, target, state)
    groups = []
    for source, group in zip(followed, target, strict=True):
        options = {key: value for key, value in source.options.items() if key not in (DECOUPLED, FLAGGED, "wd_mult")}
        marks = {DECOUPLED: 1, KEPT_APART: 1, **({FLAGGED: 1} if FLAGGED in group else {})}
        groups.append(replace(source, options=FrozenMap({**options, **(marks if group.get(DECOUPLED) else {})})))
    return replace(state, groups=tuple(groups))


def _require_launchable(followed: Sequence[Any], target: Sequence[Settings], state: State) -> None:
    """Groups that the launch gives one pair of bounds cannot follow two curves."""
    kinds = [(group.get(DECOUPLED), *map(group.get, BOUNDS)) for group in target]
    curves = {(kind, source.rate) for kind, source in zip(kinds, followed, strict=False)}
    if len(followed) != len(target) or len(curves) > len(set(kinds)):
        cause = (
            f"The source has {len(state.groups)} groups on different curves, which do not fit the {len(target)} that "
            "this checkpoint's launch builds. Only one saved with --decoupled-lr has a second rate, for the embeddings"
        )
        raise missing("groups", cause, f"the source group, from 0 to {len(state.groups) - 1}, that each group follows")


def confusion(groups: Sequence[Settings], release: Release | None) -> Problem | None:
    """What is wrong if a release cannot tell the embeddings' saved group from the main one."""
    if release is None or not any(group.get(DECOUPLED) for group in groups):
        return None
    flagged = any(group.get(FLAGGED) for group in groups)
    if (release <= history.FLAGS_DECOUPLED) if flagged else (release >= history.MATCHES_BOUNDS):
        return None
    cause = (
        f"Megatron {release} cannot tell these embeddings' group from the main one. The load fails or, with the "
        "distributed optimizer, puts both on one rate in silence."
    )
    fit = history.FLAGS_DECOUPLED if flagged else history.MATCHES_BOUNDS
    way = "earlier" if flagged else "later"
    return Problem("group-bounds", cause, f"Resume on {fit} or {way}, and say so with --to-version {fit}.")
