"""What `booster.save_optimizer` writes, besides a plain torch file: shards, and safetensors with `use_async=True`."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from lrshim.checkpoint.optimizer_files import OptimizerFiles
from lrshim.errors import CheckpointError
from lrshim.formats import files, flat_safetensors, safetensors
from lrshim.formats.flat_safetensors import FlatSafetensors
from lrshim.formats.plan import Edit, KeyPath, Replace, WriteText
from lrshim.formats.torchfile.file import TorchFile
from lrshim.formats.torchfile.nodes import view
from lrshim.frameworks.colossalai import fused
from lrshim.frameworks.torch import optimizer as torch_optimizer
from lrshim.optimizer import state_dict
from lrshim.optimizer.incomplete import IncompleteError, as_incomplete
from lrshim.optimizer.state import OptimizerState
from lrshim.run.saved_run import SchedulerEntry

#: The second part is the `prefix` of save_optimizer, which goes before the last suffix of each file's name.
_GROUP_FILE = re.compile(r"(.*optim)_group(\..+)?\.bin")


class ShardFiles(OptimizerFiles):
    """The groups are in one torch file, and an index lists the files that have the moments."""

    @classmethod
    def holds(cls, entry: SchedulerEntry) -> bool:
        return bool(_GROUP_FILE.fullmatch(entry.groups_at[0][0].place.path.name))

    @property
    def layout(self) -> str:
        return "ColossalAI's shards"

    @cached_property
    def _index_paths(self) -> list[Path]:
        path = self.places[0].path
        parts = _GROUP_FILE.fullmatch(path.name)
        assert parts
        names = (f"{stem}.index{parts[2] or ''}.json" for stem in (f"{parts[1]}.bin", "optimizer.safetensors"))
        return [index for index in map(path.with_name, names) if files.is_there(index)]

    @property
    def _index_path(self) -> Path:
        if not self._index_paths:
            raise IncompleteError(
                "The index of the optimizer's shards is missing beside this file: pytorch_optim.bin.index.json or "
                "optimizer.safetensors.index.json.",
                "Copy the folder again.",
                path=self.places[0].path,
            )
        first, *others = self._index_paths
        if others:
            raise IncompleteError(
                f"{others[0].name} lists the optimizer's shards too, and ColossalAI loads no folder with both.",
                "Remove the index of the earlier save.",
                path=first,
            )
        return first

    @cached_property
    def _shards(self) -> dict[str, Path]:
        with as_incomplete():
            listed = view(files.read_json(self._index_path).get("weight_map"))
        return {key: self._index_path.with_name(Path(str(name)).name) for key, name in listed.items()}

    @property
    def has_moments(self) -> bool:
        return len(self._index_paths) > 1 or bool(self._index_paths and self._shards)

    @cached_property
    def _groups(self) -> list[dict[str, Any]]:
        file = TorchFile(self.places[0].path)
        return state_dict.groups_in(file, file.root)

    @cached_property
    def _entries(self) -> dict[Any, state_dict.Entry]:
        """Every entry of every shard, since the loader takes them all, whatever the index lists."""
        by_shard = {path: _entries_of(path) for path in dict.fromkeys(self._shards.values())}
        keys = {path: set(map(str, entries)) for path, entries in by_shard.items()}
        for member, path in self._shards.items():
            if member not in keys[path]:
                raise IncompleteError(
                    f"The index puts parameter {member} in this shard, which lacks it.",
                    "Copy the folder again.",
                    path=path,
                )
        return {key: entry for entries in by_shard.values() for key, entry in entries.items()}

    @cached_property
    def _saved(self) -> OptimizerState:
        return state_dict.from_entries(str(self._index_path), self._groups, self._entries)

    def read(self) -> OptimizerState:
        return fused.as_the_weights(self._saved, lambda: self.weights)

    def replace_state(self, optimizer: OptimizerState) -> Iterator[Edit]:
        optimizer = fused.as_saved(optimizer, self._saved, lambda: self.weights)
        members = [member for group in self._groups for member in group["params"]]
        state = state_dict.state(optimizer, members, form=state_dict.form_of(self._entries))
        unlisted = self._index_path.with_name(self._index_path.name.partition(".index")[0])
        spare = next(iter(self._shards.values()), unlisted)
        homes = {member: self._shards.get(str(member), spare) for member in state}
        for path in {*self._shards.values(), *homes.values()}:
            own = {key: entry for key, entry in state.items() if homes[key] == path}
            if path.suffix == safetensors.SUFFIX:
                yield flat_safetensors.new_shard(path, own, torch_optimizer.MOVED)
            else:
                yield Replace(KeyPath(path), own, torch_optimizer.MOVED)
        index = {**files.read_json(self._index_path), "weight_map": {str(k): path.name for k, path in homes.items()}}
        yield WriteText(self._index_path, json.dumps(index, indent=4))
        yield from torch_optimizer.group_edits(self.entry.groups_at, self._groups, optimizer)


def _entries_of(shard: Path) -> dict[Any, state_dict.Entry]:
    with as_incomplete():
        if shard.suffix == safetensors.SUFFIX:
            flat = FlatSafetensors(shard)
            return state_dict.entries_in(flat, flat.root["state"])
        file = TorchFile(shard, with_tensors=True)
        return state_dict.entries_in(file, file.root)


class SafetensorsFile(OptimizerFiles):
    """The groups and the moments are in one safetensors file. lrshim reads this form, and does not write it."""

    @classmethod
    def holds(cls, entry: SchedulerEntry) -> bool:
        return entry.groups_at[0][0].place.path.suffix == safetensors.SUFFIX

    @property
    def layout(self) -> str:
        return "ColossalAI's safetensors file"

    def read(self) -> OptimizerState:
        first, *others = self.places
        if others:
            raise CheckpointError(
                f"{others[0].path.name} has an optimizer too.", "Give a folder that has only one.", path=first.path
            )
        file = FlatSafetensors(first.path)
        return fused.as_the_weights(state_dict.read(file, file.root), lambda: self.weights)


class GatheredFile(torch_optimizer.StateDictFile):
    """One torch file from the hybrid or the Gemini plugin. Unlike torch, those put the groups before the state."""

    @classmethod
    def holds(cls, entry: SchedulerEntry) -> bool:
        return entry.groups_at[0][0].place.keys[:1] == ("param_groups",) and entry.optimizers[0].has_groups_first

    def read(self) -> OptimizerState:
        return fused.as_the_weights(super().read(), lambda: self.weights)

    def replace_state(self, optimizer: OptimizerState) -> Iterator[Edit]:
        return super().replace_state(fused.as_saved(optimizer, super().read(), lambda: self.weights))
