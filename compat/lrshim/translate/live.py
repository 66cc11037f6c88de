"""Evidence from a scheduler object in a running program."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from lrshim.dialects import registry
from lrshim.errors import FormatError
from lrshim.schedule.values import is_number, plain
from lrshim.translate.evidence import Evidence, Found
from lrshim.translate.identify import not_convertible
from lrshim.translate.stamp import plain_state, stamp_of

GROUP_KEYS = [
    "lr",
    "initial_lr",
    "max_lr",
    "min_lr",
    "lr_mult",
    "lr_scale",
    "width_mult",
    "weight_decay",
    "wd_mult",
    "start_wd",
    "end_wd",
    "eps",
    "is_decoupled_lr",
]


def group_options(groups: Iterable[Mapping[Any, Any]]) -> list[dict[str, Any]]:
    """The numbers in an optimizer's groups that bear on a schedule."""
    found = []
    for group in groups:
        options = {key: plain(group[key]) for key in GROUP_KEYS if key in group}
        options.update({"is_decoupled_lr": 1} if plain(group.get("is_decoupled_lr")) is True else {})
        if isinstance(is_default := plain(group.get("default_config")), bool):
            options["default_config"] = int(is_default)
        betas = plain(group.get("betas"))
        if isinstance(betas, list):
            options.update(zip(("beta1", "beta2"), betas, strict=False))
        found.append({key: value for key, value in options.items() if is_number(value) or isinstance(value, float)})
    return found


def unwrapped(live: Any) -> tuple[Any, int | None]:
    """The scheduler inside Accelerate's wrapper or a step driver, and how often the wrapper steps it."""
    inner = getattr(live, "__dict__", {}).get("scheduler")
    if inner is None:
        return live, None
    if not hasattr(live, "split_batches"):
        return inner, None
    each = live.step_with_optimizer and not live.split_batches and type(live).__name__ == "AcceleratedScheduler"
    return inner, sys.modules["accelerate.state"].PartialState().num_processes if each else 1


def evidence_of(outer: Any) -> Evidence:
    live, processes = unwrapped(outer)
    kind = type(live)
    evidence = Evidence(kind.__name__, state_origin="the live scheduler")
    if processes:
        evidence.found["processes"] = Found(processes, "Accelerate")
    optimizer = getattr(live, "optimizer", None) or getattr(outer, "optim", None)
    evidence.groups = group_options(getattr(optimizer, "param_groups", []))
    evidence.rates_trail = not hasattr(live, "state_dict")
    if not evidence.rates_trail:
        evidence.state = plain_state(live.state_dict())
        if stamp_of(evidence.state):
            return evidence
    possible = registry.schedulers() if evidence.state is None else registry.matching(evidence.state)
    for scheduler in sorted(possible, key=lambda scheduler: not scheduler.modules):
        settings = scheduler.settings_of(live) if scheduler.is_class(kind) else None
        if settings is not None:
            evidence.live[scheduler.name] = (plain(settings), plain(scheduler.groups_of(live)))
    if evidence.live:
        return evidence
    if evidence.state is None and not hasattr(live, "lr_schedule"):
        raise FormatError(f"{kind.__name__} is not a source. Pass a path, a state dict, a scheduler or a State.")
    function = live.lr_lambdas[0] if kind.__name__ == "LambdaLR" else None
    raise not_convertible(_name_of(getattr(function, "func", function) or kind))


def _name_of(code: Any) -> str:
    named = code if hasattr(code, "__qualname__") else type(code)
    return f"{named.__module__}.{named.__qualname__}"
