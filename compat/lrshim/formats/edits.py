"""Turns a plan's edits into what writes each changed file."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from lrshim.formats import dcp, dcp_items, files, tensors
from lrshim.formats.files import Writer
from lrshim.formats.plan import Assign, Derive, Edit, Make, PutItems, Replace, WriteText
from lrshim.formats.torchfile.file import TorchFile, write_new
from lrshim.formats.torchfile.nodes import at, view

#: Told of each change, and of the file that it is in.
Report = Callable[[Path, str], None]


def writers(edits: Sequence[Edit], report: Report) -> dict[Path, Writer]:
    """A torch file is parsed when its turn comes, so a run of many ranks is never in memory at once."""
    found: dict[Path, Writer] = {}
    by_path: dict[Path, list[Assign | Replace]] = {}
    items: dict[Path, dict[tuple[Any, ...], Any]] = {}
    for edit in edits:
        if isinstance(edit, WriteText):
            found[edit.path] = partial(files.write_bytes, edit.text.encode())
            for change in edit.changes:
                report(edit.path, change)
        elif isinstance(edit, Make):
            found[edit.path] = edit.write
            report(edit.path, edit.change)
        elif isinstance(edit, PutItems):
            by_path.setdefault(edit.path, [])
            items.setdefault(edit.path, {}).update(edit.items)
            report(edit.path / dcp.METADATA, edit.change)
        elif not isinstance(edit, Derive):
            by_path.setdefault(edit.place.path, []).append(edit)
    for path, own in by_path.items():
        if path.is_dir():
            found |= _distributed(path, own, items.get(path, {}), partial(report, path / dcp.METADATA))
        else:
            found[path] = partial(_write_torch_file, path, own, partial(report, path))
    return found


def added_bytes(edit: Edit) -> int:
    """Those of the tensors that it writes."""
    if isinstance(edit, Make):
        return edit.size
    return tensors.bytes_in(
        edit.items if isinstance(edit, PutItems) else edit.value if isinstance(edit, Replace) else ()
    )


def _write_torch_file(
    path: Path, edits: Sequence[Assign | Replace], report: Callable[[str], None], out: BinaryIO, advance: files.Advance
) -> None:
    if whole := next((edit for edit in edits if isinstance(edit, Replace) and not edit.place.keys), None):
        report(whole.change)
        return write_new(out, whole.value, advance)
    document = TorchFile(path, with_tensors=any(map(added_bytes, edits)))
    for edit in edits:
        _apply(edit, document, report)
    return document.write(out, advance)


def _distributed(
    folder: Path, edits: Sequence[Assign | Replace], items: dict[tuple[Any, ...], Any], report: Callable[[str], None]
) -> dict[Path, Writer]:
    index = dcp.Index(folder)
    flattened = dcp.Flattened(index) if any(not edit.place.item for edit in edits) else None
    for edit in edits:
        _apply(edit, flattened if flattened and not edit.place.item else index.editing(edit.place.item), report)
    found: dict[Path, Writer] = {}
    if changed := index.commit():
        found[changed[0]] = partial(files.write_bytes, changed[1])
    if items:
        added = dcp_items.Addition(items, (path := index.unused_path("tensors_")).name)
        index.add(added.entries)
        found[path] = added.write
    return found and {**found, index.file.path: index.file.write}


def _apply(edit: Assign | Replace, document: TorchFile | dcp.Flattened, report: Callable[[str], None]) -> None:
    keys = edit.place.keys
    if isinstance(edit, Replace):
        document.assign(keys, edit.value)
        return report(edit.change)
    entries = view(at(document.root, keys))
    for name, value in edit.values.items() if entries else ():
        key = edit.place.prefix + name
        old, new = document.plain(entries.get(key)), document.plain(value)
        if (old != new if key in entries else edit.add) and document.assign((*keys, key), value):
            report(f"{edit.label}{name}: {_brief(old)} -> {_brief(new)}")
    return None


def _brief(value: Any) -> str:
    return textwrap.shorten(repr(value), 70, placeholder=" ...")
