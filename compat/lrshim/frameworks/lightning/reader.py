"""Lightning's checkpoint. It has no schedulers of its own, and steps the module's by update or by epoch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lrshim.errors import CheckpointError
from lrshim.formats import files
from lrshim.formats.plan import Assign, Place, Plan
from lrshim.formats.scalars import as_count
from lrshim.formats.torchfile.file import TorchFile
from lrshim.formats.torchfile.nodes import at, view
from lrshim.run import assembly, contents, facts
from lrshim.run.checkpoint import Checkpoint
from lrshim.run.exported import Export
from lrshim.run.facts import Fact
from lrshim.run.framework import Framework
from lrshim.run.given import Given

_LOOP = ("loops", "fit_loop")
_STEPS = ("epoch_loop.automatic_optimization.optim_progress", "optimizer", "step")
_MANUAL_STEPS = ("epoch_loop.manual_optimization.optim_step_progress",)
_BATCHES = "epoch_loop.batch_progress"


@dataclass(frozen=True, kw_only=True)
class Lightning(Checkpoint):
    #: The fit loop's counters.
    loop: Mapping[str, Any]
    updates: int

    precedence = 50
    counts_its_epochs = has_independent_counters = True

    @property
    def layout_name(self) -> str:
        return "lightning"

    @classmethod
    def in_file(cls, path: Path, choice: str, given: Given) -> Checkpoint | None:
        if path.suffix != ".ckpt" or path.is_dir() or files.is_json(path):
            return None
        file = TorchFile(path)
        if "pytorch-lightning_version" not in view(file.root):
            return None
        snapshot = assembly.of_one(contents.scan(file, Place(path), given.steps_per_epoch), choice)
        loop = view(file.plain(at(file.root, _LOOP)))
        stepped, length = at(loop, ("epoch_loop.scheduler_progress", "total", "completed")), _epochs_length(loop)
        updates = as_count(at(file.root, ["global_step"])) or 0
        if length and stepped == updates // length != updates:
            launch = facts.joined(snapshot.launch, {"steps_per_epoch": Fact(length, "its loop's counters")})
            snapshot = replace(snapshot, launch=launch)
        return cls(**vars(snapshot), root=path, loop=loop, updates=updates)

    def rewrite(self, export: Export) -> Plan:
        plan, length = super().rewrite(export), _epochs_length(self.loop)
        wanted = export.source.sources.get("target_updates", export.source.step) + export.source.lead.updates
        epochs, rest = divmod(wanted - self.updates, length) if length else (0, wanted - self.updates)
        if rest and "target_updates" in export.source.sources:
            raise CheckpointError(
                f"It was saved after {self.updates % (length or 1)} updates of an epoch, and the source after "
                f"{wanted % (length or 1)}, so its scheduler would step at other updates. Save one at the same place."
            )
        edits = (*plan.edits, *self._counters(wanted - self.updates, 0 if rest else epochs))
        note = "Its epochs do not line up with the source's updates, so end the run by max_steps, not by max_epochs."
        return replace(plan, edits=edits, notes=(*plan.notes, *([note] if rest else [])))

    def _counters(self, updates: int, epochs: int) -> Iterator[Assign]:
        def moved(keys: tuple[str, ...], by: int) -> Assign:
            counts = {key: value + by for key, value in view(at(self.loop, keys)).items() if type(value) is int}
            return Assign(Place(self.root, keys=(*_LOOP, *keys)), counts, "the loop's ")

        yield Assign(
            Place(self.root), {"global_step": self.updates + updates, "epoch": (self.progress.epoch or 0) + epochs}
        )
        yield moved((*_steps_of(self.loop), "total"), updates)
        yield moved(("epoch_loop.state_dict",), updates)
        yield from (moved(("epoch_progress", part), epochs) for part in ("total", "current"))
        is_by_epochs = "steps_per_epoch" in self.launch
        yield moved(("epoch_loop.scheduler_progress", "total"), epochs if is_by_epochs else updates)


def _steps_of(loop: Mapping[str, Any]) -> tuple[str, ...]:
    return _MANUAL_STEPS if at(loop, (*_MANUAL_STEPS, "total", "completed")) else _STEPS


def _epochs_length(loop: Mapping[str, Any]) -> int | None:
    """In updates, if a whole epoch shows it and all have been alike."""
    total, current = (as_count(at(loop, (*_steps_of(loop), part, "completed"))) or 0 for part in ("total", "current"))
    begun = as_count(at(loop, ("epoch_progress", "total", "ready"))) or 0
    updates, epochs = (total, begun) if at(loop, (_BATCHES, "is_last_batch")) is True else (total - current, begun - 1)
    return updates // epochs if epochs > 0 and updates and updates % epochs == 0 else None


FRAMEWORK = Framework(
    (), aliases=("pytorch_lightning", "pl"), takes_schedulers_of=("torch", "transformers"), layouts=lambda: (Lightning,)
)
