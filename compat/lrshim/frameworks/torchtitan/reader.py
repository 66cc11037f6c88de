"""Reads torchtitan's checkpoint, which does not record the curve."""

from __future__ import annotations

from pathlib import Path

from lrshim.checkpoint import assembly, contents
from lrshim.checkpoint.reader import CheckpointReader
from lrshim.formats import dcp
from lrshim.formats.scalars import as_count
from lrshim.frameworks.torchtitan.schedulers import SCHEDULER, WHOLE_STATE
from lrshim.run.config import TrainingConfig
from lrshim.run.facts import Fact
from lrshim.run.overrides import Overrides

_STEP = "train_state.step"


class TitanReader(CheckpointReader):
    @classmethod
    def open_folder(cls, folder: Path, overrides: Overrides) -> CheckpointReader | None:
        if not dcp.is_distributed(folder):
            return None
        index = dcp.Index(folder)
        if not {_STEP, "lr_scheduler.last_epoch"} <= index.places.keys():
            return None
        saved, step = assembly.from_file(contents.read(folder)), index.item(_STEP)
        progress = saved.progress.with_counters(_STEP, iteration=as_count(step.plain(step.root)))
        for scheduler in (SCHEDULER, WHOLE_STATE):
            if scheduler.saved.matches(saved.scheduler.state or {}):
                # A fork may have a scheduler of its own, so --scheduler outranks this.
                named = Fact(scheduler.name, "the checkpoint's layout", is_assumed=True)
                saved = saved.with_config(TrainingConfig(scheduler=named))
        return cls(folder, saved._replace(progress=progress, has_stock_loop=True))
