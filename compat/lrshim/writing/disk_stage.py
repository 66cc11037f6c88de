"""The hidden folder beside an output in which that output is put together, with a journal of the finished items."""

from __future__ import annotations

import errno
import json
import os
import shutil
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from lrshim.errors import CheckpointError
from lrshim.formats.content import Remainder
from lrshim.formats.plan import Plan
from lrshim.writing import manifest
from lrshim.writing.items import Outline, WriteItem
from lrshim.writing.stage import Finished

_BUFFER = 1 << 18


class DiskStage(NamedTuple):
    folder: Path
    #: The digest of the items and of their sources. Only an attempt with the same digest is reused.
    digest: str

    @property
    def root(self) -> Path:
        return self.folder / "new"

    @property
    def _journals(self) -> Path:
        return self.folder / f"finished-{self.digest}"

    @property
    def has_finished_items(self) -> bool:
        return self.root.exists() and any(self._journals.glob("*"))

    def take_over(self, prefix: str, items: Sequence[WriteItem]) -> dict[int, Finished]:
        """Reuse what an interrupted attempt at the same output has finished, and delete every other abandoned stage."""
        finished: dict[int, Finished] = {}
        for other in sorted(self.folder.parent.iterdir()):
            if other.name.startswith(prefix) and other != self.folder:
                with suppress(OSError), locked(other) as is_abandoned:
                    if is_abandoned and other.stat().st_uid == self.folder.stat().st_uid:
                        # Locks may not reach across nodes. The rename makes a live owner fail, with no partial output.
                        earlier = self._replace(folder=other.rename(other.with_name(other.name + "-")))
                        if not finished and (found := earlier._read_journals(items)):
                            earlier.root.rename(self.root)
                            earlier._journals.rename(self._journals)
                            finished = found
                        shutil.rmtree(earlier.folder)
        return finished

    def _read_journals(self, items: Sequence[WriteItem]) -> dict[int, Finished]:
        finished = {}
        for line in (line for journal in self._journals.glob("*") for line in journal.read_bytes().splitlines()):
            with suppress(ValueError):  # a kill can cut a line short
                number, *remainder = json.loads(line)
                finished[number] = Finished(Remainder(*remainder))
        is_intact = all((self.root / items[number].name).is_file() for number in finished)
        return finished if is_intact else {}

    def prepare(self, plan: Plan, whole: Outline, items: Sequence[WriteItem]) -> None:
        """Make the folders, and the files that several workers write."""
        self._journals.mkdir(exist_ok=True)
        folders = {
            *(self.root / plan.placed(path) for path in whole.folders),
            *((self.root / i.name).parent for i in items),
        }
        for folder in sorted(folders):
            folder.mkdir(parents=True, exist_ok=True)
        for name in {item.name for item in items if item.offset is not None}:
            (self.root / name).touch()
        for path in whole.dangling_links:
            (self.root / plan.placed(path)).unlink(missing_ok=True)
            (self.root / plan.placed(path)).symlink_to(os.readlink(path))

    @contextmanager
    def open(self, item: WriteItem) -> Iterator[BinaryIO]:
        if not self.folder.is_dir():
            raise CheckpointError(
                "A rank does not see the folder in which the output is put together, or another command has taken it.",
                "Write to a file system that all ranks share, or to object storage.",
                path=self.folder,
            )
        path = self.root / item.name
        if item.offset is None:
            path.unlink(missing_ok=True)  # an earlier attempt may have left a hard link to the input here
        with path.open("xb" if item.offset is None else "r+b", buffering=_BUFFER) as out:
            out.seek(item.offset or 0)
            yield out
            out.flush()
            sync_descriptor(out.fileno())

    def try_link(self, item: WriteItem) -> bool:
        if not isinstance(item.link_to, Path):
            return False
        try:
            (self.root / item.name).unlink(missing_ok=True)
            os.link(item.link_to.resolve(), self.root / item.name)
        except OSError:
            return False
        return True

    def record(self, number: int, item: WriteItem, remainder: Remainder, rank: int) -> None:
        with (self._journals / str(rank)).open("ab", buffering=0) as journal:
            journal.write(b"\n" + json.dumps([number, *remainder]).encode())

    def before_the_marks(self, marks: Sequence[WriteItem]) -> None:
        """Nothing is needed, since the whole folder appears at once."""

    def finish(self, plan: Plan, whole: Outline, items: Sequence[WriteItem]) -> None:
        """Give each file the permissions that it has in the input, and write the manifest."""
        linked = {path for item in items if item.link_to and (path := self.root / item.name).lstat().st_nlink > 1}
        for path in whole.files:
            if isinstance(path, Path) and path.exists() and (target := self.root / plan.placed(path)) not in linked:
                target.chmod(stat.S_IMODE(path.stat().st_mode) & 0o777 | stat.S_IWUSR | stat.S_IRUSR)
        if self.root.is_dir():
            manifest.write(self.root, linked)


def sync_descriptor(descriptor: int) -> None:

    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # these mean that the file system does not support fsync
            raise


@contextmanager
def locked(folder: Path) -> Iterator[bool]:
    """Try to lock a stage's folder, and yield True on success.

    A killed process loses its lock, which is how an abandoned stage is recognised.
    """
    if sys.platform == "win32":
        yield False
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            held = True
        except OSError:
            held = False
        yield held
    finally:
        os.close(descriptor)
