"""Reads and edits the index and the non-tensor items of a torch.distributed.checkpoint (DCP) folder."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import count, islice
from pathlib import Path
from typing import Any

from lrshim.errors import CheckpointError, DamagedFileError
from lrshim.formats.content import to_bytes
from lrshim.formats.files import is_placeholder, is_there
from lrshim.formats.torchfile import values
from lrshim.formats.torchfile.file import TorchFile, new_content
from lrshim.formats.torchfile.nodes import Opaque, at, view

METADATA = ".metadata"
#: Items that bear on a schedule: those whose name contains one of the first set, or equals one of the second.
_WANTED_SUBSTRINGS = ("sched", "param_groups", "param_to_group_meta", "train_state_metadata")
_WANTED_NAMES = ("args", "iteration", "global_step", "epoch")
#: How many of the optimizer's per-parameter `step` items are read.
_MOST_STEPS = 8
_USE_RESUME = "Call lrshim.resume on lrshim's scheduler after loading instead."


def is_distributed(folder: Path) -> bool:
    return is_there(folder / METADATA) or any(folder.glob("*.distcp"))


class Index:
    """A distributed checkpoint's `.metadata` file, which gives the file and byte range of each item."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.file = folder, TorchFile(folder / METADATA)
        metadata = view(self.file.root)
        places = ((view(index).get("fqn"), info) for index, info in view(metadata.get("storage_data")).items())
        self.places = {name: info for name, info in places if isinstance(name, str)}
        self.paths = view(metadata.get("planner_data"))
        kinds = view(metadata.get("state_dict_metadata")).items()
        self._blobs = {name for name, kind in kinds if isinstance(kind, Opaque) and kind.name == "BytesStorageMetadata"}
        self._edited: dict[str, TorchFile] = {}
        self._replaced: dict[str, bytes] = {}
        self._check_files(view(metadata.get("storage_data")))

    def place(self, info: Any) -> tuple[Path, int, int]:
        """Return the file, offset and length that an entry of the index's `storage_data` gives."""
        match view(info):
            case {"relative_path": str(name), "offset": int(offset), "length": int(length)} if name.isprintable():
                if Path(name).name == name and min(offset, length) >= 0:
                    return self.folder / name, offset, length
        raise CheckpointError(
            "The file does not say where an item is.", "Copy the checkpoint again.", path=self.file.label
        )

    def _check_files(self, storage: Mapping[Any, Any]) -> None:
        ends: dict[Path, int] = {}
        for path, offset, length in map(self.place, storage.values()):
            ends[path] = max(ends.get(path, 0), offset + length)
        for path, end in ends.items():
            if is_placeholder(path):
                continue  # a placeholder is refused later, and only if one of its items is needed
            if not path.is_file():
                raise DamagedFileError("This rank's file is missing.", "Copy the checkpoint again.", path=path)
            if path.stat().st_size < end:
                TorchFile(path, 0, end)  # raises an error that says whether the file is empty or truncated

    def is_available(self, name: str) -> bool:
        """Return True if the item's file is really there, and is not a dangling link or a Git LFS pointer."""
        return not is_placeholder(self.place(self.places.get(name))[0])

    def item(self, name: str) -> TorchFile:
        return TorchFile(*self.place(self.places.get(name)))

    def editing(self, name: str) -> TorchFile:
        """Return an item opened for editing. `commit` writes it out again with whatever has been set in it."""
        if name not in self._edited:
            self._edited[name] = self.item(name)
        return self._edited[name]

    def replace(self, name: str, value: Any) -> None:
        """Replace a non-tensor item's whole value, in the copy that `commit` makes."""
        if name not in self._blobs:
            raise CheckpointError(
                f"{name} is a tensor, which is not rewritten in this format.", _USE_RESUME, path=self.folder
            )
        self._replaced[name] = to_bytes(new_content(value))

    def unused_path(self, kind: str = "", skipped: int = 0) -> Path:
        names = (self.folder / f"__lrshim_{kind}{number}.distcp" for number in count())
        return next(islice((path for path in names if not is_there(path)), skipped, None))

    def add(self, entries: Mapping[str, Mapping[Any, Any]]) -> None:
        """Add entries to the index's tables, by table name. A new entry overrides an old entry for the same item."""
        for table, added in entries.items():
            held = view(self.file.root).get(table)
            if isinstance(held, dict):
                for key, value in added.items():
                    self.file.set(held, key, value)

    def commit(self) -> tuple[Path, bytes] | None:
        """Point the index at a new file of the changed items, and return that file's path and bytes, if any changed.

        Using a new file lets the files that hold tensors be copied untouched.
        """
        for name, item in self._edited.items():
            self._replaced[name] = to_bytes(item.content())
        path, offset = self.unused_path(), 0
        for name, data in self._replaced.items():
            for key, value in {"relative_path": path.name, "offset": offset, "length": len(data)}.items():
                self.file.set(self.places[name], key, value)
            offset += len(data)
        return (path, b"".join(self._replaced.values())) if self._replaced else None


