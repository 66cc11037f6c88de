"""torch's optimizer state: in one file, or in a distributed checkpoint."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from lrshim.errors import CheckpointError
from lrshim.formats.dcp_items import Items
from lrshim.formats.plan import Assign, Edit, Place, PutItems, Replace
from lrshim.formats.scalars import as_count
from lrshim.formats.torchfile.file import TorchFile
from lrshim.formats.torchfile.nodes import at
from lrshim.frameworks.torch import scaler
from lrshim.optimizer import kinds, state_dict
from lrshim.optimizer.adam import Adam, Parameter, unwrapped
from lrshim.optimizer.kinds import FIRST, SECOND, IncompleteError
from lrshim.run.checkpoint import Checkpoint
from lrshim.run.groups import options_of
from lrshim.run.store import Store

MOVED = "Adam's moments and step, from the source"
#: FSDP's names for one state, whole and sharded.
FULL, SHARDED = "optimizer.bin", "optimizer_0"


def setting_edits(store: Store, adam: Adam) -> Iterator[Assign]:
    """Fused Adams keep the step in the group."""
    for groups in store.checkpoint.slot.groups_at:
        for index, (saved, group) in enumerate(zip(groups, adam.groups, strict=True)):
            yield Assign(saved.place, {**state_dict.options(group.settings), "step": adam.step}, f"group {index} ")


class _OfOneOptimizer(Store):
    @property
    def place(self) -> Place:
        first, *others = self.holders
        if others and {place.path.name for place in self.holders} != {FULL, SHARDED}:
            raise CheckpointError(
                f"{self.checkpoint.root}: It has the state of several optimizers or ranks, as in {first.path.name} and "
                f"{others[0].path.name}. Save one whole state, or convert without --optimizer."
            )
        return first


class InFile(_OfOneOptimizer):
    precedence = 100

    @classmethod
    def holds(cls, checkpoint: Checkpoint) -> bool:
        return True

    @property
    def layout(self) -> str:
        return "a torch file"

    @cached_property
    def _file(self) -> TorchFile:
        return TorchFile(self.place.path, with_tensors=True)

    def read(self) -> Adam:
        adam = state_dict.read(self._file, at(self._file.root, self.place.keys))
        return replace(adam, loss_scale=scaler.saved(self._file)[0])

    def edits(self, adam: Adam) -> Iterator[Edit]:
        groups = state_dict.groups_in(self._file, at(self._file.root, self.place.keys))
        keys = [key for group in groups for key in state_dict.members(group, self._file.label)]
        every = any(isinstance(key, str) for key in keys)
        yield Replace(self.place.below("state"), state_dict.state(adam, keys, every), MOVED)
        yield from setting_edits(self, adam)
        if adam.loss_scale and (place := scaler.saved(self._file)[1]):
            yield Assign(place, {"scale": adam.loss_scale.scale}, "loss ")
        if len(self.holders) > 1:
            sharded = replace(self.checkpoint.slot, groups_at=self.checkpoint.slot.groups_at[1:])
            yield from Distributed(replace(self.checkpoint, slot=sharded)).edits(adam)


class Distributed(_OfOneOptimizer):
    precedence = 90

    @classmethod
    def holds(cls, checkpoint: Checkpoint) -> bool:
        return checkpoint.slot.groups_at[0][0].place.path.is_dir()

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
        return bool(self.checkpoint.slot.groups_at[0][0].place.prefix)

    def _below(self, section: str) -> dict[str, dict[str, str]]:
        """The items' names, by their owner and their last key."""
        pattern, found = re.compile(re.escape(self._prefix + section) + r"\.(.+)\.(\w+)"), {}  # type: ignore[var-annotated]
        for parts in filter(None, map(pattern.fullmatch, self._items.names)):
            found.setdefault(parts[1], {})[parts[2]] = parts[0]
        return found

    @property
    def has_moments(self) -> bool:
        return len(self.holders) > 1 or bool(self._below("state"))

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
        known = self.checkpoint.slot.groups
        groups: list[dict[str, Any]] = [{"params": []} for _ in known]
        for name, options in saved.items():
            group = groups[known.index(options_of(options))]
            group.update(options, params=[*group["params"], name])
        return [
            group if group["params"] else {**groups[known.index(own)], **group}
            for group, own in zip(groups, known, strict=True)
        ]

    def read(self) -> Adam:
        label, state = str(self.place.path), self._below("state")
        own = [
            [self._parameter(member, state.get(str(member), {}), group) for member in state_dict.members(group, label)]
            for group in self._groups
        ]
        return replace(state_dict.assembled(label, self._groups, own), loss_scale=scaler.beside(self.place.path)[0])

    def _parameter(self, member: int | str, names: Mapping[str, str], group: Mapping[str, Any]) -> Parameter:
        name = unwrapped(member) if isinstance(member, str) else None
        if not names:
            return Parameter(name)
        kinds.require_adam(names.keys(), group, str(self.place.path))
        step = as_count(self._items.value(names["step"]) if "step" in names else group.get("step"))
        if step is None or not all(self._items.is_tensor(names.get(key, "")) for key in (FIRST, SECOND)):
            raise IncompleteError(f"{self.place.path}: {member} lacks a moment or its step. Copy the folder again.")
        return Parameter(name, self._items.tensor(names[FIRST]), self._items.tensor(names[SECOND]), None, step)

    def edits(self, adam: Adam) -> Iterator[Edit]:
        members = [member for group in self._groups for member in group["params"]]
        items = {
            (
                *self.place.keys,
                *([f"state.{member}.{key}"] if self._is_flattened else ["state", str(member), key]),
            ): value
            for member, entry in state_dict.state(adam, members, every=True).items()
            for key, value in entry.items()
        }
        yield PutItems(self.place.path, items, MOVED)
        if not self._is_flattened:
            yield from setting_edits(self, adam)
        for saved, group in zip(self._groups, adam.groups, strict=True) if self._is_flattened else ():
            for member in saved["params"]:
                yield Assign(self.place._replace(prefix=f"param_groups.{member}."), state_dict.options(group.settings))
        if adam.loss_scale and (place := scaler.beside(self.place.path)[1]):
            yield Assign(place, {"scale": adam.loss_scale.scale}, "loss ")
