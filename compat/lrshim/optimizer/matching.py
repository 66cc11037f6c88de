"""Compares weights, and checks by the parameters' names that a target's weights are of the source's optimizer step."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from lrshim.errors import CheckpointError
from lrshim.formats import tensors
from lrshim.formats.tensors import Tensor, Values
from lrshim.formats.weights import Weights
from lrshim.optimizer.names import parameter_key
from lrshim.optimizer.parameter_map import Copy, ParameterMap, SavedWeight
from lrshim.optimizer.state import OptimizerState, ParameterState
from lrshim.optimizer.value_index import ValueIndex, truncate_to_bfloat16
from lrshim.schedule.values import FrozenMap

#: How many of a weight's first values a quick comparison reads.
_QUICK_COUNT = 64
_HALF_DTYPES = ("bfloat16", "float16")


class OtherWeightsError(CheckpointError):
    """A weight of the target's does not have the source's values."""

    def __init__(self, optimizer: OptimizerState, target: Weights, name: str, is_trained: bool = True) -> None:
        super().__init__(
            f"The weight {name} is not the source's. The weights are from another optimizer step, or a converter has "
            "scaled or folded them.",
            f"Give --into the converted weights of the checkpoint that has {optimizer.label}.",
            path=target.label,
        )
        self.name, self.is_trained = name, is_trained


class MatchedState(NamedTuple):
    """The source's optimizer state for the target's parameters, and what must change in the target's weights."""

    #: Each parameter has master weights, and the shape of the target's weight.
    optimizer: OptimizerState
    #: The master weights, by the name of each weight in the target's file that is only a rounding of them.
    rounded: dict[str, Tensor]
    #: For each weight that has rows of padding on one side only, a sentence that says so.
    padding: tuple[str, ...] = ()
    #: The source's values of buffers that the target's one step has changed, such as a running mean.
    restored: Mapping[str, Tensor] = FrozenMap()


def apply_map(parameter_map: ParameterMap, optimizer: OptimizerState) -> MatchedState:
    """Return the optimizer's state moved by the map, with the target's rounded weights and the notes on padding."""
    moved = parameter_map.apply(optimizer)
    return MatchedState(moved, parameter_map.find_rounded_weights(moved), parameter_map.describe_padding())


def find_precision(master: Tensor, weight: Tensor) -> str | None:
    """Return the dtype to which master weights must be rounded to equal a weight, or None if no rounding does."""
    if master.size != weight.size:
        return None
    if master.origin and (master.origin, master.dtype) == (weight.origin, weight.dtype):
        return master.dtype
    narrower = weight.dtype if weight.width < master.width or weight.dtype in _HALF_DTYPES else master.dtype
    for dtype in dict.fromkeys((narrower, *_HALF_DTYPES)):
        blocks = zip(_decode_blocks(master), _decode_blocks(weight), strict=True)
        if all(_rounds_to(master_block, weight_block, dtype) for master_block, weight_block in blocks):
            return dtype
    return None


def are_same_weight(one: Tensor, other: Tensor) -> bool:
    """Return whether two tensors are equal, or either is a rounding of the other."""
    return bool(find_precision(one, other) or find_precision(other, one))


def begin_alike(one: Tensor, other: Tensor) -> bool:
    """Return whether the first values of two tensors are equal, up to rounding."""
    shape = (min(_QUICK_COUNT, one.size, other.size),)
    return are_same_weight(one.part(0, shape), other.part(0, shape))


def _decode_blocks(tensor: Tensor) -> Iterator[Values]:
    return (tensors.decoded(block, tensor.dtype) for block in tensor.blocks())


def _rounds_to(master: Values, weight: Values, dtype: str) -> bool:
    is_equal = tensors.decoded(tensors.encoded(master, dtype), dtype) == weight
    if dtype == "bfloat16" and not is_equal.all():
        is_equal |= truncate_to_bfloat16(master) == weight
    return bool(is_equal.all())


