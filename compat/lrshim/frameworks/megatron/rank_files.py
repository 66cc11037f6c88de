"""Reads Adam's state from Megatron's `torch` format, and joins the ranks' shards in rank order."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from lrshim.errors import CheckpointError
from lrshim.formats import tensors
from lrshim.formats.tensors import Tensor
from lrshim.formats.torchfile.file import TorchFile
from lrshim.formats.torchfile.nodes import at, view
from lrshim.formats.weights import Weights
from lrshim.frameworks.megatron import ranks, stacks
from lrshim.optimizer import flat, naming, state_dict
from lrshim.optimizer.kinds import ADAM_KIND, IncompleteError, OptimizerKind, as_incomplete
from lrshim.optimizer.state import OptimizerState, ParameterState, join_shards

ALIGNMENT = 64
_ROW_PARALLEL = re.compile(r".*\.(linear_proj|linear_fc2|out_proj|dense|dense_4h_to_h)\.weight\d*")


class Joined(NamedTuple):
    weights: Weights
    parameters: list[ParameterState]
    unread: tuple[str, ...]


class Buffers(NamedTuple):
    """The distributed optimizer's flat buffers, and the names of any other tensors beside them."""

    flats: list[ParameterState]
    unread: tuple[str, ...]


class _Rank(NamedTuple):
    label: str
    weights: dict[str, Tensor]
    parameters: dict[str, ParameterState]
    unread: tuple[str, ...]
    kind: OptimizerKind = ADAM_KIND


def joined(iteration: Path) -> Joined:
    stages: dict[str, list[_Rank]] = {}
    for folder in ranks.folders(iteration):
        stages.setdefault(folder.name[len("mp_rank_00_") :], []).append(_rank(folder))
    weights: dict[str, Tensor] = {}
    parameters: list[ParameterState] = []
    for stage, own in stages.items():
        for rank in own:
            if (rank.weights.keys(), rank.parameters.keys()) != (own[0].weights.keys(), own[0].parameters.keys()):
                raise IncompleteError(
                    f"The file is not of the same run as {own[0].label}.", "Copy both again.", path=rank.label
                )
        for name in own[0].weights:
            weight, parameter = _whole(name, own)
            # The last stage has a copy of a tied embedding.
            if stacks.is_embedding(name) and any(
                stacks.is_embedding(k) and tensors.are_equal(t, weight) for k, t in weights.items()
            ):
                continue
            weights[full := f"stage{stage}.{name}" if stage else name] = weight
            parameters += [replace(parameter, name=full)] if parameter else []
    unread = dict.fromkeys(name for own in stages.values() for rank in own for name in rank.unread)
    return Joined(Weights(str(iteration), weights), parameters, tuple(unread))


def _whole(name: str, own: Sequence[_Rank]) -> tuple[Tensor, ParameterState | None]:
    weights, pieces = (
        [rank.weights[name] for rank in own],
        [rank.parameters[name] for rank in own if name in rank.parameters],
    )
    is_replicated = all(tensors.are_equal(weights[0], other) for other in weights[1:])
    if is_replicated and all(tensors.are_equal(pieces[0].master_weights, other.master_weights) for other in pieces[1:]):
        return weights[0], next(iter(pieces), None)
    axis = 1 if _ROW_PARALLEL.fullmatch(name) else 0
    shards = [piece.with_all_slots(own[0].kind) for piece in pieces]
    parameter = join_shards(shards, lambda parts: _side_by_side(parts, axis)) if shards else None
    return _side_by_side(weights, axis), parameter


def _side_by_side(parts: Sequence[Tensor], axis: int) -> Tensor:
    shape, starts = parts[0].shape, [0, *accumulate(part.shape[axis] for part in parts)]
    corners = (tuple(start * (index == axis) for index in range(len(shape))) for start in starts)
    return tensors.tiled((*shape[:axis], starts[-1], *shape[axis + 1 :]), list(zip(corners, parts, strict=False)))


