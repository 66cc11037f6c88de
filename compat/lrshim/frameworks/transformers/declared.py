"""The parameters of a declared architecture, so that a move does not have to import torch to learn their order."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path

from lrshim.checkpoint import weight_files
from lrshim.errors import CheckpointError, about
from lrshim.formats import files, tensors
from lrshim.formats.tensors import Tensor
from lrshim.formats.weights import Weights
from lrshim.frameworks.transformers import model_config
from lrshim.frameworks.transformers.file_names import WEIGHTS
from lrshim.models.layout import DeclaredModel
from lrshim.optimizer.naming import Model


def at(config_path: Path) -> Model | None:
    """Return the model, or None if the config names no declared architecture."""
    config = files.read_json(config_path)
    architecture = model_config.architecture_of(config)
    if architecture is None or model_config.undeclared_key(architecture, config):
        return None
    with about(config_path):
        declared = model_config.read_sizes(architecture, config)
    load = partial(_with_stacked_experts, config_path.parent, declared, architecture.expert_names)
    return replace(declared.as_model(), load=load if architecture.expert_names else None)


def _with_stacked_experts(folder: Path, declared: DeclaredModel, names: tuple[str, ...]) -> Weights:
    """`save_pretrained` writes a tensor for each expert, and the model has one parameter for all of them."""
    mlp, gate, up, down = names
    found = weight_files.find(folder)
    held = {name.replace(f".{mlp}.", ".mlp."): tensor for name, tensor in found.tensors.items()}
    stacked: dict[str, Tensor] = {}
    for name, shape in declared.shapes().items():
        prefix, _, last = name.rpartition(".")
        wanted = [name]
        if name not in held and prefix.endswith(".experts"):
            kinds = (down,) if last == "down_proj" else (gate, up)
            wanted = [f"{prefix}.{expert}.{kind}.weight" for expert in range(shape[0]) for kind in kinds]
        if absent := next((own for own in wanted if own not in held), None):
            raise CheckpointError(f"The model lacks {absent}.", "Give all of the model's weights.", path=folder)
        parts = [held.pop(own) for own in wanted]
        if len(parts) > 1 and {part.shape for part in parts} != {(shape[1] * shape[0] // len(parts), shape[2])}:
            cause = f"{wanted[0]} has the shape {parts[0].shape}, which does not fit the config."
            raise CheckpointError(cause, "Give the config.json of these weights.", path=folder)
        stacked[name] = parts[0] if wanted == [name] else tensors.joined(parts).shaped(shape)
    return Weights(found.label, {**stacked, **held}, is_ordered=True, home=folder / WEIGHTS[0])
