"""Reads and writes an optimizer's parameter groups, whose learning rates may be floats or tensors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from lrshim.errors import missing
from lrshim.schedule.values import plain

Group = dict[str, Any]


def set_value(group: Group, key: str, value: Any) -> None:
    """Set `group[key]`. A tensor is filled in place, because a captured CUDA graph holds on to that tensor."""
    held = group.get(key)
    if hasattr(held, "fill_"):
        held.fill_(value.squeeze() if hasattr(value, "squeeze") else value)  # type: ignore[union-attr]
    else:
        group[key] = value


def set_lr(scheduler: Any, lr: Any) -> None:
    """Give every group of the scheduler's optimizer the same learning rate.

    Looking for tensors costs more than the writing, so a list of groups that had no tensor is not searched again.
    """
    groups = scheduler.optimizer.param_groups
    searched, count = scheduler._plain_groups
    if groups is searched and len(groups) == count and type(groups[0].get("lr")) is type(groups[-1].get("lr")) is float:
        for group in groups:
            group["lr"] = lr
        return
    for group in groups:
        set_value(group, "lr", lr)
    if groups and all(type(group["lr"]) is float for group in groups):
        scheduler.__dict__["_plain_groups"] = groups, len(groups)


def set_lrs(groups: list[Group], lrs: list[Any]) -> list[Any]:
    """Give each group its own learning rate, and return the floats or tensors that the groups then hold.

    As in the stock schedulers, groups beyond the end of `lrs` are left alone.
    """
    held = lrs
    for group, lr in zip(groups, lrs):  # noqa: B905 - the keyword costs more than the loop
        if type(group.get("lr")) is float:
            group["lr"] = lr
        else:
            set_value(group, "lr", lr)
            held = []
    return held or [group["lr"] for group in groups]


def set_momentum(group: Group, value: float) -> None:
    """Set a group's Adam beta1 or SGD momentum, whichever the group has."""
    if "betas" in group:
        group["betas"] = (value, *group["betas"][1:])
    elif "momentum" in group:
        set_value(group, "momentum", value)


def scale_lrs(bases: list[Any], factor: float) -> list[Any]:
    """Return each base learning rate times `factor`, with a single multiplication if all are equal."""
    if bases and bases.count(bases[0]) == len(bases):
        return [bases[0] * factor] * len(bases)
    return [base * factor for base in bases]


def match_group_count(bases: list[Any], count: int) -> list[Any]:
    """Return saved learning rates as a list for `count` groups. The count may change only if all are equal."""
    if len(bases) == count:
        return bases
    if len(set(plain(bases))) > 1:
        cause = f"The state has {len(bases)} groups with different learning rates, and the optimizer {count}"
        raise missing("groups", cause, "for lrshim.resume, the saved group that each group follows")
    return bases[:1] * count


def clone_if_tensor(value: Any) -> Any:
    return value.clone() if hasattr(value, "clone") else value


def snapshot(groups: Iterable[Group]) -> list[tuple[Group, Group, Group]]:
    """Return what `restore` needs: each group, a copy of its entries, and clones of the tensors a step would fill."""
    return [
        (group, dict(group), {key: clone_if_tensor(group[key]) for key in ("lr", "weight_decay") if key in group})
        for group in groups
    ]


def restore(saved: list[tuple[Group, Group, Group]]) -> None:
    """Put the groups back as they were when `snapshot` was called."""
    for group, entries, values in saved:
        group.clear()
        group.update(entries)
        for key, value in values.items():
            set_value(group, key, value)
