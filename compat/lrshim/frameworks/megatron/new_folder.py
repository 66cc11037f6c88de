"""Writes a whole torch_dist checkpoint: the weights, the optimizer's state, and the loop's own state."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lrshim.errors import CheckpointError
from lrshim.formats import dcp_items, tensors
from lrshim.formats.plan import Edit, KeyPath, Replace, WriteText
from lrshim.formats.tensors import Tensor
from lrshim.formats.torchfile.nodes import Global, Instance
from lrshim.frameworks.megatron import reshardable, stacks
from lrshim.frameworks.megatron.distributed import COMMON_FILE
from lrshim.run.exported import Export
from lrshim.run.run import Run

_BACKEND = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
_BACKEND |= {"common_backend": "torch", "common_backend_version": 1}
_LAYER = re.compile(r"(?<![^.])layers\.(\d+)\.")
#: The modules that save an `_extra_state`: every linear layer and, with Transformer Engine, the norms.
_WITH_EXTRA_STATE = re.compile(r"(.*\.(?:linear_\w+|\w*layernorm))\.weight")


def edits(folder: Path, run: Run, export: Export, arguments: Mapping[str, Any]) -> Iterator[Edit]:
    """`folder` is the iteration's folder, and `arguments` become its saved `args`."""
    weights = _stack_layers(run.weights.tensors)
    has_experts = any(".experts." in name for name in weights)
    weights |= {
        second: weights[name] for name, second in stacks.SECOND_NAMES.items() if has_experts and name in weights
    }
    state = reshardable.stacked_state({name: tensor.shape for name, tensor in weights.items()}, run)
    items = {**weights, **{name: [None] for name in _extra_states(weights)}, **dict(state)}
    yield from dcp_items.new_folder(folder, items, "the weights, the optimizer's state and the master weights")
    common = {
        "args": Instance(Global("argparse", "Namespace"), dict(arguments)),
        "checkpoint_version": 3.0,
        "iteration": arguments["iteration"],
        **reshardable.common_state(run, export, {}),
    }
    yield Replace(KeyPath(folder / COMMON_FILE), common, "new, with the arguments, the groups and the scheduler")
    yield WriteText(folder / "metadata.json", json.dumps(_BACKEND))


def _stack_layers(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    by_name: dict[str, list[Tensor]] = {}
    for name, tensor in weights.items():
        by_name.setdefault(_LAYER.sub("layers.", name, 1), []).append(tensor)
    layered = {name: layers for name, layers in by_name.items() if name not in weights}
    count = max(map(len, layered.values()), default=0)
    for name, layers in layered.items():
        if len(layers) != count or len({layer.shape for layer in layers}) > 1:
            raise CheckpointError(
                f"The model's layers differ in {name}, and lrshim writes a new checkpoint only of equal layers.",
                "Resume the run in Megatron, and save it with --ckpt-format torch_dist.",
            )
    return {
        name: tensors.joined(own).shaped((count, *own[0].shape)) if name in layered else own[0]
        for name, own in by_name.items()
    }


def _extra_states(weights: Mapping[str, Tensor]) -> Iterator[str]:
    """Yield the items that a load asks for besides the tensors. They have FP8's scales, or else None."""
    for name, tensor in weights.items():
        if not (found := _WITH_EXTRA_STATE.fullmatch(name)):
            continue
        if not stacks.layer_names(name, tensor.shape):
            yield f"{found[1]}._extra_state/shard_0_1"
            continue
        modules = [found[1]]
        if name.endswith("linear_qkv.weight"):
            modules.append(found[1].replace("linear_qkv", "core_attention"))
        layers = tensor.shape[0]
        shards = [f"{layer}_{layers}" for layer in range(layers)]
        if ".experts.experts." in name:
            experts = tensor.shape[1]
            shards = [f"{layer}.{expert}_{layers}.{experts}" for layer in range(layers) for expert in range(experts)]
        yield from (f"{module}._extra_state/shard_{shard}" for module in modules for shard in shards)
