"""Tells whether the files that a conversion reads have changed: since an interrupted attempt, or while it ran."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from lrshim.errors import CheckpointError
from lrshim.formats import files
from lrshim.formats.files import Stamp
from lrshim.writing.items import WriteItem


class Stamps(NamedTuple):
    #: A digest of what the items write, and of the state of each file that they read.
    digest: str
    sources: Mapping[Path, Stamp]


def require_unchanged(stamps: Mapping[Path, Stamp]) -> None:
    files.forget_listings(stamps)
    if changed := next((path for path, stamp in stamps.items() if files.stamp_of(path) != stamp), None):
        raise CheckpointError(
            "The file changed while it was being converted, so the output would mix two saves.",
            "Wait until nothing writes to the source, and run again.",
            path=changed,
        )


class _Digester(pickle.Pickler):
    """Pickles into a digest, with each file's stamp in the place of its path."""

    def __init__(self) -> None:
        self.digest = hashlib.sha256()
        self.sources: dict[Path, Stamp] = {}
        super().__init__(self, protocol=4)

    def write(self, data: Any) -> None:
        self.digest.update(data)

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, PurePath):
            return NotImplemented
        path: Any = value
        if path not in self.sources:
            self.sources[path] = files.stamp_of(path)
        return str, (str(path),)


def take(items: Sequence[WriteItem], link: bool) -> Stamps:
    digester = _Digester()
    for name, *rest in items:
        digester.dump((name.as_posix(), rest))
        digester.clear_memo()  # which would otherwise hold a copy of every tensor's fields
    for path, stamp in digester.sources.items():
        # The change time shows an edit that has kept the modification time. But a hard link changes it too.
        changed = path.stat().st_ctime_ns if isinstance(path, Path) and stamp and not link else None
        digester.write(repr((str(path.resolve()), stamp, changed)).encode())
    return Stamps(digester.digest.hexdigest()[:32], digester.sources)
