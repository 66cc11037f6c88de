"""Reads and writes the zip archives of `torch.save`.

Python's zipfile is not used. It rejects archives that torch saved with checksums off. It also pads records differently
from torch, which matters because torch may compute each tensor's offset instead of looking it up.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Mapping
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO, NamedTuple

from lrshim.errors import CheckpointError, DamagedFileError
from lrshim.formats.content import Checksummed, Framing, Piece, byte_range
from lrshim.formats.tensors import Tensor

MAGIC = b"PK\x03\x04"
_LOCAL = struct.Struct("<4s5H3I2H")
_CENTRAL = struct.Struct("<4s6H3I5H2I")
_END = struct.Struct("<4s4H2IH")
_END64 = struct.Struct("<4sQ2H2I4Q")
_LOCATOR = struct.Struct("<4sIQI")
_MAX32 = 0xFFFFFFFF
_HAS_DESCRIPTOR, _UTF8 = 0x8, 0x800
#: Where a record's checksum is: in its central entry, and in the descriptor that follows its data.
_CRC_IN_CENTRAL, _IN_A_DESCRIPTOR = 16, ((4, 1),)
_MOST_DIRECTORY_BYTES = 512 << 20

Contents = Mapping[bytes, bytes | Tensor]


class Record(NamedTuple):
    """One file in the archive, as the central directory lists it."""

    name: bytes
    flags: int = _HAS_DESCRIPTOR | _UTF8
    #: The compression method; 0 for none.
    method: int = 0
    crc: int = 0
    stored_size: int = 0
    size: int = 0
    #: The offset of the record's local header.
    offset: int = 0


def _damaged() -> CheckpointError:
    return DamagedFileError("The file's zip archive is truncated or damaged.", "Copy the file again.")


class Archive:
    """A zip archive that takes up `length` bytes of a file, from offset `start`."""

    def __init__(self, path: Path, file: BinaryIO, start: int, length: int) -> None:
        self.path, self.file, self.start, self.length = path, file, start, length
        try:
            self._directory = self._read_directory()
        except struct.error:
            raise _damaged() from None
        self.prefix = self._record_at(0)[0].name.partition(b"/")[0] + b"/"

    def _bytes(self, offset: int, size: int) -> bytes:
        if not 0 <= offset <= offset + size <= self.length:
            raise _damaged()
        self.file.seek(self.start + offset)
        return self.file.read(size)

    def _read_directory(self) -> bytes:
        tail_start = max(0, self.length - 0x10000 - _END.size - _LOCATOR.size)
        tail = self._bytes(tail_start, self.length - tail_start)
        at = tail.rfind(b"PK\x05\x06")
        if at < 0:
            raise _damaged()
        *_, size, offset, _comment_size = _END.unpack_from(tail, at)
        if at >= _LOCATOR.size and tail.startswith(b"PK\x06\x07", at - _LOCATOR.size):
            _magic, _disk, end64, _disks = _LOCATOR.unpack_from(tail, at - _LOCATOR.size)
            *_, size, offset = _END64.unpack(self._bytes(end64, _END64.size))
        if size > _MOST_DIRECTORY_BYTES:
            raise _damaged()
        return self._bytes(offset, size)

    def _record_at(self, at: int) -> tuple[Record, int]:
        """Return the directory's record at an offset, and the offset of the next record."""
        directory = self._directory
        try:
            (
                magic,
                _,
                _,
                flags,
                method,
                _,
                _,
                crc,
                stored,
                size,
                name_size,
                extra,
                comment,
                _,
                _,
                _,
                offset,
            ) = _CENTRAL.unpack_from(directory, at)
            at += _CENTRAL.size + name_size
            if _MAX32 in (size, stored, offset):
                size, stored, offset = _apply_zip64([size, stored, offset], directory[at : at + extra])
        except struct.error:
            raise _damaged() from None
        if magic != b"PK\x01\x02":
            raise _damaged()
        return Record(directory[at - name_size : at], flags, method, crc, stored, size, offset), at + extra + comment

    def records(self) -> list[Record]:
        found, at = [], 0
        while at < len(self._directory):
            record, at = self._record_at(at)
            found.append(record)
        return found

    def find(self, name: str) -> Record | None:
        """Return the record with this name under the archive's top folder, without parsing the whole directory."""
        wanted = self.prefix + name.encode("utf-8", "replace")
        at = self._directory.find(wanted)
        while at >= 0:
            if at >= _CENTRAL.size and self._directory.startswith(b"PK\x01\x02", at - _CENTRAL.size):
                record = self._record_at(at - _CENTRAL.size)[0]
                if record.name == wanted:
                    return record
            at = self._directory.find(wanted, at + 1)
        return None

    def data_offset(self, record: Record) -> int:
        magic, *_, name_size, extra_size = _LOCAL.unpack(self._bytes(record.offset, _LOCAL.size))
        offset: int = record.offset + _LOCAL.size + name_size + extra_size
        if magic != MAGIC or offset + record.stored_size > self.length:
            raise _damaged()
        return offset

    def read(self, record: Record) -> bytes:
        data = self._bytes(self.data_offset(record), record.stored_size)
        try:
            data = zlib.decompressobj(-15).decompress(data, record.size or 1) if record.method else data
        except zlib.error:
            raise _damaged() from None
        return data

    def alignment(self) -> int:
        record = self.find(".storage_alignment")
        text = self.read(record) if record and record.size < 8 else b""
        return int(text) if text.isdigit() and 0 < int(text) < 0x8000 else 64


