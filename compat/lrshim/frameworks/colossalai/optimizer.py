"""`booster.save_optimizer(shard=True)`: the groups in one file, and an index of the files that have the moments."""

from __future__ import annotations

import json
from collections.abc import Iterator
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from lrshim.formats import files
from lrshim.formats.plan import Edit, Place, Replace, WriteText
from lrshim.formats.torchfile.file import TorchFile
from lrshim.formats.torchfile.nodes import view
from lrshim.frameworks.torch import stores
from lrshim.optimizer import state_dict
from lrshim.optimizer.adam import Adam, Parameter
from lrshim.optimizer.kinds import IncompleteError, as_incomplete
from lrshim.run.checkpoint import Checkpoint
from lrshim.run.store import Store

_GROUPS = "_group.bin"


class Sharded(Store):
    precedence = 60

    @classmethod
    def holds(cls, checkpoint: Checkpoint) -> bool:
        return checkpoint.slot.groups_at[0][0].place.path.name.endswith("optim" + _GROUPS)

    @property
    def layout(self) -> str:
        return "ColossalAI's shards"

    @property
    def _index_path(self) -> Path:
        path = self.holders[0].path
        return path.with_name(path.name.replace(_GROUPS, ".bin.index.json"))

    @cached_property
    def _shards(self) -> dict[str, Path]:
        with as_incomplete():
            listed = view(files.read_json(self._index_path).get("weight_map"))
        return {key: self._index_path.with_name(Path(str(name)).name) for key, name in listed.items()}

    @property
    def has_moments(self) -> bool:
        return files.is_there(self._index_path) and bool(self._shards)

    @cached_property
    def _groups(self) -> list[dict[str, Any]]:
        file = TorchFile(self.holders[0].path)
        return state_dict.groups_in(file, file.root)

    def read(self) -> Adam:
        label, opened = str(self._index_path), cache(partial(TorchFile, with_tensors=True))

        def parameter(member: Any, group: dict[str, Any]) -> Parameter:
            if str(member) not in self._shards:
                return Parameter()
            with as_incomplete():
                file = opened(self._shards[str(member)])
            if member not in view(file.root):
                raise IncompleteError(f"{file.label}: It lacks what its index says. Copy the folder again.")
            return state_dict.parameter_in(file, view(file.root)[member], group)

        own = [[parameter(member, group) for member in state_dict.members(group, label)] for group in self._groups]
        return state_dict.assembled(label, self._groups, own)

    def edits(self, adam: Adam) -> Iterator[Edit]:
        state = state_dict.state(adam, [member for group in self._groups for member in group["params"]])
        spare = next(iter(self._shards.values()), self._index_path.with_suffix("").with_suffix(""))
        homes = {member: self._shards.get(str(member), spare) for member in state}
        for path in {*self._shards.values(), *homes.values()}:
            yield Replace(Place(path), {key: entry for key, entry in state.items() if homes[key] == path}, stores.MOVED)
        index = {**files.read_json(self._index_path), "weight_map": {str(k): path.name for k, path in homes.items()}}
        yield WriteText(self._index_path, json.dumps(index, indent=4))
        yield from stores.setting_edits(self, adam)
