"""A plan: the edits that turn a checkpoint into a changed copy, as data. Every path is a path in the input."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from lrshim.formats.content import Content

#: The root of a plan that copies nothing, because its checkpoint is new. No file can be below this path.
NOWHERE = Path(os.devnull, "checkpoint")
#: The folder that an output on object storage has until it is complete.
UNFINISHED = ".lrshim-partial"


class KeyPath(NamedTuple):
    """The location of a value in a checkpoint: a path, and the keys that lead to the value.

    `path` is a torch file or a distributed checkpoint's folder. In a folder, the keys start from the item named `item`
    or, if that is empty, from the state dict that all the items make up.
    """

    path: Path
    item: str = ""
    keys: tuple[Any, ...] = ()
    #: The prefix that the value's entries have on their keys, if the value was flattened into its parent dict.
    prefix: str = ""

    def below(self, *keys: Any) -> KeyPath:
        return self._replace(keys=(*self.keys, *keys))


class Assign(NamedTuple):
    """An edit that sets entries of the dict or object at `place`.

    Only existing entries are set, unless `add` is true. If there is no dict or object at `place`, nothing happens.
    """

    place: KeyPath
    values: Mapping[str, Any]
    label: str = ""
    add: bool = False


class Replace(NamedTuple):
    """An edit that puts plain data and tensors at `place`. With no keys it writes the whole file, new or not."""

    place: KeyPath
    value: Any
    change: str


class WriteText(NamedTuple):
    """An edit that writes a text file. `changes` describes it to the user."""

    path: Path
    text: str
    changes: tuple[str, ...] = ()


class DeriveText(NamedTuple):
    """An edit that writes a text file last, because its text depends on the finished output.

    `text` receives the output's copy of the file's folder, and the names of the files that were rewritten there.
    """

    path: Path
    text: Callable[[Path, set[str]], str]
    change: str


class MakeFile(NamedTuple):
    """An edit that writes a file from scratch."""

    path: Path
    content: Content
    change: str


class PutItems(NamedTuple):
    """An edit that adds whole items to a distributed checkpoint, by key path, replacing those with the same keys."""

    path: Path
    items: Mapping[tuple[Any, ...], Any]
    change: str


Edit = Assign | Replace | WriteText | DeriveText | MakeFile | PutItems


class DataPosition(NamedTuple):
    """How many optimizer steps, and samples, the training loop's data loader skips when it resumes."""

    updates: int
    samples: int | None


@dataclass(frozen=True)
class Plan:
    """The edits to make in a copy of the checkpoint at `root`, and the paths to leave out of that copy."""

    root: Path
    edits: tuple[Edit, ...] = ()
    notes: tuple[str, ...] = ()
    left_out: frozenset[Path] = frozenset()
    #: New names for folders directly under the root.
    renamed: Mapping[str, str] = field(default_factory=dict)
    #: The data that the loader skips when it resumes from the copy. None if the copy's counters do not decide that.
    data_position: DataPosition | None = None

    @property
    def writes_a_folder(self) -> bool:
        if self.root != NOWHERE:
            return self.root.is_dir()
        paths = (edit.place.path if isinstance(edit, (Assign, Replace)) else edit.path for edit in self.edits)
        return NOWHERE not in paths

    def placed(self, path: Path) -> Path:
        """Return where a path of the input goes, relative to the output's root."""
        first, *rest = path.relative_to(self.root).parts or ("",)
        return Path(self.renamed.get(first, first), *rest)
