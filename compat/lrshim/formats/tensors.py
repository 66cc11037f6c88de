"""Tensors that stay on the disk, and are read a block at a time.

A tensor is plain data that says where its values come from: a range of a file, or a part, cast or join of others.
It can be pickled, and read in another process.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lrshim.errors import CheckpointError
from lrshim.formats import files

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Values = NDArray[Any]
else:
    Values = Any

Shape = tuple[int, ...]
#: numpy's type code for each torch dtype. numpy has no bfloat16, so those bits are kept as integers.
CODES = {"float64": "<f8", "float32": "<f4", "float16": "<f2", "bfloat16": "<u2", "bool": "|b1", "uint8": "|u1"}
CODES |= {"int64": "<i8", "int32": "<i4", "int16": "<i2", "int8": "|i1"}
#: How many elements are read at a time.
BLOCK = 1 << 19


@dataclass(frozen=True, eq=False, slots=True)
class Tensor:
    dtype: str
    shape: Shape
    #: `read(start, stop)` returns the elements in that range of flat indexes.
    read: Callable[[int, int], Values] = field(repr=False)
    #: The file and offset of the tensor's bytes, if they are one range of a file. Tied weights share an origin.
    origin: tuple[Path, int] | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def width(self) -> int:
        """The size of one element, in bytes."""
        return int(CODES[self.dtype][2:])

    @property
    def is_floating(self) -> bool:
        return "float" in self.dtype

    def blocks(self) -> Iterator[Values]:
        for start in range(0, self.size, BLOCK):
            yield self.read(start, min(self.size, start + BLOCK))

    def ranges(self, start: int, stop: int) -> Iterator[Range]:
        """Yield the ranges of other tensors that a range of this one only passes on, or else that range itself."""
        if isinstance(self.read, Arrangement):
            return self.read.ranges(start, stop)
        return iter([(self, start, stop)] if start < stop else [])

    def shaped(self, shape: Shape) -> Tensor:
        assert math.prod(shape) == self.size
        return Tensor(self.dtype, shape, self.read, self.origin)

    def part(self, first: int, shape: Shape) -> Tensor:
        """Return a tensor of this shape, made of the consecutive elements from flat index `first` on."""
        assert 0 <= first <= self.size - math.prod(shape)
        if isinstance(self.read, FileRange):
            return stored(self.read.path, self.read.offset + first * self.width, self.dtype, shape)
        if isinstance(self.read, _Joined) and all(shape):
            # The result refers only to the parts that it has values of, so it stays small when it is pickled.
            overlaps = self.read.overlaps(first, first + math.prod(shape))
            parts = [part if part.size == high - low else part.part(low, (high - low,)) for part, low, high in overlaps]
            return joined(parts).shaped(shape)
        origin = self.origin and (self.origin[0], self.origin[1] + first * self.width)
        return Tensor(self.dtype, shape, _Part(self, first), origin)

    def cast(self, dtype: str, factor: float = 1) -> Tensor:
        if (dtype, factor) == (self.dtype, 1):
            return self
        return Tensor(dtype, self.shape, _Cast(self, dtype, factor))


#: A tensor, and the flat indexes at which a range of its elements starts and stops.
Range = tuple[Tensor, int, int]


class Arrangement:
    """The base of tensor readers that change no value, so that a writer can copy their bytes by range."""

    __slots__ = ()

    def ranges(self, start: int, stop: int) -> Iterator[Range]:
        raise NotImplementedError


@dataclass(eq=False, repr=False, slots=True)
class _Part(Arrangement):
    whole: Tensor
    first: int

    def ranges(self, start: int, stop: int) -> Iterator[Range]:
        return self.whole.ranges(self.first + start, self.first + stop)

    def __call__(self, start: int, stop: int) -> Values:
        return self.whole.read(self.first + start, self.first + stop)


@dataclass(eq=False, repr=False, slots=True)
class _Cast:
    source: Tensor
    dtype: str
    factor: float

    def __call__(self, start: int, stop: int) -> Values:
        return encoded(decoded(self.source.read(start, stop), self.source.dtype) * self.factor, self.dtype)


def decoded(raw: Values, dtype: str) -> Values:
    """Return stored elements as numbers to compute with: float16 and bfloat16 become float32."""
    if dtype == "bfloat16":
        return (raw.astype("<u4") << 16).view("<f4")  # type: ignore[no-any-return]
    return raw.astype("<f4") if dtype == "float16" else raw


def encoded(values: Values, dtype: str) -> Values:
    """Return numbers as stored elements of a dtype, rounded to nearest with ties to even, as torch does."""
    import numpy as np

    if dtype != "bfloat16":
        with np.errstate(over="ignore"):
            return values.astype(CODES[dtype], copy=False)
    bits = values.astype("<f4", copy=False).view("<u4")
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("<u2")  # type: ignore[no-any-return]


def stored(path: Path, offset: int, dtype: str, shape: Shape) -> Tensor:
    """Return the tensor whose bytes start at this offset of a file."""
    return Tensor(dtype, shape, FileRange(path, offset, dtype), (path, offset))


@dataclass(eq=False, repr=False, slots=True)
class FileRange:
    path: Path
    offset: int
    dtype: str

    def raw(self, skipped: int, size: int) -> bytes:
        """Return `size` of the tensor's bytes, from byte `skipped` on."""
        with files.reading(self.path), self.path.open("rb", buffering=0) as file:
            file.seek(self.offset + skipped)
            data = file.read(size)
        if len(data) != size:
            raise CheckpointError("The file ends inside a tensor.", "Copy the file again.", path=self.path)
        return data

    def __call__(self, start: int, stop: int) -> Values:
        import numpy as np

        width = int(CODES[self.dtype][2:])
        return np.frombuffer(self.raw(start * width, (stop - start) * width), CODES[self.dtype])


