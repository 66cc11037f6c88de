"""Writes a folder that `Accelerator.load_state` takes."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from lrshim.checkpoint.writer import CheckpointWriter, TargetRequirements
from lrshim.formats.plan import KeyPath, Plan, Replace
from lrshim.frameworks.torch import new_files
from lrshim.optimizer import naming, state_dict
from lrshim.optimizer.kinds import OptimizerKind
from lrshim.optimizer.state import OptimizerState
from lrshim.run.exported import Export
from lrshim.run.launch_record import Requirements
from lrshim.run.run import Run

#: load_state opens one of these, and needs every key of the model in it.
WEIGHTS = ("model.safetensors", "pytorch_model.bin")


class AccelerateWriter(CheckpointWriter):
    def optimizer_kinds(self) -> Collection[OptimizerKind]:
        return new_files.IN_ONE_STATE_DICT

    def next_step(self, output: Path, run: Run) -> str:
        load = f"accelerator.load_state({str(output)!r})"
        prepare = "model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)"
        return load if self.replaced else f"{prepare}\n{load}"

    def arrange_tensors(self, run: Run, replaced: OptimizerState | None) -> Run:
        run = super().arrange_tensors(run, replaced)
        if self.replaced:
            return run
        self.require_a_folder()
        run = run.with_optimizer(naming.with_live_names(run.optimizer, run.models))
        if self.has_an_adapter(run) and not self.is_new:
            weights = self.with_weights_in(run, WEIGHTS[0]).weights
            return replace(run, weights=naming.with_base_weights(weights, run.optimizer, run.models))
        return run if new_files.is_loaded_as_it_is(run.weights, WEIGHTS) else self.with_weights_in(run, WEIGHTS[0])

    def requirements(self, run: Run, export: Export) -> TargetRequirements:
        if self.replaced or not run.optimizers or not export.setup.scheduler.formula.stepped_per_process:
            return TargetRequirements()
        # A prepared scheduler is stepped once for each process.
        return TargetRequirements(recorded=Requirements(processes=round(export.setup.clock.size)))

    def plan(self, run: Run, export: Export) -> Plan:
        if self.replaced or not run.optimizers:
            return super().plan(run, export)
        saved = state_dict.new(run.optimizer, new_files.group_lrs(export), None)
        edits = (
            Replace(KeyPath(self.root / "optimizer.bin"), saved, new_files.NEW),
            *new_files.scheduler_file(self.root / "scheduler.bin", export),
            *new_files.scaler_file(self.root, run.optimizer),
            *self.weight_edits(run),
            *self.config_edits(run),
        )
        notes = []
        if self.has_an_adapter(run) and not self.is_new and naming.lacks_the_base(run.weights):
            notes.append(naming.WITHOUT_THE_BASE)
        return Plan(self.root, edits, tuple(notes))
