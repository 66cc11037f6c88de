"""torch's state dict of an optimizer, which most layouts are made of."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from lrshim.errors import CheckpointError
from lrshim.formats import tensors
from lrshim.formats.scalars import as_count
from lrshim.formats.torchfile.file import TorchFile
from lrshim.formats.torchfile.nodes import view
from lrshim.optimizer.adam import Adam, Group, Parameter, Settings, unwrapped
from lrshim.optimizer.kinds import FIRST, SECOND, IncompleteError, as_incomplete, require_adam
from lrshim.schedule.values import is_number

_DECOUPLED = "decoupled_weight_decay"


def settings_of(group: Mapping[str, Any], label: str) -> Settings:
    betas = group.get("betas")
    values = (*betas, group.get("eps"), group.get("weight_decay", 0.0)) if isinstance(betas, (list, tuple)) else ()
    if len(values) != 4 or not all(map(is_number, values)):
        raise CheckpointError(f"{label}: A group in it lacks Adam's betas or epsilon. Use a whole state_dict().")
    return Settings(*map(float, values))  # type: ignore[arg-type]


def parameter_in(file: TorchFile, node: Any, group: Mapping[str, Any], master_key: str = "") -> Parameter:
    """From one entry of `state`. Fused Adams keep the step in the group."""
    entries = view(node)
    if not entries:
        return Parameter()
    require_adam(entries.keys(), group, file.label)
    with as_incomplete():
        first, second, master = (file.tensor(entries.get(key)) for key in (FIRST, SECOND, master_key))
    step = as_count(file.plain(entries.get("step", group.get("step"))))
    if not (first and second) or step is None or {first.size} != {second.size, (master or first).size}:
        raise IncompleteError(f"{file.label}: A parameter in it lacks a moment or its step. Use a whole state_dict().")
    return Parameter(None, first, second, master, step)


def groups_in(file: TorchFile, node: Any) -> list[dict[str, Any]]:
    groups = file.plain(node if isinstance(node, list) else view(node).get("param_groups"))
    if not (isinstance(groups, list) and groups and all(isinstance(group, dict) for group in groups)):
        raise CheckpointError(f"{file.label}: It has no list of groups. Use a whole state_dict().")
    return groups


def members(group: Mapping[str, Any], label: str) -> list[Any]:
    """Indexes, or names."""
    listed = group.get("params")
    if not (isinstance(listed, list) and all(isinstance(item, (int, str)) for item in listed)):
        raise CheckpointError(f"{label}: A group in it does not list its parameters. Use a whole state_dict().")
    return listed


def assembled(label: str, groups: Sequence[Mapping[str, Any]], parameters: Iterable[Iterable[Parameter]]) -> Adam:
    found = []
    for group, own in zip(groups, parameters, strict=True):
        require_adam((), group, label)
        found.append(Group(settings_of(group, label), tuple(own)))
    kinds = {group.get(_DECOUPLED) for group in groups if group.get("weight_decay")} or {groups[0].get(_DECOUPLED)}
    if kinds == {True, False}:
        raise CheckpointError(f"{label}: Only some of its groups decay as AdamW does. Convert without --optimizer.")
    return Adam(label, tuple(found), next((kind for kind in kinds if isinstance(kind, bool)), None))


def read(file: TorchFile, node: Any, master_key: str = "") -> Adam:
    groups, state = groups_in(file, node), view(view(node).get("state"))
    own = [
        [
            replace(parameter_in(file, state.get(member), group, master_key), name=name)
            for member, name in zip(members(group, file.label), names_in(group, file.label), strict=True)
        ]
        for group in groups
    ]
    return assembled(file.label, groups, own)


def names_in(group: Mapping[str, Any], label: str) -> Sequence[str | None]:
    listed, names = members(group, label), group.get("param_names")
    names = names if isinstance(names, list) and len(names) == len(listed) else listed
    return [unwrapped(name) if isinstance(name, str) else None for name in names]


def options(settings: Settings) -> dict[str, Any]:
    return {"betas": (settings.beta1, settings.beta2), "eps": settings.eps, "weight_decay": settings.weight_decay}


def entry(parameter: Parameter) -> dict[str, Any]:
    first, second, _ = parameter.whole
    return {"step": tensors.filled((), parameter.step), FIRST: first, SECOND: second}


def state(adam: Adam, keys: Collection[Any], every: bool = False) -> dict[Any, Any]:
    """With `every`, a parameter that has had no gradient gets moments of 0."""
    return {key: entry(p) for key, p in zip(keys, adam.parameters, strict=True) if p.first or every}


def new(adam: Adam, updates: Sequence[Mapping[str, Any]], fused: bool | None, by_name: bool = False) -> dict[str, Any]:
    """With every key that torch's Adam has. `updates` has each group's rates."""
    switches = {"amsgrad": False, "maximize": False, "foreach": None, "capturable": False, "differentiable": False}
    switches |= {"fused": fused, _DECOUPLED: adam.is_decoupled is not False}
    keys = [parameter.name if by_name else index for index, parameter in enumerate(adam.parameters)]
    groups, rest = [], iter(keys)
    for group, update in zip(adam.groups, updates, strict=True):
        own = {**switches, **update, **options(group.settings)}
        groups.append({**own, "params": [next(rest) for _ in group.parameters]})
    return {"state": state(adam, keys, every=by_name), "param_groups": groups}
