"""Writes an output to object storage, which cannot rename a folder into place.

Each object appears whole or not at all, and the files that mark a checkpoint as complete are written last. Until then a
record lists what lrshim writes there, with a marker just before and one just after each object appears. With those, a
later attempt reuses the finished objects, and tells its own objects from a user's.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast

from lrshim.errors import CheckpointError
from lrshim.formats import content, files, remote
from lrshim.formats.content import Content, Remainder
from lrshim.formats.edits import Rewrite
from lrshim.formats.plan import UNFINISHED, DeriveText, Plan
from lrshim.formats.remote import RemotePath, requesting
from lrshim.writing import destination, manifest
from lrshim.writing.items import Outline, WriteItem, is_a_mark
from lrshim.writing.stage import Finished, keeping_finished_work

_RECORD = f"{UNFINISHED}/files.json"
#: An upload has at most 10,000 parts, and one part is held in memory.
_LEAST_PART, _MOST_PARTS = 8 << 20, 9000


class StoreStage(NamedTuple):
    path: RemotePath
    digest: str
    is_a_folder: bool

    @property
    def root(self) -> Path:
        return cast(Path, self.path)

    @contextmanager
    def open(self, item: WriteItem) -> Iterator[BinaryIO]:
        path = self.path / item.name
        with requesting(path, "write"):
            part = max(_LEAST_PART, item.size // _MOST_PARTS)
            # Otherwise fsspec would commit whatever was written before an error.
            upload = path.store.open(str(path), "wb", block_size=part, autocommit=False)
        try:
            yield cast(BinaryIO, _Upload(path, upload))
            with requesting(path, "write"):
                upload.close()
                if self.is_a_folder and not is_a_mark(item.name):
                    _put(self.path / _committing(self.digest, item.name.as_posix()), b"")
                upload.commit()
        except BaseException:
            with suppress(Exception):
                upload.discard()
                upload.closed = True
            raise

    def try_link(self, item: WriteItem) -> bool:
        return False

    def record(self, number: int, item: WriteItem, remainder: Remainder, rank: int) -> None:
        if self.is_a_folder:
            _put(self.path / _marker(self.digest, number, (self.path / item.name).fresh_status().version), b"")

    def before_the_marks(self, marks: Sequence[WriteItem]) -> None:
        """Write the manifest, unless another command has written here meanwhile."""
        if not self.is_a_folder:
            return
        remote.forget()
        found = _Contents.of(self.path)
        if found.record.get("digest") != self.digest or found.foreign:
            raise destination.written_meanwhile(self.path)
        entries: dict[str, Any] = {item.name.as_posix(): _by_content(item.content) for item in marks}
        entries |= {name: {"version": version} for name, version in found.versions.items() if not _is_a_note(name)}
        _put(self.path / manifest.NAME, manifest.text(entries).encode())


class _Upload(NamedTuple):
    path: RemotePath
    file: Any

    def write(self, data: Any) -> int:
        with requesting(self.path, "write"):
            self.file.write(data)
        return len(data)


class _Contents(NamedTuple):
    """What is below a URL."""

    #: Each object's version, by its name.
    versions: dict[str, str]
    #: The record of an unfinished attempt, or nothing.
    record: dict[str, Any]
    #: The numbers of that attempt's finished items.
    finished: set[int]
    #: The objects that lrshim did not write, or that have changed since.
    foreign: list[str]

    @classmethod
    def of(cls, root: RemotePath) -> _Contents:
        versions = {path.relative_to(root).as_posix(): path.stat().version for path in _objects(root)}
        record = files.read_json(cast(Path, root / _RECORD)) if _RECORD in versions else {}
        finished, own = _of_the_attempt(record, versions)
        listed = manifest.read_entries(cast(Path, root))
        own |= {name for name, entry in listed.items() if name in versions and _is_as_listed(root / name, entry)}
        foreign = [name for name in versions if name not in own and not (_is_a_note(name) and (record or listed))]
        return cls(versions, record, finished, foreign)


def _of_the_attempt(record: Mapping[str, Any], versions: Mapping[str, str]) -> tuple[set[int], set[str]]:
    """Return the numbers of an unfinished attempt's finished items, and the objects that it wrote or was replacing."""
    digest, names = str(record.get("digest")), dict(enumerate(record.get("files", ())))
    marked = {name.rpartition("-")[0] for name in versions if name.startswith(UNFINISHED)}
    finished = {n for n, name in names.items() if _marker(digest, n, versions.get(name, "")) in versions}
    changed = {name for n, name in names.items() if n not in finished and _marker(digest, n)[:-1] in marked}
    written = {name for n, name in names.items() if n in finished or _committing(digest, name) in versions} - changed
    replaced = {name for name, version in record.get("replaced", {}).items() if versions.get(name) == version}
    return finished, written | replaced