def in_memory(dtype: str, shape: Shape, flat: Values) -> Tensor:
    return Tensor(dtype, shape, _Array(flat))


@dataclass(eq=False, repr=False, slots=True)
class _Array:
    flat: Values

    def __call__(self, start: int, stop: int) -> Values:
        return self.flat[start:stop]


def filled(shape: Shape, value: float = 0, dtype: str = "float32") -> Tensor:
    return Tensor(dtype, shape, _Constant(value, dtype))


@dataclass(eq=False, repr=False, slots=True)
class _Constant:
    value: float
    dtype: str

    def __call__(self, start: int, stop: int) -> Values:
        import numpy as np

        return encoded(np.full(stop - start, self.value, "<f8"), self.dtype)


def joined(parts: Sequence[Tensor]) -> Tensor:
    """Return the concatenation of the flattened parts."""
    if len(parts) == 1:
        return parts[0].shaped((parts[0].size,))
    starts = (0, *accumulate(part.size for part in parts))
    dtype = next((part.dtype for part in parts if part.size), parts[0].dtype)
    return Tensor(dtype, (starts[-1],), _Joined(tuple(parts), starts, dtype))


@dataclass(eq=False, repr=False, slots=True)
class _Joined(Arrangement):
    parts: tuple[Tensor, ...]
    #: The flat index at which each part starts, and the total size.
    starts: tuple[int, ...]
    dtype: str

    def overlaps(self, start: int, stop: int) -> Iterator[Range]:
        for index in range(bisect_right(self.starts, start) - 1, len(self.parts)):
            low, high = self.starts[index : index + 2]
            if low >= stop:
                break
            yield self.parts[index].cast(self.dtype), max(start, low) - low, min(stop, high) - low

    def ranges(self, start: int, stop: int) -> Iterator[Range]:
        return (leaf for part, low, high in self.overlaps(start, stop) for leaf in part.ranges(low, high))

    def __call__(self, start: int, stop: int) -> Values:
        import numpy as np

        pieces = [leaf.read(first, last) for leaf, first, last in self.ranges(start, stop)]
        return pieces[0] if len(pieces) == 1 else np.concatenate([np.empty(0, CODES[self.dtype]), *pieces])


