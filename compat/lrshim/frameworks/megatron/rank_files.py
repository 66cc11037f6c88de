"""Reads Adam's state from Megatron's `torch` format, and joins the ranks' shards in rank order."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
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
from lrshim.optimizer.incomplete import IncompleteError, as_incomplete
from lrshim.optimizer.kinds import ADAM_KIND, OptimizerKind
from lrshim.optimizer.state import OptimizerState, ParameterState, join_shards

ALIGNMENT = 64
_ROW_PARALLEL = re.compile(r".*\.(linear_proj|linear_fc2|out_proj|dense|dense_4h_to_h)\.weight\d*")

#: The local layers have a module for each expert, and Transformer Engine's have a weight for each.
_EXPERT = re.compile(r"(.*\.experts\.(?:local_experts\.|linear_fc\d\.(?:weight|bias)))(\d{1,9})(.*)")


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


def joined(iteration: Path, arguments: Mapping[str, Any]) -> Joined:
    by_stage: dict[str, dict[ranks.Position, _Rank]] = {}
    is_split = ranks.expert_sizes(arguments)[0] > 1
    for folder in ranks.folders(iteration):
        place = ranks.position(folder, arguments)
        by_stage.setdefault(place.stage, {})[place] = _rank(folder, is_split)
    shares = [(stage, own) for stage, saved in by_stage.items() for own in _shares(saved, arguments)]
    weights: dict[str, Tensor] = {}
    parameters: list[ParameterState] = []
    for stage, own in shares:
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
    unread = dict.fromkeys(name for _, own in shares for rank in own for name in rank.unread)
    return Joined(Weights(str(iteration), weights), parameters, tuple(unread))


def _shares(stage: Mapping[ranks.Position, _Rank], arguments: Mapping[str, Any]) -> Iterator[list[_Rank]]:
    """Yield the tensor-parallel ranks of the dense layers, and then those of each expert-parallel rank's experts."""
    dense: dict[int, _Rank] = {}
    experts: dict[int, dict[int, _Rank]] = {}
    slices = ranks.expert_sizes(arguments)[1]
    for place, rank in sorted(stage.items()):
        own = _renamed(rank, {name: name for name in rank.weights if not _EXPERT.fullmatch(name)})
        # Every expert-parallel rank has the dense weights. Only one has the distributed optimizer's state for them.
        if place.tensor not in dense or len(own.parameters) > len(dense[place.tensor].parameters):
            dense[place.tensor] = own
        numbered = [found for found in map(_EXPERT.fullmatch, rank.weights) if found]
        first = place.expert * len({found[2] for found in numbered})
        names = {found[0]: f"{found[1]}{first + int(found[2])}{found[3]}" for found in numbered}
        experts.setdefault(place.expert, {}).setdefault(place.tensor % slices, _renamed(rank, names))
    yield list(dense.values())
    for _, own_ranks in sorted(experts.items()):
        if len(own_ranks) != slices and any(rank.weights for rank in own_ranks.values()):
            cause = f"The experts have a tensor parallelism of {slices}, and the folders have {len(own_ranks)} slices."
            raise CheckpointError(cause, ranks.SAVE_AS_TORCH_DIST, path=own_ranks[min(own_ranks)].label)
        yield [rank for _, rank in sorted(own_ranks.items())]


def _renamed(rank: _Rank, names: Mapping[str, str]) -> _Rank:
    """Return a rank with only these weights, under their new names."""
    parameters = {new: replace(rank.parameters[old], name=new) for old, new in names.items() if old in rank.parameters}
    return rank._replace(weights={new: rank.weights[old] for old, new in names.items()}, parameters=parameters)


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


def _weights_in(file: TorchFile) -> dict[str, Tensor]:
    models = ((key, node) for key, node in view(file.root).items() if re.fullmatch(r"model\d*", str(key)))
    return {
        name.removeprefix("model."): tensor
        for key, node in models
        for name, tensor in _tensors(file, node, key)
        if tensor.is_floating and tensor.size and "_extra_state" not in name
    }


def _rank(folder: Path, has_split_experts: bool) -> _Rank:
    file = TorchFile(folder / "model_optim_rng.pt", with_tensors=True)
    weights = _weights_in(file)
    if has_split_experts and (odd := next((n for n in weights if ".experts." in n and not _EXPERT.fullmatch(n)), None)):
        raise CheckpointError(
            f"The ranks share out {odd:.200}, which has no expert's number.", ranks.SAVE_AS_TORCH_DIST, path=file.label
        )
    saved = at(file.root, ["optimizer"])
    chain = saved if type(saved) is list and saved else [saved]
    trainable = {name: tensor for name, tensor in weights.items() if not stacks.is_buffer(name)}
    found: list[ParameterState] = []
    unread: tuple[str, ...] = ()
    if "state" in view(_inner(chain[0])):
        for outer, own in zip(chain, _by_optimizer(file, chain, trainable), strict=True):
            adam = state_dict.read(file, _inner(outer))
            found += _indexed(file, outer, adam, own)
            unread += adam.unread
    elif view(chain[0]):
        flats, unread = buffers_at(folder / ranks.FLAT)
        parts = {(name, 0): tensor for name, tensor in trainable.items()}
        split = flat.split_buffers(flats, parts, ALIGNMENT, True, lambda part: stacks.position_in_a_buffer(*part))
        found = list(split.values())
    return _Rank(file.label, weights, {str(parameter.name): parameter for parameter in found}, unread)


def _inner(optimizer: Any) -> Any:
    """A mixed-precision optimizer has Adam's state dict inside its own."""
    return view(optimizer).get("optimizer", optimizer)


def _by_optimizer(file: TorchFile, chain: Sequence[Any], weights: dict[str, Tensor]) -> list[dict[str, Tensor]]:
    """Return the weights that each optimizer may train. Experts that are split over ranks have one of their own."""
    if len(chain) == 1:
        return [weights]
    kinds = [{view(g).get("is_expert_parallel") for g in at(_inner(own), ["param_groups"]) or ()} for own in chain]
    if kinds != [{False}, {True}]:
        raise CheckpointError(
            "The file has other optimizers than the dense layers' and the experts'.",
            ranks.SAVE_AS_TORCH_DIST,
            path=file.label,
        )
    return [{n: t for n, t in weights.items() if bool(_EXPERT.fullmatch(n)) == wanted} for wanted in (False, True)]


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
    # With experts there is a state for each optimizer, and None for one that another rank has saved.
    states = [state for state in file.root if state is not None] if type(file.root) is list else []
    each = [buffers_in(file, state) for state in states or [file.root]]
    return Buffers([own for one in each for own in one.flats], tuple(name for one in each for name in one.unread))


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
            "The file has no buffers, or a tensor for each bucket as early releases saved them.",
            ranks.SAVE_AS_TORCH_DIST,
            path=file.label,
        )
    return Buffers(flats, tuple(unread))
