"""What a framework's log reader returns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

#: A logged step, and its learning rate as it was printed.
LogRow = tuple[int, str]


class LogColumns(NamedTuple):
    steps: Sequence[int | str]
    rates: Sequence[str]
    #: The samples consumed, and the optimizer steps skipped since the row before. "nan" where a row does not say.
    samples: Sequence[str] = ()
    skipped: Sequence[str] = ()
