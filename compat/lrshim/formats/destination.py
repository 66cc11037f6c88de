"""The place where an output goes. It appears there whole or not at all, and takes nothing else's place."""

from __future__ import annotations

import errno
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from lrshim.errors import CheckpointError
from lrshim.formats import receipt

_PARTIAL = ".lrshim-partial-"
_MOST_NAMED = 5


@dataclass(frozen=True)
class Destination:
    #: As the user spelled it, for messages only.
    label: Path
    path: Path
    #: What was there at the start, which alone --force may replace; None if nothing was.
    replaces: tuple[int, ...] | None

    @classmethod
    def claim(cls, out: Path, inputs: Iterable[Path], force: bool) -> Destination:
        with _writing(out):
            # A link to a folder stands for that folder. Any other link is replaced itself, not what it names.
            whole = out.is_dir() or out.name == ".."
            path = _real(out) if whole else _real(out.parent) / out.name
            destination = cls(out, path, _identity(path))
            destination._refuse_overlap(inputs)
            if destination.replaces:
                destination._refuse_other_contents(path)
        if destination.replaces and not force:
            raise CheckpointError(f"{out}: It already exists. Give --force to replace it, or write somewhere else.")
        return destination

    def _refuse_overlap(self, inputs: Iterable[Path]) -> None:
        target = _real(self.path)
        for given in inputs:
            # Replacing what an input links to would change that input as well.
            for path in (given, *(_links_in(given, set()) if self.replaces else ())):
                if _lies_in(target, _real(path)) or _lies_in(_real(path), target):
                    raise CheckpointError(
                        f"{self.label}: It overlaps the input {path}, which is never changed. Write somewhere else."
                    )

    def _refuse_other_contents(self, old: Path) -> None:
        if old.is_symlink() or old.is_file():
            return
        if not old.is_dir():
            raise CheckpointError(f"{self.label}: It is neither a file nor a folder. Write somewhere else.")
        if found := receipt.unaccounted(old):
            named = ", ".join(found[:_MOST_NAMED])
            if len(found) > _MOST_NAMED:
                named += f" and {len(found) - _MOST_NAMED} more"
            raise CheckpointError(
                f"{self.label}: It holds what lrshim has no record of writing: {named}. --force replaces only a file "
                "or an earlier output. Write somewhere else, or move that folder away yourself."
            )

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """Yields a path to build beside the output, and renames it into place if nothing goes wrong."""
        parent, prefix = self.path.parent, f".{self.path.name[:50]}{_PARTIAL}"
        with _writing(self.label):
            made = [folder for folder in self.path.parents if not folder.exists()]
            parent.mkdir(parents=True, exist_ok=True)
            _clear_abandoned(parent, prefix)
            stage = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
        with _writing(self.label), _locked(stage):
            try:
                yield stage / "new"
                _sync_tree(stage / "new")
                self._put_in_place(stage / "new", stage / "old")
                self._sync_name([parent, *(folder.parent for folder in made)])
            finally:
                shutil.rmtree(stage, ignore_errors=True)

    def _put_in_place(self, new: Path, old: Path) -> None:
        try:
            if self.replaces and os.path.lexists(self.path):
                self._refuse_changes(self.path)
                self.path.rename(old)
                self._refuse_changes(old)  # only here can nothing write to it by its name
            _rename_unless_taken(new, self.path)
        except BaseException as error:
            if os.path.lexists(old):
                self._put_back(old)
            if isinstance(error, FileExistsError):
                raise CheckpointError(
                    f"{self.label}: Something else wrote it while this command ran, and that is kept. "
                    "Write somewhere else."
                ) from None
            raise

    def _refuse_changes(self, old: Path) -> None:
        self._refuse_other_contents(old)
        if _identity(old) != self.replaces:
            raise FileExistsError

    def _put_back(self, old: Path) -> None:
        try:
            _rename_unless_taken(old, self.path)
        except OSError:
            kept = old.rename(self.path.with_name(old.parent.name[1:].replace(_PARTIAL, ".kept-")))
            raise CheckpointError(
                f"{self.label}: Something else wrote it while this command ran. What was there before is now {kept}. "
                "Write somewhere else."
            ) from None

    def _sync_name(self, folders: Iterable[Path]) -> None:
        try:
            for folder in folders:
                with suppress(PermissionError):  # one may be allowed to write in a folder and not to read it
                    _sync(folder)
        except OSError as error:
            raise CheckpointError(
                f"{self.label}: It was written, but could not be synced to the disk ({error.strerror}). "
                "Run again with --force."
            ) from None


@contextmanager
def _writing(label: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"{label}: It could not be written ({error.strerror or error}). Nothing was changed; free some space or "
            "check the permissions, and run again."
        ) from None


def _real(path: Path) -> Path:
    """Unlike Path.resolve, this takes a loop of links."""
    return Path(os.path.realpath(path))


def _identity(path: Path) -> tuple[int, ...] | None:
    if not os.path.lexists(path):
        return None
    status = path.lstat()
    # A folder's own time moves when it is renamed, and its receipt's does not.
    is_folder = path.is_dir() and not path.is_symlink()
    return (status.st_ino, receipt.time_of(path)) if is_folder else (status.st_ino, status.st_mtime_ns, status.st_size)


def _lies_in(inner: Path, outer: Path) -> bool:
    """A bind mount, or a file system that ignores case, gives one folder two names."""
    if inner.is_relative_to(outer):
        return True
    return outer.is_dir() and any(path.exists() and path.samefile(outer) for path in (inner, *inner.parents))


def _links_in(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if folder.is_dir() and _real(folder) not in seen:
        seen.add(_real(folder))
        for link in filter(Path.is_symlink, folder.rglob("*")):
            yield link
            yield from _links_in(link, seen)


def _rename_unless_taken(source: Path, target: Path) -> None:
    """Raises FileExistsError. A plain rename would replace a file or an empty folder."""
    if source.is_file() and not source.is_symlink():
        with suppress(OSError):  # the name is taken, or the file system has no hard links
            os.link(source, target)
            return
    if os.path.lexists(target):
        raise FileExistsError
    try:
        source.rename(target)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.ENOTDIR, errno.EISDIR):
            raise FileExistsError from None
        raise


def _sync_tree(root: Path) -> None:
    for path in (*(root.rglob("*") if root.is_dir() else ()), root):
        if not path.is_symlink():
            _sync(path)


def _sync(path: Path) -> None:
    on_windows = sys.platform == "win32"
    if on_windows and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if on_windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # such a file system has no sync to offer
            raise
    finally:
        os.close(descriptor)


@contextmanager
def _locked(stage: Path) -> Iterator[bool]:
    """Whether the lock was had. A killed process loses it, which is how its leftovers are recognised."""
    if sys.platform == "win32":
        yield False
        return
    import fcntl

    descriptor = os.open(stage, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            held = True
        except OSError:
            held = False
        yield held
    finally:
        os.close(descriptor)


def _clear_abandoned(parent: Path, prefix: str) -> None:
    for stage in parent.iterdir():
        if stage.name.startswith(prefix):
            with suppress(OSError), _locked(stage) as abandoned:
                if abandoned:
                    # Locks may not reach across nodes. An owner that still lives then fails, with no half output.
                    shutil.rmtree(stage.rename(stage.with_name(stage.name + "-")))