class Flattened:
    """A state dict that was saved as one item per leaf, nested again. Only leaves that bear on a schedule are read."""

    def __init__(self, index: Index) -> None:
        self.index, self.label = index, str(index.folder)
        self._names: dict[tuple[Any, ...], str] = {}
        tree: dict[Any, Any] = {}
        # The files have the items in any order. `paths` has the state dict's, which is also that of the groups.
        listed = (name for name in {**index.paths, **index.places} if name in index.places)
        wanted = [name for name in listed if name in _WANTED_NAMES or any(part in name for part in _WANTED_SUBSTRINGS)]
        steps = (name for name in index.places if name.endswith(".step") and index.is_available(name))
        for name in (*wanted, *islice(steps, _MOST_STEPS)):
            if not name.endswith(".params"):
                self._add(tree, name)
        self.root = _restore_lists(tree)

    def _add(self, node: Any, name: str) -> None:
        path = self.index.paths.get(name)
        keys = path if type(path) is tuple and path and {*map(type, path)} <= {str, int} else tuple(name.split("."))
        for parent in keys[:-1][:16]:
            node = node.setdefault(parent, {})
            if not isinstance(node, dict):
                return
        item = self.index.item(name)
        node[keys[-1]], self._names[keys] = item.plain(item.root), name

    def plain(self, node: Any) -> Any:
        return values.to_plain(node, lambda scalar: None)

    def assign(self, keys: tuple[Any, ...], value: Any) -> bool:
        """Set the entry at this key path, and return False if the checkpoint has no such entry.

        No entry is ever added, since torch loads only the keys that the live state dict already has.
        """
        for length in range(1, len(keys) + 1):
            if name := self._names.get(keys[:length]):
                if length < len(keys):  # inside an object, or a list that torch 2.3 saved whole
                    return self.index.editing(name).assign(keys[length:], value)
                self.index.replace(name, value)
                return True
        if isinstance(value, Mapping) and isinstance(old := at(self.root, keys), Mapping):
            if mismatched := _required_keys(value) ^ _required_keys(old):
                raise CheckpointError(
                    "This format loads only the keys that it already has, and the new state differs in "
                    f"{min(map(str, mismatched))}.",
                    _USE_RESUME,
                    path=self.label,
                )
            for key, inner in value.items():
                self.assign((*keys, key), inner)
            return True
        return False


def _required_keys(state: Mapping[Any, Any]) -> set[Any]:
    """Return the keys of a scheduler's state that must match for it to load.

    Private keys differ between releases of torch, and nothing is saved of the functions in `lr_lambdas`.
    """
    return {key for key in state if not str(key).startswith("_") and key not in ("verbose", "lr_lambdas")}


def _restore_lists(value: Any) -> Any:
    """Turn each dict whose keys are 0, 1, 2... back into a list. A real dict's keys were saved as text."""
    if type(value) is not dict or not value:
        return value
    if value.keys() == set(range(len(value))):
        return [_restore_lists(value[index]) for index in range(len(value))]
    return {key: _restore_lists(item) for key, item in value.items()}
