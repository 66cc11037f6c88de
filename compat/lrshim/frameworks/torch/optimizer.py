"""torch's optimizer state: in one file, or in a distributed checkpoint."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from lrshim.checkpoint.optimizer_files import OptimizerFiles
from lrshim.errors import CheckpointError
from lrshim.formats.dcp_items import Items
from lrshim.formats.plan import Assign, Edit, KeyPath, PutItems, Replace
from lrshim.formats.torchfile.file import TorchFile
from lrshim.formats.torchfile.nodes import at
from lrshim.frameworks.torch import scaler
from lrshim.frameworks.torch.file_names import FULL_OPTIMIZER, SHARDED_OPTIMIZER
from lrshim.optimizer import kinds, recognition, state_dict, steps
from lrshim.optimizer.kinds import MASTER, STEP
from lrshim.optimizer.state import OptimizerState, ParameterGroup
from lrshim.run.groups import options_of
from lrshim.run.saved_run import SavedGroup, SchedulerEntry

MOVED = "the optimizer's state, from the source"
_READ_SLOTS = {MASTER, *(slot for kind in kinds.KINDS for slot in (*kind.slots, *kind.factors))}


def group_edits(
    copies: Sequence[Sequence[SavedGroup]], saved: Sequence[Mapping[str, Any]], optimizer: OptimizerState
) -> Iterator[Assign]:
    """Put the source's settings in each copy of a target's groups. `saved` is what those groups hold now."""
    is_indexed = all(isinstance(member, int) for group in saved for member in group["params"])
    for places in copies:
        for index, (copy, own, group) in enumerate(zip(places, saved, optimizer.groups, strict=True)):
            yield Assign(copy.place, _settings(own, group, optimizer.label), f"group {index} ")
            # A distributed checkpoint loads only the keys that the script asks for, and takes no new ones.
            if is_indexed and state_dict.NAMES not in own and not copy.place.path.is_dir():
                yield Assign(copy.place, state_dict.names_of(group), f"group {index} ", add=True)


def _settings(saved: Mapping[str, Any], group: ParameterGroup, label: str) -> dict[str, Any]:
    """A fused Adam keeps the step in the group."""
    step = {STEP: steps.require_one(group.parameters, label)} if STEP in saved else {}
    return {**kinds.group_options(group.hyperparameters), **step}


class _OfOneOptimizer(OptimizerFiles):
    @property
    def place(self) -> KeyPath:
        first, *others = self.places
        if others and {place.path.name for place in self.places} != {FULL_OPTIMIZER, SHARDED_OPTIMIZER}:
            raise CheckpointError(
                f"The checkpoint has the state of several optimizers or ranks, as in {first.path.name} and "
                f"{others[0].path.name}.",
                "Save one whole state.",
                path=self.root,
            )
        return first


def _read_file(place: KeyPath) -> OptimizerState:
    file = TorchFile(place.path, with_tensors=True)  # not kept, since its pickle takes more memory than the state
    return replace(state_dict.read(file, at(file.root, place.keys)), loss_scale=scaler.saved(file)[0])


class StateDictFile(_OfOneOptimizer):
    @classmethod
    def holds(cls, entry: SchedulerEntry) -> bool:
        return True

    @property
    def layout(self) -> str:
        return "a torch file"

    @property
    def keeps_master_weights(self) -> bool:
        return MASTER in self.summary.state_keys

    @cached_property
    def _file(self) -> TorchFile:
        return TorchFile(self.place.path, with_tensors=True)

    def read(self) -> OptimizerState:
        if not self.entry.group_counts:
            return _read_file(self.place)
        muon, adam = map(_read_file, self.places)
        return replace(adam, groups=muon.groups + adam.groups, unread=muon.unread + adam.unread)

    def replace_state(self, optimizer: OptimizerState) -> Iterator[Edit]:
        groups = state_dict.groups_in(self._file, at(self._file.root, self.place.keys))
        keys = [key for group in groups for key in state_dict.members(group, self._file.label)]
        every = any(isinstance(key, str) for key in keys)
        form = state_dict.form_of(at(self._file.root, (*self.place.keys, "state")))
        yield Replace(self.place.below("state"), state_dict.state(optimizer, keys, every, form), MOVED)
        yield from group_edits(self.entry.groups_at, groups, optimizer)
        yield from scaler.edits(scaler.saved(self._file), optimizer.loss_scale)
        if len(self.places) > 1:
            sharded = self.entry._replace(groups_at=self.entry.groups_at[1:])
            yield from DistributedFiles(sharded, self.root).replace_state(optimizer)


class DistributedFiles(_OfOneOptimizer):
    @classmethod
    def holds(cls, entry: SchedulerEntry) -> bool:
        return entry.groups_at[0][0].place.path.is_dir()

    @property
    def layout(self) -> str:
        return "a distributed checkpoint"

    @cached_property
    def _items(self) -> Items:
        return Items(self.place.path)

    @property
    def _prefix(self) -> str:
        return "".join(f"{key}." for key in self.place.keys)

    @property
    def _is_flattened(self) -> bool:
        return bool(self.entry.groups_at[0][0].place.prefix)

    def _below(self, section: str) -> dict[str, dict[str, str]]:
        """Return the names of a section's items, by their parameter or group and by their last key."""
        pattern, found = re.compile(re.escape(self._prefix + section) + r"\.(.+)\.(\w+)"), {}  # type: ignore[var-annotated]
        for parts in filter(None, map(pattern.fullmatch, self._items.names)):
            found.setdefault(parts[1], {})[parts[2]] = parts[0]
        return found

    @property
    def has_moments(self) -> bool:
        return len(self.places) > 1 or bool(self._state)

    @cached_property
    def _state(self) -> dict[str, dict[str, str]]:
        return self._below("state")

    @property
    def kind(self) -> str:
        """The groups alone cannot tell Adam from an optimizer with the same settings and another state."""
        if len(self.places) > 1 or super().kind not in recognition.ADAMS:
            return super().kind
        by_state = recognition.kind_of(recognition.slots_of(self._state.values()), self._groups[0])
        return super().kind if by_state in recognition.ADAMS else by_state

    @property
    def keeps_master_weights(self) -> bool:
        return len(self.places) == 1 and any(MASTER in slots for slots in self._state.values())

    @cached_property
    def _groups(self) -> list[dict[str, Any]]:
        if (whole := self._prefix + "param_groups") in self._items.names:  # up to torch 2.3
            item = self._items.index.item(whole)
            return state_dict.groups_in(item, item.root)
        saved = {
            owner: {key: self._items.value(name) for key, name in names.items()}
            for owner, names in self._below("param_groups").items()
        }
        if not self._is_flattened:
            return [{"params": [], **saved[index]} for index in sorted(saved, key=lambda index: (len(index), index))]
        known = self.entry.groups
        groups: list[dict[str, Any]] = [{"params": []} for _ in known]
        for name, options in saved.items():
            group = groups[known.index(options_of(options))]
            group.update(options, params=[*group["params"], name])
        return [
            group if group["params"] else {**groups[known.index(own)], **group}
            for group, own in zip(groups, known, strict=True)
        ]

    def read(self) -> OptimizerState:
        label = str(self.place.path)
        members = {str(member): member for group in self._groups for member in state_dict.members(group, label)}
        entries = {members.get(owner, owner): self._entry(names) for owner, names in self._state.items()}
        optimizer = state_dict.from_entries(label, self._groups, entries)
        in_entries = {name for names in self._state.values() for name in names.values()}
        others = (n for n in self._items.names if n.startswith(f"{self._prefix}state.") and n not in in_entries)
        unread = (*(self._prefix + name for name in optimizer.unread), *others)
        return replace(optimizer, unread=unread, loss_scale=scaler.beside(self.place.path)[0])

    def _entry(self, names: Mapping[str, str]) -> state_dict.Entry:
        def opened(slot: str, name: str) -> Any:
            if slot == STEP or not self._items.is_tensor(name):
                return self._items.value(name)
            return self._items.tensor(name) if slot in _READ_SLOTS else name

        return {slot: opened(slot, name) for slot, name in names.items()}

    def replace_state(self, optimizer: OptimizerState) -> Iterator[Edit]:
        members = [member for group in self._groups for member in group["params"]]
        counted = next((names[STEP] for names in self._state.values() if STEP in names), None)
        form = state_dict.form_of(self._state)._replace(step_is_tensor=not counted or self._items.is_tensor(counted))
        items = {
            (
                *self.place.keys,
                *([f"state.{member}.{key}"] if self._is_flattened else ["state", str(member), key]),
            ): value
            for member, entry in state_dict.state(optimizer, members, every=True, form=form).items()
            for key, value in entry.items()
        }
        yield PutItems(self.place.path, items, MOVED)
        if not self._is_flattened:
            yield from group_edits(self.entry.groups_at, self._groups, optimizer)
        for saved, group in zip(self._groups, optimizer.groups, strict=True) if self._is_flattened else ():
            settings = _settings(saved, group, optimizer.label)
            for member in saved["params"]:
                yield Assign(self.place._replace(prefix=f"param_groups.{member}."), settings)
        yield from scaler.edits(scaler.beside(self.place.path), optimizer.loss_scale)