def _rank(folder: Path) -> _Rank:
    file = TorchFile(folder / "model_optim_rng.pt", with_tensors=True)
    models = ((key, node) for key, node in view(file.root).items() if re.fullmatch(r"model\d*", str(key)))
    weights = {
        name.removeprefix("model."): tensor
        for key, node in models
        for name, tensor in _tensors(file, node, key)
        if tensor.is_floating and tensor.size and "_extra_state" not in name
    }
    outer = at(file.root, ["optimizer"])
    if type(outer) is list and len(outer) > 1:
        raise CheckpointError("The file has several optimizers.", "Save it as torch_dist.", path=file.label)
    outer = outer[0] if type(outer) is list and outer else outer
    inner = view(outer).get("optimizer", outer)
    trainable = {name: tensor for name, tensor in weights.items() if not stacks.is_buffer(name)}
    if "state" in view(inner):
        adam = state_dict.read(file, inner)
        found, unread = list(_indexed(file, outer, adam, trainable)), adam.unread
    else:
        flats, unread = buffers_at(folder / ranks.FLAT)
        parts = {(name, 0): tensor for name, tensor in trainable.items()}
        split = flat.split_buffers(flats, parts, ALIGNMENT, True, lambda part: stacks.position_in_a_buffer(*part))
        found = list(split.values())
    return _Rank(file.label, weights, {str(parameter.name): parameter for parameter in found}, unread)


def _tensors(file: TorchFile, node: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor with its dotted name. Megatron's legacy models nest their state in dicts."""
    if tensor := file.tensor(node):
        yield name, tensor
    for key, inner in node.items() if isinstance(node, dict) and name.count(".") < 32 else ():
        yield from _tensors(file, inner, f"{name}.{key}")


def _indexed(file: TorchFile, outer: Any, adam: OptimizerState, weights: dict[str, Tensor]) -> Iterator[ParameterState]:
    from lrshim.optimizer import owners

    held = Weights(file.label, weights)
    evidence = owners.Evidence(held, lambda: [naming.Model.of(held)], is_built_by_the_framework=True)
    adam = owners.by_evidence(adam, evidence)
    for index, group in enumerate(adam.groups):
        masters = iter(at(outer, ("fp32_from_fp16_params", index)) or ())
        for parameter in group.parameters:
            weight = weights[str(parameter.name)]
            master = weight if weight.dtype == "float32" else file.tensor(next(masters, None))
            if not master or master.shape != weight.shape:
                raise IncompleteError(
                    f"The file lacks the master of {parameter.name}.", "Copy it again.", path=file.label
                )
            yield replace(parameter, master=master)


def buffers_at(path: Path) -> Buffers:
    with as_incomplete():
        file = TorchFile(path, with_tensors=True)
    return buffers_in(file, file.root)


def buffers_in(file: TorchFile, state: Any) -> Buffers:
    """`state` has a dict for each gradient buffer, with one entry for its dtype."""
    slots, flats, unread = (*ADAM_KIND.slots, "param"), [], []
    for index, buffer in ((key, view(own)) for key, by_type in view(state).items() for own in view(by_type).values()):
        with as_incomplete():
            held = {slot: tensor for slot, node in buffer.items() if (tensor := file.tensor(node))}
        if not held:
            continue
        if lacking := next((slot for slot in slots if slot not in held), None):
            raise IncompleteError(
                f"Buffer {index} has no {lacking}.", "Use another copy of the checkpoint.", path=file.label
            )
        flats.append(ParameterState(file.label, {slot: held[slot] for slot in ADAM_KIND.slots}, held["param"]))
        unread += [f"{index}.{slot}" for slot in held if slot not in slots]
    if not flats:
        raise CheckpointError(
            "The file has several optimizers, or a tensor for each bucket as early releases saved them.",
            "Resume the run in Megatron, and save it with --ckpt-format torch_dist.",
            path=file.label,
        )
    return Buffers(flats, tuple(unread))
