"""Reads the tensors of a torch.distributed.checkpoint folder, and writes new items for such a folder."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, BinaryIO

from lrshim.errors import CheckpointError
from lrshim.formats import dcp, files, tensors
from lrshim.formats.plan import MakeFile
from lrshim.formats.tensors import Shape, Tensor, Values
from lrshim.formats.torchfile import pickler
from lrshim.formats.torchfile.file import TorchFile, length_of, write_new
from lrshim.formats.torchfile.nodes import Global, Instance, Opaque, at, view
from lrshim.formats.torchfile.storages import as_size, size_of

Keys = tuple[Any, ...]
_PACKAGE = "torch.distributed.checkpoint."


class Items:
    """The items of a distributed checkpoint, by name. A tensor's chunks are opened when its values are first read."""

    def __init__(self, folder: Path) -> None:
        self.index = dcp.Index(folder)
        metadata = view(self.index.file.root)
        self._kinds = {name: view(kind) for name, kind in view(metadata.get("state_dict_metadata")).items()}
        located = ((view(key), info) for key, info in view(metadata.get("storage_data")).items())
        self._chunks = {(str(key.get("fqn")), size_of(key.get("offset"))): info for key, info in located}
        self.names = [name for name in self._kinds if isinstance(name, str)]

    def is_tensor(self, name: str) -> bool:
        return "chunks" in self._kinds.get(name, ())

    def value(self, name: str) -> Any:
        """Return a small item as plain data."""
        item = self.index.item(name)
        return item.plain(item.root)

    def tensor(self, name: str) -> Tensor:
        shape = size_of(self._kinds[name].get("size"))
        chunks = self.chunks(name)
        if shape is None or sum(tile.size for _, tile in chunks) != tensors.filled(shape).size:
            raise CheckpointError(f"The chunks of {name} do not cover it.", "Copy it again.", path=self.index.folder)
        if chunks and all(tile.shape and tile.size == tile.shape[-1] for _, tile in chunks):
            # Each chunk is a piece of one row, so concatenate them. As tiles, a long row would be read whole for each
            # block.
            return tensors.joined([tile for _, tile in sorted(chunks, key=lambda chunk: chunk[0])]).shaped(shape)
        return tensors.tiled(shape, chunks) if all(shape) else tensors.filled(shape)

    def chunks(self, name: str) -> list[tuple[Shape, Tensor]]:
        """Return a tensor's non-empty chunks, each as (its offsets in the whole tensor, the chunk)."""
        found = []
        for chunk in map(view, self._kinds[name]["chunks"]):
            corner, shape = size_of(chunk.get("offsets")), size_of(chunk.get("sizes"))
            if shape is not None and not all(shape):
                continue
            if corner is None or shape is None or (name, corner) not in self._chunks:
                raise CheckpointError(
                    f"The file does not list all of {name}.", "Copy the folder again.", path=self.index.file.label
                )
            found.append((corner, self._chunk(name, self._chunks[name, corner], shape)))
        return found

    def _chunk(self, name: str, info: Any, shape: Shape) -> Tensor:
        properties = self._kinds[name].get("properties")
        kind = view(properties).get("dtype") or at(getattr(properties, "state", None), [0])
        dtype = kind.name if isinstance(kind, Global) else ""
        if dtype not in tensors.CODES:
            raise CheckpointError(
                f"{name} is in {dtype:.30}, which lrshim does not read.",
                "Save it in bf16 or wider.",
                path=self.index.folder,
            )
        return Tensor(dtype, shape, _Chunk(*self.index.place(info), name, dtype, math.prod(shape)))


@dataclass(frozen=True)
class _Chunk:
    """A torch file inside a rank's file, which is opened when its values are first read."""

    path: Path
    offset: int
    length: int
    #: The tensor's name, and the chunk's dtype and number of elements, according to the index.
    name: str
    dtype: str
    size: int

    @cached_property
    def _tensor(self) -> Tensor:
        item = TorchFile(self.path, self.offset, self.length, with_tensors=True)
        tile = item.tensor(item.root)
        if not tile or (tile.size, tile.dtype) != (self.size, self.dtype):
            raise CheckpointError(
                f"A chunk of {self.name} is not what the index says.", "Copy the folder again.", path=self.path
            )
        return tile

    def __call__(self, start: int, stop: int) -> Values:
        return self._tensor.read(start, stop)


def _flatten(value: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Yield (key path, leaf) for a state dict, flattened as torch does it: through dicts and lists of dicts."""
    if isinstance(value, Mapping) or (isinstance(value, list) and any(isinstance(v, Mapping) for v in value)):
        for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flatten(inner, (*keys, key))
    else:
        yield keys, value


class NewItems:
    """New items for a distributed checkpoint: one new file's contents, and the index entries that describe them."""

    def __init__(self, items: Mapping[Keys, Any], file_name: str) -> None:
        self._values = list(items.values())
        self.size = 0
        self.entries: dict[str, dict[Any, Any]] = {"state_dict_metadata": {}, "planner_data": {}, "storage_data": {}}
        for keys, value in items.items():
            name, length = ".".join(map(str, keys)), length_of(value)
            corner = {"offset": as_size((0,) * len(value.shape))} if isinstance(value, Tensor) else {}
            place = {"relative_path": file_name, "offset": self.size, "length": length}
            self.entries["state_dict_metadata"][name] = _storage_metadata(value)
            self.entries["planner_data"][name] = keys
            index = _dcp_object("metadata", "MetadataIndex", {"fqn": name, "index": None, **corner})
            self.entries["storage_data"][index] = _dcp_object("filesystem", "_StorageInfo", place)
            self.size += length

    def write(self, out: BinaryIO, advance: files.Advance) -> None:
        for value in self._values:
            write_new(out, value, advance)


def new_folder(folder: Path, state: Mapping[str, Any], change: str) -> list[MakeFile]:
    """Return the edits that write a state dict as a new distributed checkpoint with a single data file."""
    data = folder / "__0_0.distcp"
    added = NewItems(dict(_flatten(state)), data.name)
    index = pickler.dumps(
        _dcp_object("metadata", "Metadata", {**added.entries, "storage_meta": None, "version": "1.0.0"})
    )
    return [
        MakeFile(data, added.write, added.size, change),
        MakeFile(folder / dcp.METADATA, partial(files.write_bytes, index), len(index), change),
    ]


def _dcp_object(module: str, name: str, state: Any) -> Instance:
    return Instance(Global(_PACKAGE + module, name), state)


def _storage_metadata(value: Any) -> Instance:
    """Return the entry of `state_dict_metadata` that describes a value."""
    if not isinstance(value, Tensor):
        return _dcp_object("metadata", "BytesStorageMetadata", {})
    layout = Opaque(Global("torch.serialization", "_get_layout"), ("torch.strided",))
    contiguous = Opaque(Global(_PACKAGE + "metadata", "_MEM_FORMAT_ENCODING"), (0,))
    properties = _dcp_object(
        "metadata", "TensorProperties", (Global("torch", value.dtype), layout, False, contiguous, False)
    )
    whole = {"offsets": as_size((0,) * len(value.shape)), "sizes": as_size(value.shape)}
    chunks = [_dcp_object("metadata", "ChunkStorageMetadata", whole)]
    state = {"properties": properties, "size": as_size(value.shape), "chunks": chunks}
    return _dcp_object("metadata", "TensorStorageMetadata", state)