@dataclass(eq=False, repr=False, slots=True)
class ByRows:
    """The base of tensor readers that assemble whole rows of `width` elements. A subclass implements `rows`."""

    width: int

    def rows(self, first: int, last: int) -> Values:
        raise NotImplementedError

    def __call__(self, start: int, stop: int) -> Values:
        first = start // self.width
        skipped = first * self.width
        return self.rows(first, -(-stop // self.width)).reshape(-1)[start - skipped : stop - skipped]


def tiled(shape: Shape, tiles: Sequence[tuple[Shape, Tensor]]) -> Tensor:
    """Return a tensor assembled from tiles that cover it, each given as (its offsets in the tensor, the tile)."""
    tiles = sorted((tile for tile in tiles if tile[1].size), key=lambda tile: tile[0])
    if all(tile.shape[1:] == shape[1:] for _, tile in tiles):
        return joined([tile for _, tile in tiles]).shaped(shape)
    if len(shape) > 2:
        slabs = (
            [
                (corner[1:], tile.part((index - corner[0]) * (tile.size // tile.shape[0]), tile.shape[1:]))
                for corner, tile in tiles
                if corner[0] <= index < corner[0] + tile.shape[0]
            ]
            for index in range(shape[0])
        )
        return joined([tiled(shape[1:], slab) for slab in slabs]).shaped(shape)
    return Tensor(tiles[0][1].dtype, shape, _Tiled(shape[1], tuple(tiles)))


@dataclass(eq=False, repr=False, slots=True)
class _Tiled(ByRows):
    tiles: tuple[tuple[Shape, Tensor], ...]

    def rows(self, first: int, last: int) -> Values:
        import numpy as np

        values = np.empty((last - first, self.width), CODES[self.tiles[0][1].dtype])
        for (top, left), tile in self.tiles:
            low, high, width = max(first, top), min(last, top + tile.shape[0]), tile.shape[1]
            if low < high:
                piece = tile.read((low - top) * width, (high - top) * width).reshape(-1, width)
                values[low - first : high - first, left : left + width] = piece
        return values


def strided(storage: Tensor, offset: int, shape: Shape, strides: Shape) -> Tensor:
    """Return a view of a flat storage, as `torch.as_strided` does."""
    steps = zip(shape, strides, contiguous_strides(shape), strict=True)
    if all(length == 1 or stride == usual for length, stride, usual in steps) or not math.prod(shape):
        return storage.part(offset if math.prod(shape) else 0, shape)
    return Tensor(storage.dtype, shape, _Strided(storage, offset, shape, strides))


@dataclass(eq=False, repr=False, slots=True)
class _Strided:
    storage: Tensor
    offset: int
    shape: Shape
    strides: Shape

    def __call__(self, start: int, stop: int) -> Values:
        import numpy as np

        along = np.unravel_index(np.arange(start, stop), self.shape)
        wanted = sum(
            (index * stride for index, stride in zip(along, self.strides, strict=True)), np.asarray(self.offset)
        )
        # Read in the storage's order, so that each range of the storage is read once.
        order = np.argsort(wanted, kind="stable")
        wanted, values, done = wanted[order], np.empty(stop - start, CODES[self.storage.dtype]), 0
        while done < len(wanted):
            low = int(wanted[done])
            until = int(np.searchsorted(wanted, low + 4 * BLOCK))
            values[order[done:until]] = self.storage.read(low, int(wanted[until - 1]) + 1)[wanted[done:until] - low]
            done = until
        return values


def are_equal(one: Tensor, other: Tensor) -> bool:
    """Return True if two tensors have the same dtype and the same bytes, whatever their shapes."""
    if (one.dtype, one.size) != (other.dtype, other.size):
        return False
    return all(a.tobytes() == b.tobytes() for a, b in zip(one.blocks(), other.blocks(), strict=True))


@lru_cache(1024)
def contiguous_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def as_shape(value: Any) -> Shape | None:
    is_valid = type(value) in (tuple, list) and len(value) <= 16
    return tuple(value) if is_valid and all(type(n) is int and 0 <= n < 1 << 48 for n in value) else None


def find_tensors(value: Any) -> Iterator[Tensor]:
    """Yield each tensor in nested dicts, lists and tuples."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (dict, list, tuple)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from find_tensors(item)


def bytes_in(value: Any) -> int:
    return sum(tensor.size * tensor.width for tensor in set(find_tensors(value)))
