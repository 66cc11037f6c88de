"""The values of a curve that has no formula."""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from functools import cached_property

#: The most optimizer steps that a table covers. Its stored form takes under 11 bytes for each.
MOST_VALUES = 5_000_000


class Table:
    """An immutable array of floats whose hash is cached, so that a long table is a cheap dict key."""

    def __init__(self, values: Iterable[float] | bytes) -> None:
        self.values = array("d", values)

    @cached_property
    def _hash(self) -> int:
        return hash(self.values.tobytes())

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Table) and hash(self) == hash(other) and self.values == other.values)

    def __len__(self) -> int:
        return len(self.values)

    def __reduce__(self) -> tuple[type[Table], tuple[bytes]]:
        return Table, (self.values.tobytes(),)

    def __repr__(self) -> str:
        return f"Table({len(self)} values)"

    def highest(self, first: int, last: int) -> int:
        """Return the index of the highest value from index `first` through index `last`."""
        import numpy as np

        first, last = (min(max(0, index), len(self) - 1) for index in (first, last))
        return first + int(np.frombuffer(self.values)[first : last + 1].argmax())
