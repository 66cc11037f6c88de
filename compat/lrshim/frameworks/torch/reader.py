"""Reads what a script saves by itself: one file, a distributed checkpoint, or a folder of those."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from lrshim.checkpoint import assembly, contents, pairing
from lrshim.checkpoint.contents import Contents, SavedScheduler
from lrshim.checkpoint.reader import CheckpointReader
from lrshim.errors import CheckpointError
from lrshim.formats import dcp, files, flat_safetensors
from lrshim.formats.plan import KeyPath
from lrshim.formats.torchfile import archive
from lrshim.run.config import NO_CONFIG
from lrshim.run.overrides import Overrides
from lrshim.run.progress import join_progress

_TORCH_SUFFIXES = ("", ".pt", ".pth", ".bin", ".opt", ".ckpt")
_RANK = re.compile(r"(?<=rank[-_])\d+")
_TRAINING_STATE = re.compile(r"sched|optim(?!-)|\.opt$")
#: Weights, and the moments of a sharded optimizer, whose groups are in a file of their own.
_NO_GROUPS = re.compile(r"pytorch_model.*|pytorch_optim([-.].*)?\.bin|random_states.*")
_MOST_LEVELS, _MOST_ENTRIES = 3, 20_000


class ScriptFileReader(CheckpointReader):
    """A bare scheduler state, or a script's checkpoint with a scheduler state inside."""

    @classmethod
    def open_file(cls, path: Path, choice: str, overrides: Overrides) -> CheckpointReader | None:
        if path.is_dir() and not dcp.is_distributed(path):
            return None
        if not path.is_dir() and files.is_json(path):
            found = contents.scan(contents.InMemory(str(path), files.read_json(path)), KeyPath(path))
        else:
            found = contents.read(path, overrides.steps_per_epoch)
        return cls(path, assembly.from_file(found, choice))


class ScriptFolderReader(CheckpointReader):
    @property
    def wraps_its_model(self) -> bool:
        return any(
            place.keys[:1] == ("lr_schedulers",) and place.path.suffix == ".ckpt"
            for place in self.saved.scheduler.state_at
        )

    @classmethod
    def open_folder(cls, folder: Path, overrides: Overrides) -> CheckpointReader | None:
        parts = _parts(folder, overrides)
        if not parts:
            return None
        found = _as_one(folder, parts)
        named = {scheduler.name: scheduler for scheduler in reversed(found.schedulers)}
        if len({repr(scheduler.state) for scheduler in named.values()}) > 1 and not pairing.muon_beside_adam(found):
            places = ", ".join(sorted(_spelled(folder, scheduler) for scheduler in named.values()))
            raise CheckpointError(
                "The folder holds several schedulers.", f"Give one of them, or its folder: {places}.", path=folder
            )
        return cls(folder, assembly.from_file(found))

    @classmethod
    def open_file(cls, path: Path, choice: str, overrides: Overrides) -> CheckpointReader | None:
        """FOLDER#NAME chooses one of several schedulers, together with its optimizer's file."""
        found = _as_one(path, _parts(path, overrides))
        return cls(path, assembly.from_file(found, choice if ":" in choice else f"{choice}:"))


def _spelled(folder: Path, scheduler: SavedScheduler) -> str:
    place = scheduler.place
    if place.path.parent == folder:
        return f"{folder}#{scheduler.name}".removesuffix(":")
    return f"{place.path}#{'.'.join(map(str, place.keys))}".rstrip("#")


def _parts(folder: Path, overrides: Overrides) -> dict[Path, Contents]:
    """Subfolders are searched, nearest first, only while the scheduler or the optimizer is not found."""
    parts: dict[Path, Contents] = {}
    hollow: list[Path] = []
    for level in _levels(folder):
        had_state = any(part.schedulers for part in parts.values())
        _check_ranks(level)
        hollow += filter(files.is_placeholder, level)
        read = {path: contents.read(path, overrides.steps_per_epoch) for path in level if path not in hollow}
        read = {path: part.with_only_named_schedulers() for path, part in read.items()}
        # A subfolder with a scheduler of its own is another checkpoint.
        others = {path.parent for path, part in read.items() if had_state and part.schedulers}
        parts |= {path: part for path, part in read.items() if path.parent not in others}
        if any(part.schedulers for part in parts.values()) and any(part.optimizers for part in parts.values()):
            hollow = [path for path in hollow if _TRAINING_STATE.search(path.name)]
            break
    for path in hollow:
        contents.read(path)  # refuses, and says what stands in its place
    return parts


def _levels(folder: Path) -> Iterator[list[Path]]:
    """Yield the files and distributed checkpoints in a folder, then those one level down, and so on."""
    folders = [folder]
    for _ in range(_MOST_LEVELS + 1):
        distributed = [path for path in folders if dcp.is_distributed(path)]
        entries = sorted(path for one in folders for path in one.iterdir() if not path.name.startswith("."))
        if len(entries) > _MOST_ENTRIES:
            raise CheckpointError(
                f"The folder has over {_MOST_ENTRIES:,} entries.", "Give the checkpoint's own folder.", path=folder
            )
        yield [*distributed, *filter(_may_matter, entries)]
        folders = [path for path in entries if path.is_dir()]


def _may_matter(path: Path) -> bool:
    if flat_safetensors.is_optimizer(path):
        return True
    if Path(path.name.replace(".pth.tar", ".pth")).suffix not in _TORCH_SUFFIXES or _NO_GROUPS.fullmatch(path.name):
        return False
    if files.is_dangling(path):
        return bool(_TRAINING_STATE.search(path.name))
    if not path.is_file() or path.suffix or re.search("sched|optim", path.name):
        return path.is_file()
    with files.opened_as_it_is(path) as file:
        return file.read(4) == archive.MAGIC


def _check_ranks(paths: list[Path]) -> None:
    ranks: dict[Path, set[tuple[int, ...]]] = {}
    for path in paths:
        if rank := _RANK.search(path.name):
            ranks.setdefault(path.with_name(_RANK.sub("{}", path.name, 1)), set()).add((int(rank[0]),))
    for pattern, present in ranks.items():
        count = max(present)[0] + 1
        if absent := assembly.first_missing(present, [count]):
            raise assembly.missing_rank(pattern.with_name(pattern.name.replace("{}", str(absent[0]))), count)


def _as_one(folder: Path, parts: dict[Path, Contents]) -> Contents:
    """The files' names, without their ranks, become part of the names by which a scheduler finds its optimizer."""

    def named(path: Path, inner: str) -> str:
        stem = path.relative_to(folder).as_posix().removesuffix(path.suffix)
        return f"{_RANK.sub('', stem)}:{inner}"

    schedulers = tuple(s._replace(name=named(path, s.name)) for path, part in parts.items() for s in part.schedulers)
    optimizers = tuple(o._replace(name=named(path, o.name)) for path, part in parts.items() for o in part.optimizers)
    progress = join_progress(part.progress for part in sorted(parts.values(), key=lambda part: not part.schedulers))
    config = NO_CONFIG.completed_by(*(part.config for part in parts.values() if part.schedulers or part.optimizers))
    return Contents(str(folder), schedulers, optimizers, config, progress)
