"""A folder of torch files under names of the script's choosing, as ColossalAI's Booster and bmtrain leave."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING

from lrshim.checkpoints import files
from lrshim.checkpoints.checkpoint import Checkpoint, first_missing, merged, missing_rank, read_file, rewrite_file
from lrshim.checkpoints.torchfile import archive
from lrshim.errors import CheckpointError
from lrshim.translate.evidence import Evidence
from lrshim.translate.facts import Facts

if TYPE_CHECKING:
    from lrshim.checkpoints.output import Plan
    from lrshim.translate.export import Conversion

_TORCH_SUFFIXES = ("", ".pt", ".pth", ".bin", ".opt", ".ckpt")
_RANK = re.compile(r"(?<=rank[-_])\d+")
_TRAINING_STATE = re.compile(r"sched|optim(?!-)|\.opt$")
#: Weights, and the moments of a sharded optimizer, whose groups are in a file of their own.
_NO_GROUPS = re.compile(r"pytorch_model.*|pytorch_optim(-.*)?\.bin|random_states.*")


class Folder(Checkpoint):
    layout = "a folder of torch files"

    def __init__(self, path: Path, paths: list[Path]) -> None:
        super().__init__(path)
        self.paths = paths

    @classmethod
    def at(cls, folder: Path) -> Checkpoint | None:
        below = (path for sub in folder.glob("*optim*") if sub.is_dir() for path in sub.iterdir())
        paths = sorted(path for path in (*folder.iterdir(), *below) if _may_matter(path))
        return cls(folder, paths) if paths else None

    def saved(self, facts: Facts) -> Evidence:
        self._check_ranks()
        hollow = [path for path in self.paths if files.is_placeholder(path)]
        found = {path: read_file(path, facts) for path in self.paths if path not in hollow}
        is_whole = any(part.state for part in found.values()) and any(part.groups for part in found.values())
        for path in hollow:
            if not is_whole or _TRAINING_STATE.search(path.name):
                read_file(path, facts)  # refuses, and says what stands in its place
        self.paths = [path for path, evidence in found.items() if evidence.state or evidence.groups]
        holders = {_RANK.sub("", path.name): path for path in self.paths if found[path].state}
        if len(holders) > 1 and len({repr(found[path].state) for path in holders.values()}) > 1:
            names = ", ".join(path.name for path in holders.values())
            raise CheckpointError(f"{self.path}: It holds several schedulers, in {names}. Give one of those files.")
        return merged(found[path] for path in self.paths) if self.paths else Evidence(str(self.path))

    def _check_ranks(self) -> None:
        ranks: dict[str, set[tuple[int, ...]]] = {}
        for path in self.paths:
            if rank := _RANK.search(path.name):
                ranks.setdefault(_RANK.sub("{}", path.name, 1), set()).add((int(rank[0]),))
        for name, present in ranks.items():
            count = max(present)[0] + 1
            if absent := first_missing(present, [count]):
                raise missing_rank(self.path / name.replace("{}", str(absent[0])), count)

    def rewrite(self, plan: Plan, conversion: Conversion, saved: Evidence) -> None:
        for path in self.paths:
            rewrite_file(plan, path, conversion)
        if not saved.groups:
            plan.notes.append("There is no optimizer file, so set each group's `lr` yourself after loading.")


def _may_matter(path: Path) -> bool:
    if files.is_dangling(path):
        return path.suffix in _TORCH_SUFFIXES and bool(_TRAINING_STATE.search(path.name))
    if not path.is_file() or path.suffix not in _TORCH_SUFFIXES or _NO_GROUPS.fullmatch(path.name):
        return False
    if path.suffix or re.search("sched|optim", path.name):
        return not path.name.startswith(".")
    with path.open("rb") as file:
        return file.read(4) == archive.MAGIC
