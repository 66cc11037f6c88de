"""Reads Lightning's checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lrshim.checkpoint import assembly, contents
from lrshim.checkpoint.reader import CheckpointReader, Loop
from lrshim.formats import files
from lrshim.formats.plan import KeyPath
from lrshim.formats.scalars import as_count
from lrshim.formats.torchfile.file import TorchFile
from lrshim.formats.torchfile.nodes import at, view
from lrshim.run.config import TrainingConfig
from lrshim.run.facts import Fact
from lrshim.run.overrides import Overrides

FIT_LOOP = ("loops", "fit_loop")
_STEPS = ("epoch_loop.automatic_optimization.optim_progress", "optimizer", "step")
_MANUAL_STEPS = ("epoch_loop.manual_optimization.optim_step_progress",)
_BATCHES = "epoch_loop.batch_progress"


@dataclass(frozen=True, eq=False, repr=False)
class LightningReader(CheckpointReader):
    #: The fit loop's counters.
    fit_loop: Mapping[str, Any]
    global_step: int

    loop = Loop(has_independent_counters=True)
    wraps_its_model = True

    @classmethod
    def open_file(cls, path: Path, choice: str, overrides: Overrides) -> CheckpointReader | None:
        if path.is_dir() or files.is_json(path):
            return None
        file = TorchFile(path)
        if "pytorch-lightning_version" not in view(file.root):
            return None
        saved = assembly.from_file(contents.scan(file, KeyPath(path), overrides.steps_per_epoch), choice)
        loop = view(file.plain(at(file.root, FIT_LOOP)))
        stepped, length = at(loop, ("epoch_loop.scheduler_progress", "total", "completed")), epoch_length(loop)
        global_step = as_count(at(file.root, ["global_step"])) or 0
        if length and stepped == global_step // length != global_step:
            saved = saved.with_config(TrainingConfig(steps_per_epoch=Fact(length, "its loop's counters")))
        return cls(path, saved, loop, global_step)

    @property
    def layout(self) -> str:
        return "lightning"


def step_counter_keys(loop: Mapping[str, Any]) -> tuple[str, ...]:
    return _MANUAL_STEPS if at(loop, (*_MANUAL_STEPS, "total", "completed")) else _STEPS


def epoch_length(loop: Mapping[str, Any]) -> int | None:
    """Return the optimizer steps in an epoch, if one epoch is finished and all epochs have had the same length."""
    total, current = (
        as_count(at(loop, (*step_counter_keys(loop), part, "completed"))) or 0 for part in ("total", "current")
    )
    begun = as_count(at(loop, ("epoch_progress", "total", "ready"))) or 0
    updates, epochs = (total, begun) if at(loop, (_BATCHES, "is_last_batch")) is True else (total - current, begun - 1)
    return updates // epochs if epochs > 0 and updates and updates % epochs == 0 else None
