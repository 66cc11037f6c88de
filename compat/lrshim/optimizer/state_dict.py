"""Reads and builds the state dict of a torch optimizer, which most checkpoint layouts are made of."""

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
    """An open file whose nodes can be turned into plain values or into tensors."""

    label: str
    root: Any

    def plain(self, node: Any) -> Any: ...

    def tensor(self, node: Any) -> Tensor | None: ...


class EntryForm(NamedTuple):
    """What an optimizer expects in a parameter's state, besides its slots. The defaults are torch's."""

    #: Transformer Engine's loader fails on an entry that has a step.
    has_step: bool = True
    #: The kernels of other fused Adams take the step as an integer.
    step_is_tensor: bool = True
    has_master: bool = False


def _read_hyperparameters(group: Mapping[str, Any], label: str) -> Hyperparameters:
    betas = group.get("betas")
    values = (*betas, group.get("eps"), group.get("weight_decay", 0.0)) if isinstance(betas, (list, tuple)) else ()
    if len(values) != 4 or not all(map(is_number, values)):
        raise CheckpointError("A group lacks Adam's betas or epsilon.", "Use a whole state_dict().", path=label)
    return Hyperparameters(*map(float, values))  # type: ignore[arg-type]


def groups_in(file: StateFile, node: Any) -> list[dict[str, Any]]:
    """Return the `param_groups` of a state dict. `node` is the state dict, or the list of groups itself."""
    groups = file.plain(node if isinstance(node, list) else view(node).get("param_groups"))
    if not (isinstance(groups, list) and groups and all(isinstance(group, dict) for group in groups)):
        raise CheckpointError("The file has no list of groups.", "Use a whole state_dict().", path=file.label)
    return groups


def members(group: Mapping[str, Any], label: str) -> list[Any]:
    """Return the keys of a group's parameters in `state`: indexes, or names."""
    listed = group.get("params")
    if not (isinstance(listed, list) and all(isinstance(item, (int, str)) for item in listed)):
        raise CheckpointError("A group does not list its parameters.", "Use a whole state_dict().", path=label)
    return listed


def _read_names(group: Mapping[str, Any], label: str) -> Sequence[str | None]:
    """Return the name of each of a group's parameters, or None for a parameter that has only an index."""
    listed, names = members(group, label), group.get(NAMES)
    if not (isinstance(names, list) and len(names) == len(listed)):
        names = listed
    return [strip_wrappers(name) if isinstance(name, str) else None for name in names]


def entries_in(file: StateFile, state: Any) -> dict[Any, Entry]:
    """Return each entry of a saved `state`, by its key. A slot that is not a plain tensor stays as the file's node."""

    def open_slot(slot: Any, node: Any) -> Any:
        return file.plain(node) if slot == STEP else file.tensor(node) or node

    with as_incomplete():
        return {
            key: {slot: open_slot(slot, node) for slot, node in entry.items()}
            if isinstance(entry, dict)
            else {"": entry}
            for key, entry in view(state).items()
        }


def read(file: StateFile, node: Any, master_key: str = MASTER, scratch: Collection[str] = ()) -> OptimizerState:
    """Return the optimizer whose state dict is `node`. The last two arguments are those of `from_entries`."""
    entries = entries_in(file, view(node).get("state"))
    return from_entries(file.label, groups_in(file, node), entries, master_key, scratch)


def from_entries(
    label: str,
    groups: Sequence[Mapping[str, Any]],
    entries: Mapping[Any, Entry],
    master_key: str = MASTER,
    scratch: Collection[str] = (),
) -> OptimizerState:
    """Return the optimizer that has these groups, with each entry as the state of its parameter.

    `master_key` is the slot that has the master weights. `scratch` names the slots that the optimizer refills at every
    step, which can be dropped. Any other slot that no parameter takes is listed as unread.
    """
    slots, parameters = kinds.slots_of(entries.values()), []
    for group in groups:
        require_adam(slots, group, label)
        unresolved = [
            replace(_read_parameter(entries.get(member, {}), group, master_key, label, name or member), name=name)
            for member, name in zip(members(group, label), _read_names(group, label), strict=True)
        ]
        parameters.append(steps.resolve_steps(unresolved, as_count(group.get(STEP)), label))
    listed = {member for group in groups for member in members(group, label)}
    known = {*ADAM_KIND.slots, STEP, master_key, *scratch}
    unread = (
        f"state.{key}.{slot}".removesuffix(".")
        for key, entry in entries.items()
        for slot, value in entry.items()
        if value is not None and not (key in listed and slot in known)
    )
    return replace(assembled(label, groups, parameters), unread=tuple(unread))


def _read_parameter(
    entry: Entry, group: Mapping[str, Any], master_key: str, label: str, member: object
) -> ParameterState:
    if not entry:
        return ParameterState()
    saved = {slot: entry[slot] for slot in (*ADAM_KIND.slots, master_key) if entry.get(slot) is not None}
    step = as_count(entry.get(STEP, group.get(STEP)))
    lacking = next((slot for slot in ADAM_KIND.slots if slot not in saved), None)
    if lacking or step is None:
        raise IncompleteError(
            f"Parameter {member} has no {lacking or STEP}.", "Use another copy of the checkpoint.", path=label
        )
    _require_whole_tensors(saved, master_key, label, member)
    return ParameterState(None, {slot: saved[slot] for slot in ADAM_KIND.slots}, saved.get(master_key), step)


