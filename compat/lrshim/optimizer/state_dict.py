"""torch's state dict of an optimizer, which most layouts are made of."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from lrshim.errors import CheckpointError
from lrshim.formats import tensors
from lrshim.formats.scalars import as_count
from lrshim.formats.tensors import Tensor
from lrshim.formats.torchfile.nodes import view
from lrshim.optimizer import kinds, steps
from lrshim.optimizer.kinds import (
    ADAM_KIND,
    EXP_AVG,
    EXP_AVG_SQ,
    MASTER,
    STEP,
    IncompleteError,
    OptimizerKind,
    as_incomplete,
    require_adam,
)
from lrshim.optimizer.names import strip_wrappers
from lrshim.optimizer.state import Hyperparameters, OptimizerState, ParameterGroup, ParameterState
from lrshim.schedule.values import is_number

NAMES = "param_names"
_DECOUPLED = "decoupled_weight_decay"
#: One parameter's state by slot. The step is a number, and the moments and the master weights are Tensors.
Entry = Mapping[Any, Any]


class StateFile(Protocol):
    label: str
    root: Any

    def plain(self, node: Any) -> Any: ...

    def tensor(self, node: Any) -> Tensor | None: ...


class EntryForm(NamedTuple):
    """What an optimizer expects in a parameter's state, besides the moments. The defaults are torch's."""

    #: Transformer Engine's loader fails on a step, and the kernels of other fused Adams take an integer.
    has_step: bool = True
    step_is_tensor: bool = True
    has_master: bool = False


def settings_of(group: Mapping[str, Any], label: str) -> Hyperparameters:
    betas = group.get("betas")
    values = (*betas, group.get("eps"), group.get("weight_decay", 0.0)) if isinstance(betas, (list, tuple)) else ()
    if len(values) != 4 or not all(map(is_number, values)):
        raise CheckpointError(f"{label}: A group lacks Adam's betas or epsilon. Use a whole state_dict().")
    return Hyperparameters(*map(float, values))  # type: ignore[arg-type]


def groups_in(file: StateFile, node: Any) -> list[dict[str, Any]]:
    groups = file.plain(node if isinstance(node, list) else view(node).get("param_groups"))
    if not (isinstance(groups, list) and groups and all(isinstance(group, dict) for group in groups)):
        raise CheckpointError(f"{file.label}: The file has no list of groups. Use a whole state_dict().")
    return groups


def members(group: Mapping[str, Any], label: str) -> list[Any]:
    """Return the keys of a group's parameters in `state`: indexes, or names."""
    listed = group.get("params")
    if not (isinstance(listed, list) and all(isinstance(item, (int, str)) for item in listed)):
        raise CheckpointError(f"{label}: A group does not list its parameters. Use a whole state_dict().")
    return listed


def names_in(group: Mapping[str, Any], label: str) -> Sequence[str | None]:
    listed, names = members(group, label), group.get(NAMES)
    names = names if isinstance(names, list) and len(names) == len(listed) else listed
    return [strip_wrappers(name) if isinstance(name, str) else None for name in names]


def entries_in(file: StateFile, state: Any) -> dict[Any, Entry]:
    """Open each entry of a saved `state`. A slot that is no plain tensor stays as the file has it."""

    def opened(slot: Any, node: Any) -> Any:
        return file.plain(node) if slot == STEP else file.tensor(node) or node

    with as_incomplete():
        return {
            key: {slot: opened(slot, node) for slot, node in entry.items()} if isinstance(entry, dict) else {"": entry}
            for key, entry in view(state).items()
        }


def read(file: StateFile, node: Any, master_key: str = MASTER, scratch: Collection[str] = ()) -> OptimizerState:
    entries = entries_in(file, view(node).get("state"))
    return from_entries(file.label, groups_in(file, node), entries, master_key, scratch)


def from_entries(
    label: str,
    groups: Sequence[Mapping[str, Any]],
    entries: Mapping[Any, Entry],
    master_key: str = MASTER,
    scratch: Collection[str] = (),
) -> OptimizerState:
    """Give each entry to its group's parameter. `scratch` names slots that the optimizer refills at every step."""
    slots, parameters = kinds.slots_of(entries.values()), []
    for group in groups:
        require_adam(slots, group, label)
        own = [
            replace(_parameter(entries.get(member, {}), group, master_key, label, name or member), name=name)
            for member, name in zip(members(group, label), names_in(group, label), strict=True)
        ]
        parameters.append(steps.resolve(own, as_count(group.get(STEP)), label))
    listed = {member for group in groups for member in members(group, label)}
    known = {EXP_AVG, EXP_AVG_SQ, STEP, master_key, *scratch}
    unread = (
        f"state.{key}.{slot}".removesuffix(".")
        for key, entry in entries.items()
        for slot, value in entry.items()
        if value is not None and not (key in listed and slot in known)
    )
    return replace(assembled(label, groups, parameters), unread=tuple(unread))


