"""Reads a folder of `Accelerator.save_state`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from lrshim.checkpoint import assembly, contents, stepping
from lrshim.checkpoint.reader import CheckpointReader
from lrshim.errors import missing
from lrshim.formats import files
from lrshim.frameworks.deepspeed.files import engine_files
from lrshim.run.config import TrainingConfig
from lrshim.run.facts import ABSENT, Fact
from lrshim.run.overrides import Overrides
from lrshim.run.saved_run import SavedRun
from lrshim.scheduler import lookup


class AccelerateReader(CheckpointReader):
    @classmethod
    def open_folder(cls, folder: Path, overrides: Overrides) -> CheckpointReader | None:
        if not files.is_there(folder / "scheduler.bin"):
            return None
        other_optimizers = tuple(sorted(path.name for path in folder.glob("optimizer_[0-9]*.bin")))
        if len(other_optimizers) > len(list(folder.glob("scheduler_[0-9]*.bin"))):
            return None  # the first scheduler may be any optimizer's, so they are paired as a script's own files are
        own = filter(files.is_there, (folder / name for name in ("scheduler.bin", "optimizer.bin", "optimizer_0")))
        # Under DeepSpeed the optimizer's groups are in the engine's files, even if the scheduler is not.
        saved = assembly.from_files(str(folder), map(contents.read, (*own, *engine_files(folder))))
        if files.is_there(folder / "scheduler_1.bin"):
            saved = saved._replace(notes=("This is the first of several schedulers; for another, give its file.",))
        if any(scheduler.formula.stepped_per_process for scheduler in lookup.matching(saved.scheduler.state or {})):
            processes = _processes(saved, folder)
            # With several scheduler steps for each optimizer step, the curve is right only on that many processes.
            needed = replace(processes, is_assumed=False) if (processes.value or 0) > 1 else ABSENT
            saved = saved.with_config(TrainingConfig(processes=processes, ranks_for_the_curve=needed))
        return cls(folder, saved.with_scheduler(other_optimizers=other_optimizers))

    @property
    def layout(self) -> str:
        return "accelerate"

    def sample_order(self) -> dict[str, Any]:
        return {"ranks": len(list(self.root.glob("random_states_*.pkl"))) or None}

    def loaded_files(self) -> list[Path]:
        own = [*super().loaded_files()]
        # An engine or a script's own hook can save the weights under other names.
        has_others = any(path.is_dir() or path.suffix == ".safetensors" for path in self.root.iterdir())
        needed = [] if own or has_others else [self.root / "model.safetensors"]
        patterns = ("model_*.safetensors", "custom_checkpoint_*", "*sampler*.bin", "random_states_*.pkl", "scaler.pt")
        return [*needed, *own, *(path for pattern in patterns for path in sorted(self.root.glob(pattern)))]


def _processes(saved: SavedRun, folder: Path) -> Fact[int]:
    """A prepared scheduler is stepped once for each process, unless it was told not to be. No file says which."""
    count, shown = len(list(folder.glob("random_states_*.pkl"))), stepping.scheduler_steps_per_step(saved)
    if shown.is_set and (shown.value in (1, count) or not count):
        return replace(shown, is_assumed=shown.value != count)
    if count == 1 and not shown.is_set:
        return Fact(1, "one random_states file", is_assumed=True)
    cause = "Accelerate may step the scheduler once for each process, and the optimizer's count does not show it"
    options = "the scheduler steps in one optimizer step"
    if count > 1:
        options = f"{count} or, with split_batches or an unprepared scheduler, 1"
    return Fact(None, str(folder), question=missing("processes", cause, options))