def _require_whole_tensors(saved: Mapping[str, Any], master_key: str, label: str, member: object) -> None:
    """Raise unless a parameter's slots and master weights are plain tensors of floats, all of one size."""
    for slot, value in saved.items():
        if not isinstance(value, Tensor):
            raise CheckpointError(
                f"The {slot} of parameter {member} is saved as {kinds.class_name_of(value)}, which is not a whole "
                "tensor of floats.",
                "If the file is one rank's shard, save the full state dict or a distributed checkpoint.",
                path=label,
            )
        if slot == master_key and value.dtype == "int16":
            raise kinds.only_remainders(label)
        if not value.is_floating:
            raise kinds.not_adam(kinds.QUANTISED, label)
    if len({tensor.size for tensor in saved.values()}) > 1:
        raise IncompleteError(
            f"The tensors of parameter {member} differ in size.", "Use another copy of the checkpoint.", path=label
        )


def assembled(
    label: str, groups: Sequence[Mapping[str, Any]], parameters: Iterable[Iterable[ParameterState]]
) -> OptimizerState:
    """Return the optimizer that has these saved groups, with the given parameters in each."""
    built = []
    for group, states in zip(groups, parameters, strict=True):
        require_adam((), group, label)
        built.append(ParameterGroup(_read_hyperparameters(group, label), tuple(states)))
    decayed = [group for group in groups if group.get("weight_decay")] or groups[:1]
    decoupled_flags = {group.get(_DECOUPLED) for group in decayed}
    if decoupled_flags == {True, False}:
        raise CheckpointError(
            "Some groups have AdamW's weight decay, and others add it to the gradient. lrshim moves only an optimizer "
            "with one kind.",
            path=label,
        )
    is_decoupled = next((flag for flag in decoupled_flags if isinstance(flag, bool)), None)
    return OptimizerState(label, tuple(built), is_decoupled)


def options(hyperparameters: Hyperparameters) -> dict[str, Any]:
    """Return hyperparameters under the keys that a torch group has for them."""
    return {
        "betas": (hyperparameters.beta1, hyperparameters.beta2),
        "eps": hyperparameters.eps,
        "weight_decay": hyperparameters.weight_decay,
    }


def names_of(group: ParameterGroup) -> dict[str, list[str]]:
    """Return the entry by which torch 2.6 records a group's order, or nothing if a name is not known."""
    names = [parameter.name for parameter in group.parameters if parameter.name]
    return {NAMES: names} if len(names) == len(group.parameters) else {}


def form_of(state: Any) -> EntryForm:
    """Return the form of a saved `state`'s entries, so that new entries suit the optimizer that saved them."""
    entries = [entry for entry in map(view, view(state).values()) if entry]
    counts = [entry[STEP] for entry in entries if STEP in entry]
    has_master = any(MASTER in entry for entry in entries)
    has_step = bool(counts) or not entries
    step_is_tensor = not any(type(count) is int for count in counts)
    return EntryForm(has_step, step_is_tensor, has_master)


def _build_entry(parameter: ParameterState, kind: OptimizerKind, form: EntryForm) -> dict[str, Any]:
    entry: dict[str, Any] = {}
    if form.has_step:
        entry[STEP] = tensors.filled((), parameter.step) if form.step_is_tensor else parameter.step
    entry |= {slot: parameter.slot_or_zeros(slot) for slot in kind.slots}
    if form.has_master:
        entry[MASTER] = parameter.master_weights.cast("float32")
    return entry


def state(
    optimizer: OptimizerState, keys: Collection[Any], every: bool = False, form: EntryForm | None = None
) -> dict[Any, Any]:
    """Return the `state` of a state dict, with the parameters under `keys`, in order.

    A parameter that has had no gradient is left out. With `every`, such a parameter gets slots of zeros.
    """
    pairs = zip(keys, optimizer.parameters, strict=True)
    return {
        key: _build_entry(parameter, optimizer.kind, form or EntryForm())
        for key, parameter in pairs
        if parameter.has_state or every
    }


def new(
    optimizer: OptimizerState, updates: Sequence[Mapping[str, Any]], fused: bool | None, by_name: bool = False
) -> dict[str, Any]:
    """Return a state dict with every key that torch's Adam has. `updates` has each group's learning rates.

    A fused Adam of another library loads only groups that have `bias_correction`, so a caller adds that to `updates`.
    With `by_name`, the keys are the parameters' names and not their indexes, and every parameter gets an entry.
    """
    switches = {"amsgrad": False, "maximize": False, "foreach": None, "capturable": False, "differentiable": False}
    switches |= {"fused": fused, _DECOUPLED: optimizer.is_decoupled is not False}
    keys = [parameter.name if by_name else index for index, parameter in enumerate(optimizer.parameters)]
    is_named = not by_name and all(map(names_of, optimizer.groups))
    groups, remaining_keys = [], iter(keys)
    for group, update in zip(optimizer.groups, updates, strict=True):
        saved = {**switches, **update, **options(group.hyperparameters), **(names_of(group) if is_named else {})}
        counts = {parameter.step for parameter in group.parameters if parameter.has_state}
        if len(counts) > 1:
            # One count cannot stand for all, so a fused Adam must fail on this group and not start again from 0.
            saved.pop("bias_correction", None)
        elif "bias_correction" in saved:
            saved[STEP] = max(counts, default=0)
        groups.append({**saved, "params": [next(remaining_keys) for _ in group.parameters]})
    return {"state": state(optimizer, keys, every=by_name), "param_groups": groups}
