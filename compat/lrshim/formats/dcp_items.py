"""The tensors of a torch.distributed.checkpoint folder, and new items for one."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, BinaryIO

from lrshim.errors import CheckpointError
from lrshim.formats import dcp, files, tensors
from lrshim.formats.plan import Make
from lrshim.formats.tensors import Shape, Tensor, Values
from lrshim.formats.torchfile import pickler
from lrshim.formats.torchfile.file import TorchFile, length_of, write_new
from lrshim.formats.torchfile.nodes import Global, Instance, Opaque, at, view
from lrshim.formats.torchfile.storages import as_size, size_of

Keys = tuple[Any, ...]
_PACKAGE = "torch.distributed.checkpoint."


class Items:
    """Each item by its name. A tensor's chunks are opened when its values are first read."""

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
        """A small item, as plain data."""
        item = self.index.item(name)
        return item.plain(item.root)

    def tensor(self, name: str) -> Tensor:
        shape = size_of(self._kinds[name].get("size"))
        chunks = self.chunks(name)
        if shape is None or sum(tile.size for _, tile in chunks) != tensors.filled(shape).size:
            raise CheckpointError(f"{self.index.folder}: The chunks of {name} do not cover it. Copy it again.")
        if chunks and all(tile.shape and tile.size == tile.shape[-1] for _, tile in chunks):
            # Pieces of rows follow each other. Joined as tiles, a long row would be read whole for each block.
            return tensors.joined([tile for _, tile in sorted(chunks, key=lambda chunk: chunk[0])]).shaped(shape)
        return tensors.tiled(shape, chunks) if all(shape) else tensors.filled(shape)

    def chunks(self, name: str) -> list[tuple[Shape, Tensor]]:
        """Each with the index of its corner."""
        found = []
        for chunk in map(view, self._kinds[name]["chunks"]):
            corner, shape = size_of(chunk.get("offsets")), size_of(chunk.get("sizes"))
            if shape is not None and not all(shape):
                continue
            if corner is None or shape is None or (name, corner) not in self._chunks:
                raise CheckpointError(
                    f"{self.index.file.label}: It does not list all of {name}. Copy the folder again."
                )
            found.append((corner, self._chunk(name, self._chunks[name, corner], shape)))
        return found

    def _chunk(self, name: str, info: Any, shape: Shape) -> Tensor:
        properties = self._kinds[name].get("properties")
        kind = view(properties).get("dtype") or at(getattr(properties, "state", None), [0])
        dtype = kind.name if isinstance(kind, Global) else ""
        if dtype not in tensors.CODES:
            raise CheckpointError(
                f"{self.index.folder}: {name} is in {dtype:.30}, which lrshim does not read. Save it in bf16 or wider."
            )
        return Tensor(dtype, shape, _Chunk(*self.index.place(info), name, dtype, math.prod(shape)))


@dataclass(frozen=True)
class _Chunk:
    """A torch file inside a rank's file, which is opened when its values are first read."""

    path: Path
    offset: int
    length: int
    #: What the index says of it.
    name: str
    dtype: str
    size: int

    @cached_property
    def _tensor(self) -> Tensor:
        item = TorchFile(self.path, self.offset, self.length, with_tensors=True)
        tile = item.tensor(item.root)
        if not tile or (tile.size, tile.dtype) != (self.size, self.dtype):
            raise CheckpointError(
                f"{self.path}: A chunk of {self.name} is not what the index says. Copy the folder again."
            )
        return tile

    def __call__(self, start: int, stop: int) -> Values:
        return self._tensor.read(start, stop)


def flattened(value: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """A state dict's items, as torch cuts it: at each dict, and at a list of them."""
    if isinstance(value, Mapping) or (isinstance(value, list) and any(isinstance(v, Mapping) for v in value)):
        for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from flattened(inner, (*keys, key))
    else:
        yield keys, value


class Addition:
    """Some items in one new file, and what the index has to say of them."""

    def __init__(self, items: Mapping[Keys, Any], file_name: str) -> None:
        self._values = list(items.values())
        self.size = 0
        self.entries: dict[str, dict[Any, Any]] = {"state_dict_metadata": {}, "planner_data": {}, "storage_data": {}}
        for keys, value in items.items():
            name, length = ".".join(map(str, keys)), length_of(value)
            corner = {"offset": as_size((0,) * len(value.shape))} if isinstance(value, Tensor) else {}
            place = {"relative_path": file_name, "offset": self.size, "length": length}
            self.entries["state_dict_metadata"][name] = _described(value)
            self.entries["planner_data"][name] = keys
            index = _object("metadata", "MetadataIndex", {"fqn": name, "index": None, **corner})
            self.entries["storage_data"][index] = _object("filesystem", "_StorageInfo", place)
            self.size += length

    def write(self, out: BinaryIO, advance: files.Advance) -> None:
        for value in self._values:
            write_new(out, value, advance)


def new_folder(folder: Path, state: Mapping[str, Any], change: str) -> list[Make]:
    data = folder / "__0_0.distcp"
    added = Addition(dict(flattened(state)), data.name)
    index = pickler.dumps(_object("metadata", "Metadata", {**added.entries, "storage_meta": None, "version": "1.0.0"}))
    return [
        Make(data, added.write, added.size, change),
        Make(folder / dcp.METADATA, partial(files.write_bytes, index), len(index), change),
    ]


def _object(module: str, name: str, state: Any) -> Instance:
    return Instance(Global(_PACKAGE + module, name), state)


def _described(value: Any) -> Instance:
    if not isinstance(value, Tensor):
        return _object("metadata", "BytesStorageMetadata", {})
    layout = Opaque(Global("torch.serialization", "_get_layout"), ("torch.strided",))
    contiguous = Opaque(Global(_PACKAGE + "metadata", "_MEM_FORMAT_ENCODING"), (0,))
    properties = _object(
        "metadata", "TensorProperties", (Global("torch", value.dtype), layout, False, contiguous, False)
    )
    whole = {"offsets": as_size((0,) * len(value.shape)), "sizes": as_size(value.shape)}
    chunks = [_object("metadata", "ChunkStorageMetadata", whole)]
    state = {"properties": properties, "size": as_size(value.shape), "chunks": chunks}
    return _object("metadata", "TensorStorageMetadata", state)
