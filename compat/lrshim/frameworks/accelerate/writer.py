"""Writes a folder that `Accelerator.load_state` takes."""

from __future__ import annotations

from dataclasses import replace

from lrshim.checkpoint.writer import CheckpointWriter, TargetRequirements
from lrshim.formats.plan import KeyPath, Plan, Replace
from lrshim.frameworks.torch import new_files
from lrshim.optimizer import naming, state_dict
from lrshim.optimizer.names import parameter_key
from lrshim.optimizer.naming import Model
from lrshim.optimizer.state import OptimizerState
from lrshim.run.exported import Export
from lrshim.run.launch_record import Requirements
from lrshim.run.run import Run

#: load_state opens one of these, and needs every key of the model in it.
WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_WITHOUT_THE_BASE = (
    "The adapter's base weights are not on this machine, so the output has only the adapter's. Build the model on its "
    "base, and load with accelerator.load_state(folder, strict=False)."
)


class AccelerateWriter(CheckpointWriter):
    @property
    def _has_an_adapter(self) -> bool:
        return (self.root / "adapter_config.json").exists()

    def arrange_tensors(self, run: Run, replaced: OptimizerState | None) -> Run:
        run = super().arrange_tensors(run, replaced)
        if self.replaced:
            return run
        self.require_a_folder()
        run = run.with_optimizer(naming.with_live_names(run.optimizer, run.models))
        if self._has_an_adapter:
            return self._with_the_base_weights(run)
        return run if new_files.is_loaded_as_it_is(run.weights, WEIGHTS) else self.with_weights_in(run, WEIGHTS[0])

    def _with_the_base_weights(self, run: Run) -> Run:
        """An adapter's file has neither the base model's weights nor the names that the live model has."""
        live = {parameter.key: str(parameter.name) for parameter in run.optimizer.parameters}
        load_base = next((model.load_base for model in run.models if model.load_base), dict)
        own = {live.get(parameter_key(name), name): tensor for name, tensor in run.weights.tensors.items()}
        weights = self.with_weights_in(run, WEIGHTS[0]).weights
        return replace(run, weights=replace(weights, tensors={**load_base(), **own}))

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
        )
        notes = [f"{new_files.how_to_build(run.optimizer)} Then call accelerator.load_state."]
        if self._has_an_adapter and len(Model.of(run.weights).shapes) <= len(list(run.optimizer.parameters)):
            notes.append(_WITHOUT_THE_BASE)
        return Plan(self.root, edits, tuple(notes))
