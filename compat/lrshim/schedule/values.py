"""Helpers for plain values: checking numbers, removing rounding noise, and freezing mappings."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

#: Learning rates that differ by no more than this fraction of the peak count as equal.
EXACT = 1e-12
#: The option that marks the embeddings' parameter group, which has a learning rate of its own.
DECOUPLED = "decoupled"
#: Above this, a float cannot hold every integer.
LARGEST = 2.0**53


def is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool) and abs(value) <= LARGEST


def is_whole(value: float) -> bool:
    return math.isfinite(value) and value == int(value)


def rounding_of(position: float) -> float:
    """Return the largest rounding error that a change of unit may have put into a scheduler position."""
    return 1e-9 + 4e-15 * abs(position)


def snap(position: float) -> float:
    """Return the nearest integer if the position misses it only by rounding, and otherwise the position itself."""
    if not math.isfinite(position):
        return position
    nearest = round(position)
    return nearest if abs(position - nearest) <= rounding_of(position) else position


def tidy(rate: float) -> float:
    """Return a learning rate without rounding noise: 6e-06 for 6.000000000000001e-06."""
    short = float(f"{rate:.12g}")
    return short if abs(short - rate) <= 4e-15 * abs(rate) else rate


def plain(value: Any) -> Any:
    """Return the same data in built-in types, with tensors and numpy scalars as numbers."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if hasattr(value, "item") and hasattr(value, "shape"):
        return value.item() if math.prod(value.shape) == 1 else plain(value.tolist())
    return value


def _frozen(value: Any) -> Any:
    if isinstance(value, Mapping):
        return FrozenMap(value)
    return tuple(_frozen(item) for item in value) if isinstance(value, (list, tuple)) else value


class FrozenMap(Mapping[str, Any]):
    """A mapping that cannot change and, unlike MappingProxyType, can be hashed and pickled."""

    def __init__(self, items: Mapping[str, Any] | None = None) -> None:
        self._items = {key: _frozen(value) for key, value in (items or {}).items()}

    def __getitem__(self, key: str) -> Any:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(frozenset(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)


class Aside(str):
    """A note that asks nothing of its reader. The command line prints one only with --verbose."""


class PastTheEnd(str):
    """A note about the steps after a schedule's end. It is an aside if the printed launch stops the run there."""