def _parameter(entry: Entry, group: Mapping[str, Any], master_key: str, label: str, owner: object) -> ParameterState:
    if not entry:
        return ParameterState()
    held = {slot: entry[slot] for slot in (EXP_AVG, EXP_AVG_SQ, master_key) if entry.get(slot) is not None}
    step = as_count(entry.get(STEP, group.get(STEP)))
    if step is None or not held.keys() >= {EXP_AVG, EXP_AVG_SQ}:
        lacking = next((slot for slot in (EXP_AVG, EXP_AVG_SQ) if slot not in held), STEP)
        raise IncompleteError(f"{label}: Parameter {owner} has no {lacking}. Use another copy of the checkpoint.")
    for slot, value in held.items():
        if not isinstance(value, Tensor):
            raise CheckpointError(
                f"{label}: The {slot} of parameter {owner} is saved as {kinds.class_of(value)}, which is not a whole "
                "tensor of floats. If it is one rank's shard, save the full state dict or a distributed checkpoint."
            )
        if slot == master_key and value.dtype == "int16":
            raise kinds.only_remainders(label)
        if not value.is_floating:
            raise kinds.not_adam(kinds.QUANTISED, label)
    if len({tensor.size for tensor in held.values()}) > 1:
        raise IncompleteError(
            f"{label}: The tensors of parameter {owner} differ in size. Use another copy of the checkpoint."
        )
    return ParameterState(None, {slot: held[slot] for slot in ADAM_KIND.slots}, held.get(master_key), step)


def assembled(
    label: str, groups: Sequence[Mapping[str, Any]], parameters: Iterable[Iterable[ParameterState]]
) -> OptimizerState:
    found = []
    for group, own in zip(groups, parameters, strict=True):
        require_adam((), group, label)
        found.append(ParameterGroup(settings_of(group, label), tuple(own)))
    decays = {group.get(_DECOUPLED) for group in groups if group.get("weight_decay")} or {groups[0].get(_DECOUPLED)}
    if decays == {True, False}:
        raise CheckpointError(
            f"{label}: Some groups have AdamW's weight decay, and others add it to the gradient. lrshim moves only "
            "an optimizer with one kind."
        )
    return OptimizerState(label, tuple(found), next((kind for kind in decays if isinstance(kind, bool)), None))


def options(settings: Hyperparameters) -> dict[str, Any]:
    return {"betas": (settings.beta1, settings.beta2), "eps": settings.eps, "weight_decay": settings.weight_decay}


def names_of(group: ParameterGroup) -> dict[str, list[str]]:
    """Return the entry by which torch 2.6 records a group's order, or nothing if a name is not known."""
    names = [parameter.name for parameter in group.parameters if parameter.name]
    return {NAMES: names} if len(names) == len(group.parameters) else {}


def form_of(state: Any) -> EntryForm:
    """Return the form of a saved `state`'s entries, so that new ones suit the optimizer that saved it."""
    entries = [entry for entry in map(view, view(state).values()) if entry]
    counts = [entry[STEP] for entry in entries if STEP in entry]
    has_master = any(MASTER in entry for entry in entries)
    return EntryForm(bool(counts) or not entries, not any(type(count) is int for count in counts), has_master)


def _entry(parameter: ParameterState, kind: OptimizerKind, form: EntryForm) -> dict[str, Any]:
    step = tensors.filled((), parameter.step) if form.step_is_tensor else parameter.step
    return {
        **({STEP: step} if form.has_step else {}),
        **{slot: parameter.slot_or_zeros(slot) for slot in kind.slots},
        **({MASTER: parameter.master_weights.cast("float32")} if form.has_master else {}),
    }


def state(
    adam: OptimizerState, keys: Collection[Any], every: bool = False, form: EntryForm | None = None
) -> dict[Any, Any]:
    """With `every`, a parameter that has had no gradient gets moments of 0."""
    pairs = zip(keys, adam.parameters, strict=True)
    return {
        key: _entry(parameter, adam.kind, form or EntryForm())
        for key, parameter in pairs
        if parameter.has_state or every
    }


def new(
    adam: OptimizerState, updates: Sequence[Mapping[str, Any]], fused: bool | None, by_name: bool = False
) -> dict[str, Any]:
    """Return a state dict with every key that torch's Adam has. `updates` has each group's learning rates.

    A fused Adam of another library loads only groups that have `bias_correction`, so a caller adds that to `updates`.
    """
    switches = {"amsgrad": False, "maximize": False, "foreach": None, "capturable": False, "differentiable": False}
    switches |= {"fused": fused, _DECOUPLED: adam.is_decoupled is not False}
    keys = [parameter.name if by_name else index for index, parameter in enumerate(adam.parameters)]
    is_named = not by_name and all(map(names_of, adam.groups))
    groups, rest = [], iter(keys)
    for group, update in zip(adam.groups, updates, strict=True):
        own = {**switches, **update, **options(group.hyperparameters), **(names_of(group) if is_named else {})}
        counts = {parameter.step for parameter in group.parameters if parameter.has_state}
        if len(counts) > 1:
            # One count cannot stand for all, so a fused Adam must fail on this group and not start again from 0.
            own.pop("bias_correction", None)
        elif "bias_correction" in own:
            own[STEP] = max(counts, default=0)
        groups.append({**own, "params": [next(rest) for _ in group.parameters]})
    return {"state": state(adam, keys, every=by_name), "param_groups": groups}
