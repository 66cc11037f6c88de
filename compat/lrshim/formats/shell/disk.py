"""The files that a script reads: those that it has written, and those that are really there."""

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
        """A script does not say where it is started. `folders` are the likely places, which have to agree."""
        self.memory, self.unknowns = memory, memory.unknowns
        self._start = memory.inherited("PWD")
        self._folders = [str(folder.absolute()) for folder in folders]

    def absolute(self, path: str, folder: str | None = None) -> str:
        if path.startswith("/") or not is_known(path[:1]):
            return _normalised(path)
        folder = folder or self.memory.text("PWD") or ""
        return _normalised(f"{folder}/{path}")

    def _places(self, path: str) -> list[str]:
        places = [folder + path[1:] for folder in self._folders] if path[:1] == self._start else [path]
        return [place for place in places if is_known(place) and "\0" not in place]

    def written(self) -> dict[str, str]:
        self.memory.spend(sum(map(len, self.memory.layers.maps)) // 10)
        return {key: text for key, text in self.memory.layers.items() if key.startswith(FILE)}

    def write(self, path: str, text: str, append: bool = False) -> None:
        if not path.startswith("/dev/"):
            self.memory[FILE + self.absolute(path)] = self.read(path) + text if append else text

    def read(self, path: str) -> str:
        """Its text, which is one unknown if it cannot be read."""
        return "" if path == "/dev/null" else self.read_at(self.absolute(path), self.memory.layers)

    def read_at(self, path: str, written: Mapping[str, str]) -> str:
        if FILE + path in written:
            return written[FILE + path]
        self.memory.spend(len(written) // 10)
        for key in written:
            if key.startswith(FILE) and "*" in key and fnmatchcase(FILE + path, key[:400]):
                return written[key]
        shown = self.unknowns.shown(path.removeprefix(self._start + "/") if not is_known(self._start) else path)
        try:
            texts = {_text_of(Path(place)) for place in self._places(path) if os.path.isfile(place)}
        except (LrshimError, OSError):
            texts = set()
        self.memory.spend(sum(map(len, texts)) // 10)
        if len(texts) == 1:
            return MARK.sub("\ufffd", texts.pop())
        if not self._places(path) and not is_known(path):
            return self.unknowns.derived(path.removeprefix(self._start))
        cause = "differs between this folder and the script's" if texts else "cannot be read here"
        return self.unknowns.because(f"the file {shown:.200}, which {cause}")

    def passes(self, option: str, path: str) -> Status:
        """A file that is not here may be there when the job runs."""
        if not path:
            return False
        whole = self.absolute(path)
        if option in _IS_THERE and any(map(_IS_THERE[option], self._places(whole))):
            return True
        return path if not is_known(path) else self.unknowns.because(f"the test `{option} {path:.100}`")


def _normalised(path: str) -> str:
    """`..` stays, since what it would cancel may be unknown."""
    return str(PurePosixPath(path))


def _text_of(path: Path) -> str:
    return files.read_text(path, files.MOST_CONFIG_MIB) if path.stat().st_size else ""
