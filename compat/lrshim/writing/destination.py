"""Creates an output on a disk. The output appears whole or not at all, and never overwrites a user's own files."""

from __future__ import annotations

import errno
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from lrshim.errors import CheckpointError, LrshimError, UnreadableError
from lrshim.formats import edits
from lrshim.formats.plan import UNFINISHED, Plan
from lrshim.writing import manifest
from lrshim.writing.disk_stage import DiskStage, locked, sync_descriptor
from lrshim.writing.items import Outline, WriteItem
from lrshim.writing.stage import Finished, keeping_finished_work

_PARTIAL = f"{UNFINISHED}-"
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
            raise already_there(out)
        return destination

    def _refuse_overlap(self, inputs: Iterable[Path]) -> None:
        target = _real_path(self.path)
        for given in inputs:
            # Replacing what an input links to would change that input as well.
            for path in (given, *(_find_links(given, set()) if self.replaces else ())):
                if _lies_in(target, _real_path(path)) or _lies_in(_real_path(path), target):
                    raise overlapping(self.label, path)

    def _refuse_other_contents(self, old: Path) -> None:
        if old.is_symlink() or old.is_file():
            return
        if not old.is_dir():
            raise CheckpointError("The path is neither a file nor a folder.", "Write somewhere else.", path=self.label)
        if found := manifest.find_foreign_files(old):
            raise holding_foreign_files(self.label, found)

    @contextmanager
    def staged(
        self, plan: Plan, whole: Outline, items: Sequence[WriteItem], digest: str
    ) -> Iterator[tuple[DiskStage, dict[int, Finished]]]:
        """Yield a stage beside the output, and the items that are finished already.

        Then rename the output into place.
        """
        parent, prefix = self.path.parent, f".{self.path.name[:50]}{_PARTIAL}"
        with _reporting_write_errors(self.label):
            made = [folder for folder in self.path.parents if not folder.exists()]
            parent.mkdir(parents=True, exist_ok=True)
            stage = DiskStage(Path(tempfile.mkdtemp(prefix=prefix, dir=parent)), digest)
        is_kept = False
        with _reporting_write_errors(self.label), locked(stage.folder):
            try:
                finished = stage.take_over(prefix, items)
                is_kept = bool(finished)
                self._require_room(plan, [item for number, item in enumerate(items) if number not in finished])
                is_kept = False
                stage.prepare(plan, whole, items)
                with keeping_finished_work(stage.folder, lambda: stage.has_finished_items):
                    yield stage, finished
                stage.finish(plan, whole, items)
                _sync_tree(stage.root)
                self._put_in_place(stage.root, stage.folder / "old")
                self._sync_folders([parent, *(folder.parent for folder in made)])
            except (UnreadableError, KeyboardInterrupt, SystemExit):
                is_kept = stage.has_finished_items
                raise
            finally:
                if not is_kept:
                    shutil.rmtree(stage.folder, ignore_errors=True)

    def _require_room(self, plan: Plan, items: Sequence[WriteItem]) -> None:
        """Only a plan that writes tensors is checked, since a plain copy may share the source's blocks."""
        needed, free = sum(item.size for item in items if not item.link_to), shutil.disk_usage(self.path.parent).free
        if needed > free and any(map(edits.adds_tensors, plan.edits)):
            raise LrshimError(
                f"The output needs {needed / 1e6:,.0f} MB, and its disk has {free / 1e6:,.0f} MB free.",
                "Make room, or write it elsewhere. With --link, the files that do not change take none.",
                path=self.label,
            )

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
                raise written_meanwhile(self.label) from None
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


def already_there(out: object) -> CheckpointError:
    return CheckpointError(
        "The output already exists.", "Give --force to replace it, or write somewhere else.", path=out
    )


def overlapping(out: object, given: Path) -> CheckpointError:
    cause = f"The output overlaps the input {given}, which is never changed."
    return CheckpointError(cause, "Write somewhere else.", path=out)


def holding_foreign_files(out: object, names: Sequence[str]) -> CheckpointError:
    named = ", ".join(names[:_MOST_NAMED])
    if len(names) > _MOST_NAMED:
        named += f" and {len(names) - _MOST_NAMED} more"
    return CheckpointError(
        f"The folder holds files that lrshim has no record of writing: {named}. --force replaces only a file or an "
        "earlier output.",
        "Write somewhere else, or move that folder away yourself.",
        path=out,
    )


def written_meanwhile(out: object) -> CheckpointError:
    cause = "Something else wrote it while this command ran, and that is kept."
    return CheckpointError(cause, "Write somewhere else.", path=out)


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
        sync_descriptor(descriptor)
    finally:
        os.close(descriptor)
