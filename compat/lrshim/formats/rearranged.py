"""Lazy tensors that transpose, gather or shift the values of other tensors."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import numpy as np

from lrshim.formats import tensors
from lrshim.formats.tensors import BLOCK, CODES, ByRows, Tensor, Values

_BAND = 4 * BLOCK
#: Rows at most this far apart are read in one piece.
_NEAR = 4


def transposed(tensor: Tensor) -> Tensor:
    """Return a tensor with its last two axes swapped."""
    *outer, height, width = tensor.shape
    if outer:
        slabs = (tensor.part(start, (height, width)) for start in range(0, tensor.size, height * width))
        return tensors.joined(list(map(transposed, slabs))).shaped((*outer, width, height))
    return Tensor(tensor.dtype, (width, height), _Transposed(height, tensor))


@dataclass(eq=False, repr=False)
class _Transposed(ByRows):
    matrix: Tensor

    def rows(self, first: int, last: int) -> Values:
        step = max(1, _BAND // self.width)
        starts = range(first - first % step, last, step)
        return np.concatenate([_BANDS.read(self.matrix, at, step)[max(first - at, 0) : last - at] for at in starts])


def _read_columns(matrix: Tensor, first: int, count: int) -> Values:
    """Return `count` columns from column `first`, as rows. Each call reads the whole matrix."""
    height, width = matrix.shape
    band, step = np.empty((min(count, width - first), height), CODES[matrix.dtype]), max(1, BLOCK // width)
    for top in range(0, height, step):
        block = matrix.read(top * width, min(height, top + step) * width).reshape(-1, width)
        band[:, top : top + step] = block[:, first : first + count].T
    return band


class _Bands(threading.local):
    """Each thread's latest bands: one each for the queries, the keys and the values, which take turns in a fused
    weight.
    """

    def __init__(self) -> None:
        self.read = lru_cache(3)(_read_columns)


_BANDS = _Bands()


def gathered(matrices: Sequence[Tensor], which: Values, rows: Values) -> Tensor:
    """Return a matrix whose row i is row `rows[i]` of `matrices[which[i]]`."""
    dtype, width = max(matrices, key=lambda matrix: matrix.width).dtype, matrices[0].shape[1]
    matrices = [matrix.cast(dtype) for matrix in matrices]
    if len(matrices) == 1 and (np.diff(rows) == 1).all():
        return matrices[0].part(int(rows[0]) * width, (len(rows), width))
    return Tensor(dtype, (len(rows), width), _Gathered(width, tuple(matrices), which, rows))


@dataclass(eq=False, repr=False)
class _Gathered(ByRows):
    matrices: tuple[Tensor, ...]
    which: Values
    source_rows: Values

    def rows(self, first: int, last: int) -> Values:
        width, which, rows = self.width, self.which[first:last], self.source_rows[first:last]
        values, order = np.empty((last - first, width), CODES[self.matrices[0].dtype]), np.lexsort((rows, which))
        owners, wanted = which[order], rows[order]
        breaks = [0, *(np.flatnonzero((np.diff(owners) != 0) | (np.diff(wanted) > _NEAR)) + 1), len(order)]
        for start, stop in pairwise(breaks):
            low, high = int(wanted[start]), int(wanted[stop - 1]) + 1
            piece = self.matrices[owners[start]].read(low * width, high * width).reshape(-1, width)
            values[order[start:stop]] = piece[wanted[start:stop] - low]
        return values


def shifted(tensor: Tensor, by: float) -> Tensor:
    """Return the tensor plus a constant, in float32. If the constant is 0, return the tensor itself."""
    return Tensor("float32", tensor.shape, _Shifted(tensor, by)) if by else tensor


@dataclass(eq=False, repr=False)
class _Shifted:
    source: Tensor
    by: float

    def __call__(self, start: int, stop: int) -> Values:
        values = tensors.decoded(self.source.read(start, stop), self.source.dtype)
        return values.astype("<f4") + np.float32(self.by)  # type: ignore[no-any-return]
