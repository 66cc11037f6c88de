"""Reads the weights of a torch_dist checkpoint, which stacks all layers in one tensor, and classifies their names."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lrshim.formats.dcp_items import Items
from lrshim.formats.tensors import Shape, Tensor
from lrshim.formats.weights import Weights
from lrshim.optimizer.names import strip_wrappers

_STACKED = re.compile(r"(?<![^.])layers\.(?!\d)")
_NOT_OF_THE_MODEL = re.compile(r"(chained_\d+\.)*optimizer\.|rng_state|rerun_state|.*_extra_state")
_IN_A_LAYER = (
    ("input_layernorm.weight", "self_attention.linear_qkv.layer_norm_weight"),
    ("self_attention.linear_qkv.weight",),
    ("self_attention.q_layernorm.weight",),
    ("self_attention.k_layernorm.weight",),
    ("pre_mlp_layernorm.weight", "mlp.linear_fc1.layer_norm_weight"),
    ("mlp.linear_fc2.weight", "mlp.router.weight"),
)
_BUFFERS = re.compile(r".*(expert_bias|tokens_per_expert|inv_freq)")
#: The norm before a layer of experts, as the local layers and as Transformer Engine's name it. A new checkpoint has
#: both.
SECOND_NAMES = {
    f"decoder.layers.mlp.linear_fc1.layer_norm_{kind}": f"decoder.layers.pre_mlp_layernorm.{kind}"
    for kind in ("weight", "bias")
}


def weight_names(items: Items, with_copies: bool = False) -> list[str]:
    left_out = set() if with_copies else copies(items)
    names = (name for name in items.names if items.is_tensor(name) and not _NOT_OF_THE_MODEL.match(name))
    return [name for name in names if name not in left_out]


def copies(items: Items) -> set[str]:
    """Return the items that are only a weight's copy under a second name."""
    return {second for name, second in SECOND_NAMES.items() if items.is_tensor(name) and items.is_tensor(second)}


def layer_names(name: str, shape: Shape) -> list[str]:
    """Return the name of each layer in a stacked tensor, or an empty list if the tensor is not stacked."""
    return (
        [_STACKED.sub(f"layers.{index}.", name, 1) for index in range(shape[0])]
        if _STACKED.search(name) and shape
        else []
    )


def layers(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    if not (names := layer_names(name, tensor.shape)):
        yield name, tensor
    for index, own in enumerate(names):
        yield own, tensor.part(index * (tensor.size // len(names)), tensor.shape[1:])


def weights_in(folder: Path, items: Items) -> Weights:
    return Weights(
        str(folder), {own: layer for name in weight_names(items) for own, layer in layers(name, items.tensor(name))}
    )


def position_in_a_buffer(name: str, layer: int) -> tuple[int, int] | None:
    """Return where a norm's weight or a matrix next to one is in a gradient buffer, which runs from last to first.

    `layer` is the index in a stacked tensor. The order is the same with the local layers and with Transformer Engine's.
    """
    name = strip_wrappers(name)
    if name == "decoder.final_layernorm.weight":
        return -(1 << 30), 0
    found = re.fullmatch(r"decoder\.layers\.(?:(\d+)\.)?(.+)", name)
    index = next((index for index, names in enumerate(_IN_A_LAYER) if found and found[2] in names), None)
    return None if index is None or not found else (-int(found[1] or layer), -index)


def is_buffer(name: str) -> bool:
    return bool(_BUFFERS.fullmatch(name))


def decays_qk_norms(arguments: Mapping[str, Any]) -> bool:
    return (
        arguments.get("apply_wd_to_qk_layernorm") is True or arguments.get("no_weight_decay_cond_type") == "qwen3_next"
    )


def is_exempt_from_decay(name: str, shape: Shape, decays_qk_norms: bool) -> bool:
    if decays_qk_norms and re.search(r"[qk]_layernorm\.", name) and not name.endswith(".bias"):
        return False
    return name.endswith("bias") or len(shape) - (".experts.experts." in name) <= 1


def is_rms_norm(name: str, arguments: Mapping[str, Any]) -> bool:
    return arguments.get("normalization") == "RMSNorm" and name.endswith(("layernorm.weight", "layer_norm_weight"))


def is_embedding(name: str) -> bool:
    return name.endswith(("word_embeddings.weight", "output_layer.weight"))
