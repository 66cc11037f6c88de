"""Paths on object storage, such as s3://bucket/run, which are read through fsspec.

A folder is listed once, and that listing answers every question about its files. fsspec's own `exists` and `isfile`
are not used, since they report a request that failed as a file that is absent.
"""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from lrshim.errors import SettingsError, UnreadableError

#: Small reads are rounded to blocks of this size and kept, since a parser makes many of them close together.
_BLOCK = 1 << 15
#: The keys under which the stores give a value that changes with an object's content.
_VERSIONS = ("ETag", "etag", "generation", "LastModified", "last_modified", "updated", "mtime", "created")


class Status(NamedTuple):
    """The fields of `os.stat_result` that lrshim uses, and the object's version."""

    st_size: int
    version: str
    is_folder: bool


_listings: dict[str, dict[str, Status]] = {}


class RemotePath(PurePosixPath):
    """A URL with those methods of `pathlib.Path` that read. Its first two parts are the protocol and the bucket."""

    def __str__(self) -> str:
        protocol, mark, rest = super().__str__().partition(":/")
        return f"{protocol}://{rest.lstrip('/')}" if mark and "/" not in protocol else protocol + mark + rest

    @property
    def store(self) -> Any:
        """fsspec's file system."""
        return _store(self.parts[0].removesuffix(":"))

    def status(self) -> Status | None:
        """Return None if nothing has this path."""
        if len(self.parts) < 2:
            return None
        listed = next((folder for folder in self.parents if str(folder) in _listings), None)
        if listed is None:
            return _look_up(self)
        return self.parent.entries().get(self.name) if listed == self.parent or self.parent.is_dir() else None

    def fresh_status(self) -> Status:
        """Ask the store itself about an object that has just been written."""
        with requesting(self):
            return _status(self.store.info(str(self)))

    def entries(self) -> dict[str, Status]:
        if str(self) not in _listings:
            with requesting(self):
                try:
                    listed = self.store.ls(str(self), detail=True)
                except FileNotFoundError:
                    listed = []
            own = self.store._strip_protocol(str(self)).strip("/")
            # A console makes an empty object with a folder's own name.
            named = ((PurePosixPath(info["name"]).name, info) for info in listed if info["name"].strip("/") != own)
            _listings[str(self)] = {name: _status(info) for name, info in named if name != ".."}
        return _listings[str(self)]

    def stat(self) -> Status:
        if status := self.status():
            return status
        raise FileNotFoundError(2, "No such file or directory", str(self))

    def exists(self) -> bool:
        return self.status() is not None

    def is_file(self) -> bool:
        return self.exists() and not self.stat().is_folder

    def is_dir(self) -> bool:
        return self.exists() and self.stat().is_folder

    def is_symlink(self) -> bool:
        return False

    def resolve(self) -> RemotePath:
        return self

    def iterdir(self) -> Iterator[RemotePath]:
        return (self / name for name in self.entries())

    def glob(self, pattern: str) -> Iterator[RemotePath]:
        first, mark, rest = pattern.partition("/")
        for path in self.iterdir() if self.is_dir() else ():
            if fnmatchcase(path.name, first):
                yield from path.glob(rest) if rest else [path] if path.is_dir() or not mark else []

    def open(self, mode: str = "rb", buffering: int = 0) -> _Reader:
        assert mode == "rb"
        return _Reader(self)

    def read_range(self, offset: int, size: int) -> bytes:
        """Fetch a range of bytes. The result is shorter only where the object ends."""
        stop = min(offset + size, self.stat().st_size)
        if stop - offset > _BLOCK:
            return _fetch(self, offset, stop)
        blocks = range(offset - offset % _BLOCK, stop, _BLOCK)
        return b"".join(_block(self, start) for start in blocks)[offset % _BLOCK :][: max(0, stop - offset)]


class _Reader(io.RawIOBase):
    def __init__(self, path: RemotePath) -> None:
        self._path, self._position = path, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._path.stat().st_size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        data = self._path.read_range(self._position, self._path.stat().st_size if size < 0 else size)
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def open_url(url: str) -> RemotePath:
    """Return the path for a URL that the user gives. What was listed for an earlier command is forgotten."""
    protocol, _, rest = url.partition("://")
    user, mark, _ = rest.rpartition("@")
    if "?" in rest or (mark and ":" in user):
        # The URL is not repeated, since it would put the secret in a log.
        cause = f"A {protocol}:// URL has a password or a query in it, which lrshim would print and store."
        raise SettingsError(cause, "Give the plain URL, and put the credentials in the environment.")
    if protocol in ("http", "https"):
        raise SettingsError("A web server's folders cannot be listed.", "Download the checkpoint first.", path=url)
    forget()
    _store.cache_clear()
    return RemotePath(url)


def forget() -> None:
    """Make each later question go to the store again."""
    _listings.clear()
    _look_up.cache_clear()
    _block.cache_clear()


@contextmanager
def requesting(path: RemotePath, verb: str = "read") -> Iterator[None]:
    """Turn a request that fails inside the block into an error that names the path."""
    store = path.store
    try:
        yield
    except Exception as error:  # each store's client raises classes of its own
        # A client's message can quote a signed request, so only the kind of failure is shown.
        kind = type(error).__name__
        raise UnreadableError(
            f"{type(store).__name__} could not {verb} it ({kind}).",
            "Check the URL, the network and the credentials in the environment, and run the same command again.",
            path=path,
        ) from None


@cache
def _store(protocol: str) -> Any:
    try:
        import fsspec

        return fsspec.filesystem(protocol, use_listings_cache=False, skip_instance_cache=True)
    except ImportError:
        extra = {"gs": "gcs", "az": "abfs"}.get(protocol, protocol)
        fix = f'Run `pip install "fsspec[{extra}]"`.'
        raise SettingsError(f"{protocol}:// needs a package that is not installed.", fix) from None
    except (TypeError, ValueError):
        cause = f"fsspec does not know {protocol}://, or its config lacks a setting for that."
        raise SettingsError(cause, "Give a path, or a URL such as s3://bucket/run.") from None


@cache
def _look_up(path: RemotePath) -> Status | None:
    with requesting(path):
        try:
            return _status(path.store.info(str(path)))
        except FileNotFoundError:
            return None


def _status(info: dict[str, Any]) -> Status:
    version = next((str(info[key]) for key in _VERSIONS if info.get(key)), "")
    return Status(info.get("size") or 0, version, info["type"] == "directory")


@lru_cache(256)
def _block(path: RemotePath, start: int) -> bytes:
    return _fetch(path, start, min(start + _BLOCK, path.stat().st_size))


def _fetch(path: RemotePath, start: int, stop: int) -> bytes:
    with requesting(path):
        data: bytes = path.store.cat_file(str(path), start=start, end=stop)
        if len(data) != stop - start:
            raise EOFError
    return data