def by_key(weights: Weights) -> dict[str, Tensor]:
    """Return the floating-point weights that have values, by their parameter keys."""
    return {parameter_key(name): t for name, t in weights.tensors.items() if t.size and t.is_floating}


def first_difference(one: Weights, other: Weights) -> str | None:
    """Return the key of the first weight that both sets have with different values, or None."""
    ours, theirs = by_key(one), by_key(other)
    return next((key for key in ours if key in theirs and not are_same_weight(ours[key], theirs[key])), None)


def add_master_weights(optimizer: OptimizerState, weights: Weights) -> OptimizerState:
    """Return the optimizer with master weights for every parameter, and with every tensor in its weight's shape.

    Where the optimizer keeps no copy of its own, the weights that were saved beside it are the master weights.
    """
    names = weights_names(optimizer, weights)

    def add_master(parameter: ParameterState) -> ParameterState:
        weight = weights.tensors[names[parameter.key]] if parameter.key in names else None
        master = parameter.master or weight
        if not master:
            raise CheckpointError(
                f"The model's file has no weight named {parameter.name}, so lrshim cannot check that the target's "
                "weights are of the same optimizer step.",
                "Give the folder that has the model's file beside the optimizer's.",
                path=weights.label,
            )
        expected = weight or master
        factored = {"factored state": tensors.filled(parameter.factors.shape)} if parameter.factors else {}
        for slot, tensor in {**parameter.slots, **factored, "master weight": master}.items():
            if tensor.size != expected.size or not (parameter.is_flat or tensor.shape == expected.shape):
                raise CheckpointError(
                    f"The {slot} of {parameter.name} has the shape {tensor.shape}, and the weight has "
                    f"{expected.shape}.",
                    "Give the optimizer's state and the weights of one run.",
                    path=optimizer.label,
                )
        return replace(parameter, master=master).reshape(expected.shape)

    return optimizer.with_parameters(map(add_master, optimizer.parameters))


def weights_names(optimizer: OptimizerState, weights: Weights) -> dict[str, str]:
    """Return the name of each parameter's weight in a file, by the parameter's key.

    A parameter that has no weight in the file is left out.
    """
    names = {parameter_key(name): name for name, tensor in weights.tensors.items() if tensor.size}
    keys = {parameter.key for parameter in optimizer.parameters}
    absent = [parameter for parameter in optimizer.parameters if parameter.key not in names]
    if len(absent) == 1:
        spare = {name: weights.tensors[name] for key, name in names.items() if key not in keys}
        if tied_name := _find_tied_name(absent[0], spare):
            names[absent[0].key] = tied_name
    return {key: name for key, name in names.items() if key in keys}


def _find_tied_name(parameter: ParameterState, spare: Mapping[str, Tensor]) -> str | None:
    """Return the file's name for a matrix that it lacks, since a file may keep either name of a tied weight.

    `spare` has the file's weights that no parameter has claimed. Exactly one of them must have the parameter's shape.
    """
    tensor = parameter.master or parameter.first_slot
    if not tensor or len(tensor.shape) < 2:
        return None
    names = [name for name, weight in spare.items() if weight.shape == tensor.shape]
    return names[0] if len(names) == 1 else None


def has_the_same_parameters(optimizer: OptimizerState, target: Weights) -> bool:
    """Return whether the target has a weight of the same name and shape for each of the optimizer's parameters."""
    names = weights_names(optimizer, target)
    return all(
        p.key in names and target.tensors[names[p.key]].shape == p.master_weights.shape for p in optimizer.parameters
    )


