"""Makes the changed copy of a checkpoint that a plan describes."""

from __future__ import annotations

import os
import shutil
import stat
import sys
from collections.abc import Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from typing import BinaryIO, NamedTuple

from lrshim.errors import LrshimError
from lrshim.formats import edits, files, manifest
from lrshim.formats.destination import Destination
from lrshim.formats.files import Writer
from lrshim.formats.plan import NOWHERE, DeriveText, MakeFile, Plan, Replace

#: Linux's ioctl that makes a reflink (a copy-on-write clone) of a file.
_FICLONE = 0x40049409
_WORTH_FLUSHING = 1 << 17


class Written(NamedTuple):
    """The result of carrying out a plan."""

    #: Each change's description, and the input files that it was made in.
    changes: dict[str, list[Path]]
    notes: tuple[str, ...]


def size_of(plan: Plan) -> int:
    """Return about how many bytes the plan's output takes."""
    remade = {edit.path for edit in plan.edits if isinstance(edit, MakeFile)}
    remade |= {edit.place.path for edit in plan.edits if isinstance(edit, Replace) and not edit.place.keys}
    copied = sum(path.stat().st_size for path in _paths_to_copy(plan) if path.is_file() and path not in remade)
    return copied + sum(map(edits.added_bytes, plan.edits))


def require_room(plan: Plan, out: Destination, link: bool) -> None:
    """Refuse a plan that writes more than the destination's disk has free.

    Only a plan that writes tensors is checked, since a plain copy may be a reflink that takes no room.
    """
    added = sum(map(edits.added_bytes, plan.edits))
    folder = next(folder for folder in out.path.parents if folder.exists())
    needed, free = (added if link else size_of(plan)), shutil.disk_usage(folder).free
    if added and needed > free:
        raise LrshimError(
            f"The output needs {needed / 1000000.0:,.0f} MB, and its disk has {free / 1000000.0:,.0f} MB free.",
            "Make room, or write it elsewhere. With --link, the files that do not change take none.",
            path=out.label,
        )


def _paths_to_copy(plan: Plan) -> list[Path]:
    """Return the input's files and folders that the output has too, each folder before its contents."""

    def walk(folder: Path, above: set[Path]) -> Iterator[Path]:
        for path in sorted(set(folder.iterdir()) - plan.left_out - {plan.root / manifest.NAME}):
            if path.is_dir() and path.resolve() in above:
                continue  # a link back up the tree
            yield path
            if path.is_dir():
                yield from walk(path, above | {folder.resolve(), path.resolve()})

    if plan.root == NOWHERE:
        return []
    with files.reading(plan.root):
        return [plan.root, *(walk(plan.root, set()) if plan.root.is_dir() else ())]


def write_file(out: Destination, writer: Writer) -> None:
    with out.staged() as path, path.open("xb", buffering=0) as file:
        writer(file, lambda size: None)


def execute(plan: Plan, out: Destination, link: bool, advance: files.Advance) -> Written:
    """Carry out a plan into `out`. With `link`, unchanged files are hard-linked where possible, not copied."""
    require_room(plan, out, link)
    changes: dict[str, list[Path]] = {}
    writers = edits.writers(plan.edits, lambda path, change: changes.setdefault(change, []).append(path))
    derived = {edit.path: edit for edit in plan.edits if isinstance(edit, DeriveText)}
    paths = [path for path in dict.fromkeys([*_paths_to_copy(plan), *writers]) if path not in derived]
    stopping = False

    def on_progress(size: int) -> None:
        if stopping:
            raise InterruptedError
        advance(size)

    # A second thread keeps the disk busy while the first parses a pickle.
    with out.staged() as new, ThreadPoolExecutor(2) as pool:
        try:
            jobs = {}
            for path in paths:
                target = new / plan.placed(path)
                if path.is_dir():
                    target.mkdir()
                else:
                    target.parent.mkdir(parents=True, exist_ok=True)
                    jobs[target] = pool.submit(_create_file, path, target, writers.get(path), link, on_progress)
            for job in wait(jobs.values(), return_when=FIRST_EXCEPTION).done:
                job.result()
        finally:
            stopping = True
            pool.shutdown(cancel_futures=True)
        for path, edit in derived.items():
            target, written = new / plan.placed(path), {other.name for other in writers if other.parent == path.parent}
            target.write_text(edit.text(target.parent, written))
            changes.setdefault(edit.change, []).append(path)
        if new.is_dir():
            manifest.write(new, {target for target in jobs if link and target.lstat().st_nlink > 1})
    placeholders = ", ".join(str(plan.placed(path)) for path in paths if files.is_placeholder(path))
    note = (
        f"Dangling links and Git LFS pointers were copied as they are: {placeholders:.300}. Fetch any that are needed."
    )
    return Written(changes, (note,) if placeholders else ())


def _create_file(path: Path, target: Path, writer: Writer | None, link: bool, advance: files.Advance) -> None:
    if writer:
        with target.open("xb", buffering=0) as out:
            writer(out, _with_early_flush(out, advance))
    elif files.is_dangling(path):
        target.symlink_to(os.readlink(path))
    else:
        with files.opened_as_it_is(path) as source:
            size = path.stat().st_size
            if link and _try_hard_link(path, target):
                return advance(size)
            with target.open("xb", buffering=0) as out:
                if _try_reflink(source, out):
                    advance(size)
                else:
                    files.copy_range(source, out, 0, size, _with_early_flush(out, advance))
    if path.exists():
        target.chmod(stat.S_IMODE(path.stat().st_mode) & 0o777 | stat.S_IWUSR | stat.S_IRUSR)


def _with_early_flush(out: BinaryIO, advance: files.Advance) -> files.Advance:
    """Return a progress callback that also starts flushing the new bytes, so that the final sync has less to do."""

    def on_progress(size: int) -> None:
        if size >= _WORTH_FLUSHING and sys.platform == "linux":
            os.posix_fadvise(out.fileno(), max(0, out.tell() - size), size, os.POSIX_FADV_DONTNEED)
        advance(size)

    return on_progress


def _try_hard_link(path: Path, target: Path) -> bool:
    try:
        os.link(path.resolve(), target)
    except OSError:
        return False
    return True


def _try_reflink(source: BinaryIO, out: BinaryIO) -> bool:
    if sys.platform != "linux":
        return False
    import fcntl

    try:
        fcntl.ioctl(out.fileno(), _FICLONE, source.fileno())
    except OSError:
        return False
    return True
