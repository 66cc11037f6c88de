"""Weights as lines, which a converter moves whole: rows, columns, or a bias's single values. Each has a hash."""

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

ROWS, COLUMNS, SINGLES = "rows", "columns", "single values"
#: What has more lines than this is no stack of gains.
_MOST_GAINS = 512


@dataclass(frozen=True)
class Cut:
    """One way to see a tensor as lines."""

    name: str
    shape: Shape
    kind: str = ROWS
    #: What a converter adds to each value. Some models store their gains minus 1.
    shift: int = 0

    @property
    def _axes(self) -> Shape:
        return tuple(length for length in self.shape if length != 1) or (1,)

    @property
    def width(self) -> int:
        return 1 if self.kind == SINGLES else self._axes[-2 if self.kind == COLUMNS else -1]

    @property
    def count(self) -> int:
        return math.prod(self.shape) // self.width

    def lines_of(self, tensor: Tensor) -> Tensor:
        turned = rearranged.transposed(tensor.shaped(self._axes)) if self.kind == COLUMNS else tensor
        return turned.shaped((self.count, self.width))

    def tensor_of(self, lines: Tensor) -> Tensor:
        if self.kind == COLUMNS:
            lines = rearranged.transposed(lines.shaped((*self._axes[:-2], self._axes[-1], self.width)))
        return lines.shaped(self.shape)

    def hashes(self, tensor: Tensor, precision: str) -> Values:
        """A weighted sum of each line's bits, so that columns are hashed in one pass too."""
        rounded = rearranged.shifted(tensor, self.shift).cast(precision)
        along = self._axes[-1] if self.kind == COLUMNS else self.width
        weights, step = _weights(self.width), max(1, BLOCK // along)

        def bits(first: int, last: int) -> Values:
            return rounded.read(first * along, last * along).view(f"<u{rounded.width}").reshape(-1, along)

        def spans(start: int, count: int) -> Iterator[tuple[int, int]]:
            return ((top, min(start + count, top + step)) for top in range(start, start + count, step))

        if self.kind != COLUMNS:
            return np.concatenate([bits(*span) @ weights for span in spans(0, self.count)])
        sums = np.zeros((self.count // along, along), np.uint64)
        for slab, start in enumerate(range(0, tensor.size // along, self.width)):
            for first, last in spans(start, self.width):
                sums[slab] += np.einsum("i,ij->j", weights[first - start : last - start], bits(first, last))
        return sums.reshape(-1)


@lru_cache(16)
def _weights(width: int) -> Values:
    return np.random.default_rng(width).integers(1 << 63, size=width, dtype=np.uint64) * np.uint64(2) + np.uint64(1)


def cuts_of(name: str, shape: Shape) -> Iterator[Cut]:
    yield Cut(name, shape)
    if sum(length > 1 for length in shape) > 1:
        yield Cut(name, shape, COLUMNS)


class Index(NamedTuple):
    """Lines of one width, by their hashes."""

    hashes: Values
    numbers: Values

    def candidates(self, wanted: int) -> Values:
        span = (np.searchsorted(self.hashes, np.uint64(wanted), side) for side in ("left", "right"))
        return self.numbers[slice(*span)]


class Catalogue:
    """Numbers the lines of a source's weights, in each way to cut them. Nothing is hashed before it is asked for."""

    #: Rows alone are enough for most converters. Then come columns, and then gains.
    STAGES = range(3)

    def __init__(self, shapes: Mapping[str, Shape], values: Callable[[str, str], Tensor]) -> None:
        """`values` gives a weight by its name, for a comparison in some precision."""
        self._values = values
        plain = [cut for name, shape in shapes.items() for cut in cuts_of(name, shape)]
        gains = [cut for cut in plain if cut.kind == ROWS and cut.count <= _MOST_GAINS]
        self.cuts = [*plain, *(Cut(c.name, c.shape, ROWS, shift) for c in gains for shift in (1, -1))]
        self.cuts += [Cut(name, shape, SINGLES) for name, shape in shapes.items()]
        self._starts = [0, *np.cumsum([cut.count for cut in self.cuts]).tolist()]
        self.first_of = dict(zip(self.cuts, self._starts, strict=False))
        self._hashes: dict[tuple[Cut, str], Values] = {}
        self._indexes: dict[tuple[int, str, int], Index] = {}

    def cut_of(self, number: int) -> Cut:
        return self.cuts[bisect_right(self._starts, number) - 1]

    def located(self, numbers: Values) -> tuple[list[Cut], Values, Values]:
        """The cuts that have some lines; and for each line, which of those has it and where."""
        owners = np.searchsorted(self._starts, numbers, "right") - 1
        distinct, which = np.unique(owners, return_inverse=True)
        return [self.cuts[owner] for owner in distinct], which, numbers - np.asarray(self._starts)[owners]

    def hashes(self, cut: Cut, precision: str) -> Values:
        if (cut, precision) not in self._hashes:
            self._hashes[cut, precision] = cut.hashes(self._values(cut.name, precision), precision)
        return self._hashes[cut, precision]

    def hashes_at(self, numbers: Values, precision: str) -> Values:
        cuts, which, lines = self.located(numbers)
        found = np.empty(len(numbers), np.uint64)
        for index, cut in enumerate(cuts):
            found[which == index] = self.hashes(cut, precision)[lines[which == index]]
        return found

    def index(self, width: int, precision: str, stage: int) -> Index | None:
        """None if the stage has nothing new."""
        if (width, precision, stage) not in self._indexes:
            cuts = [cut for cut in self.cuts if cut.kind != SINGLES and cut.width == width and _stage(cut) <= stage]
            if stage not in map(_stage, cuts):
                return None
            hashes = np.concatenate([self.hashes(cut, precision) for cut in cuts])
            numbers, ends = np.argsort(hashes, kind="stable"), np.cumsum([cut.count for cut in cuts])
            shifts = np.array([self.first_of[cut] + cut.count for cut in cuts]) - ends
            # In place, since a large model has millions of lines.
            hashes.sort()
            for places in np.array_split(numbers, 16):
                places += shifts[np.searchsorted(ends, places, "right")]
            self._indexes[width, precision, stage] = Index(hashes, numbers)
        return self._indexes[width, precision, stage]

    def forget_hashes(self) -> None:
        self._hashes.clear()
        self._indexes.clear()


def _stage(cut: Cut) -> int:
    return 2 if cut.shift else int(cut.kind == COLUMNS)


def precisions(held: Mapping[str, Tensor]) -> dict[str, str]:
    """For each type that weights are stored in, the narrowest that they have been through."""

    def fits(tensor: Tensor, dtype: str) -> bool:
        values = tensors.decoded(tensor.read(0, min(tensor.size, 256)), tensor.dtype)
        return bool((tensors.decoded(tensors.encoded(values, dtype), dtype) == values).all())

    found = {}
    for stored in {tensor.dtype for tensor in held.values()}:
        own = [tensor for tensor in held.values() if tensor.dtype == stored]
        narrow = (dtype for dtype in ("bfloat16", "float16") if all(fits(tensor, dtype) for tensor in own))
        found[stored] = stored if own[0].width == 2 else next(narrow, "float32")
    return found