def distinct_weights(optimizer: OptimizerState, weights: Weights) -> dict[str, Tensor]:
    """Return the trained and the frozen weights by their keys, without second copies of a trained matrix.

    Leaving a copy out does not decide that the two are tied: a target that has both as parameters is refused.
    """
    names = weights_names(optimizer, weights)
    trained = {key: weights.tensors[name] for key, name in names.items()}
    trained_names, index = set(names.values()), ValueIndex(trained)
    trained_origins = {tensor.origin for tensor in trained.values() if tensor.origin}
    distinct = dict(trained)
    for name, tensor in weights.tensors.items():
        if name in trained_names or not (tensor.size and tensor.is_floating) or tensor.origin in trained_origins:
            continue
        candidates = (distinct[key] for key in index.find_roundings(tensor)) if len(tensor.shape) > 1 else ()
        if not any(other.shape == tensor.shape and are_same_weight(other, tensor) for other in candidates):
            distinct[parameter_key(name)] = tensor
    return distinct


def are_all_named_in(weights: Weights, parameters: Iterable[ParameterState]) -> bool:
    return {parameter.key for parameter in parameters} <= set(map(parameter_key, weights.tensors))


def infer_map_by_name(optimizer: OptimizerState, target: Weights) -> ParameterMap:
    """Return the map that copies each parameter, or raise if the target's weight of that name has other values.

    `has_the_same_parameters` must hold for the two arguments.
    """
    names = weights_names(optimizer, target)
    operations, saved_weights = [], {}
    for parameter in optimizer.parameters:
        operation = Copy(str(parameter.name), parameter.key)
        saved_name = names[operation.source]
        precision = find_precision(parameter.master_weights, target.tensors[saved_name])
        if precision is None:
            raise OtherWeightsError(optimizer, target, saved_name)
        operations.append(operation)
        saved_weights[saved_name] = SavedWeight(operation.name, precision)
    return ParameterMap(tuple(operations), saved_weights)


def by_name(optimizer: OptimizerState, source: Weights, target: Weights, may_restore: bool) -> MatchedState:
    """Return the optimizer's state for a target with the same names, having checked each weight that both sides have.

    A weight that differs is an error. With `may_restore`, an untrained weight gets the source's values instead.
    """
    parameter_map = infer_map_by_name(optimizer, target)
    source_tensors = {parameter_key(name): tensor for name, tensor in source.tensors.items() if tensor.size}
    restored = {}
    for name, tensor in target.tensors.items():
        if not tensor.size or name in parameter_map.saved_weights:
            continue
        original = source_tensors.get(parameter_key(name))
        are_same = are_same_weight if tensor.is_floating else tensors.are_equal
        if not original or are_same(original, tensor):
            continue
        if may_restore and original.shape == tensor.shape:
            restored[name] = original
        elif tensor.is_floating:
            raise OtherWeightsError(optimizer, target, name, is_trained=False)
    return apply_map(parameter_map, optimizer)._replace(restored=restored)


def with_prefixes_of(
    target: Weights, optimizer: OptimizerState, source: Weights
) -> Iterator[tuple[OptimizerState, Weights]]:
    """Yield the source's optimizer and weights under each change of prefix that gives them the target's names.

    A wrapper that holds the model as `self.model` adds such a prefix.
    """
    keys = [parameter.key for parameter in optimizer.parameters]
    for old, new in _find_prefix_changes(keys, by_key(target)):
        parameters = (replace(p, name=new + str(p.name).removeprefix(old)) for p in optimizer.parameters)
        keyed = {parameter_key(name): tensor for name, tensor in source.tensors.items()}
        weights = {new + key.removeprefix(old): tensor for key, tensor in keyed.items() if key.startswith(old)}
        yield optimizer.with_parameters(parameters), replace(source, tensors=weights)


def _find_prefix_changes(keys: list[str], target: Mapping[str, Tensor]) -> Iterator[tuple[str, str]]:
    """Yield each pair of an old and a new prefix that turns all of `keys` into keys of the target's."""
    parts = keys[0].split(".")
    for depth in range(len(parts) - 1):
        old = "".join(f"{part}." for part in parts[:depth])
        if not all(key.startswith(old) for key in keys):
            return
        suffix = keys[0].removeprefix(old)
        for new in (key.removesuffix(suffix) for key in target if f".{key}".endswith(f".{suffix}")):
            if new != old and all(new + key.removeprefix(old) in target for key in keys):
                yield old, new
