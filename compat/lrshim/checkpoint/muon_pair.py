"""Treats torch's Muon and the Adam beside it, each with its own scheduler, as one optimizer with one scheduler."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from lrshim.errors import CheckpointError

#: The entries of a scheduler's state that have a value for each group.
_PER_GROUP = ("base_lrs", "_last_lr", "lr_lambdas")


def joined_state(first: Mapping[Any, Any], second: Mapping[Any, Any]) -> dict[Any, Any] | None:
    """Return the state of one scheduler for both optimizers' groups, or None if the two differ in anything else."""
    shared = [{key: value for key, value in state.items() if key not in _PER_GROUP} for state in (first, second)]
    if first.keys() != second.keys() or shared[0] != shared[1] or "base_lrs" not in first:
        return None
    return {**first, **{key: [*first[key], *second[key]] for key in _PER_GROUP if isinstance(first.get(key), list)}}


def split_state(state: Mapping[Any, Any], counts: Sequence[int]) -> list[Any]:
    """Return a scheduler's state as one state for each optimizer. `counts` has each optimizer's number of groups."""
    if odd := next(
        (key for key, own in state.items() if key not in _PER_GROUP and isinstance(own, (list, dict))), None
    ):
        cause = f"Muon and Adam each have a scheduler, and lrshim cannot divide this scheduler's {odd} between the two."
        raise CheckpointError(cause, "Give --to a scheduler that has one stage.")
    parts, start = [], 0
    for count in counts:
        part: Any = copy.copy(state)
        part.update({key: state[key][start : start + count] for key in _PER_GROUP if isinstance(state.get(key), list)})
        parts.append(part)
        start += count
    return parts
