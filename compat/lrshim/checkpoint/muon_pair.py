"""Treats torch's Muon and the Adam beside it, each with its own scheduler, as one optimizer with one scheduler."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

from lrshim.errors import CheckpointError

#: The entries of a scheduler's state that have a value for each group.
_PER_GROUP = ("base_lrs", "_last_lr", "lr_lambdas")
#: The lists that are the same for every group, and the list of a scheduler's stages.
_SHARED, _STAGES = ("_milestones", "milestones"), "_schedulers"


def joined_state(first: Mapping[Any, Any], second: Mapping[Any, Any]) -> dict[Any, Any] | None:
    """Return the state of one scheduler for both optimizers' groups, or None if the two differ in anything else."""
    shared = [{k: value for k, value in state.items() if k not in (*_PER_GROUP, _STAGES)} for state in (first, second)]
    if first.keys() != second.keys() or shared[0] != shared[1] or not first.keys() & {"base_lrs", _STAGES}:
        return None
    joined = {**first, **{key: [*first[key], *second[key]] for key in _PER_GROUP if isinstance(first.get(key), list)}}
    if _STAGES not in first:
        return joined
    stages = [joined_state(one or {}, other or {}) for one, other in zip_longest(first[_STAGES], second[_STAGES])]
    return None if None in stages else {**joined, _STAGES: stages}


def split_state(state: Mapping[Any, Any], counts: Sequence[int]) -> list[Any]:
    """Return a scheduler's state as one state for each optimizer. `counts` has each optimizer's number of groups."""
    known = (*_PER_GROUP, *_SHARED, _STAGES)
    if odd := next((key for key, own in state.items() if key not in known and isinstance(own, (list, dict))), None):
        cause = f"Muon and Adam each have a scheduler, and lrshim cannot divide this scheduler's {odd} between the two."
        raise CheckpointError(cause, "Give --to another scheduler, and leave out --carry.")
    stages = [split_state(stage, counts) for stage in state.get(_STAGES, ())]
    parts, start = [], 0
    for index, count in enumerate(counts):
        part: Any = copy.copy(state)
        part.update({key: state[key][start : start + count] for key in _PER_GROUP if isinstance(state.get(key), list)})
        part.update({_STAGES: [stage[index] for stage in stages]} if stages else {})
        parts.append(part)
        start += count
    return parts
