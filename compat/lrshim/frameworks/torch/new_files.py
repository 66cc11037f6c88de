"""The parts of a new checkpoint that every torch loop shares, and the note that tells a script how to load it."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import Any

from lrshim.formats.plan import KeyPath, Replace
from lrshim.formats.tensors import Tensor
from lrshim.formats.weights import Weights
from lrshim.frameworks.torch import scaler
from lrshim.optimizer import kinds, naming
from lrshim.optimizer.names import parameter_key, strip_wrappers
from lrshim.optimizer.state import OptimizerState, ParameterGroup
from lrshim.run.exported import Export
from lrshim.run.run import Run

NEW = "new, with the optimizer's state"
_CLASSES = {
    kinds.ADAM_KIND: "torch.optim.AdamW",
    kinds.AMSGRAD: "torch.optim.AdamW",
    kinds.SGD: "torch.optim.SGD",
    kinds.LION: "lion_pytorch.Lion",
    kinds.MUON: "torch.optim.Muon",
    kinds.ADAFACTOR: "transformers.Adafactor",
    kinds.TORCH_ADAFACTOR: "torch.optim.Adafactor",
}
#: The optimizers that a script can load from one state dict.
IN_ONE_STATE_DICT = tuple(kind for kind in _CLASSES if kind is not kinds.MUON)


def class_of(optimizer: OptimizerState) -> str:
    """Return the class that loads an optimizer's state dict. The load brings every setting with it."""
    is_coupled = optimizer.is_decoupled is False and optimizer.has_weight_decay
    return _CLASSES[optimizer.kind].replace("AdamW", "Adam" if is_coupled else "AdamW")


def how_to_build(optimizer: OptimizerState, kind: str = "") -> str:
    """Describe the groups for an output that is one file, and so has no launch record to build them from."""
    kind = kind or class_of(optimizer).removeprefix("torch.optim.")
    described = (
        f"{_members(group, optimizer)}, with weight decay {group.hyperparameters.weight_decay:g}"
        if group.parameters
        else "an empty one"
        for group in optimizer.groups
    )
    return f"Build {kind} with these groups, each in the model's order: {'; '.join(described):.600}."


def _members(group: ParameterGroup, optimizer: OptimizerState) -> str:
    """Describe a group's parameters, by a rule that a script can follow if a common rule fits."""
    count, every = len(group.parameters), list(optimizer.parameters)
    vectors = {p.key for p in every if p.master and len(p.master.shape) < 2}
    rules = {"": {p.key for p in every}, " with ndim < 2": vectors, " with ndim >= 2": {p.key for p in every} - vectors}
    rule = next((rule for rule, keys in rules.items() if keys == set(group.keys)), None)
    return f"{count} parameters, from {group.keys[0]}" if rule is None else f"all {count} parameters{rule}"


def group_lrs(export: Export) -> list[dict[str, Any]]:
    conversion = export.conversion
    pairs = zip(conversion.base_lrs, conversion.param_groups, strict=True)
    return [{"initial_lr": base, **update} for base, update in pairs]


def scheduler_file(path: Path, export: Export) -> list[Replace]:
    state = export.conversion.state_dict
    return [Replace(KeyPath(path), state, f"the state of {export.conversion.scheduler}")] if state else []


def scaler_file(folder: Path, optimizer: OptimizerState) -> list[Replace]:
    is_scaled = optimizer.precision == "fp16"
    return [scaler.new(folder, optimizer.loss_scale)] if optimizer.loss_scale and is_scaled else []


def model_state(run: Run) -> dict[str, Tensor]:
    """Return the bare model's state dict, with the master weights in place of their roundings."""
    masters = {parameter_key(name): master for name, master in run.master_weights.items()}
    weights = {strip_wrappers(name): masters.get(parameter_key(name), t) for name, t in run.weights.tensors.items()}
    model = naming.first_with((parameter.key for parameter in run.optimizer.parameters), run.models)
    # A state dict has both names of a tied weight, and a file from the hub has only one.
    for alias, name in model.ties.items() if model else ():
        if tied := weights.get(name) or weights.get(alias):
            weights |= {alias: tied, name: tied}
    return weights


def is_loaded_as_it_is(weights: Weights, file_names: Collection[str]) -> bool:
    """True if the weights are in a file with one of these names, under the names of the bare model."""
    is_wrapped = any(name != strip_wrappers(name) for name in weights.tensors)
    return bool(weights.home or (weights.entry and weights.entry.name in file_names)) and not is_wrapped
