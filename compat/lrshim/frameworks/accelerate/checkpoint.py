"""A folder of `Accelerator.save_state`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from lrshim.errors import missing
from lrshim.formats import files
from lrshim.frameworks.deepspeed.checkpoint import engine_files
from lrshim.run import assembly, contents, facts, registry, ticks
from lrshim.run.checkpoint import Checkpoint
from lrshim.run.facts import Fact
from lrshim.run.given import Given
from lrshim.run.snapshot import Snapshot
from lrshim.run.training import SAVED


class Accelerate(Checkpoint):
    precedence = 20

    @property
    def layout_name(self) -> str:
        return "accelerate"

    @classmethod
    def at(cls, folder: Path, given: Given) -> Checkpoint | None:
        if not files.is_there(folder / "scheduler.bin"):
            return None
        several = len(list(folder.glob("optimizer_[0-9]*.bin"))) > len(list(folder.glob("scheduler_[0-9]*.bin")))
        if several:
            return None  # the first scheduler may be any optimizer's, so they are paired as a script's own are
        own = filter(files.is_there, (folder / name for name in ("scheduler.bin", "optimizer.bin", "optimizer_0")))
        # Under DeepSpeed the optimizer's groups are in the engine's files, even if the scheduler is not.
        snapshot = assembly.of_ranks(str(folder), map(contents.of_file, (*own, *engine_files(folder))))
        if files.is_there(folder / "scheduler_1.bin"):
            snapshot = replace(
                snapshot, notes=("This is the first of several schedulers; for another, give its file.",)
            )
        if any(scheduler.formula.stepped_per_process for scheduler in registry.matching(snapshot.slot.state or {})):
            ticks_an_update = _processes(snapshot, folder)
            found = {"processes": ticks_an_update}
            # With several ticks an update, the curve is right only on that many processes.
            if ticks_an_update.is_known and ticks_an_update.value > 1:
                found[f"{SAVED}processes"] = ticks_an_update._replace(assumed=False)
            snapshot = replace(snapshot, launch=facts.joined(snapshot.launch, found))
        others = tuple(sorted(path.name for path in folder.glob("optimizer_[0-9]*.bin")))
        return cls(**vars(replace(snapshot, slot=replace(snapshot.slot, other_optimizers=others))), root=folder)

    def loaded_files(self) -> list[Path]:
        own = [*super().loaded_files()]
        # An engine or a script's own hook can save the weights under other names.
        has_others = any(path.is_dir() or path.suffix == ".safetensors" for path in self.root.iterdir())
        needed = [] if own or has_others else [self.root / "model.safetensors"]
        patterns = ("model_*.safetensors", "custom_checkpoint_*", "*sampler*.bin", "random_states_*.pkl", "scaler.pt")
        return [*needed, *own, *(path for pattern in patterns for path in sorted(self.root.glob(pattern)))]


def _processes(snapshot: Snapshot, folder: Path) -> Fact:
    """A prepared scheduler ticks once for each process, unless it was told not to. No file says which."""
    count, shown = len(list(folder.glob("random_states_*.pkl"))), ticks.per_update(snapshot)
    if shown and (shown.value in (1, count) or not count):
        return shown._replace(assumed=shown.value != count)
    if count == 1 and not shown:
        return Fact(1, "one random_states file", assumed=True)
    cause = "Accelerate may step the scheduler once for each process, and the optimizer's count does not show it"
    options = f"{count} or, with split_batches or an unprepared scheduler, 1" if count > 1 else "the ticks an update"
    return Fact(missing("processes", cause, options), str(folder))
