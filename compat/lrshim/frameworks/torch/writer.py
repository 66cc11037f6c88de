"""Rewrites the files that a script saves by itself, or makes such files beside some weights."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from lrshim.checkpoint.writer import CheckpointWriter
from lrshim.errors import CheckpointError
from lrshim.formats import files, safetensors
from lrshim.formats.plan import Assign, Edit, KeyPath, Plan, Replace
from lrshim.formats.torchfile.file import TorchFile
from lrshim.formats.torchfile.nodes import view
from lrshim.frameworks.torch import new_files
from lrshim.optimizer import state_dict
from lrshim.run.exported import Export
from lrshim.run.run import Run

#: The keys under which scripts save their own step count.
_COUNTERS = ("step", "steps", "global_step", "global_steps", "completed_steps", "iter", "iter_num", "iteration")


class ScriptWriter(CheckpointWriter):
    needs_tied_names = True

    def next_step(self, output: Path) -> str:
        if not self.is_new:
            return ""
        weights = f"model.load_state_dict(safetensors.torch.load_file({str(output / 'model.safetensors')!r}))"
        others = (
            f"{name}.load_state_dict(torch.load({str(output / f'{name}.pt')!r}))" for name in ("optimizer", "scheduler")
        )
        return "\n".join((weights, *others))

    def plan(self, run: Run, export: Export) -> Plan:
        if run.optimizers and not self.replaced:
            return self._new_files(run, export)
        self._require_torch_files()
        plan = super().plan(run, export)
        if not self.replaced:
            return plan
        return replace(plan, edits=(*plan.edits, *self._counter_edits(self.replaced.state.step, run.optimizer.step)))

    def _new_files(self, run: Run, export: Export) -> Plan:
        root = self.require_a_folder()
        # Fused Adams read a key that torch's own Adam ignores.
        groups = [{**group, "bias_correction": True} for group in new_files.group_lrs(export)]
        edits = (
            Replace(KeyPath(root / "optimizer.pt"), state_dict.new(run.optimizer, groups, None), new_files.NEW),
            *new_files.scheduler_file(root / "scheduler.pt", export),
            *new_files.scaler_file(root, run.optimizer),
            *self.weight_edits(run),
        )
        return Plan(root, edits, (f"{new_files.how_to_build(run.optimizer)} Then load optimizer.pt and scheduler.pt.",))

    def _require_torch_files(self) -> None:
        if not self.root.is_dir() and files.is_json(self.root):
            raise CheckpointError("Only torch files are rewritten.", "Leave out --into to write a new state.")
        for groups in self.entry.groups_at:
            if groups[0].place.path.suffix == safetensors.SUFFIX:
                raise CheckpointError(
                    "lrshim does not rewrite an optimizer that is one safetensors file.",
                    "Give --into a folder of the weights alone, and load the optimizer.pt that lrshim writes beside "
                    "them.",
                    path=groups[0].place.path,
                )

    def _counter_edits(self, old_step: int, new_step: int) -> Iterator[Edit]:
        """A script's counter that stands at the optimizer's step, or at that step's index, moves with the step."""
        places = (*self.entry.state_at, *(groups[0].place for groups in self.entry.groups_at))
        for path in dict.fromkeys(place.path for place in places if place.keys and place.path.is_file()):
            top = view(TorchFile(path).root)
            counts = {key: top[key] for key in _COUNTERS if type(top.get(key)) is int}
            moved = {key: count + new_step - old_step for key, count in counts.items() if old_step - count in (0, 1)}
            yield Assign(KeyPath(path), moved, "the script's ")
