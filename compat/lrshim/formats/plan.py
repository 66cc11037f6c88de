"""A changed copy of a checkpoint, as data. Every path is the input's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from lrshim.formats.files import Writer


class Place(NamedTuple):
    """Where a value is: in a torch file, in one item of a distributed checkpoint, or among all of its items."""

    path: Path
    item: str = ""
    keys: tuple[Any, ...] = ()
    #: What the keys of its entries begin with, in a dict that was flattened.
    prefix: str = ""

    def below(self, *keys: Any) -> Place:
        return self._replace(keys=(*self.keys, *keys))


class Assign(NamedTuple):
    """Set the entries that a dict or object has, or with `add` all of them. Nothing, if there is no such dict."""

    place: Place
    values: Mapping[str, Any]
    label: str = ""
    add: bool = False


class Replace(NamedTuple):
    """Put plain data and tensors in a place; with no keys, in a whole file, which may be new."""

    place: Place
    value: Any
    change: str


class WriteText(NamedTuple):
    path: Path
    text: str
    changes: tuple[str, ...] = ()


class Derive(NamedTuple):
    """A text file that is made last, from the finished copy of its folder and the names written in that."""

    path: Path
    text: Callable[[Path, set[str]], str]
    change: str


class Make(NamedTuple):
    """A file that is written from scratch, and about how many bytes it takes."""

    path: Path
    write: Writer
    size: int
    change: str


class PutItems(NamedTuple):
    """Whole items of a distributed checkpoint, by their keys, in place of any that it has."""

    path: Path
    items: Mapping[tuple[Any, ...], Any]
    change: str


Edit = Assign | Replace | WriteText | Derive | Make | PutItems


class DataPlace(NamedTuple):
    """What a loop's data loader skips."""

    updates: int
    samples: int | None


@dataclass(frozen=True)
class Plan:
    root: Path
    edits: tuple[Edit, ...] = ()
    notes: tuple[str, ...] = ()
    left_out: frozenset[Path] = frozenset()
    #: New names for folders directly under the root.
    renamed: Mapping[str, str] = field(default_factory=dict)
    #: None unless the copy's counters tell its loader where to go on.
    data_place: DataPlace | None = None

    def placed(self, path: Path) -> Path:
        """Where an input's path is in the copy."""
        first, *rest = path.relative_to(self.root).parts or ("",)
        return Path(self.renamed.get(first, first), *rest)
