"""Gives the parameters in Megatron's rank files the names and the row order that a torch_dist checkpoint has."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lrshim.errors import CheckpointError
from lrshim.formats import tensors
from lrshim.formats.scalars import as_count
from lrshim.formats.tensors import Tensor
from lrshim.formats.weights import Weights
from lrshim.models.layout import Concatenate
from lrshim.optimizer.parameter_map import Copy, Operation, ParameterMap

_IN_A_STAGE = re.compile(r"(stage\d+\.)?((?:embedding|decoder|output_layer)\..+)")
_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.+)")
#: The local layers have a module for each expert, and Transformer Engine's have a weight for each.
_EXPERTS = (
    re.compile(r"(?P<mlp>.*\.experts)\.local_experts\.(?P<expert>\d+)\.(?P<name>.+)"),
    re.compile(r"(?P<mlp>.*\.experts)\.(?P<name>linear_fc\d\.(?:weight|bias))(?P<expert>\d+)"),
)
_ATTENTION_NORM = ".input_layernorm.", ".self_attention.linear_qkv.layer_norm_"
_MLP_NORM = ".pre_mlp_layernorm.", ".mlp.linear_fc1.layer_norm_"
_GATE_AND_UP = re.compile(r".*\.linear_fc1\.(weight|bias)")
_RESAVE = "Resume the run in Megatron and save it with --ckpt-format torch_dist, or give --into."


class _Gather(NamedTuple):
    """The operation that puts all gate rows before all up rows, and that stacks experts."""

    name: str
    sources: tuple[str, ...]
    #: The tensor-parallel ranks, each of which has its gate rows and then its up rows.
    ranks: int
    is_stacked: bool

    def move_weights(self, weights: Sequence[Tensor]) -> Tensor:
        shape, parts = weights[0].shape, list(weights)
        if self.ranks > 1:
            half = (shape[0] // 2, *shape[1:])
            halves = Concatenate(self.name, ("gate", "up"), (half, half), self.ranks).reversed()
            parts = [own.move_weights([weight]) for weight in weights for own in halves]
        return tensors.joined(parts).shaped((len(weights), *shape) if self.is_stacked else shape)

    def move_slot(self, slots: Sequence[Tensor]) -> Tensor:
        return self.move_weights(slots)


def of_distributed(weights: Weights) -> ParameterMap:
    """Only the norm before a layer of experts has two names there."""
    return ParameterMap(tuple(Copy(name.replace(*_MLP_NORM), name) for name in weights.tensors))


def of_rank_files(weights: Weights, arguments: Mapping[str, Any]) -> ParameterMap:
    if arguments.get("multi_latent_attention") or isinstance(arguments.get("moe_layer_freq"), list):
        cause = (
            "The model has latent attention or a list of expert layers, whose keys in torch_dist lrshim does not write."
        )
        raise CheckpointError(cause, _RESAVE, path=weights.label)
    layers: dict[tuple[str, str], int] = {}
    sources: dict[str, dict[int, str]] = {}
    for old in weights.tensors:
        if not (staged := _IN_A_STAGE.fullmatch(old)) or re.search(r"\.experts\.weight[12]$", old):
            cause = f"The rank files have {old:.200}, from a virtual pipeline or an older kind of layer."
            raise CheckpointError(cause, _RESAVE, path=weights.label)
        name, expert = staged[2], 0
        if in_a_layer := _LAYER.fullmatch(name):
            # Each pipeline stage counts its layers from 0.
            name = f"decoder.layers.{layers.setdefault((staged[1], in_a_layer[1]), len(layers))}.{in_a_layer[2]}"
        if found := next(filter(None, (pattern.fullmatch(name) for pattern in _EXPERTS)), None):
            name, expert = f"{found['mlp']}.experts.{found['name']}", int(found["expert"])
        sources.setdefault(name.replace(*_ATTENTION_NORM).replace(*_MLP_NORM), {})[expert] = old
    return ParameterMap(tuple(_operation(name, own, arguments) for name, own in sources.items()))


def _operation(name: str, by_expert: Mapping[int, str], arguments: Mapping[str, Any]) -> Operation:
    is_stacked, ranks = ".experts.experts." in name, 1
    if _GATE_AND_UP.fullmatch(name) and (arguments.get("swiglu") or arguments.get("quick_geglu")):
        own = as_count(arguments.get("expert_tensor_parallel_size")) if is_stacked else None
        ranks = own or as_count(arguments.get("tensor_model_parallel_size")) or 1
    return _Gather(name, tuple(by_expert[expert] for expert in sorted(by_expert)), ranks, is_stacked)
