"""The list of what lrshim wrote in a folder, by which --force tells an earlier output from the user's work."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

NAME = ".lrshim-output.json"
_HEADER = {"format": "lrshim.output", "version": 1}


def write(folder: Path, shared: Collection[Path]) -> None:
    """The files all get the receipt's own time, so equal outputs have equal receipts. `shared` ones keep theirs."""
    # In the past, and even, so that any later write shows on the coarsest clock of any file system.
    stamp = (int(time.time()) // 2 - 1) * 2 * 10**9
    paths = sorted(folder.rglob("*"))
    for path in paths:
        if path.is_file() and not path.is_symlink() and path not in shared:
            os.utime(path, ns=(stamp, stamp))
    entries = {path.relative_to(folder).as_posix(): _entry(path, stamp) for path in paths if path not in shared}
    entries |= {path.relative_to(folder).as_posix(): _entry(path, None) for path in sorted(shared)}
    (folder / NAME).write_text(json.dumps({**_HEADER, "entries": entries}, indent=1))
    os.utime(folder / NAME, ns=(stamp, stamp))


def time_of(folder: Path) -> int:
    return (folder / NAME).stat().st_mtime_ns if (folder / NAME).exists() else 0


def unaccounted(folder: Path) -> list[str]:
    """What a folder holds that its receipt does not list, or that has changed since."""
    listed, stamp = _entries(folder), time_of(folder)

    def search(below: Path) -> Iterator[str]:
        for path in sorted(below.iterdir()):
            name = path.relative_to(folder).as_posix()
            if name == NAME and listed:
                continue
            if name not in listed:
                yield name
            elif listed[name] not in (_entry(path, stamp), _entry(path, None)):
                yield f"{name} (changed since)"
            elif listed[name] == {"folder": True}:
                yield from search(path)

    return list(search(folder))


def _entries(folder: Path) -> dict[str, Any]:
    try:
        receipt = json.loads((folder / NAME).read_bytes())
        return dict(receipt["entries"]) if receipt.items() >= _HEADER.items() else {}
    except (OSError, AttributeError, KeyError, TypeError, ValueError):
        return {}


def _entry(path: Path, stamp: int | None) -> dict[str, Any]:
    if path.is_symlink():
        return {"link": os.readlink(path)}
    if path.is_dir():
        return {"folder": True}
    status = path.stat()
    own_time = {} if status.st_mtime_ns == stamp else {"mtime_ns": status.st_mtime_ns}
    return {"size": status.st_size, **own_time}
