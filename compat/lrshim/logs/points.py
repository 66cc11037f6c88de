"""The learning rates that a run logged. A long log is kept in a temporary file, and used a block at a time."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from tempfile import SpooledTemporaryFile
from typing import Any, NamedTuple

import numpy as np

from lrshim.formats.scalars import as_number
from lrshim.logs.rows import LogColumns, LogRow
from lrshim.schedule.curve import Floats
from lrshim.schedule.values import EXACT, LARGEST, is_number

_BLOCK, _MOST_IN_MEMORY = 8192, 4 << 20
#: Row indexes in an array that has one row for each field of `Points`.
_STEP, _LR, _SKIPPED = 0, 1, 3


class Points(NamedTuple):
    """Columns of a log, sorted by step. A value that the log does not give is NaN."""

    steps: Floats
    rates: Floats
    samples: Floats
    #: The number of optimizer steps skipped since the log began.
    skipped: Floats

    def part(self, which: Any) -> Points:
        return Points(*(column[which] for column in self))


class _Block(NamedTuple):
    """The first and last step of a block of points, and the block's byte range in the temporary file."""

    first: float
    last: float
    offset: int
    size: int


class Log:
    """A run's logged learning rates, and the precision with which they were printed."""

    def __init__(self, pieces: Iterable[LogColumns]) -> None:
        self._spill = SpooledTemporaryFile(_MOST_IN_MEMORY)  # noqa: SIM115 - it lives as long as the log
        weakref.finalize(self, self._spill.close)
        self._blocks: list[_Block] = []
        self.peak, self.counts_skips, self._is_float32 = 0.0, False, True
        #: The most significant digits, and the most decimal places, that any learning rate is printed with.
        self.digits, self.decimals = 1, 0
        #: True if the log's steps count samples, and not optimizer steps.
        self.counts_samples = False
        for piece in pieces:
            self._add(piece)

    @classmethod
    def of_rows(cls, rows: Iterable[LogRow]) -> Log:
        usable = ((step, text.strip()) for step, text in rows if is_number(as_number(text)) and text.isascii())
        blocks = iter(lambda: list(islice(usable, _BLOCK)), [])
        return cls(LogColumns(*zip(*block, strict=True)) for block in blocks)

    def __bool__(self) -> bool:
        return bool(self._blocks)

    def _add(self, piece: LogColumns) -> None:
        count = len(piece.steps)
        table = np.array([list(map(float, column)) or np.full(count, math.nan) for column in piece])
        usable = np.abs(table[_LR]) <= LARGEST
        if not usable.any():
            return
        table, digits = table[:, usable], _significant_digits(np.array(piece.rates, dtype="S")[usable])
        sizes = np.abs(table[_LR])
        places = (digits[sizes > 0] - 1 - np.floor(np.log10(sizes[sizes > 0]) + 1e-13)).max(initial=0)
        self.digits, self.decimals = max(self.digits, int(digits.max())), min(300, max(self.decimals, int(places)))
        self.peak = max(self.peak, float(table[_LR].max()))
        self.counts_skips |= not np.isnan(table[_SKIPPED]).all()
        self._is_float32 &= np.allclose(table[_LR].astype(np.float32), table[_LR], rtol=1e-14, atol=0)
        self._blocks.append(_Block(table[_STEP].min(), table[_STEP].max(), self._spill.tell(), table.nbytes))
        self._spill.write(table.tobytes())

    def blocks(self) -> Iterator[Points]:
        """Yield the points in order of step. If a restarted run logged a step again, the later entry is kept."""
        skipped = 0.0
        for start, stop in pairwise([*sorted({block.first for block in self._blocks}), math.inf]):
            table = np.empty((4, 0))
            for block in self._blocks:
                if block.first < stop and block.last >= start:
                    self._spill.seek(block.offset)
                    held = np.frombuffer(self._spill.read(block.size)).reshape(4, -1)
                    table = _last_entry_per_step(
                        np.hstack([table, held[:, (held[_STEP] >= start) & (held[_STEP] < stop)]])
                    )
            table[_SKIPPED] = skipped + np.nancumsum(table[_SKIPPED])
            skipped = table[_SKIPPED, -1]
            yield Points(*table)

    def whole(self) -> Points:
        return Points(*map(np.concatenate, zip(*self.blocks(), strict=True)))

    def slack(self, rates: Floats) -> Floats:
        """Return how far each logged learning rate may be from the true value, given how it was printed or stored."""
        # A round value has few digits without having been rounded, and no logger keeps fewer than four.
        digits, place = max(self.digits, 4), 10.0**-self.decimals
        rounding = np.zeros_like(rates)
        if digits < 15:
            rounding[rates > 0] = 0.51 * 10.0 ** (np.floor(np.log10(rates[rates > 0]) + 1e-13) - digits + 1)
            rounding = rounding.clip(0.51 * place if place <= 1e-3 * self.peak else 0.0)
        # TensorBoard stores float32.
        stored = 1.2e-7 * rates if self._is_float32 or 6 < digits < 11 else 0.0
        return rounding + stored + EXACT * self.peak


def _last_entry_per_step(table: Floats) -> Floats:
    """Return the last entry of each step, sorted by step."""
    if (np.diff(table[_STEP]) > 0).all():
        return table
    _, from_the_end = np.unique(table[_STEP, ::-1], return_index=True)
    return table[:, -1 - from_the_end]


def _significant_digits(texts: Any) -> Any:
    """Return the number of significant digits in each number of a numpy array of byte strings."""
    letters = texts.view(np.uint8).reshape(len(texts), -1).T
    counts, has_begun, has_ended = np.zeros(len(texts), int), False, False
    for letter in letters:
        has_ended = has_ended | (letter == ord("e")) | (letter == ord("E"))
        is_digit = (letter >= ord("0")) & (letter <= ord("9")) & ~has_ended
        has_begun = has_begun | (is_digit & (letter != ord("0")))
        counts += is_digit & has_begun
    return counts
