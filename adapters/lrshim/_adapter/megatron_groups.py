"""The helpers for parameter groups in Megatron's scheduler module, which `lrshim.megatron` exports."""

from __future__ import annotations

from typing import Any, TypedDict

from lrshim._adapter.groups import Group
from lrshim.errors import require


class ParamGroupOverride(TypedDict, total=False):
    """A parameter group's own values, which override the scheduler's."""

    max_lr: float
    min_lr: float
    start_wd: float
    end_wd: float
    wd_mult: float
    optimizer: str


def get_canonical_lr_for_logging(param_groups: list[Group]) -> Any:
    """Return the learning rate of the first group on the default schedule, taking a sparse-attention indexer last."""
    default = [group for group in param_groups if group.get("default_config")]
    return min(default, key=lambda group: bool(group.get("is_dsa_indexer")), default={}).get("lr")


def get_indexer_lr_for_logging(param_groups: list[Group]) -> Any:
    """Return the learning rate of the sparse-attention indexer's group, or None if there is no such group."""
    return next((group.get("lr") for group in param_groups if group.get("is_dsa_indexer")), None)


def param_group_override_to_tuple(
    param_group_override: ParamGroupOverride | None,
) -> tuple[tuple[str, Any], ...] | None:
    """Return an override as a sorted tuple of its items, which can be used as the key of a dict."""
    return None if param_group_override is None else tuple(sorted(param_group_override.items()))


def combine_param_group_overrides(param_group_overrides: list[ParamGroupOverride | None]) -> ParamGroupOverride:
    """Merge several overrides into one. Raise ValueError if two give different values for the same key."""
    combined: Any = {}
    for key, value in (item for override in filter(None, param_group_overrides) for item in override.items()):
        first = combined.setdefault(key, value)
        require(first == value, f"Conflicting overrides for {key}: {first} and {value}. Give a parameter only one")
    return combined  # type: ignore[no-any-return]
