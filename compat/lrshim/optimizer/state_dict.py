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
from lrshim.optimizer import bitsandbytes, kinds, recognition, steps
from lrshim.optimizer.incomplete import IncompleteError, as_incomplete, only_remainders
from lrshim.optimizer.kinds import ADAM_KIND, EXP_AVG, MASTER, STEP, OptimizerKind
from lrshim.optimizer.names import strip_wrappers
from lrshim.optimizer.recognition import NESTED
from lrshim.optimizer.state import Factors, OptimizerState, ParameterGroup, ParameterState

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
    is_of_bitsandbytes: bool = False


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
            key: {
                slot: open_slot(slot, node)
                for slot, node in {**entry, **view(entry.get(NESTED))}.items()
                if slot != NESTED
            }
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
    parameters, known, group_kinds = [], {}, []
    for group in groups:
        own = {member: entries.get(member, {}) for member in members(group, label)}
        # An empty group shows nothing by its own state.
        slots = recognition.slots_of(own.values()) or (
            () if "use_muon" in group else recognition.slots_of(entries.values())
        )
        group_kinds.append(kind := recognition.declared(slots, group, label))
        unresolved = []
        for (member, entry), name in zip(own.items(), _read_names(group, label), strict=True):
            plain = bitsandbytes.as_plain(entry, kind, label, name or member) if "state1" in entry else entry
            unresolved.append(
                replace(_read_parameter(plain, kind, group, master_key, label, name or member), name=name)
            )
            known[member] = entry.keys() - plain.keys() | {*kind.slots, *kind.factors, *kind.scratch}
        parameters.append(
            steps.resolve_steps(unresolved, as_count(group.get(STEP)), label) if kind.counts_steps else unresolved
        )
    unread = (
        f"state.{key}.{slot}".removesuffix(".")
        for key, entry in entries.items()
        for slot, value in entry.items()
        if value is not None and not (key in known and (slot in known[key] or slot in (STEP, master_key, *scratch)))
    )
    optimizer = replace(assembled(label, groups, parameters, group_kinds), unread=tuple(unread))
    if not any("state1" in entry for entry in entries.values()):
        return optimizer
    # Its Adam decays the weights as its AdamW does.
    bits = 8 if any(map(bitsandbytes.is_quantised, entries.values())) else 32
    return replace(optimizer, is_decoupled=True, bitsandbytes_bits=bits)


def _read_parameter(
    entry: Entry, kind: OptimizerKind, group: Mapping[str, Any], master_key: str, label: str, member: object
) -> ParameterState:
    saved = {slot: entry[slot] for slot in (*kind.slots, *kind.factors, master_key) if entry.get(slot) is not None}
    if not entry or (kind is kinds.SGD and not saved):
        return ParameterState()
    needed = kind.slots
    if kind.factors:
        needed = kind.factors if kind.factors[0] in saved else kind.slots[:1]
        needed += (EXP_AVG,) if group.get("beta1") is not None else ()
    step = as_count(entry.get(STEP, group.get(STEP))) if kind.counts_steps else 0
    lacking = next((slot for slot in needed if slot not in saved), None)
    if lacking or step is None:
        raise IncompleteError(
            f"Parameter {member} has no {lacking or STEP}.", "Use another copy of the checkpoint.", path=label
        )
    factors = {slot: saved.pop(slot) for slot in kind.factors if slot in saved}
    for group_of_tensors in (saved, *({slot: tensor} for slot, tensor in factors.items())):
        _require_whole_tensors(group_of_tensors, master_key, label, member)
    master = saved.pop(master_key, None)
    return ParameterState(None, saved, master, step, factors=_factors(factors, kind) if factors else None)


def _factors(saved: Mapping[str, Tensor], kind: OptimizerKind) -> Factors:
    rows, columns = (saved[slot].shape for slot in kind.factors)
    # torch's keeps the axis that it averages over, with a length of 1.
    return Factors(saved, (*(rows[:-1] if kind is kinds.TORCH_ADAFACTOR else rows), *columns[-1:]))


