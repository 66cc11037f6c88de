"""Opening and decoding a user's files."""

from __future__ import annotations

import io
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path, PurePath
from typing import Any, BinaryIO, TypeVar, cast

from lrshim.errors import CheckpointError, DamagedFileError, UnreadableError, about

#: A progress callback, which receives the number of bytes written since its last call.
Advance = Callable[[int], None]

MOST_CONFIG_MIB = 4
_LFS_POINTER = b"version https://git-lfs"
_MOST_POINTER_BYTES = 1024
_PIECE = 1 << 20
_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+]+://")
#: The size of a new shard, which is also that of the shards on model hubs.
SHARD_BYTES = 5 * 10**9
_Key = TypeVar("_Key")
#: A file's size and version, or nothing if there is no file.
Stamp = tuple[Any, ...]
_watched: ContextVar[dict[Path, Stamp] | None] = ContextVar("watched", default=None)


def as_path(given: str | os.PathLike[str]) -> Path:
    """Return what a user gives as a path. A URL becomes a `RemotePath`, which reads as a Path does and is no Path."""
    if isinstance(given, PurePath) and hasattr(given, "is_file"):
        return cast(Path, given)
    text = os.fsdecode(given).removeprefix("file://")
    if not _URL.match(text):
        return Path(text)
    from lrshim.formats import remote

    return cast(Path, remote.open_url(text))


def version_of(path: Path) -> object:
    """Return a value that changes when a file is written."""
    status: Any = path.stat()
    return status.st_mtime_ns if isinstance(path, Path) else status.version


def stamp_of(path: Path) -> Stamp:
    with reading(path):
        return (path.stat().st_size, version_of(path)) if path.is_file() else ()


@contextmanager
def watching() -> Iterator[None]:
    """Inside the block, stamp each input when it is first opened. `first_stamps` returns those stamps."""
    token = _watched.set({})
    try:
        yield
    finally:
        _watched.reset(token)


def first_stamps() -> dict[Path, Stamp]:
    return dict(_watched.get() or {})


def forget_listings(paths: Iterable[Path]) -> None:
    """Make later questions about these paths see what has changed on object storage."""
    if not all(isinstance(path, Path) for path in paths):
        from lrshim.formats import remote

        remote.forget()


def is_there(path: Path) -> bool:
    """Return True if the path exists, even as a dangling link: such a file's contents are unknown, not absent."""
    return os.path.lexists(path) if isinstance(path, Path) else path.exists()


def is_dangling(path: Path) -> bool:
    return path.is_symlink() and not path.exists()


def is_placeholder(path: Path) -> bool:
    """Return True if the path only stands for a file: it is a dangling link or a Git LFS pointer."""
    if not path.is_file() or path.stat().st_size > _MOST_POINTER_BYTES:
        return is_dangling(path)
    with opened_as_it_is(path) as file:
        return file.read(len(_LFS_POINTER)) == _LFS_POINTER


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn an OSError raised inside the block into a refusal that names the file."""
    try:
        yield
    except OSError as error:
        raise UnreadableError(
            f"The file cannot be read ({error.strerror}).",
            "Check the path and its permissions.",
            path=error.filename or path,
        ) from None


@contextmanager
def opened_as_it_is(path: Path) -> Iterator[BinaryIO]:
    """Open an input for reading, even if it is empty or a Git LFS pointer. Errors in the block get its path."""
    with about(path):
        with reading(path):
            if is_dangling(path):
                raise DamagedFileError(
                    f"The file is a link to {os.readlink(path)}, which is not there.", "Restore that file."
                )
            if not path.exists():
                raise CheckpointError("There is no such file or folder.", "Check the path.")
            if not path.is_file():
                raise CheckpointError("The path is not a regular file.", "Give the file itself.")
            if (watched := _watched.get()) is not None and path not in watched:
                watched[path] = stamp_of(path)
            file = path.open("rb", buffering=0)
        with file:
            yield file


@contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    """Open an input whose contents are needed, and refuse an empty file or a Git LFS pointer."""
    with opened_as_it_is(path) as file:
        head = file.read(len(_LFS_POINTER))
        if not head:
            raise DamagedFileError(
                "The file is empty, as after an interrupted save.", "Use another copy or checkpoint."
            )
        if head == _LFS_POINTER:
            raise DamagedFileError("This is a Git LFS pointer, not the file itself.", "Run `git lfs pull`.")
        file.seek(0)
        yield file


def read_text(path: Path, most_mib: int, gzipped: bool = False) -> str:
    return "".join(read_pieces(path, most_mib, gzipped))


def read_pieces(path: Path, most_mib: int, gzipped: bool = False) -> Iterator[str]:
    """Yield a file's text in pieces of whole lines, about 1 MiB each. A file over `most_mib` MiB is refused."""
    with opened(path) as file, _buffered(file, gzipped) as raw:
        text = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]), "replace")
        while max(path.stat().st_size, raw.tell()) <= most_mib << 20:
            if not (piece := text.read(_PIECE) + text.readline(_PIECE)):
                return
            yield piece.replace("\xa0", " ").rstrip("\x1a")
        raise CheckpointError(
            f"The file is larger than the limit of {most_mib} MiB.", "Cut it down to the part that matters."
        )


@contextmanager
def _buffered(file: Any, gzipped: bool) -> Iterator[Any]:
    if not gzipped:
        yield io.BufferedReader(file)
        return
    import gzip
    import zlib

    try:
        with gzip.open(file) as unzipped:
            yield unzipped
    except (OSError, EOFError, zlib.error) as error:
        raise CheckpointError(f"The file is not a whole gzip file ({error}).", "Copy it again, or unpack it.") from None


def decoded(raw: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    return raw.decode(json.detect_encoding(raw), "replace")


def without_colours(text: str) -> str:
    return re.sub(r"\x1b\[[\d;?]{0,40}[a-zA-Z]", "", text) if "\x1b" in text else text


def is_json(path: Path) -> bool:
    with opened(path) as file:
        return path.suffix.lower() == ".json" or decoded(file.read(64)).lstrip().startswith("{")


def read_json(path: Path) -> dict[str, Any]:
    text = read_text(path, most_mib=1024)
    with about(path):
        return parse_json(text)


def parse_json(text: str) -> dict[str, Any]:
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DamagedFileError(f"The file is not valid JSON ({error}).", "If it is truncated, copy it again.") from None
    if not isinstance(data, dict):
        raise CheckpointError("The file does not hold a JSON object.", "Check the path.")
    return data


def split_by_size(sizes: Mapping[_Key, int]) -> list[list[_Key]]:
    """Return the keys in runs that each fit in a file of `SHARD_BYTES`. A larger item has a file to itself."""
    shards: list[list[_Key]] = [[]]
    used = 0
    for key, size in sizes.items():
        if shards[-1] and used + size > SHARD_BYTES:
            shards.append([])
            used = 0
        shards[-1].append(key)
        used += size
    return shards
