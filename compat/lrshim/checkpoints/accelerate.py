"""A folder of `Accelerator.save_state`."""

from __future__ import annotations

from pathlib import Path

from lrshim.checkpoints import files
from lrshim.checkpoints.checkpoint import Checkpoint, merged, read_file
from lrshim.checkpoints.contents import ticks_per_update
from lrshim.checkpoints.deepspeed import DeepSpeed
from lrshim.checkpoints.folder import Folder
from lrshim.dialects import registry
from lrshim.errors import missing
from lrshim.translate.evidence import Evidence, Found
from lrshim.translate.facts import Facts


class Accelerate(Folder):
    layout = "Accelerate"

    @classmethod
    def at(cls, folder: Path) -> Checkpoint | None:
        if not files.is_there(folder / "scheduler.bin"):
            return None
        paths = [folder / name for name in ("scheduler.bin", "optimizer.bin", "optimizer_0")]
        paths = list(filter(files.is_there, paths))
        # Under DeepSpeed the optimizer's groups are in the engine's files, even if the scheduler is not.
        engine = DeepSpeed.at(folder)
        return cls(folder, paths + ([*engine.model_files, *engine.optimizer_files] if engine else []))

    def saved(self, facts: Facts) -> Evidence:
        evidence = merged(read_file(path, facts) for path in self.paths)
        if (self.path / "scheduler_1.bin").exists():
            evidence.notes.append("This is the first of several schedulers; for another, give its file.")
        if any(scheduler.per_process for scheduler in registry.matching(evidence.state or {})):
            evidence.add({"processes": processes(evidence, self.path)})
        return evidence


def processes(evidence: Evidence, folder: Path) -> Found:
    """A prepared scheduler ticks once for each process, unless it was told not to. No file says which."""
    count, ticks = len(list(folder.glob("random_states_*.pkl"))), ticks_per_update(evidence)
    if ticks and (ticks.value in (1, count) or not count):
        return ticks._replace(assumed=ticks.value != count)
    if count == 1 and not ticks:
        return Found(1, "one random_states file", assumed=True)
    cause = "Accelerate may step the scheduler once for each process, and the optimizer's count does not show it"
    options = f"{count} or, with split_batches or an unprepared scheduler, 1" if count > 1 else "the ticks an update"
    return Found(missing("processes", cause, options), str(folder))
