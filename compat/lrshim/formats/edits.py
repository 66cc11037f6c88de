"""Turns a plan's edits into one writer function for each changed file."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from lrshim.formats import dcp, dcp_items, files, tensors
from lrshim.formats.files import Writer
from lrshim.formats.plan import Assign, DeriveText, Edit, MakeFile, PutItems, Replace, WriteText
from lrshim.formats.torchfile.file import TorchFile, write_new
from lrshim.formats.torchfile.nodes import at, view

#: A callback that receives a file's path and the description of one change in that file.
Report = Callable[[Path, str], None]


def writers(edits: Sequence[Edit], report: Report) -> dict[Path, Writer]:
    """Return the function that writes each changed file, by the file's path in the input.

    A torch file is parsed only when its writer runs, so a checkpoint of many ranks is never all in memory.
    """
    found: dict[Path, Writer] = {}
    by_path: dict[Path, list[Assign | Replace]] = {}
    items: dict[Path, dict[tuple[Any, ...], Any]] = {}
    for edit in edits:
        if isinstance(edit, WriteText):
            found[edit.path] = partial(files.write_bytes, edit.text.encode())
            for change in edit.changes:
                report(edit.path, change)
        elif isinstance(edit, MakeFile):
            found[edit.path] = edit.write
            report(edit.path, edit.change)
        elif isinstance(edit, PutItems):
            by_path.setdefault(edit.path, [])
            items.setdefault(edit.path, {}).update(edit.items)
            report(edit.path / dcp.METADATA, edit.change)
        elif not isinstance(edit, DeriveText):
            by_path.setdefault(edit.place.path, []).append(edit)
    for path, own in by_path.items():
        if path.is_dir():
            found |= _distributed_writers(path, own, items.get(path, {}), partial(report, path / dcp.METADATA))
        else:
            found[path] = partial(_write_torch_file, path, own, partial(report, path))
    return found


def added_bytes(edit: Edit) -> int:
    """Return about how many bytes of new tensors and new files an edit writes."""
    if isinstance(edit, MakeFile):
        return edit.size
    if isinstance(edit, PutItems):
        return tensors.bytes_in(edit.items)
    return tensors.bytes_in(edit.value) if isinstance(edit, Replace) else 0


def _write_torch_file(
    path: Path, edits: Sequence[Assign | Replace], report: Callable[[str], None], out: BinaryIO, advance: files.Advance
) -> None:
    if whole := next((edit for edit in edits if isinstance(edit, Replace) and not edit.place.keys), None):
        report(whole.change)
        return write_new(out, whole.value, advance)
    document = TorchFile(path, with_tensors=any(map(added_bytes, edits)))
    for edit in edits:
        _apply_edit(edit, document, report)
    return document.write(out, advance)


def _distributed_writers(
    folder: Path, edits: Sequence[Assign | Replace], items: dict[tuple[Any, ...], Any], report: Callable[[str], None]
) -> dict[Path, Writer]:
    index = dcp.Index(folder)
    flattened = dcp.Flattened(index) if any(not edit.place.item for edit in edits) else None
    for edit in edits:
        _apply_edit(edit, flattened if flattened and not edit.place.item else index.editing(edit.place.item), report)
    found: dict[Path, Writer] = {}
    if changed := index.commit():
        path, data = changed
        found[path] = partial(files.write_bytes, data)
    if items:
        added = dcp_items.NewItems(items, lambda number: index.unused_path("tensors_", number).name)
        index.add(added.entries)
        found |= {folder / name: write for name, (write, _) in added.files.items()}
    if found:
        found[index.file.path] = index.file.write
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
