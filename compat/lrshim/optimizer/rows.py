"""Slices weights into rows and hashes each row, so that a target's rows can be looked up among the source's.

A row is what a converter moves whole. It is a row of a matrix, a column of a matrix that the converter transposes, or a
single element of a bias.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from lrshim.formats import rearranged, tensors
from lrshim.formats.tensors import BLOCK, Shape, Tensor, Values

ROWS, COLUMNS, ELEMENTS = "rows", "columns", "elements"
#: A tensor with more rows than this is not taken for a stack of norm weights, one for each layer.
_MOST_STACKED_NORMS = 512
#: A search goes through these stages, each with more slicings. Plain rows are enough for most converters.
SEARCH_STAGES = _PLAIN_ROWS, _WITH_COLUMNS, _WITH_SHIFTS = (0, 1, 2)


@dataclass(frozen=True)
class Slicing:
    """One way to slice a named tensor into rows of equal width."""

    name: str
    shape: Shape
    #: What serves as a row: ROWS, COLUMNS or ELEMENTS.
    kind: str = ROWS
    #: What a converter adds to each value. Some models store their norm weights minus 1.
    shift: int = 0

    @property
    def _axes(self) -> Shape:
        """The shape without its axes of length 1."""
        return tuple(length for length in self.shape if length != 1) or (1,)

    @property
    def width(self) -> int:
        """The number of values in a row."""
        if self.kind == ELEMENTS:
            return 1
        return self._axes[-2] if self.kind == COLUMNS else self._axes[-1]

    @property
    def row_count(self) -> int:
        return math.prod(self.shape) // self.width

    @property
    def search_stage(self) -> int:
        """The first stage of a search that tries this slicing."""
        if self.shift:
            return _WITH_SHIFTS
        return _WITH_COLUMNS if self.kind == COLUMNS else _PLAIN_ROWS

    def to_rows(self, tensor: Tensor) -> Tensor:
        """Return the tensor as a matrix of this slicing's rows. The shift is not applied."""
        if self.kind == COLUMNS:
            tensor = rearranged.transposed(tensor.shaped(self._axes))
        return tensor.shaped((self.row_count, self.width))

    def from_rows(self, rows: Tensor) -> Tensor:
        """Return the tensor that has these rows. This is the inverse of `to_rows`."""
        if self.kind == COLUMNS:
            rows = rearranged.transposed(rows.shaped((*self._axes[:-2], self._axes[-1], self.width)))
        return rows.shaped(self.shape)

    def hash_rows(self, tensor: Tensor, precision: str) -> Values:
        """Return a hash of each row, after shifting the values and rounding them to `precision`.

        A hash is a weighted sum of the values' bits, so that columns too are hashed in one pass over the tensor.
        """
        rounded = rearranged.shifted(tensor, self.shift).cast(precision)
        stored_width = self._axes[-1] if self.kind == COLUMNS else self.width
        multipliers, rows_in_block = _hash_multipliers(self.width), max(1, BLOCK // stored_width)

        def read_bits(first: int, last: int) -> Values:
            values = rounded.read(first * stored_width, last * stored_width)
            return values.view(f"<u{rounded.width}").reshape(-1, stored_width)

        def blocks(start: int, count: int) -> Iterator[tuple[int, int]]:
            stop = start + count
            return ((first, min(stop, first + rows_in_block)) for first in range(start, stop, rows_in_block))

        if self.kind != COLUMNS:
            return np.concatenate([read_bits(first, last) @ multipliers for first, last in blocks(0, self.row_count)])
        sums = np.zeros((self.row_count // stored_width, stored_width), np.uint64)
        for matrix, start in enumerate(range(0, tensor.size // stored_width, self.width)):
            for first, last in blocks(start, self.width):
                sums[matrix] += np.einsum("i,ij->j", multipliers[first - start : last - start], read_bits(first, last))
        return sums.reshape(-1)


@lru_cache(16)
def _hash_multipliers(width: int) -> Values:
    """Return an odd random number for each place in a row. The same width always gets the same numbers."""
    return np.random.default_rng(width).integers(1 << 63, size=width, dtype=np.uint64) * np.uint64(2) + np.uint64(1)


def list_slicings(name: str, shape: Shape) -> Iterator[Slicing]:
    """Yield the slicing of a tensor by rows, and then by columns unless the tensor is a vector."""
    yield Slicing(name, shape)
    if sum(length > 1 for length in shape) > 1:
        yield Slicing(name, shape, COLUMNS)


class HashIndex(NamedTuple):
    """The ids of the source's rows of one width, sorted by the rows' hashes."""

    hashes: Values
    row_ids: Values

    def find_rows(self, row_hash: int) -> Values:
        """Return the ids of all rows that have this hash."""
        start = np.searchsorted(self.hashes, np.uint64(row_hash), "left")
        stop = np.searchsorted(self.hashes, np.uint64(row_hash), "right")
        return self.row_ids[start:stop]


class SourceRows:
    """Gives an id to each row of a source's weights, in each slicing. The rows of a slicing have consecutive ids.

    A weight is hashed only when its hashes are first needed.
    """

    def __init__(self, shapes: Mapping[str, Shape], get_weight: Callable[[str, str], Tensor]) -> None:
        """`get_weight(name, precision)` returns the values to use for a comparison in that precision."""
        self._get_weight = get_weight
        unshifted = [slicing for name, shape in shapes.items() for slicing in list_slicings(name, shape)]
        possible_norms = [s for s in unshifted if s.kind == ROWS and s.row_count <= _MOST_STACKED_NORMS]
        shifted = [Slicing(s.name, s.shape, ROWS, shift) for s in possible_norms for shift in (1, -1)]
        by_element = [Slicing(name, shape, ELEMENTS) for name, shape in shapes.items()]
        self.slicings = [*unshifted, *shifted, *by_element]
        self._starts = [0, *np.cumsum([slicing.row_count for slicing in self.slicings]).tolist()]
        #: The id of each slicing's first row.
        self.first_id = dict(zip(self.slicings, self._starts, strict=False))
        self._hashes: dict[tuple[Slicing, str], Values] = {}
        self._indexes: dict[tuple[int, str, int], HashIndex] = {}

    def slicing_of(self, row_id: int) -> Slicing:
        return self.slicings[bisect_right(self._starts, row_id) - 1]

    def locate(self, row_ids: Values) -> tuple[list[Slicing], Values, Values]:
        """Return the slicings that have these rows, each row's index into that list, and its row in that slicing."""
        slicing_numbers = np.searchsorted(self._starts, row_ids, "right") - 1
        distinct, which = np.unique(slicing_numbers, return_inverse=True)
        rows = row_ids - np.asarray(self._starts)[slicing_numbers]
        return [self.slicings[number] for number in distinct], which, rows

    def hash_slicing(self, slicing: Slicing, precision: str) -> Values:
        """Return the hashes of all rows of a slicing. They are kept until `free_hashes`."""
        if (slicing, precision) not in self._hashes:
            self._hashes[slicing, precision] = slicing.hash_rows(self._get_weight(slicing.name, precision), precision)
        return self._hashes[slicing, precision]

    def hash_rows(self, row_ids: Values, precision: str) -> Values:
        slicings, which, rows = self.locate(row_ids)
        hashes = np.empty(len(row_ids), np.uint64)
        for index, slicing in enumerate(slicings):
            hashes[which == index] = self.hash_slicing(slicing, precision)[rows[which == index]]
        return hashes

    def get_index(self, width: int, precision: str, stage: int) -> HashIndex | None:
        """Return the index of the rows of one width that a stage searches, or None if the stage adds no such rows."""
        if (width, precision, stage) not in self._indexes:
            slicings = [s for s in self.slicings if s.kind != ELEMENTS and s.width == width and s.search_stage <= stage]
            if not any(slicing.search_stage == stage for slicing in slicings):
                return None
            self._indexes[width, precision, stage] = self._build_index(slicings, precision)
        return self._indexes[width, precision, stage]

    def _build_index(self, slicings: list[Slicing], precision: str) -> HashIndex:
        hashes = np.concatenate([self.hash_slicing(slicing, precision) for slicing in slicings])
        row_ids, ends = np.argsort(hashes, kind="stable"), np.cumsum([slicing.row_count for slicing in slicings])
        offsets = np.array([self.first_id[slicing] + slicing.row_count for slicing in slicings]) - ends
        # Sort the hashes and turn positions into ids in place, since a large model has millions of rows.
        hashes.sort()
        for positions in np.array_split(row_ids, 16):
            positions += offsets[np.searchsorted(ends, positions, "right")]
        return HashIndex(hashes, row_ids)

    def free_hashes(self) -> None:
        self._hashes.clear()
        self._indexes.clear()


def detect_precisions(weights: Mapping[str, Tensor]) -> dict[str, str]:
    """Return, for each dtype that weights are stored in, the narrowest dtype that those weights have been rounded to.

    A converter may save bfloat16 values as float32. Only the start of each weight is read.
    """

    def survives_rounding(tensor: Tensor, dtype: str) -> bool:
        values = tensors.decoded(tensor.read(0, min(tensor.size, 256)), tensor.dtype)
        return bool((tensors.decoded(tensors.encoded(values, dtype), dtype) == values).all())

    precisions = {}
    for stored_dtype in {tensor.dtype for tensor in weights.values()}:
        stored = [tensor for tensor in weights.values() if tensor.dtype == stored_dtype]
        narrow = (dtype for dtype in ("bfloat16", "float16") if all(survives_rounding(t, dtype) for t in stored))
        precisions[stored_dtype] = stored_dtype if stored[0].width == 2 else next(narrow, "float32")
    return precisions
