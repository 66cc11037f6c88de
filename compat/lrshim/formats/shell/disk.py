"""The files that a script can read: those that it has written itself, and those that are really on the disk."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from lrshim.errors import LrshimError
from lrshim.formats import files
from lrshim.formats.shell.memory import FILE, Memory
from lrshim.formats.shell.unknowns import MARK, Status, is_known

_IS_THERE = {"-e": os.path.exists, "-r": os.path.exists, "-f": os.path.isfile, "-d": os.path.isdir}


class Disk:
    def __init__(self, memory: Memory, folders: Iterable[Path]) -> None:
        """`folders` are the places where the script may be started.

        A relative path is read only if they agree on it.
        """
        self.memory, self.unknowns = memory, memory.unknowns
        self._start = memory.inherited("PWD")
        self._folders = [str(folder.absolute()) for folder in folders]

    def absolute(self, path: str, folder: str | None = None) -> str:
        if path.startswith("/") or not is_known(path[:1]):
            return _normalised(path)
        folder = folder or self.memory.text("PWD") or ""
        return _normalised(f"{folder}/{path}")

    def _candidate_paths(self, path: str) -> list[str]:
        """Return the real paths that a path can mean, one for each folder in which the script may be started."""
        places = [folder + path[1:] for folder in self._folders] if path[:1] == self._start else [path]
        return [place for place in places if is_known(place) and "\0" not in place]

    def written(self) -> dict[str, str]:
        """Return the text of each file that the script has written so far, by its key in memory."""
        self.memory.charge_work(sum(map(len, self.memory.layers.maps)) // 10)
        return {key: text for key, text in self.memory.layers.items() if key.startswith(FILE)}

    def write(self, path: str, text: str, append: bool = False) -> None:
        if not path.startswith("/dev/"):
            self.memory[FILE + self.absolute(path)] = self.read(path) + text if append else text

    def read(self, path: str) -> str:
        """Return a file's text, or a single unknown if the file cannot be read."""
        return "" if path == "/dev/null" else self.read_at(self.absolute(path), self.memory.layers)

    def read_at(self, path: str, written: Mapping[str, str]) -> str:
        """Return the text at an absolute path, looking first among the files that the script has `written`."""
        if FILE + path in written:
            return written[FILE + path]
        self.memory.charge_work(len(written) // 10)
        for key in written:
            if key.startswith(FILE) and "*" in key and fnmatchcase(FILE + path, key[:400]):
                return written[key]
        shown = self.unknowns.shown(path.removeprefix(self._start + "/") if not is_known(self._start) else path)
        try:
            texts = {_text_of(Path(place)) for place in self._candidate_paths(path) if os.path.isfile(place)}
        except (LrshimError, OSError):
            texts = set()
        self.memory.charge_work(sum(map(len, texts)) // 10)
        if len(texts) == 1:
            return MARK.sub("\ufffd", texts.pop())
        if not self._candidate_paths(path) and not is_known(path):
            return self.unknowns.derive(path.removeprefix(self._start))
        cause = "differs between this folder and the script's" if texts else "cannot be read here"
        return self.unknowns.from_cause(f"the file {shown:.200}, which {cause}")

    def test_file(self, option: str, path: str) -> Status:
        """Evaluate a file test such as `-f PATH`. A file that is missing here gives an unknown: the job may have it."""
        if not path:
            return False
        whole = self.absolute(path)
        if option in _IS_THERE and any(map(_IS_THERE[option], self._candidate_paths(whole))):
            return True
        return path if not is_known(path) else self.unknowns.from_cause(f"the test `{option} {path:.100}`")


def _normalised(path: str) -> str:
    """Return a path without `.` and doubled slashes. `..` stays, since the part that it would cancel may be unknown."""
    return str(PurePosixPath(path))


def _text_of(path: Path) -> str:
    return files.read_text(path, files.MOST_CONFIG_MIB) if path.stat().st_size else ""