@dataclass(frozen=True)
class StoreDestination:
    path: RemotePath
    #: The version of the file or of the manifest that was there at the start, or None. --force may replace only that.
    replaces: str | None

    @classmethod
    def claim(cls, out: RemotePath, inputs: Iterable[Path], force: bool) -> StoreDestination:
        for given in inputs:
            if out.is_relative_to(given) or given.is_relative_to(out):
                raise destination.overlapping(out, given)
        claimed = cls(out, _identity(out))
        if foreign := _Contents.of(out).foreign:
            raise destination.holding_foreign_files(out, foreign)
        if claimed.replaces is not None and not force:
            raise destination.already_there(out)
        return claimed

    @contextmanager
    def staged(
        self, plan: Plan, whole: Outline, items: Sequence[WriteItem], digest: str
    ) -> Iterator[tuple[StoreStage, dict[int, Finished]]]:
        """Yield the stage and the items that are finished already. Without an error, the output is then complete."""
        if whole.dangling_links:
            cause = "The file is a dangling link, which object storage cannot hold."
            raise CheckpointError(cause, "Restore that file, or write to a disk.", path=whole.dangling_links[0])
        remote.forget()
        found, stage = _Contents.of(self.path), StoreStage(self.path, digest, plan.writes_a_folder)
        if found.foreign or _identity(self.path) != self.replaces:
            raise destination.written_meanwhile(self.path)
        if not stage.is_a_folder:
            self._remove(found.versions)
            yield stage, {}
            return
        is_the_same = found.record.get("digest") == digest
        if not is_the_same:
            derived = (plan.placed(edit.path) for edit in plan.edits if isinstance(edit, DeriveText))
            names = [name.as_posix() for name in (*(item.name for item in items), *derived)]
            record = {"digest": digest, "files": names, "replaced": found.versions}
            _put(self.path / _RECORD, json.dumps(record).encode())
        finished = {number: items[number].name.as_posix() for number in found.finished} if is_the_same else {}
        kept = {
            _RECORD,
            *finished.values(),
            *(_marker(digest, n, found.versions[name]) for n, name in finished.items()),
        }
        self._remove([*([""] if self.path.is_file() else []), *(found.versions.keys() - kept)])
        with keeping_finished_work(self.path):
            yield stage, dict.fromkeys(finished, Finished(Remainder([], [])))
            remote.forget()
            markers = (f"{UNFINISHED}/{path.name}" for path in (self.path / UNFINISHED).iterdir())
            self._remove([*(name for name in markers if name != _RECORD), _RECORD])

    def _remove(self, names: Iterable[str]) -> None:
        """The marks go first, so that what is left never looks complete. What shows whose it is goes last."""
        for name in sorted(names, key=lambda name: (not is_a_mark(Path(name)), _is_a_note(name))):
            with requesting(self.path / name, "delete"):
                self.path.store.rm_file(str(self.path / name))


def _identity(path: RemotePath) -> str | None:
    """Return the version of the file or of the finished output at a path, or None if there is neither."""
    if path.is_dir():
        status = None if (path / _RECORD).exists() else (path / manifest.NAME).status()
        return status.version if status else None
    return path.stat().version if path.exists() else None


def _by_content(pieces: Content | Rewrite) -> dict[str, str]:
    """The manifest is written before the marks, which have no versions yet."""
    data = content.to_bytes(pieces.parse()[0] if isinstance(pieces, Rewrite) else pieces)
    return {"sha256": hashlib.sha256(data).hexdigest()}


def _is_as_listed(path: RemotePath, entry: Any) -> bool:
    if is_a_mark(Path(path.name)) and entry == _by_content(content.copy_of(cast(Path, path))):
        return True
    return bool(entry == {"version": path.stat().version})


def _objects(folder: RemotePath) -> Iterator[RemotePath]:
    for path in folder.glob("*"):
        yield from _objects(path) if path.is_dir() else [path]


def _is_a_note(name: str) -> bool:
    return name == manifest.NAME or name.startswith(f"{UNFINISHED}/")


def _marker(digest: str, number: int, version: str | None = None) -> str:
    """A marker's name says which version of an object is the finished one, so one listing shows them all."""
    return (
        f"{UNFINISHED}/{digest}-{number}-{'' if version is None else hashlib.sha256(version.encode()).hexdigest()[:16]}"
    )


def _committing(digest: str, name: str) -> str:
    """Return the marker that vouches for an object if the attempt is killed before it has recorded its version."""
    return f"{UNFINISHED}/{digest}-committing-{hashlib.sha256(name.encode()).hexdigest()[:16]}"


def _put(path: RemotePath, data: bytes) -> None:
    with requesting(path, "write"):
        path.store.pipe_file(str(path), data)
