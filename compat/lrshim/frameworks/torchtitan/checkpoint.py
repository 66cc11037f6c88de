"""torchtitan's checkpoint."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from lrshim.formats import dcp
from lrshim.formats.scalars import as_count
from lrshim.frameworks.torchtitan.schedulers import SCHEDULER, WHOLE_STATE
from lrshim.run import assembly, contents, facts
from lrshim.run.checkpoint import Checkpoint
from lrshim.run.facts import Fact
from lrshim.run.given import Given

_STEP = "train_state.step"


class _Saved(Checkpoint):
    precedence = 47

    @classmethod
    def at(cls, folder: Path, given: Given) -> Checkpoint | None:
        if not dcp.is_distributed(folder):
            return None
        index = dcp.Index(folder)
        if not {_STEP, "lr_scheduler.last_epoch"} <= index.places.keys():
            return None
        held = assembly.of_one(contents.of_file(folder))
        step = index.item(_STEP)
        progress = held.progress.counting(_STEP, iteration=as_count(step.plain(step.root)))
        # A fork may have a scheduler of its own, so --scheduler outranks this.
        names = [
            scheduler.name for scheduler in (SCHEDULER, WHOLE_STATE) if scheduler.saved.matches(held.slot.state or {})
        ]
        named = {"scheduler": Fact(names[0], "the checkpoint's layout", assumed=True)} if names else {}
        launch = facts.joined(held.launch, named)
        return cls(**vars(replace(held, progress=progress, launch=launch, own_loop=True)), root=folder)
