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
    def wraps_its_model(self) -> bool:
        return True

    def sample_order(self) -> dict[str, Any]:
        return {"steps_span_epochs": False, "steps_per_epoch": epoch_length(self.fit_loop)}

    @property
    def layout(self) -> str:
        return "lightning"


def step_counters(loop: Mapping[str, Any]) -> list[tuple[str, ...]]:
    """Return the keys of the counters of optimizer steps that are in use. A converted checkpoint has both kinds."""
    return [keys for keys in (_MANUAL_STEPS, _STEPS) if at(loop, (*keys, "total", "completed"))] or [_STEPS]


def new_fit_loop(steps: int) -> dict[str, Any]:
    """Return the state of a loop that has made these steps, with automatic optimization or with manual."""

    def progress(*counters: str) -> dict[str, Any]:
        return {"total": dict.fromkeys(counters, steps), "current": dict.fromkeys(counters, 0)}

    zero_grad = progress("ready", "started", "completed")
    return {
        "state_dict": {},
        "epoch_loop.state_dict": {"_batches_that_stepped": steps},
        _STEPS[0]: {"optimizer": {"step": progress("ready", "completed"), "zero_grad": zero_grad}},
        _MANUAL_STEPS[0]: progress("ready", "completed"),
    }


def epoch_length(loop: Mapping[str, Any]) -> int | None:
    """Return the optimizer steps in an epoch, if one epoch is finished and all epochs have had the same length."""
    total, current = (
        as_count(at(loop, (*step_counters(loop)[0], part, "completed"))) or 0 for part in ("total", "current")
    )
    begun = as_count(at(loop, ("epoch_progress", "total", "ready"))) or 0
    updates, epochs = (total, begun) if at(loop, (_BATCHES, "is_last_batch")) is True else (total - current, begun - 1)
    return updates // epochs if epochs > 0 and updates and updates % epochs == 0 else None
