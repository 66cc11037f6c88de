"""Plain values: telling, tidying and freezing them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

#: Rates that differ by no more than this fraction of the peak are the same.
EXACT = 1e-12
#: The option that marks a group as the embeddings', which have a rate of their own.
DECOUPLED = "decoupled"
#: Floats stop counting whole ticks here.
LARGEST = 2.0**53


def is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool) and abs(value) <= LARGEST


def is_whole(value: float) -> bool:
    return math.isfinite(value) and value == int(value)


def rounding_of(tick: float) -> float:
    """How far a move to another axis may have shifted a tick."""
    return 1e-9 + 4e-15 * abs(tick)


def snap(tick: float) -> float:
    """The int that a tick misses only by rounding, or else the tick."""
    if not math.isfinite(tick):
        return tick
    nearest = round(tick)
    return nearest if abs(tick - nearest) <= rounding_of(tick) else tick


def tidy(rate: float) -> float:
    """A rate without rounding noise: 6e-06 for 6.000000000000001e-06."""
    short = float(f"{rate:.12g}")
    return short if abs(short - rate) <= 4e-15 * abs(rate) else rate


def plain(value: Any) -> Any:
    """The same data in built-in types, with tensors and numpy scalars as numbers."""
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
