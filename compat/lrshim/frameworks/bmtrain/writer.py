"""Writes an OptimManager's file for an AdamOffloadOptimizer, in the form that loads on any number of ranks."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from lrshim.checkpoint.writer import CheckpointWriter, TargetRequirements
from lrshim.formats.plan import Edit, KeyPath, Plan, Replace
from lrshim.formats.weights import Weights
from lrshim.frameworks.bmtrain.optimizer import WHOLE, flat_state, matrix_dtypes, require_one_kind_of_decay
from lrshim.frameworks.torch import new_files
from lrshim.optimizer import state_dict
from lrshim.optimizer.state import LossScale, OptimizerState
from lrshim.run.exported import Export
from lrshim.run.launch_record import Requirements
from lrshim.run.run import Run

_WEIGHTS, _FILE = "model.pt", "model.opt"
#: Where a loss scale starts if the source has none. torch's GradScaler starts there too.
_FIRST_SCALE = 65536.0


class BmtrainWriter(CheckpointWriter):
    keeps_master_weights = needs_tied_names = True

    def weights_file(self, run: Run, is_an_adapter: bool) -> str:
        return _WEIGHTS

    def optimizer_calls(self, run: Run) -> dict[str, str]:
        return {"": "bmtrain.optim.AdamOffloadOptimizer(groups)"}

    def next_step(self, output: Path, run: Run) -> str:
        load = f"optim_manager.load_state_dict(torch.load({str(output / _FILE)!r}))  # on every rank"
        return f"bmtrain.load(model, {str(output / _WEIGHTS)!r})\n{load}" if self.is_new else load

    def is_decoupled(self, weights: Weights) -> bool | None:
        kinds = {dtype != "float32" for dtype in matrix_dtypes(weights)}
        return next(iter(kinds)) if len(kinds) == 1 else None

    def arrange_tensors(self, run: Run, replaced: OptimizerState | None) -> Run:
        run = super().arrange_tensors(run, replaced)
        entry = run.weights.entry
        # `bmtrain.load` takes one torch file.
        if not self.root.is_dir() or (entry and entry.suffix in (".pt", ".pth", ".bin", ".ckpt")):
            return run
        return self.with_weights_in(run, _WEIGHTS, with_tied_names=True)

    def requirements(self, run: Run, export: Export) -> TargetRequirements:
        return TargetRequirements(recorded=Requirements(loss_scaler=_manager_arguments(_loss_scale(run))))

    def plan(self, run: Run, export: Export) -> Plan:
        root, optimizer, scale = self.require_a_folder(), run.optimizer, _loss_scale(run)
        require_one_kind_of_decay(optimizer, run.weights)
        keys = ("lr", "betas", "eps", "weight_decay", "params", state_dict.NAMES)
        groups = state_dict.new(optimizer, export.conversion.param_groups, None)["param_groups"]
        groups = [{key: group[key] for key in keys if key in group} for group in groups]
        spans = [(0, parameter.master_weights.size) for parameter in optimizer.parameters]
        state = flat_state(optimizer, spans, {}, range(len(spans)))
        manager = {
            "optimizers": [{"state": state, "param_groups": groups, WHOLE: True}],
            "lr_schedulers": [export.conversion.state_dict],
            "loss_scale": scale.scale if scale else 1,
            "loss_scale_enabled": bool(scale),
        }
        edits: list[Edit] = [Replace(KeyPath(root / _FILE), manager, new_files.NEW)]
        if run.weights.home:
            edits += run.weights.replacing({}, "")
        return Plan(root, tuple(edits), tuple(_notes(optimizer, scale, not (self.is_new or root.is_dir()))))


def _loss_scale(run: Run) -> LossScale | None:
    """A load replaces the script's own choice, so fp16 weights need a scale here even if the source has none."""
    if any(tensor.dtype == "float16" for tensor in run.weights.tensors.values()):
        return run.optimizer.loss_scale or LossScale(_FIRST_SCALE)
    return None if run.optimizer.precision == "fp16" else run.optimizer.loss_scale


def _notes(optimizer: OptimizerState, scale: LossScale | None, is_one_file: bool) -> Iterator[str]:
    if is_one_file:
        yield new_files.how_to_build(optimizer, "AdamOffloadOptimizer")
    if scale and not optimizer.loss_scale:
        yield f"The source has no loss scale, so the fp16 target's starts at {scale.scale:g}."
    if arguments := ", ".join(f"{name}={value:g}" for name, value in _manager_arguments(scale).items()):
        yield f"To scale the loss as the source does, build the OptimManager with {arguments}."


def _manager_arguments(scale: LossScale | None) -> dict[str, float]:
    """Return the settings of a loss scale that an OptimManager takes in its constructor, and does not load."""
    if scale and not scale.is_dynamic:
        return {"min_loss_scale": scale.scale, "max_loss_scale": scale.scale}
    settings = {"loss_scale_steps": scale.growth_interval, "loss_scale_factor": scale.growth_factor} if scale else {}
    return {name: value for name, value in settings.items() if value}
