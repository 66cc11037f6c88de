"""One file of `torch.save`, in the zip format or the legacy one, or a bare pickle."""

from __future__ import annotations

import io
import mmap
import pickle
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from lrshim.errors import CheckpointError, DamagedFileError, about
from lrshim.formats import files, tensors
from lrshim.formats.content import Content, byte_range
from lrshim.formats.tensors import Tensor
from lrshim.formats.torchfile import archive, pickler, storages, unpickler, values
from lrshim.formats.torchfile.archive import Archive, Record
from lrshim.formats.torchfile.nodes import Global, at, view

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_ELEMENT_SIZES = {
    **{kind: struct.calcsize(code) for kind, code in values.FORMATS.items()},
    "BFloat16Storage": 2,
}
_MOST_SCALAR_STORAGE = 1 << 20


class TorchFile:
    """A torch file whose pickle is in memory and whose tensors stay on the disk.

    `start` and `length` select a torch file that is embedded in a larger file. Without `with_tensors`, parsing is
    faster, but only one-element tensors can be read.
    """

    def __init__(self, path: Path, start: int = 0, length: int | None = None, with_tensors: bool = False) -> None:
        self.path, self.label, self._start, self._with_tensors = path, str(path), start, with_tensors
        self._new_storages: dict[str, Tensor] = {}
        self._changes: dict[int, dict[Any, Any]] = {}
        self._lists: dict[int, list[Any]] = {}
        self._scalars: dict[values.Scalar, Any] = {}
        with files.opened(path) as file:
            size = file.seek(0, io.SEEK_END)
            self._length = size - start if length is None else length
            if not 0 <= start < start + self._length <= size:
                raise DamagedFileError("The file is shorter than its index says.", "Copy the file again.")
            file.seek(start)
            self._archive = Archive(path, file, start, self._length) if file.read(4) == archive.MAGIC else None
            self._pickle = self._load_zipped(self._archive) if self._archive else self._load_bare(file)
        self.root = self._pickle.root

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        with about(self.path), files.reading(self.path), self.path.open("rb", buffering=0) as file:
            if self._archive:
                self._archive.file = file
            yield file

    def _load_zipped(self, zipped: Archive) -> unpickler.Pickle:
        record = zipped.find("data.pkl")
        if record is None:
            raise CheckpointError("The file is a zip archive, but not one of torch.save's.", "Unpack it first.")
        if max(record.size, record.stored_size) > unpickler.MOST_BYTES:
            raise unpickler.too_large()
        self._data = zipped.read(record)
        if record.crc not in (0, zlib.crc32(self._data)):
            raise CheckpointError("The file's pickle does not match its checksum.", "Copy the file again.")
        return unpickler.load(self._data, skip_tensors=not self._with_tensors)

    def _load_bare(self, file: BinaryIO) -> unpickler.Pickle:
        stop = self._start + min(self._length, unpickler.MOST_BYTES)
        file.seek(0)
        is_local = isinstance(self.path, Path)
        data: Any
        with (
            mmap.mmap(file.fileno(), stop, access=mmap.ACCESS_READ)
            if is_local
            else nullcontext(file.read(stop)) as data
        ):
            if data[self._start] != pickle.PROTO[0]:
                raise CheckpointError(
                    "This is neither a torch file nor JSON.", "Give a checkpoint or a scheduler's state."
                )
            found = unpickler.load(data, self._start) if self._length <= unpickler.MOST_BYTES else None
            self._storage_keys: Any = []
            self._storages_at = 0
            if _is_legacy(data, self._start):
                # Three small pickles come before the data's: the magic number, the protocol version and system info.
                offset = self._start
                for _ in range(4):
                    found = unpickler.load(data, offset)
                    offset = found.end
                keys = unpickler.load(data, offset)
                self._storage_keys = keys.root if isinstance(keys.root, list) else []
                self._storages_at = keys.end
            if found is None:
                raise unpickler.too_large()
            self._data = data[: found.end]
        return found

    def plain(self, node: Any) -> Any:
        """Return a node of the pickle as plain data, with one-element tensors read as numbers."""
        with about(self.label):
            return values.to_plain(node, self._read_scalar)

    def tensor(self, node: Any) -> Tensor | None:
        """Return a node of the pickle as a Tensor, or None if it is not a tensor. Needs `with_tensors`."""
        if (found := storages.view_of(node)) is None:
            return None
        with self._opened():
            whole = tensors.stored(self.path, 0, found.dtype, (found.stored,))
            start, room = self._storage_span(found.key)
            if room < whole.size * whole.width:
                raise CheckpointError("A tensor in it is truncated.", "Copy the file again.")
        whole = tensors.stored(self.path, start, found.dtype, whole.shape)
        return tensors.strided(whole, found.offset, found.shape, found.strides)

    @cached_property
    def _records(self) -> dict[bytes, Record]:
        return {record.name: record for record in self._archive.records()} if self._archive else {}

    def _record_of(self, key: str) -> Record | None:
        assert self._archive
        return self._records.get(self._archive.prefix + f"data/{key}".encode(errors="replace"))

    def _storage_span(self, key: str) -> tuple[int, int]:
        """Return the offset of a storage's bytes in the file, and the most bytes that the storage can have."""
        if not self._archive:
            start = self._legacy_offset(key)
            return start, self._start + self._length - start
        record = self._record_of(key)
        if record is None or record.method:
            raise CheckpointError("A tensor in it is missing or compressed.", "Load it with torch, and save it again.")
        return self._start + self._archive.data_offset(record), record.stored_size

    def _read_scalar(self, scalar: values.Scalar) -> Any:
        key, code, index = scalar
        size = struct.calcsize(code)
        with self._opened() as file:
            if self._archive:
                raw = self._read_small_storage(key)[1][index * size : (index + 1) * size]
            else:
                file.seek(min(self._legacy_offset(key) + index * size, self._start + self._length))
                raw = file.read(size)
        if len(raw) != size:
            raise CheckpointError("A tensor in it is truncated.", "Copy the file again.")
        return struct.unpack(code, raw)[0]

    def _read_small_storage(self, key: str) -> tuple[Record, bytes]:
        assert self._archive
        # A search is quicker for a few scalars, and the table for a step of every parameter.
        record = self._record_of(key) if self._with_tensors else self._archive.find(f"data/{key}")
        if record is None or max(record.size, record.stored_size) > _MOST_SCALAR_STORAGE:
            raise CheckpointError("A learning rate or counter in it has no storage of its own.", "Save it as a number.")
        return record, self._archive.read(record)

    def _legacy_offset(self, wanted: str) -> int:
        sizes, offset = {}, self._storages_at + 8
        for storage in self._pickle.storages:
            match storage:
                case (_, Global(name=kind), str(key), _, int(count), *_) if kind in _ELEMENT_SIZES and count >= 0:
                    sizes[key] = count * _ELEMENT_SIZES[kind]
        for key in self._storage_keys:
            if not isinstance(key, str) or key not in sizes:
                break
            if key == wanted:
                return offset
            offset += 8 + sizes[key]
        raise CheckpointError("The file's tensors cannot be located.", "Save it again with a current torch.")

    def assign(self, keys: Sequence[Any], value: Any) -> bool:
        """Set the entry at a key path, in the copy that `content` returns.

        Changing a list's item rewrites that list.
        """
        container = at(self.root, keys[:-1])
        if type(container) not in (list, tuple):
            self.set(container, keys[-1], value)
            return True
        if len(keys) < 2:
            raise CheckpointError(
                "The file is a list, which lrshim cannot rewrite.", "Save the state in a dict.", path=self.label
            )
        listed = self._lists.setdefault(id(container), self.plain(container))
        listed[keys[-1]] = value
        return self.assign(keys[:-1], listed)

    def set(self, container: Any, key: Any, value: Any) -> None:
        """Change an entry of a dict or an attribute of an object, in the copy that `content` returns."""
        entries = view(container)
        scalar = values.scalar_of(entries.get(key)) if self._archive else None
        if scalar and isinstance(value, (int, float)) and self._scalars.setdefault(scalar, value) == value:
            return  # the one-element tensor is changed in its storage, so it stays a tensor
        if any(tensors.find_tensors(value)):
            value = _replace_tensors_with_calls(value, entries.get(key), self._choose_storage_key)
        if id(entries) not in self._pickle.filled_at:
            raise CheckpointError(
                f"{key} is in an object that lrshim cannot rewrite.", "Save it in a dict.", path=self.label
            )
        self._changes.setdefault(self._pickle.filled_at[id(entries)], {})[key] = value

    def _choose_storage_key(self, tensor: Tensor, old: Any) -> str:
        """Return the storage key for a new tensor: the old tensor's key if possible, so that its bytes are dropped."""
        if not self._archive:
            raise CheckpointError(
                "The file is in torch's legacy format.", "Save it again with a current torch.", path=self.label
            )
        held = storages.view_of(old)
        fits = held and held.is_whole and (held.dtype, held.stored) == (tensor.dtype, tensor.size)
        is_free = held and self._new_storages.get(held.key, tensor) is tensor
        key = held.key if held and fits and is_free else f"lrshim{len(self._records)}-{len(self._new_storages)}"
        self._new_storages[key] = tensor
        return key

    def content(self) -> Content:
        """Return the file with its changes."""
        try:
            data = pickler.splice(self._data, self._changes, self._pickle.frames)
        except TypeError:
            raise CheckpointError(
                "The scheduler's state is in a list with objects that lrshim cannot write.",
                "Resume with lrshim's adapter and lrshim.resume instead.",
                path=self.label,
            ) from None
        zipped, stop = self._archive, self._start + self._length
        if not (self._changes or self._scalars):
            return (byte_range(self.path, self._start, self._length),)
        if zipped is None:
            return data[self._start :], byte_range(self.path, len(self._data), stop - len(self._data))
        new = {zipped.prefix + f"data/{key}".encode(): tensor for key, tensor in self._new_storages.items()}
        with self._opened():
            return archive.new_content({zipped.prefix + b"data.pkl": data, **self._changed_storages(), **new}, zipped)

    def _changed_storages(self) -> dict[bytes, bytes]:
        changed: dict[bytes, bytearray] = {}
        for (key, code, index), value in self._scalars.items():
            record, raw = self._read_small_storage(key)
            number = value if code[1] in "fde" else round(value)
            try:
                struct.pack_into(
                    code,
                    changed.setdefault(record.name, bytearray(raw)),
                    index * struct.calcsize(code),
                    number,
                )
            except (struct.error, OverflowError):
                raise CheckpointError(f"A tensor in it cannot hold {value}.", "Save it as a number.") from None
        return {name: bytes(raw) for name, raw in changed.items()}


def _is_legacy(data: Any, start: int) -> bool:
    return _LEGACY_MAGIC.to_bytes(10, "little") in data[start : start + 32]


def _replace_tensors_with_calls(value: Any, old: Any, key_for: Callable[[Tensor, Any], str]) -> Any:
    """Return `value` with each tensor replaced by the pickle call that loads it. `old` is the value it replaces."""
    if isinstance(value, Tensor):
        return storages.call_for(value, key_for(value, old))
    if type(value) is dict:
        return {key: _replace_tensors_with_calls(item, view(old).get(key), key_for) for key, item in value.items()}
    return [_replace_tensors_with_calls(item, None, key_for) for item in value] if type(value) is list else value


def new_content(value: Any) -> Content:
    """Return plain data and tensors as `torch.save` would write them, so that they load with `weights_only` too."""
    keys: dict[Tensor, str] = {}
    data = pickler.dumps(
        _replace_tensors_with_calls(value, None, lambda tensor, old: keys.setdefault(tensor, str(len(keys))))
    )
    stored = {f"archive/data/{key}".encode(): tensor for tensor, key in keys.items()}
    return archive.new_content(
        {b"archive/data.pkl": data, b"archive/byteorder": b"little", **stored, b"archive/version": b"3\n"}
    )
