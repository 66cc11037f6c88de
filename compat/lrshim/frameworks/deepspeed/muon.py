"""DeepSpeed's Muon: its update rule, the order of its parameters, and a checkpoint for an engine without ZeRO.

The output is not universal, because ZeRO's loader would cut a momentum buffer that Muon needs for whole matrices.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lrshim.checkpoint.writer import MuonRule
from lrshim.errors import CheckpointError
from lrshim.formats.plan import KeyPath, Plan, Replace, WriteText
from lrshim.formats.tensors import Shape
from lrshim.formats.torchfile.nodes import view
from lrshim.formats.weights import Weights
from lrshim.frameworks.deepspeed.files import TRACKERS, engine_paths
from lrshim.frameworks.torch import new_files
from lrshim.optimizer import kinds, state_dict
from lrshim.optimizer.kinds import MUON, MuonSettings
from lrshim.optimizer.state import OptimizerState, ParameterState

if TYPE_CHECKING:
    from lrshim.run.exported import Export
    from lrshim.run.run import Run


def takes(name: str, shape: Shape) -> bool:
    """True if the engine gives a parameter to Muon, and False if it gives it to Adam."""
    return len(shape) >= 2 and "embed" not in name.lower() and "lm_head" not in name.lower()


def rule(wanted: MuonSettings) -> MuonRule:
    return MuonRule(MuonSettings(wanted.momentum, wanted.weight_decay), takes)


def with_the_engines_rule(optimizer: OptimizerState, config: Mapping[str, Any], is_zero: bool) -> OptimizerState:
    """Add what the saved groups do not show. ZeRO orthogonalizes a gradient before it unscales and clips that."""
    if optimizer.kind is not MUON:
        return optimizer
    if is_zero and optimizer.precision == "fp16":
        cause = "ZeRO's Muon can keep its momentum in units of the fp16 loss scale, and lrshim does not move that."
        raise CheckpointError(cause, path=optimizer.label)
    is_per_head = view(view(config.get("optimizer")).get("params")).get("per_head_muon")
    added: dict[str, Any] = {"split": "each attention head" if is_per_head else ""}
    added["clips_the_update"] = is_zero and bool(optimizer.clipping)
    groups = (
        replace(group, hyperparameters=group.hyperparameters._replace(**added)) if group.kind is MUON else group
        for group in optimizer.groups
    )
    return replace(optimizer, groups=tuple(groups))


def in_the_models_order(optimizer: OptimizerState, weights: Weights) -> OptimizerState:
    """Undo the sort by shape of each unnamed group of Muon's. That sort keeps the order among equal shapes."""
    shapes = [tensor.shape for name, tensor in weights.tensors.items() if takes(name, tensor.shape)]
    ordered: list[ParameterState] = []
    for group in optimizer.groups:
        queues: dict[Shape | None, deque[ParameterState]] = defaultdict(deque)
        for parameter in group.parameters:
            queues[parameter.first_slot.shape if parameter.first_slot else None].append(parameter)
        found = [queues[shape].popleft() for shape in shapes if queues[shape]]
        is_sorted = group.kind is MUON and not state_dict.names_of(group) and len(found) == len(group.parameters)
        ordered += found if is_sorted else group.parameters
    return optimizer.with_parameters(ordered)


def arrange(optimizer: OptimizerState) -> OptimizerState:
    """Return the parameters in the order that the engine gives them when a script passes these groups."""
    if optimizer.precision == "fp16":
        cause = "An engine without ZeRO, which a moved Muon needs, would not load the run's fp16 loss scale."
        raise CheckpointError(cause, "Choose another target, such as --to torch.", path=optimizer.label)
    return optimizer.with_parameters(
        parameter
        for group in optimizer.groups
        for parameter in (
            sorted(group.parameters, key=lambda own: own.master_weights.shape, reverse=True)
            if group.kind is MUON
            else group.parameters
        )
    )


def launch(optimizer: OptimizerState, lr: float) -> dict[str, Any]:
    """Return the sections of a config that build the optimizer. The load brings each group's own settings."""
    params: dict[str, Any] = {"lr": lr, "ns_method": "standard", "torch_adam": True}
    params["adam_w_mode"] = optimizer.is_decoupled is not False
    config = {"optimizer": {"type": "Muon", "params": params}, "zero_optimization": {"stage": 0}}
    if optimizer.half_precision:  # the weights stay in float32, as the master weights
        config["torch_autocast"] = {"enabled": True, "dtype": optimizer.dtype}
    return config | ({} if optimizer.clipping is None else {"gradient_clipping": optimizer.clipping})


def plan(root: Path, run: Run, export: Export, step: int, engine_state: Mapping[str, Any]) -> Plan:
    """`engine_state` has the model file's counters, scheduler and config."""
    updates = [
        {**update, "use_muon": True, "ns_method": "standard"}
        if group.kind is kinds.MUON
        else {**update, "use_muon": False}
        for group, update in zip(run.optimizer.groups, new_files.group_lrs(export), strict=True)
    ]
    saved = {
        **engine_state,
        "module": new_files.model_state(run),
        "optimizer": state_dict.new(run.optimizer, updates, None),
        "param_shapes": None,
    }
    tag = f"global_step{step}"
    edits = (
        Replace(KeyPath(root / tag / "mp_rank_00_model_states.pt"), saved, "new, with the weights and Muon's state"),
        WriteText(root / TRACKERS[0], tag, (tag,)),
    )
    return Plan(root, edits, (), frozenset(engine_paths(root) if root.is_dir() else ()))
