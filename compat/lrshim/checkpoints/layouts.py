"""Tells which layout a path has."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lrshim.checkpoints import files
from lrshim.checkpoints.accelerate import Accelerate
from lrshim.checkpoints.checkpoint import Checkpoint, no_scheduler
from lrshim.checkpoints.contents import Contents, InMemory
from lrshim.checkpoints.deepspeed import DeepSpeed
from lrshim.checkpoints.folder import Folder
from lrshim.checkpoints.megatron import Megatron
from lrshim.checkpoints.single_file import SingleFile, is_json
from lrshim.checkpoints.trainer import STATE, Pretrained, Trainer
from lrshim.errors import CheckpointError
from lrshim.translate.evidence import Evidence
from lrshim.translate.facts import Facts

_MARKED: tuple[type[Checkpoint], ...] = (Trainer, Accelerate, DeepSpeed, Megatron)
_NUMBERED = re.compile(r"(checkpoint|ckpt|epoch|step|iter|global_step)[-_]?\d[\w-]*")


def open_checkpoint(path: Path) -> Checkpoint:
    """The checkpoint at a path, or the latest one in a run's folder."""
    with files.reading(path):
        return _in_folder(path) if path.is_dir() else _in_file(path)


def _in_file(path: Path) -> Checkpoint:
    name, _, choice = path.name.rpartition("#")
    if name and not path.exists():
        return SingleFile(path.with_name(name), choice)
    if path.name == STATE or (is_json(path) and "log_history" in files.read_json(path)):
        return Trainer(path.parent, path)
    return SingleFile(path)


def _in_folder(folder: Path) -> Checkpoint:
    if marked := next((found for layout in _MARKED if (found := layout.at(folder))), None):
        return marked
    below = folder / "checkpoints" if (folder / "checkpoints").is_dir() else folder
    numbered = [path for path in below.iterdir() if _NUMBERED.fullmatch(path.name if path.is_dir() else path.stem)]
    if numbered and not any(path.is_file() for path in folder.glob("*sched*")):
        return open_checkpoint(max(numbered, key=lambda path: [int(n) for n in re.findall(r"\d{1,18}", path.name)]))
    if found := Pretrained.at(folder) or Folder.at(folder):
        return found
    raise CheckpointError(
        f"{folder}: There is no checkpoint in it. Give a run's folder, one checkpoint in it, or a state file."
    )


def evidence_at(path: Path, facts: Facts) -> Evidence:
    checkpoint = open_checkpoint(path)
    evidence = checkpoint.evidence(facts)
    evidence.label = str(checkpoint.path if checkpoint.path != path.parent else path)
    return _with_a_position(evidence, facts)


def evidence_in_memory(saved: Mapping[Any, Any], label: str, facts: Facts) -> Evidence:
    evidence = Contents(InMemory(label, saved)).evidence(facts.steps_per_epoch)
    if evidence.state is None and evidence.counter is None and not (evidence.groups or evidence.found):
        evidence.state = saved  # refused further on, with its keys
    return _with_a_position(evidence, facts)


def _with_a_position(evidence: Evidence, facts: Facts) -> Evidence:
    if evidence.state is None and evidence.counter is None and facts.step is None:
        raise no_scheduler(
            evidence.label, "If the run saves none, describe it with --scheduler, --set, --step and --lr."
        )
    return evidence