def _require_whole_tensors(saved: Mapping[str, Any], master_key: str, label: str, member: object) -> None:
    """Raise unless a parameter's slots and master weights are plain tensors of floats, all of one size."""
    for slot, value in saved.items():
        if not isinstance(value, Tensor):
            raise CheckpointError(
                f"The {slot} of parameter {member} is saved as {recognition.class_name_of(value)}, which is not a "
                "whole tensor of floats.",
                "If the file is one rank's shard, save the full state dict or a distributed checkpoint.",
                path=label,
            )
        if slot == master_key and value.dtype == "int16":
            raise only_remainders(label)
        if not value.is_floating:
            raise recognition.not_movable(recognition.QUANTISED, label)
    if len({tensor.size for tensor in saved.values()}) > 1:
        raise IncompleteError(
            f"The tensors of parameter {member} differ in size.", "Use another copy of the checkpoint.", path=label
        )


def assembled(
    label: str,
    groups: Sequence[Mapping[str, Any]],
    parameters: Iterable[Iterable[ParameterState]],
    group_kinds: Sequence[OptimizerKind] = (),
) -> OptimizerState:
    """Return the optimizer that has these saved groups, with the given parameters in each."""
    group_kinds = group_kinds or [recognition.declared((), group, label) for group in groups]
    built = [
        ParameterGroup(kinds.read_settings(kind, group, label), tuple(states))
        for group, states, kind in zip(groups, parameters, group_kinds, strict=True)
    ]
    # Only Adam has two kinds of weight decay.
    groups = [group for group, kind in zip(groups, group_kinds, strict=True) if kind in (ADAM_KIND, kinds.AMSGRAD)]
    if not groups:
        return OptimizerState(label, tuple(built), is_decoupled=True)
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
    if form.has_step and kind.counts_steps:
        is_tensor = form.step_is_tensor and kind is not kinds.ADAFACTOR
        entry[STEP] = tensors.filled((), parameter.step) if is_tensor else parameter.step
    entry |= parameter.with_all_slots(kind).saved_tensors
    if form.is_of_bitsandbytes:
        return bitsandbytes.from_plain(entry, kind, parameter.step)
    if form.has_master:
        entry[MASTER] = parameter.master_weights.cast("float32")
    return entry


def state(
    optimizer: OptimizerState, keys: Collection[Any], every: bool = False, form: EntryForm | None = None
) -> dict[Any, Any]:
    """Return the `state` of a state dict, with the parameters under `keys`, in order.

    A parameter that has had no gradient is left out. With `every`, such a parameter gets slots of zeros.
    """
    pairs = zip(keys, ((group.kind, p) for group in optimizer.groups for p in group.parameters), strict=True)
    return {
        key: _build_entry(parameter, kind, form or EntryForm())
        for key, (kind, parameter) in pairs
        if parameter.has_state or every
    }


def new(
    optimizer: OptimizerState,
    updates: Sequence[Mapping[str, Any]],
    fused: bool | None,
    by_name: bool = False,
    form: EntryForm | None = None,
) -> dict[str, Any]:
    """Return a state dict with every key that torch's optimizer has. `updates` has each group's learning rates.

    A fused Adam of another library loads only groups that have `bias_correction`, so a caller adds that to `updates`.
    With `by_name`, the keys are the parameters' names and not their indexes, and every parameter gets an entry.
    """
    of_adam = {"fused": fused, _DECOUPLED: optimizer.is_decoupled is not False}
    keys = [parameter.name if by_name else index for index, parameter in enumerate(optimizer.parameters)]
    is_named = not by_name and all(map(names_of, optimizer.groups))
    groups, remaining_keys = [], iter(keys)
    for group, update in zip(optimizer.groups, updates, strict=True):
        saved = {**dict(group.kind.switches), **(of_adam if group.kind in (ADAM_KIND, kinds.AMSGRAD) else {}), **update}
        saved |= {**kinds.group_options(group.hyperparameters), **(names_of(group) if is_named else {})}
        if form and form.is_of_bitsandbytes:
            saved.setdefault("eps", 0.0)
        counts = {parameter.step for parameter in group.parameters if parameter.has_state}
        if len(counts) > 1 or group.kind is not ADAM_KIND:
            # One count cannot stand for all, so a fused Adam must fail on this group and not start again from 0.
            saved.pop("bias_correction", None)
        elif "bias_correction" in saved:
            saved[STEP] = max(counts, default=0)
        groups.append({**saved, "params": [next(remaining_keys) for _ in group.parameters]})
    return {"state": state(optimizer, keys, by_name, form), "param_groups": groups}
