"""Creates an output atomically: the output appears whole or not at all, and never overwrites a user's own files."""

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
from lrshim.formats import manifest

_PARTIAL = ".lrshim-partial-"
_MOST_NAMED = 5


@dataclass(frozen=True)
class Destination:
    """The path to which an output will be written, once it has been checked."""

    #: The path as the user spelled it, for messages only.
    label: Path
    path: Path
    #: The identity of whatever was at the path at the start, or None. --force may replace only that.
    replaces: tuple[int, ...] | None

    @classmethod
    def claim(cls, out: Path, inputs: Iterable[Path], force: bool) -> Destination:
        """Check that `out` may be written: it overlaps no input, and is new or may be replaced under `force`."""
        with _reporting_write_errors(out):
            # A link to a folder stands for that folder. Any other link is itself replaced, and its target is kept.
            whole = out.is_dir() or out.name == ".."
            path = _real_path(out) if whole else _real_path(out.parent) / out.name
            destination = cls(out, path, _identity(path))
            destination._refuse_overlap(inputs)
            if destination.replaces:
                destination._refuse_other_contents(path)
        if destination.replaces and not force:
            raise CheckpointError(
                "The output already exists.", "Give --force to replace it, or write somewhere else.", path=out
            )
        return destination

    def _refuse_overlap(self, inputs: Iterable[Path]) -> None:
        target = _real_path(self.path)
        for given in inputs:
            # Replacing what an input links to would change that input as well.
            for path in (given, *(_find_links(given, set()) if self.replaces else ())):
                if _lies_in(target, _real_path(path)) or _lies_in(_real_path(path), target):
                    raise CheckpointError(
                        f"The output overlaps the input {path}, which is never changed.",
                        "Write somewhere else.",
                        path=self.label,
                    )

    def _refuse_other_contents(self, old: Path) -> None:
        if old.is_symlink() or old.is_file():
            return
        if not old.is_dir():
            raise CheckpointError("The path is neither a file nor a folder.", "Write somewhere else.", path=self.label)
        if found := manifest.find_foreign_files(old):
            named = ", ".join(found[:_MOST_NAMED])
            if len(found) > _MOST_NAMED:
                named += f" and {len(found) - _MOST_NAMED} more"
            raise CheckpointError(
                f"The folder holds files that lrshim has no record of writing: {named}. --force replaces only a file "
                "or an earlier output.",
                "Write somewhere else, or move that folder away yourself.",
                path=self.label,
            )

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """Yield a temporary path beside the output, and rename it into place if the block raises no error."""
        parent, prefix = self.path.parent, f".{self.path.name[:50]}{_PARTIAL}"
        with _reporting_write_errors(self.label):
            made = [folder for folder in self.path.parents if not folder.exists()]
            parent.mkdir(parents=True, exist_ok=True)
            _clear_abandoned(parent, prefix)
            stage = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
        with _reporting_write_errors(self.label), _locked(stage):
            try:
                yield stage / "new"
                _sync_tree(stage / "new")
                self._put_in_place(stage / "new", stage / "old")
                self._sync_folders([parent, *(folder.parent for folder in made)])
            finally:
                shutil.rmtree(stage, ignore_errors=True)

    def _put_in_place(self, new: Path, old: Path) -> None:
        try:
            if self.replaces and os.path.lexists(self.path):
                self._refuse_changes(self.path)
                self.path.rename(old)
                self._refuse_changes(old)  # check again, now that nothing can write to it by its old name
            _rename_unless_taken(new, self.path)
        except BaseException as error:
            if os.path.lexists(old):
                self._restore_old(old)
            if isinstance(error, FileExistsError):
                raise CheckpointError(
                    "Something else wrote it while this command ran, and that is kept.",
                    "Write somewhere else.",
                    path=self.label,
                ) from None
            raise

    def _refuse_changes(self, old: Path) -> None:
        self._refuse_other_contents(old)
        if _identity(old) != self.replaces:
            raise FileExistsError

    def _restore_old(self, old: Path) -> None:
        try:
            _rename_unless_taken(old, self.path)
        except OSError:
            kept = old.rename(self.path.with_name(old.parent.name[1:].replace(_PARTIAL, ".kept-")))
            raise CheckpointError(
                f"Something else wrote it while this command ran. What was there before is now {kept}.",
                "Write somewhere else.",
                path=self.label,
            ) from None

    def _sync_folders(self, folders: Iterable[Path]) -> None:
        try:
            for folder in folders:
                with suppress(PermissionError):  # a folder may be writable and yet not readable
                    _sync(folder)
        except OSError as error:
            raise CheckpointError(
                f"The output was written, but could not be synced to the disk ({error.strerror}).",
                "Run again with --force.",
                path=self.label,
            ) from None


@contextmanager
def _reporting_write_errors(label: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"The output could not be written ({error.strerror or error}). Nothing was changed; free some space or "
            "check the permissions, and run again.",
            path=label,
        ) from None


def _real_path(path: Path) -> Path:
    """Return the path with its links resolved. Unlike Path.resolve, this does not fail on a loop of links."""
    return Path(os.path.realpath(path))


def _identity(path: Path) -> tuple[int, ...] | None:
    """Return a value that changes if the file or output folder is replaced or rewritten; None if it is absent."""
    if not os.path.lexists(path):
        return None
    status = path.lstat()
    # A folder's modification time changes when it is renamed, so use its manifest's time.
    is_folder = path.is_dir() and not path.is_symlink()
    return (
        (status.st_ino, manifest.modified_time(path))
        if is_folder
        else (status.st_ino, status.st_mtime_ns, status.st_size)
    )


def _lies_in(inner: Path, outer: Path) -> bool:
    """Return True if `inner` is `outer` or is inside it, even by another name (a bind mount, or another case)."""
    if inner.is_relative_to(outer):
        return True
    return outer.is_dir() and any(path.exists() and path.samefile(outer) for path in (inner, *inner.parents))


def _find_links(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if folder.is_dir() and _real_path(folder) not in seen:
        seen.add(_real_path(folder))
        for link in filter(Path.is_symlink, folder.rglob("*")):
            yield link
            yield from _find_links(link, seen)


def _rename_unless_taken(source: Path, target: Path) -> None:
    """Rename `source`, or raise FileExistsError. A plain rename would replace a file or an empty folder."""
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
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # these mean that the file system does not support fsync
            raise
    finally:
        os.close(descriptor)


@contextmanager
def _locked(stage: Path) -> Iterator[bool]:
    """Try to lock a staging folder, and yield True on success.

    A killed process loses its lock, which is how an abandoned staging folder is recognised.
    """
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
                    # Locks may not reach across nodes. Renaming first makes a live owner fail, with no partial output.
                    shutil.rmtree(stage.rename(stage.with_name(stage.name + "-")))
