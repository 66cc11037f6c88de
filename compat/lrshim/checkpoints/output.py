"""Plans and makes a changed copy of a checkpoint."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from lrshim.checkpoints import files, receipt
from lrshim.checkpoints.destination import Destination
from lrshim.checkpoints.files import write_all

Writer = Callable[[BinaryIO, files.Advance], None]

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
    #: The checkpoint's groups as they were saved, in the order of the conversion's.
    groups: Sequence[Mapping[str, Any]] = ()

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
        paths = dict.fromkeys([self.root, *self._walk(self.root, set()), *self.writers])
        return [path for path in paths if path != self.root / receipt.NAME]

    def _walk(self, folder: Path, above: set[Path]) -> Iterator[Path]:
        for path in sorted(set(folder.iterdir()) - self.left_out):
            if path.is_dir() and path.resolve() in above:
                continue  # a link back up the tree
            yield path
            if path.is_dir():
                yield from self._walk(path, above | {folder.resolve(), path.resolve()})

    def size(self) -> int:
        return sum(path.stat().st_size for path in self.paths() if path.is_file())


def write_file(out: Destination, writer: Writer) -> None:
    with out.staged() as path, path.open("xb", buffering=0) as file:
        writer(file, lambda size: None)


def execute(plan: Plan, out: Destination, link: bool, advance: files.Advance) -> None:
    stopping = False

    def advancing(size: int) -> None:
        if stopping:
            raise InterruptedError
        advance(size)

    with files.reading(plan.root):
        paths = plan.paths()
    # A second thread keeps the disk busy while the first parses a pickle.
    with out.staged() as new, ThreadPoolExecutor(2) as pool:
        try:
            jobs = {}
            for path in paths:
                target = new / plan.placed(path)
                if path.is_dir():
                    target.mkdir()
                else:
                    jobs[target] = pool.submit(_make, path, target, plan.writers.get(path), link, advancing)
            for job in wait(jobs.values(), return_when=FIRST_EXCEPTION).done:
                job.result()
        finally:
            stopping = True
            pool.shutdown(cancel_futures=True)
        for step in plan.last_steps:
            step(new)
        if new.is_dir():
            receipt.write(new, {target for target in jobs if link and target.lstat().st_nlink > 1})
    if hollow := [str(plan.placed(path)) for path in paths if files.is_placeholder(path)]:
        plan.notes.append(
            f"Dangling links and Git LFS pointers were copied as they are: {', '.join(hollow):.300}. "
            "Fetch any that the framework needs."
        )


def _make(path: Path, target: Path, writer: Writer | None, link: bool, advance: files.Advance) -> None:
    if writer:
        with target.open("xb", buffering=0) as out:
            writer(out, advance)
    elif files.is_dangling(path):
        target.symlink_to(os.readlink(path))
    else:
        with files.opened_as_it_is(path) as source:
            size = path.stat().st_size
            if link and _linked(path, target):
                return advance(size)
            with target.open("xb", buffering=0) as out:
                advance(size) if _cloned(source, out) else files.copy_range(source, out, 0, size, advance)
    if path.exists():
        target.chmod(stat.S_IMODE(path.stat().st_mode) & 0o777 | stat.S_IWUSR | stat.S_IRUSR)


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
