"""Lazy tensors whose values are another's, in another order."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from lrshim.formats import tensors
from lrshim.formats.tensors import BLOCK, CODES, Tensor, Values

_BAND = 8 * BLOCK
#: Rows this far apart are read in one piece.
_NEAR = 4


def transposed(tensor: Tensor) -> Tensor:
    """In its last two axes."""
    *outer, height, width = tensor.shape
    if outer:
        slabs = (tensor.part(start, (height, width)) for start in range(0, tensor.size, height * width))
        return tensors.joined(list(map(transposed, slabs))).shaped((*outer, width, height))
    step = max(1, _BAND // height)

    def rows(first: int, last: int) -> Values:
        starts = range(first - first % step, last, step)
        return np.concatenate([_band(tensor, at, step)[max(first - at, 0) : last - at] for at in starts])

    return tensors.of_rows(tensor.dtype, (width, height), height, rows)


@lru_cache(4)
def _band(matrix: Tensor, first: int, count: int) -> Values:
    """Some columns, as rows. Each band costs a pass over the matrix, so the latest are kept."""
    height, width = matrix.shape
    band, step = np.empty((min(count, width - first), height), CODES[matrix.dtype]), max(1, BLOCK // width)
    for top in range(0, height, step):
        block = matrix.read(top * width, min(height, top + step) * width).reshape(-1, width)
        band[:, top : top + step] = block[:, first : first + count].T
    return band


def gathered(matrices: Sequence[Tensor], which: Values, rows: Values) -> Tensor:
    """Row i is row `rows[i]` of matrix `which[i]`."""
    dtype, width = max(matrices, key=lambda matrix: matrix.width).dtype, matrices[0].shape[1]
    matrices = [matrix.cast(dtype) for matrix in matrices]
    if len(matrices) == 1 and (np.diff(rows) == 1).all():
        return matrices[0].part(int(rows[0]) * width, (len(rows), width))

    def read(first: int, last: int) -> Values:
        values, order = np.empty((last - first, width), CODES[dtype]), np.lexsort((rows[first:last], which[first:last]))
        owners, wanted = which[first:last][order], rows[first:last][order]
        breaks = [0, *(np.flatnonzero((np.diff(owners) != 0) | (np.diff(wanted) > _NEAR)) + 1), len(order)]
        for start, stop in zip(breaks, breaks[1:], strict=False):  # noqa: RUF007
            low, high = int(wanted[start]), int(wanted[stop - 1]) + 1
            piece = matrices[owners[start]].read(low * width, high * width).reshape(-1, width)
            values[order[start:stop]] = piece[wanted[start:stop] - low]
        return values

    return tensors.of_rows(dtype, (len(rows), width), width, read)


def shifted(tensor: Tensor, by: float) -> Tensor:
    def read(start: int, stop: int) -> Values:
        return tensors.decoded(tensor.read(start, stop), tensor.dtype).astype("<f4") + np.float32(by)  # type: ignore[no-any-return]

    return Tensor("float32", tensor.shape, read) if by else tensor
