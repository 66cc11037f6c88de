"""Turns a plan's edits into what writes each changed file."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from lrshim.formats import dcp, files
from lrshim.formats.plan import Assign, Derive, Edit, Replace, WriteText
from lrshim.formats.torchfile.file import TorchFile, write_new
from lrshim.formats.torchfile.nodes import at, view

Writer = Callable[[BinaryIO, files.Advance], None]
#: Told of each change, and of the file that it is in.
Report = Callable[[Path, str], None]


def writers(edits: Sequence[Edit], report: Report) -> dict[Path, Writer]:
    """A torch file is parsed when its turn comes, so a run of many ranks is never in memory at once."""
    found: dict[Path, Writer] = {}
    by_path: dict[Path, list[Assign | Replace]] = {}
    for edit in edits:
        if isinstance(edit, WriteText):
            found[edit.path] = partial(_write_bytes, edit.text.encode())
            for change in edit.changes:
                report(edit.path, change)
        elif not isinstance(edit, Derive):
            by_path.setdefault(edit.place.path, []).append(edit)
    for path, own in by_path.items():
        if path.is_dir():
            found |= _distributed(path, own, partial(report, path / dcp.METADATA))
        else:
            found[path] = partial(_write_torch_file, path, own, partial(report, path))
    return found


def _write_bytes(data: bytes, out: BinaryIO, advance: files.Advance) -> None:
    files.write_all(out, data)


def _write_torch_file(
    path: Path, edits: Sequence[Assign | Replace], report: Callable[[str], None], out: BinaryIO, advance: files.Advance
) -> None:
    if whole := next((edit for edit in edits if isinstance(edit, Replace) and not edit.place.keys), None):
        report(whole.change)
        return write_new(out, whole.value)
    document = TorchFile(path)
    for edit in edits:
        _apply(edit, document, report)
    return document.write(out, advance)


def _distributed(folder: Path, edits: Sequence[Assign | Replace], report: Callable[[str], None]) -> dict[Path, Writer]:
    index = dcp.Index(folder)
    flattened = dcp.Flattened(index) if any(not edit.place.item for edit in edits) else None
    for edit in edits:
        _apply(edit, flattened if flattened and not edit.place.item else index.editing(edit.place.item), report)
    if not (added := index.commit()):
        return {}
    return {added[0]: partial(_write_bytes, added[1]), index.file.path: index.file.write}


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
