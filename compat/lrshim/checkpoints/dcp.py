"""A torch.distributed.checkpoint folder, as far as its items that are not tensors go."""

from __future__ import annotations

import io
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lrshim.checkpoints.files import is_placeholder, is_there, write_all
from lrshim.checkpoints.torchfile import values
from lrshim.checkpoints.torchfile.file import TorchFile, write_new
from lrshim.checkpoints.torchfile.nodes import Opaque, view
from lrshim.errors import CheckpointError

if TYPE_CHECKING:
    from lrshim.checkpoints.output import Plan

_WANTED = ("sched", "param_groups", "param_to_group_meta", "train_state_metadata")
_WANTED_WHOLE = ("args", "iteration")


class Index:
    """The `.metadata` file, which says where each item is."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.file = folder, TorchFile(folder / ".metadata")
        metadata = view(self.file.root)
        places = ((view(index).get("fqn"), info) for index, info in view(metadata.get("storage_data")).items())
        self.places = {name: info for name, info in places if isinstance(name, str)}
        self.paths = view(metadata.get("planner_data"))
        kinds = view(metadata.get("state_dict_metadata")).items()
        self.blobs = {name for name, kind in kinds if isinstance(kind, Opaque) and kind.name == "BytesStorageMetadata"}
        self._replaced: dict[str, bytes] = {}
        self._check_files(view(metadata.get("storage_data")))

    def _place(self, info: Any) -> tuple[Path, int, int]:
        match view(info):
            case {"relative_path": str(name), "offset": int(offset), "length": int(length)} if name.isprintable():
                if Path(name).name == name and min(offset, length) >= 0:
                    return self.folder / name, offset, length
        raise CheckpointError(f"{self.file.label}: It does not say where an item is. Copy the checkpoint again.")

    def _check_files(self, storage: Mapping[Any, Any]) -> None:
        ends: dict[Path, int] = {}
        for path, offset, length in map(self._place, storage.values()):
            ends[path] = max(ends.get(path, 0), offset + length)
        for path, end in ends.items():
            if is_placeholder(path):
                continue  # refused if an item in it is needed
            if not path.is_file():
                raise CheckpointError(f"{path}: This rank's file is missing. Copy the checkpoint again.")
            if path.stat().st_size < end:
                TorchFile(path, 0, end)  # refuses, and says whether it is empty or truncated

    def item(self, name: str) -> TorchFile:
        return TorchFile(*self._place(self.places[name]))

    def replace(self, name: str, item: TorchFile | None, value: Any = None) -> None:
        """Store an edited item, or else a new value."""
        out = io.BytesIO()
        item.write(out) if item else write_new(out, value)
        self._replaced[name] = out.getvalue()

    def commit(self, plan: Plan) -> None:
        """Changed items go in a new file, so that the files with the tensors are copied untouched."""
        if not self._replaced:
            return
        names = (self.folder / f"__lrshim_{number}.distcp" for number in count())
        path, offset = next(path for path in names if not is_there(path)), 0
        for name, data in self._replaced.items():
            for key, value in {"relative_path": path.name, "offset": offset, "length": len(data)}.items():
                self.file.set(self.places[name], key, value)
            offset += len(data)
        plan.writers[path] = lambda out, advance: write_all(out, b"".join(self._replaced.values()))
        plan.writers[self.file.path] = self.file.write


class Flattened:
    """A dict that was saved with one item for each leaf. Only the leaves that bear on a schedule are read."""

    def __init__(self, index: Index) -> None:
        self.index, self.label = index, str(index.folder)
        self.root: dict[Any, Any] = {}
        self._names: dict[tuple[int, Any], str] = {}
        self._objects: dict[int, tuple[str, TorchFile]] = {}
        for name in self.index.places:
            if name in _WANTED_WHOLE or (any(part in name for part in _WANTED) and not name.endswith(".params")):
                self._add(name)

    def _add(self, name: str) -> None:
        path = self.index.paths.get(name)
        *parents, key = path if type(path) is tuple and path and {*map(type, path)} <= {str, int} else name.split(".")
        node = self.root
        for parent in parents[:16]:
            node = node.setdefault(parent, {})
            if not isinstance(node, dict):
                return
        item = self.index.item(name)
        self._names[id(node), key] = name
        if name == "args":
            node[key] = item.root
            self._objects[id(view(item.root))] = (name, item)
        else:
            node[key] = item.plain(item.root)

    def plain(self, node: Any) -> Any:
        held = self._objects.get(id(view(node)))
        return held[1].plain(node) if held else _with_lists(values.to_plain(node, lambda scalar: None))

    def set(self, container: Any, key: Any, value: Any) -> None:
        entries = view(container)
        if id(entries) in self._objects:
            name, item = self._objects[id(entries)]
            item.set(container, key, value)
            self.index.replace(name, item)
        elif isinstance(value, Mapping):
            if value.keys() - view(entries[key]).keys():
                raise CheckpointError(
                    f"{self.label}: This format loads only the keys that it already has, so it cannot take this state. "
                    "Call lrshim.resume on lrshim's scheduler after loading instead."
                )
            for inner, item in value.items():
                self.set(entries[key], inner, item)
        elif name := self._names.get((id(entries), key), ""):
            if name not in self.index.blobs:
                raise CheckpointError(
                    f"{self.label}: {name} is a tensor, which is not rewritten in this format. Use lrshim.resume."
                )
            self.index.replace(name, None, value)


def _with_lists(value: Any) -> Any:
    """A list of dicts was saved by index, and a dict's own keys as text."""
    if type(value) is not dict or not value:
        return value
    if value.keys() == set(range(len(value))):
        return [_with_lists(value[index]) for index in range(len(value))]
    return {key: _with_lists(item) for key, item in value.items()}
