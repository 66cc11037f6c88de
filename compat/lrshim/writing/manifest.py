"""The manifest of the files that lrshim wrote in a folder. With it, --force tells an old output from a user's work."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from lrshim.errors import CheckpointError
from lrshim.formats import files

NAME = ".lrshim-output.json"
_HEADER = {"format": "lrshim.output", "version": 1}


def write(folder: Path, shared: Collection[Path]) -> None:
    """Write the manifest of an output folder.

    Every file is given the manifest's modification time, so that equal outputs have equal manifests. The exceptions are
    the `shared` files, which are hard links to the input and keep their own times.
    """
    # An even second in the past, so that any later write shows even on a file system with a two-second clock.
    mtime_ns = (int(time.time()) // 2 - 1) * 2 * 10**9
    (folder / NAME).unlink(missing_ok=True)  # left by an attempt that was killed at its very end
    paths = sorted(folder.rglob("*"))
    for path in paths:
        if path.is_file() and not path.is_symlink() and path not in shared:
            os.utime(path, ns=(mtime_ns, mtime_ns))
    entries = {
        path.relative_to(folder).as_posix(): _describe_path(path, mtime_ns) for path in paths if path not in shared
    }
    entries |= {path.relative_to(folder).as_posix(): _describe_path(path, None) for path in sorted(shared)}
    (folder / NAME).write_text(text(entries))
    os.utime(folder / NAME, ns=(mtime_ns, mtime_ns))


def text(entries: dict[str, Any]) -> str:
    return json.dumps({**_HEADER, "entries": entries}, indent=1)


def modified_time(folder: Path) -> int:
    """Return the modification time of the folder's manifest in nanoseconds, or 0 if it has none."""
    return (folder / NAME).stat().st_mtime_ns if (folder / NAME).exists() else 0


def find_foreign_files(folder: Path) -> list[str]:
    """Return the names in a folder that its manifest does not list, or that have changed since it was written."""
    listed, mtime_ns = read_entries(folder), modified_time(folder)

    def search(below: Path) -> Iterator[str]:
        for path in sorted(below.iterdir()):
            name = path.relative_to(folder).as_posix()
            if name == NAME and listed:
                continue
            if name not in listed:
                yield name
            elif listed[name] not in (_describe_path(path, mtime_ns), _describe_path(path, None)):
                yield f"{name} (changed since)"
            elif listed[name] == {"folder": True}:
                yield from search(path)

    return list(search(folder))


def read_entries(folder: Path) -> dict[str, Any]:
    try:
        manifest = files.read_json(folder / NAME)
        return dict(manifest["entries"]) if manifest.items() >= _HEADER.items() else {}
    except (CheckpointError, AttributeError, KeyError, TypeError, ValueError):
        return {}


def _describe_path(path: Path, mtime_ns: int | None) -> dict[str, Any]:
    if path.is_symlink():
        return {"link": os.readlink(path)}
    if path.is_dir():
        return {"folder": True}
    status = path.stat()
    own_time = {} if status.st_mtime_ns == mtime_ns else {"mtime_ns": status.st_mtime_ns}
    return {"size": status.st_size, **own_time}
