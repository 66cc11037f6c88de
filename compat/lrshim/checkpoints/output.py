"""Makes a changed copy of a checkpoint appear whole or not at all."""

from __future__ import annotations

import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from lrshim.checkpoints import files
from lrshim.checkpoints.files import write_all
from lrshim.errors import CheckpointError

Writer = Callable[[BinaryIO, files.Advance], None]

_PARTIAL = ".lrshim-partial-"
_FICLONE = 0x40049409


@dataclass
class Plan:
    """What to copy and what to write instead. Every path is the input's."""

    root: Path
    writers: dict[Path, Writer] = field(default_factory=dict)
    left_out: set[Path] = field(default_factory=set)
    #: New names for folders directly under the root.
    renamed: dict[str, str] = field(default_factory=dict)
    #: Run on the finished copy, before it appears.
    last_steps: list[Callable[[Path], None]] = field(default_factory=list)
    #: Each change, and the files that it was made in.
    changes: dict[str, list[Path]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def changed(self, path: Path, change: str) -> None:
        self.changes.setdefault(change, []).append(path)

    def write_text(self, path: Path, text: str) -> None:
        self.writers[path] = lambda out, advance: write_all(out, text.encode())

    def placed(self, path: Path) -> Path:
        """Where an input's path is in the copy."""
        first, *rest = path.relative_to(self.root).parts or ("",)
        return Path(self.renamed.get(first, first), *rest)

    def paths(self) -> list[Path]:
        if not self.root.is_dir():
            return [self.root]
        return list(dict.fromkeys([*self._walk(self.root, set()), *self.writers]))

    def _walk(self, folder: Path, above: set[Path]) -> Iterator[Path]:
        for path in sorted(set(folder.iterdir()) - self.left_out):
            if path.is_dir() and path.resolve() in above:
                continue  # a link back up the tree
            yield path
            if path.is_dir():
                yield from self._walk(path, above | {folder.resolve(), path.resolve()})

    def size(self) -> int:
        return sum(path.stat().st_size for path in self.paths() if path.is_file())


def check_destination(out: Path, inputs: Iterable[Path], force: bool) -> None:
    target = out.resolve()
    for path in (path for given in inputs for path in (given, *(_links_in(given) if out.exists() else ()))):
        if target.is_relative_to(path.resolve()) or path.resolve().is_relative_to(target):
            raise CheckpointError(f"{out}: It overlaps the input {path}, which is never changed. Write somewhere else.")
    if os.path.lexists(out) and not force:
        raise CheckpointError(f"{out}: It already exists. Give --force to replace it, or write somewhere else.")


def _links_in(folder: Path) -> Iterator[Path]:
    """Replacing what these point to would change the input as well."""
    return (path for path in folder.rglob("*") if path.is_symlink()) if folder.is_dir() else iter(())


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """Yields a path to build beside `out`, and renames it into place if nothing goes wrong."""
    out = Path(os.path.abspath(out))
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        _clear_abandoned(out)
        stage = Path(tempfile.mkdtemp(prefix=f".{out.name[:100]}{_PARTIAL}", dir=out.parent))
        with _locked(stage):
            try:
                yield stage / "new"
                _swap(stage, out)
            finally:
                if os.path.lexists(stage / "old") and not os.path.lexists(out):
                    (stage / "old").rename(out)
                shutil.rmtree(stage, ignore_errors=True)
    except OSError as error:
        raise CheckpointError(
            f"{out}: It could not be written ({error.strerror or error}). Nothing was changed; free some space or "
            "check the permissions, and run again."
        ) from None


def _swap(stage: Path, out: Path) -> None:
    if os.path.lexists(out) and (out.is_dir() or (stage / "new").is_dir()):
        out.rename(stage / "old")
    (stage / "new").replace(out)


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


def _clear_abandoned(out: Path) -> None:
    for stage in out.parent.iterdir():
        if stage.name.startswith(f".{out.name[:100]}{_PARTIAL}"):
            with suppress(OSError), _locked(stage) as abandoned:
                if abandoned:
                    shutil.rmtree(stage)


def write_file(out: Path, writer: Writer) -> None:
    with staged(out) as path, path.open("wb", buffering=0) as file:
        writer(file, lambda size: None)


def execute(plan: Plan, out: Path, link: bool, advance: files.Advance) -> None:
    stopping = False

    def advancing(size: int) -> None:
        if stopping:
            raise InterruptedError
        advance(size)

    # A second thread keeps the disk busy while the first parses a pickle.
    with staged(out) as new, ThreadPoolExecutor(2) as pool:
        try:
            jobs = []
            for path in plan.paths():
                target = new / plan.placed(path)
                (target if path.is_dir() else target.parent).mkdir(parents=True, exist_ok=True)
                if not path.is_dir():
                    jobs.append(pool.submit(_make, path, target, plan.writers.get(path), link, advancing))
            for job in wait(jobs, return_when=FIRST_EXCEPTION).done:
                job.result()
        finally:
            stopping = True
            pool.shutdown(cancel_futures=True)
        for step in plan.last_steps:
            step(new)


def _make(path: Path, target: Path, writer: Writer | None, link: bool, advance: files.Advance) -> None:
    if writer:
        with target.open("xb", buffering=0) as out:
            writer(out, advance)
    else:
        with files.opened(path, may_be_empty=True) as source:
            size = path.stat().st_size
            if link and _linked(path, target):
                return advance(size)
            with target.open("xb", buffering=0) as out:
                advance(size) if _cloned(source, out) else files.copy_range(source, out, 0, size, advance)
    if path.exists():
        target.chmod(stat.S_IMODE(path.stat().st_mode) & 0o777 | stat.S_IWUSR)


def _linked(path: Path, target: Path) -> bool:
    try:
        os.link(path.resolve(), target)
    except OSError:
        return False
    return True


def _cloned(source: BinaryIO, out: BinaryIO) -> bool:
    if sys.platform != "linux":
        return False
    import fcntl

    try:
        fcntl.ioctl(out.fileno(), _FICLONE, source.fileno())
    except OSError:
        return False
    return True
