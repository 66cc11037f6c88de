"""Reads verl's FSDP checkpoint: one file of each kind for each rank, with the number of ranks in its name."""

from __future__ import annotations

import re
from pathlib import Path

from lrshim.checkpoint import assembly
from lrshim.checkpoint.reader import CheckpointReader, Loop
from lrshim.formats import files
from lrshim.frameworks.torch.reader import ScriptFolderReader
from lrshim.run.config import TrainingConfig
from lrshim.run.facts import ABSENT, Fact
from lrshim.run.overrides import Overrides

_TRACKER = "latest_checkpointed_iteration.txt"
_SHARD = re.compile(r"(model|optim|extra_state)_world_size_(\d{1,6})_rank_(\d{1,6})\.pt")


class VerlReader(CheckpointReader):
    loop = Loop(has_independent_counters=True)

    @classmethod
    def open_folder(cls, folder: Path, overrides: Overrides) -> CheckpointReader | None:
        folder = _tracked(folder) or folder
        sizes = _world_sizes(folder)
        found = ScriptFolderReader.open_folder(folder, overrides) if sizes else None
        if found is None:
            return None
        ranks = Fact(min(sizes), "the names of the shards") if len(sizes) == 1 else ABSENT
        return cls(found.root, found.saved.with_config(TrainingConfig(ranks_for_the_shards=ranks)))


def _tracked(folder: Path) -> Path | None:
    """Return the step that a run's tracker names. A later folder may be one that was never finished."""
    if not ((folder / _TRACKER).is_file() and any(folder.glob("global_step_*/"))):
        return None
    step = files.read_text(folder / _TRACKER, 1).strip()
    return folder / f"global_step_{step}" if step.isdigit() else None


def _world_sizes(folder: Path) -> set[int]:
    """Return the world sizes in the shards' names, and refuse a set that lacks a rank."""
    ranks: dict[tuple[Path, str, int], set[tuple[int, ...]]] = {}
    for path in (*folder.glob("*_world_size_*"), *folder.glob("actor/*_world_size_*")):
        if shard := _SHARD.fullmatch(path.name):
            ranks.setdefault((path.parent, shard[1], int(shard[2])), set()).add((int(shard[3]),))
    for (parent, kind, size), present in ranks.items():
        if absent := assembly.first_missing(present, [size]):
            raise assembly.missing_rank(parent / f"{kind}_world_size_{size}_rank_{absent[0]}.pt", size)
    return {size for _, _, size in ranks}
