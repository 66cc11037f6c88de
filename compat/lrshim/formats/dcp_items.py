"""Reads the tensors of a torch.distributed.checkpoint folder, and writes new items for such a folder."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from lrshim.errors import CheckpointError
from lrshim.formats import content, dcp, files, tensors
from lrshim.formats.content import Content
from lrshim.formats.plan import MakeFile
from lrshim.formats.tensors import Arrangement, Range, Shape, Tensor, Values
from lrshim.formats.torchfile import pickler
from lrshim.formats.torchfile.file import TorchFile, new_content
from lrshim.formats.torchfile.nodes import Global, Instance, Opaque, at, view
from lrshim.formats.torchfile.storages import as_size, size_of

Keys = tuple[Any, ...]
_PACKAGE = "torch.distributed.checkpoint."
_CHUNK_BYTES = 64 << 20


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
class _Chunk(Arrangement):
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

    def ranges(self, start: int, stop: int) -> Iterator[Range]:
        return self._tensor.ranges(start, stop)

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
    """New items for a distributed checkpoint: the files that hold them, and the index entries that describe them."""

    def __init__(self, items: Mapping[Keys, Any], file_name: Callable[[int], str]) -> None:
        self.entries: dict[str, dict[Any, Any]] = {"state_dict_metadata": {}, "planner_data": {}, "storage_data": {}}
        pieces: list[tuple[dict[str, Any], Any]] = []
        for keys, value in items.items():
            name = ".".join(map(str, keys))
            chunks = list(_in_chunks(value)) if isinstance(value, Tensor) else []
            self.entries["state_dict_metadata"][name] = _storage_metadata(value, chunks)
            self.entries["planner_data"][name] = keys
            index = {"fqn": name, "index": None}
            pieces += [({**index, "offset": as_size(corner)}, chunk) for corner, chunk in chunks] or [(index, value)]
        contents = [new_content(value) for _, value in pieces]
        lengths = dict(enumerate(map(content.length, contents)))
        #: Each file's content, by its name.
        self.files: dict[str, Content] = {}
        for number, positions in enumerate(files.split_by_size(lengths)):
            name, offset = file_name(number), 0
            for position in positions:
                place = {"relative_path": name, "offset": offset, "length": lengths[position]}
                key = _dcp_object("metadata", "MetadataIndex", pieces[position][0])
                self.entries["storage_data"][key] = _dcp_object("filesystem", "_StorageInfo", place)
                offset += lengths[position]
            self.files[name] = [piece for position in positions for piece in contents[position]]


def _in_chunks(tensor: Tensor, corner: Shape = ()) -> Iterator[tuple[Shape, Tensor]]:
    """Yield each chunk with its offsets. A rank loads a whole chunk to use any part, so chunks are kept small."""
    axis, size = len(corner), tensor.size * tensor.width
    if size <= _CHUNK_BYTES:
        yield (*corner, *(0,) * (len(tensor.shape) - axis)), tensor
        return
    length = tensor.shape[axis]
    step = max(1, _CHUNK_BYTES // (size // length))
    for start in range(0, length, step):
        shape = (*tensor.shape[:axis], min(step, length - start), *tensor.shape[axis + 1 :])
        yield from _in_chunks(tensor.part(start * (tensor.size // length), shape), (*corner, start))


def new_folder(folder: Path, state: Mapping[str, Any], change: str) -> list[MakeFile]:
    """Return the edits that write a state dict as a new distributed checkpoint."""
    added = NewItems(dict(_flatten(state)), "__0_{}.distcp".format)
    index = pickler.dumps(
        _dcp_object("metadata", "Metadata", {**added.entries, "storage_meta": None, "version": "1.0.0"})
    )
    return [
        *(MakeFile(folder / name, pieces, change) for name, pieces in added.files.items()),
        MakeFile(folder / dcp.METADATA, (index,), change),
    ]


def _dcp_object(module: str, name: str, state: Any) -> Instance:
    return Instance(Global(_PACKAGE + module, name), state)


def _storage_metadata(value: Any, chunks: Sequence[tuple[Shape, Tensor]]) -> Instance:
    """Return the entry of `state_dict_metadata` that describes a value."""
    if not isinstance(value, Tensor):
        return _dcp_object("metadata", "BytesStorageMetadata", {})
    layout = Opaque(Global("torch.serialization", "_get_layout"), ("torch.strided",))
    contiguous = Opaque(Global(_PACKAGE + "metadata", "_MEM_FORMAT_ENCODING"), (0,))
    properties = _dcp_object(
        "metadata", "TensorProperties", (Global("torch", value.dtype), layout, False, contiguous, False)
    )
    extents = ({"offsets": as_size(corner), "sizes": as_size(chunk.shape)} for corner, chunk in chunks)
    listed = [_dcp_object("metadata", "ChunkStorageMetadata", extent) for extent in extents]
    state = {"properties": properties, "size": as_size(value.shape), "chunks": listed}
    return _dcp_object("metadata", "TensorStorageMetadata", state)
