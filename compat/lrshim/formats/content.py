"""A new file's content, as a list of pieces whose sizes are known before any tensor is read.

So each byte's offset is known too, and several workers can each write a part of one file.
"""

from __future__ import annotations

import errno
import io
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from lrshim.formats import files, tensors
from lrshim.formats.files import Advance
from lrshim.formats.tensors import FileRange, Tensor

_NO_FAST_COPY = (errno.EXDEV, errno.ENOSYS, errno.EINVAL, errno.EOPNOTSUPP, errno.EBADF, errno.EPERM)
_LEAST_FAST_COPY, _MOST_FAST_COPY = 1 << 16, 16 << 20
#: The bytes read at a time: few enough to stay in a core's cache, or enough to outweigh a request's latency.
LOCAL_BLOCK, REMOTE_BLOCK = 1 << 20, 8 << 20


class Checksummed(NamedTuple):
    """A tensor whose CRC-32 goes in a later piece."""

    tensor: Tensor


class Framing(NamedTuple):
    """Bytes that have the CRC-32 of earlier pieces in them."""

    data: bytes
    #: For each checksum: its offset in `data`, and how many pieces before this one its tensor is.
    checksums: tuple[tuple[int, int], ...]

    def filled(self, index: int, known: Mapping[int, int]) -> bytes | None:
        """Return the bytes, or None if a checksum is not known. `index` is this piece's, and `known` goes by index."""
        data = bytearray(self.data)
        for offset, back in self.checksums:
            if index - back not in known:
                return None
            data[offset : offset + 4] = known[index - back].to_bytes(4, "little")
        return bytes(data)


Piece = bytes | Tensor | Checksummed | Framing
Content = Sequence[Piece]


class Remainder(NamedTuple):
    """What writing one part of a file leaves to whoever finishes that file."""

    #: For each Checksummed piece in the part: its index, and the CRC-32 and the length of its bytes in the part.
    checksums: list[tuple[int, int, int]]
    #: The indexes of the Framing pieces that need a checksum from another part.
    unwritten: list[int]


def size_of(piece: Piece) -> int:
    if isinstance(piece, (bytes, Framing)):
        return len(piece.data if isinstance(piece, Framing) else piece)
    tensor = piece.tensor if isinstance(piece, Checksummed) else piece
    return tensor.size * tensor.width


def length(content: Content) -> int:
    return sum(map(size_of, content))


def byte_range(path: Path, offset: int, size: int) -> Tensor:
    """Return the piece that copies a range of a file."""
    return tensors.stored(path, offset, "uint8", (size,))


def copy_of(path: Path) -> Content:
    with files.reading(path):
        return (byte_range(path, 0, path.stat().st_size),)


def to_bytes(content: Content) -> bytes:
    write(content, out := io.BytesIO())
    return out.getvalue()


def write(
    content: Content,
    out: BinaryIO,
    advance: Advance = lambda size: None,
    part: range | None = None,
    block: int = LOCAL_BLOCK,
) -> Remainder:
    """Write the content, or one part of its bytes, at the stream's position."""
    remainder, known, position = Remainder([], []), {}, 0
    for index, piece in enumerate(content):
        size = size_of(piece)
        start, stop = (max(part.start - position, 0), min(part.stop - position, size)) if part else (0, size)
        position += size
        if isinstance(piece, bytes):
            out.write(piece[start:stop])
        elif isinstance(piece, Tensor):
            _copy(piece, start, stop, out, advance, block)
        elif isinstance(piece, Checksummed):
            checksum = _copy_with_checksum(piece.tensor, start, stop, out, advance, block)
            remainder.checksums.append((index, checksum, stop - start))
            if stop - start == size:
                known[index] = checksum
        elif data := piece.filled(index, known):
            out.write(data[start:stop])
        else:
            out.seek(stop - start, io.SEEK_CUR)
            remainder.unwritten.append(index)
    return remainder


def _copy(tensor: Tensor, start: int, stop: int, out: BinaryIO, advance: Advance, block: int) -> None:
    for leaf, first, last in _ranges(tensor, start, stop):
        if isinstance(leaf.read, FileRange) and last - first >= _LEAST_FAST_COPY:
            first += _copy_in_the_kernel(leaf.read.path, leaf.read.offset + first, last - first, out, advance)
        for data in _blocks(leaf, first, last, block):
            advance(out.write(data))


def _copy_with_checksum(tensor: Tensor, start: int, stop: int, out: BinaryIO, advance: Advance, block: int) -> int:
    from zlib_ng.zlib_ng import crc32  # ten times as fast as zlib's

    checksum = 0
    for leaf, first, last in _ranges(tensor, start, stop):
        for data in _blocks(leaf, first, last, block):
            checksum = crc32(data, checksum)
            advance(out.write(data))
    return checksum


def _ranges(tensor: Tensor, start: int, stop: int) -> Iterator[tuple[Tensor, int, int]]:
    """Yield the byte ranges, each of a tensor that is no part or join of others, that make up a range of bytes."""
    width = tensor.width
    position = start // width * width
    for leaf, first, last in tensor.ranges(start // width, -(-stop // width)):
        end = position + (last - first) * width
        yield leaf, first * width + max(start - position, 0), last * width - max(end - stop, 0)
        position = end


def _blocks(leaf: Tensor, start: int, stop: int, block: int) -> Iterator[Any]:
    width = leaf.width
    for low in range(start, stop, block):
        size = min(block, stop - low)
        if isinstance(leaf.read, FileRange):
            yield leaf.read.raw(low, size)
        else:
            values = leaf.read(low // width, -(-(low + size) // width))
            yield values.view("u1").data[low % width : low % width + size]


def _copy_in_the_kernel(path: Path, offset: int, size: int, out: BinaryIO, advance: Advance) -> int:
    """Return how many bytes were copied.

    On some file systems the copy shares the source's blocks, and takes no room.
    """
    if not (isinstance(path, Path) and isinstance(out, io.BufferedIOBase) and hasattr(os, "copy_file_range")):
        return 0
    copied, position = 0, out.tell()
    out.flush()
    with files.opened_as_it_is(path) as source:
        try:
            while count := min(size - copied, _MOST_FAST_COPY):
                done = os.copy_file_range(source.fileno(), out.fileno(), count, offset + copied, position + copied)
                if not done:
                    break
                copied += done
                out.seek(position + copied)
                advance(done)
        except OSError as error:
            if error.errno not in (*_NO_FAST_COPY, None):
                raise
    return copied
