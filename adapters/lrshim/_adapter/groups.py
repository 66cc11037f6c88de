"""Writes to an optimizer's groups."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from lrshim.errors import missing
from lrshim.schedule.values import plain

Group = dict[str, Any]


def put(group: Group, key: str, value: Any) -> None:
    """Set a value; a tensor is filled in place, since a captured CUDA graph holds on to it."""
    held = group.get(key)
    if hasattr(held, "fill_"):
        held.fill_(value.squeeze() if hasattr(value, "squeeze") else value)  # type: ignore[union-attr]
    else:
        group[key] = value


def set_rate(scheduler: Any, rate: Any) -> None:
    """Looking for tensors costs more than the writing, so a list of groups that had none is not searched again."""
    groups = scheduler.optimizer.param_groups
    searched, count = scheduler._plain_groups
    if groups is searched and len(groups) == count and type(groups[0].get("lr")) is type(groups[-1].get("lr")) is float:
        for group in groups:
            group["lr"] = rate
        return
    for group in groups:
        put(group, "lr", rate)
    if groups and all(type(group["lr"]) is float for group in groups):
        scheduler.__dict__["_plain_groups"] = groups, len(groups)


def set_rates(groups: list[Group], rates: list[Any]) -> list[Any]:
    """Returns what the groups now hold. As in the originals, a group beyond the rates is left alone."""
    held = rates
    for group, rate in zip(groups, rates):  # noqa: B905 - the keyword costs more than the loop
        if type(group.get("lr")) is float:
            group["lr"] = rate
        else:
            put(group, "lr", rate)
            held = []
    return held or [group["lr"] for group in groups]


def set_momentum(group: Group, value: float) -> None:
    if "betas" in group:
        group["betas"] = (value, *group["betas"][1:])
    elif "momentum" in group:
        put(group, "momentum", value)


def scaled(bases: list[Any], factor: float) -> list[Any]:
    if bases and bases.count(bases[0]) == len(bases):
        return [bases[0] * factor] * len(bases)
    return [base * factor for base in bases]


def one_for_each(bases: list[Any], count: int) -> list[Any]:
    """A state's base rates for `count` groups. Only equal ones can serve another number of groups."""
    if len(bases) == count:
        return bases
    if len(set(plain(bases))) > 1:
        cause = f"The state has {len(bases)} groups with different rates, and the optimizer {count}"
        raise missing("groups", cause, "for lrshim.resume, the saved group that each group follows")
    return bases[:1] * count


def copy_of(value: Any) -> Any:
    return value.clone() if hasattr(value, "clone") else value


def snapshot(groups: Iterable[Group]) -> list[tuple[Group, Group, Group]]:
    """Each group, its entries, and copies of the tensors that a scheduler would fill."""
    return [(g, dict(g), {k: copy_of(g[k]) for k in ("lr", "weight_decay") if k in g}) for g in groups]


def restore(saved: list[tuple[Group, Group, Group]]) -> None:
    for group, entries, values in saved:
        group.clear()
        group.update(entries)
        for key, value in values.items():
            put(group, key, value)