def _apply_zip64(values: list[int], extra: bytes) -> list[int]:
    """Replace each saturated 32-bit field by its value in the zip64 field."""
    at = 0
    while struct.unpack_from("<H", extra, at)[0] != 1:
        at += 4 + struct.unpack_from("<H", extra, at + 2)[0]
    wide = iter(struct.unpack_from(f"<{values.count(_MAX32)}Q", extra, at + 4))
    return [next(wide) if value == _MAX32 else value for value in values]


def _zip64_field(record: Record) -> bytes:
    wide = [record.size, record.stored_size] if max(record.size, record.stored_size) >= _MAX32 else []
    if record.offset >= _MAX32:
        wide.append(record.offset)
    return struct.pack(f"<2H{len(wide)}Q", 1, 8 * len(wide), *wide) if wide else b""


def _framing(record: Record, alignment: int) -> tuple[bytes, bytes]:
    """Return the header and the data descriptor that torch writes before and after a record's data."""
    name, flags, method, crc, stored, size, offset = record
    wide = _zip64_field(record)
    padding = -(offset + _LOCAL.size + len(name) + len(wide) + 4) % alignment
    extra = wide + b"FB" + struct.pack("<H", padding) + b"Z" * padding
    up_front = (0, 0, 0) if flags & _HAS_DESCRIPTOR else (crc, min(stored, _MAX32), min(size, _MAX32))
    header = _LOCAL.pack(MAGIC, 0, flags, method, 0, 0, *up_front, len(name), len(extra)) + name + extra
    if not flags & _HAS_DESCRIPTOR:
        return header, b""
    return header, struct.pack("<4sI2Q" if wide else "<4s3I", b"PK\x07\x08", crc, stored, size)


def _central_directory(records: list[Record], offset: int) -> tuple[bytes, list[int]]:
    """Return the end of an archive, and the offset of each record's entry in that."""
    entries = []
    for record in records:
        name, flags, method, crc, stored, size, at = record
        wide, narrow = _zip64_field(record), (min(stored, _MAX32), min(size, _MAX32))
        fields = (flags, method, 0, 0, crc, *narrow, len(name), len(wide), 0, 0, 0, 0, min(at, _MAX32))
        entries.append(_CENTRAL.pack(b"PK\x01\x02", 0, 0, *fields) + name + wide)
    listing, count = b"".join(entries), len(entries)
    end64 = _END64.pack(b"PK\x06\x06", _END64.size - 12, 0x031E, 45, 0, 0, count, count, len(listing), offset)
    locator = _LOCATOR.pack(b"PK\x06\x07", 0, offset + len(listing), 1)
    sizes = (min(count, 0xFFFF), min(count, 0xFFFF), min(len(listing), _MAX32), min(offset, _MAX32))
    return listing + end64 + locator + _END.pack(b"PK\x05\x06", 0, 0, *sizes, 0), [0, *accumulate(map(len, entries))]


def _record_for_data(record: Record, data: bytes | Tensor) -> Record:
    """Return the record updated for new data. A tensor's checksum is left out, since writing it computes that."""
    if isinstance(data, Tensor):
        size = data.size * data.width
        return record._replace(flags=record.flags | _HAS_DESCRIPTOR, method=0, stored_size=size, size=size)
    return record._replace(method=0, crc=zlib.crc32(data), stored_size=len(data), size=len(data))


def _records_to_write(contents: Contents, source: Archive | None) -> list[Record]:
    """Return the source's records, followed by a blank record for each name that only `contents` has."""
    records = source.records() if source else []
    existing = {record.name for record in records}
    added = [Record(name) for name in contents if name not in existing]
    if not added:
        return records
    # Given `.format_version`, torch may compute offsets from the order in which the pickle names the storages.
    return [record for record in records if not record.name.endswith(b"/.format_version")] + added


def new_content(contents: Contents, source: Archive | None = None) -> list[Piece]:
    """Return an archive as torch lays it out.

    The records of `source` come first, with `contents` replacing those of the same name. New names come last.
    """
    old_records = _records_to_write(contents, source)
    alignment = source.alignment() if source else 64
    pieces: list[Piece] = []
    records: list[Record] = []
    #: The piece that has each new tensor, by its record's index.
    checksummed: dict[int, int] = {}
    offset = run_start = run_stop = 0

    def copy(start: int, stop: int) -> None:
        if source and start < stop:
            pieces.append(byte_range(source.path, source.start + start, stop - start))

    for old, following in zip(old_records, [*old_records[1:], None], strict=True):
        record, data = Record(*old[:-1], offset), contents.get(old.name)
        if data is not None:
            record = _record_for_data(record, data)
        header, descriptor = _framing(record, alignment)
        taken = len(header) + record.stored_size + len(descriptor)
        # Once padding has absorbed an edit, consecutive records are copied with their headers in one long run.
        moved = (offset - old.offset) % alignment == 0 and max(offset, old.offset) < _MAX32
        if source and data is None and moved and following and old.offset + taken == following.offset <= source.length:
            if old.offset != run_stop:
                copy(run_start, run_stop)
                run_start = old.offset
            run_stop = following.offset
        else:
            copy(run_start, run_stop)
            run_start = run_stop = 0
            if isinstance(data, Tensor) and data.size:
                checksummed[len(records)] = len(pieces) + 1
                pieces += (header, Checksummed(data), Framing(descriptor, _IN_A_DESCRIPTOR))
            elif source and data is None:
                pieces.append(header)
                copy(source.data_offset(old), source.data_offset(old) + old.stored_size)
                pieces.append(descriptor)
            else:
                pieces.append(header + (data if isinstance(data, bytes) else b"") + descriptor)
        records.append(record)
        offset += taken
    directory, starts = _central_directory(records, offset)
    checksums = tuple((starts[index] + _CRC_IN_CENTRAL, len(pieces) - piece) for index, piece in checksummed.items())
    return [*pieces, Framing(directory, checksums)]
