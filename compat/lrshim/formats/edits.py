"""Turns a plan's edits into the content of each changed file."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lrshim.formats import content, dcp, dcp_items, files, tensors
from lrshim.formats.content import Content
from lrshim.formats.plan import Assign, DeriveText, Edit, MakeFile, PutItems, Replace, WriteText
from lrshim.formats.torchfile.file import TorchFile, new_content
from lrshim.formats.torchfile.nodes import at, view


class Rewrite(NamedTuple):
    """The edits of a torch file that is not parsed yet, so that a checkpoint of many ranks is never all in memory."""

    path: Path
    edits: Sequence[Assign | Replace]

    def parse(self) -> tuple[Content, list[str]]:
        """Return the new content, and a description of each change."""
        changes: list[str] = []
        document = TorchFile(self.path, with_tensors=any(map(adds_tensors, self.edits)))
        for edit in self.edits:
            _apply_edit(edit, document, changes.append)
        return document.content(), changes


class NewFile(NamedTuple):
    content: Content | Rewrite
    #: In bytes. For a Rewrite, this is an estimate.
    size: int
    changes: Sequence[str] = ()

    @property
    def pieces(self) -> Content:
        assert not isinstance(self.content, Rewrite)
        return self.content


def with_content(pieces: Content, *changes: str) -> NewFile:
    return NewFile(pieces, content.length(pieces), changes)


def parsed(file: NewFile) -> NewFile:
    if not isinstance(file.content, Rewrite):
        return file
    pieces, changes = file.content.parse()
    return with_content(pieces, *changes)


def new_files(edits: Sequence[Edit]) -> dict[Path, NewFile]:
    """Return each changed file, by its path in the input."""
    found: dict[Path, NewFile] = {}
    by_path: dict[Path, list[Assign | Replace | PutItems]] = {}
    for edit in edits:
        if isinstance(edit, WriteText):
            found[edit.path] = with_content((edit.text.encode(),), *edit.changes)
        elif isinstance(edit, MakeFile):
            found[edit.path] = with_content(edit.content, edit.change)
        elif not isinstance(edit, DeriveText):
            by_path.setdefault(edit.path if isinstance(edit, PutItems) else edit.place.path, []).append(edit)
    for path, own in by_path.items():
        in_place = [edit for edit in own if not isinstance(edit, PutItems)]
        if path.is_dir():
            found |= _distributed_files(path, in_place, [edit for edit in own if isinstance(edit, PutItems)])
        else:
            found[path] = _torch_file(path, in_place)
    return found


def adds_tensors(edit: Edit) -> bool:
    if isinstance(edit, Replace):
        return any(tensors.find_tensors(edit.value))
    return isinstance(edit, (MakeFile, PutItems))


def _torch_file(path: Path, edits: Sequence[Assign | Replace]) -> NewFile:
    if whole := next((edit for edit in edits if isinstance(edit, Replace) and not edit.place.keys), None):
        return with_content(new_content(whole.value), whole.change)
    with files.opened(path):
        file = NewFile(Rewrite(path, edits), path.stat().st_size)
    return parsed(file) if any(map(adds_tensors, edits)) else file


def _distributed_files(
    folder: Path, edits: Sequence[Assign | Replace], puts: Sequence[PutItems]
) -> dict[Path, NewFile]:
    index, changes = dcp.Index(folder), [put.change for put in puts]
    flattened = dcp.Flattened(index) if any(not edit.place.item for edit in edits) else None
    for edit in edits:
        document = flattened if flattened and not edit.place.item else index.editing(edit.place.item)
        _apply_edit(edit, document, changes.append)
    found: dict[Path, NewFile] = {}
    if changed := index.commit():
        path, data = changed
        found[path] = with_content((data,))
    if items := {keys: value for put in puts for keys, value in put.items.items()}:
        added = dcp_items.NewItems(items, lambda number: index.unused_path("tensors_", number).name)
        index.add(added.entries)
        found |= {folder / name: with_content(pieces) for name, pieces in added.files.items()}
    if found:
        found[index.file.path] = with_content(index.file.content(), *changes)
    return found


def _apply_edit(edit: Assign | Replace, document: TorchFile | dcp.Flattened, report: Callable[[str], None]) -> None:
    keys = edit.place.keys
    if isinstance(edit, Replace):
        document.assign(keys, edit.value)
        return report(edit.change)
    entries = view(at(document.root, keys))
    if not entries:
        return None
    for name, value in edit.values.items():
        key = edit.place.prefix + name
        old, new = document.plain(entries.get(key)), document.plain(value)
        should_set = old != new if key in entries else edit.add
        if should_set and document.assign((*keys, key), value):
            report(f"{edit.label}{name}: {_short_repr(old)} -> {_short_repr(new)}")
    return None


def _short_repr(value: Any) -> str:
    return textwrap.shorten(repr(value), 70, placeholder=" ...")
