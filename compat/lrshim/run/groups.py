"""The options of an optimizer's parameter group that bear on its schedule."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lrshim.schedule.values import is_number, plain

_NUMBERS = (
    *("lr", "initial_lr", "max_lr", "min_lr", "lr_mult", "lr_scale", "width_mult"),
    *("weight_decay", "wd_mult", "start_wd", "end_wd", "eps", "momentum", "dampening", "base_momentum", "max_momentum"),
)
GROUP_KEYS = (*_NUMBERS, "is_decoupled_lr", "default_config", "betas")


def options_of(group: Mapping[Any, Any]) -> dict[str, Any]:
    """Return a group's options as numbers, since a stored State can hold nothing else."""
    options = {key: plain(group[key]) for key in _NUMBERS if key in group}
    if plain(group.get("is_decoupled_lr")) is True:
        options["is_decoupled_lr"] = 1
    if isinstance(is_default := plain(group.get("default_config")), bool):
        options["default_config"] = int(is_default)
    if isinstance(betas := plain(group.get("betas")), list):
        options.update(zip(("beta1", "beta2"), betas, strict=False))
    return {key: value for key, value in options.items() if is_number(value) or isinstance(value, float)}
