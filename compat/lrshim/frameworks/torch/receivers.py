"""New files of torch's beside some weights: for a script of one's own, or for FSDP."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lrshim.errors import CheckpointError
from lrshim.formats import dcp_items
from lrshim.formats.plan import Edit, Place, Plan, Replace
from lrshim.formats.tensors import Tensor
from lrshim.formats.weights import FSDP_FORMS, Weights
from lrshim.frameworks.torch import scaler
from lrshim.frameworks.torch.stores import FULL, SHARDED
from lrshim.optimizer import naming, state_dict
from lrshim.optimizer.matching import MatchedState
from lrshim.optimizer.names import parameter_key, strip_wrappers
from lrshim.optimizer.state import OptimizerState, ParameterGroup
from lrshim.run import launch_record
from lrshim.run.exported import Export
from lrshim.run.receiver import Models, Receiver

NEW = "new, with Adam's state"
_FULL_WEIGHTS, _SHARDED_WEIGHTS = FSDP_FORMS


def how_to_build(adam: OptimizerState, kind: str = "", by_name: bool = False) -> str:
    """For a script that builds its own optimizer, since a load matches groups by their places."""
    kind = kind or ("Adam" if adam.is_decoupled is False and adam.has_weight_decay else "AdamW")
    described = (
        f"{_members(group, adam)}, with weight decay {group.hyperparameters.weight_decay:g}"
        if group.parameters
        else "an empty one"
        for group in adam.groups
    )
    order = "" if by_name else f", each in the order that {launch_record.NAME} lists"
    return f"Build {kind} with these groups{order}: {'; '.join(described):.600}."


def _members(group: ParameterGroup, adam: OptimizerState) -> str:
    """By a rule that a script can follow, where a common one fits."""
    count, every = len(group.parameters), list(adam.parameters)
    vectors = {p.key for p in every if p.master and len(p.master.shape) < 2}
    rules = {"": {p.key for p in every}, " with ndim < 2": vectors, " with ndim >= 2": {p.key for p in every} - vectors}
    rule = next((rule for rule, keys in rules.items() if keys == set(group.keys)), None)
    return f"{count} parameters, from {group.keys[0]}" if rule is None else f"all {count} parameters{rule}"


def rates_for(export: Export) -> list[dict[str, Any]]:
    conversion = export.conversion
    pairs = zip(conversion.base_lrs, conversion.param_groups, strict=True)
    return [{"initial_lr": base, **update} for base, update in pairs]


def scheduler_file(path: Path, export: Export) -> list[Replace]:
    state = export.conversion.state_dict
    return [Replace(Place(path), state, f"the state of {export.conversion.scheduler}")] if state else []


def whole_model(weights: Weights, matched: MatchedState) -> dict[str, Tensor]:
    """Its state dict, with the masters in it."""
    masters = {parameter_key(name): master for name, master in matched.rounded.items()}
    return {strip_wrappers(name): masters.get(parameter_key(name), tensor) for name, tensor in weights.tensors.items()}


def fsdp_edits(
    root: Path, weights: Weights, export: Export, matched: MatchedState, models: Models, fused: bool | None
) -> Iterator[Edit]:
    """Both forms, since the launch chooses between them and nothing here shows it."""
    adam, held = matched.optimizer, whole_model(weights, matched)
    model = naming.having((parameter.key for parameter in adam.parameters), models())
    # A state dict has both names of a tied weight, and a file of the hub's has one.
    for alias, name in model.ties.items() if model else ():
        if tied := held.get(name) or held.get(alias):
            held |= {alias: tied, name: tied}
    adam = naming.as_in(adam, models())
    optimizer = state_dict.new(adam, rates_for(export), fused, by_name=True)
    yield Replace(Place(root / FULL), optimizer, NEW)
    yield Replace(Place(root / _FULL_WEIGHTS), held, "the weights, for FULL_STATE_DICT")
    yield from dcp_items.new_folder(root / SHARDED, {"optimizer": optimizer}, NEW)
    yield from dcp_items.new_folder(root / _SHARDED_WEIGHTS, {"model": held}, "the weights, for SHARDED_STATE_DICT")


def fsdp_files(root: Path) -> frozenset[Path]:
    return frozenset(root / name for name in (FULL, SHARDED, _FULL_WEIGHTS, _SHARDED_WEIGHTS))


class OwnFiles(Receiver):
    def plan(self, export: Export, matched: MatchedState, models: Models) -> Plan:
        root, adam = folder_of(self), matched.optimizer
        # Fused Adams read a key that torch's own ignores.
        updates: list[Mapping[str, Any]] = [{**update, "bias_correction": True} for update in rates_for(export)]
        edits = [
            Replace(Place(root / "optimizer.pt"), state_dict.new(adam, updates, None), NEW),
            *scheduler_file(root / "scheduler.pt", export),
            *([scaler.new(root, adam.loss_scale)] if adam.loss_scale and adam.precision == "fp16" else []),
            *self.with_masters(matched),
        ]
        return Plan(root, tuple(edits), (f"{how_to_build(adam)} Then load optimizer.pt and scheduler.pt.",))


class Fsdp(Receiver):
    loads_by_name = True

    def grouped(self, adam: OptimizerState, models: Models) -> OptimizerState:
        return adam

    def plan(self, export: Export, matched: MatchedState, models: Models) -> Plan:
        root = folder_of(self)
        edits = (
            *fsdp_edits(root, self.weights, export, matched, models, None),
            *scheduler_file(root / "scheduler.pt", export),
            *(() if self.weights.entry and self.weights.entry.name in FSDP_FORMS else self.with_masters(matched)),
        )
        return Plan(root, edits, (how_to_build(matched.optimizer, by_name=True),), fsdp_files(root))


def folder_of(receiver: Receiver) -> Path:
    root = receiver.checkpoint.root
    if not root.is_dir():
        raise CheckpointError(f"{root}: The new files go beside the weights. Give --into a folder that has this file.")
    return root
