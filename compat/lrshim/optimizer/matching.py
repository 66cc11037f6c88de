"""Whether a target's weights are those of the source's optimizer step, going by the parameters' names."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from lrshim.errors import CheckpointError
from lrshim.formats import tensors
from lrshim.formats.tensors import Tensor, Values
from lrshim.formats.weights import Weights
from lrshim.optimizer.names import parameter_key
from lrshim.optimizer.state import OptimizerState, ParameterState
from lrshim.optimizer.value_index import ValueIndex, cut_to_bfloat16
from lrshim.schedule.values import FrozenMap

_HEAD = 64
_NARROW = ("bfloat16", "float16")


class OtherWeightsError(CheckpointError):
    """A weight of the target's does not have the source's values."""

    def __init__(self, adam: OptimizerState, target: Weights, name: str, is_trained: bool = True) -> None:
        super().__init__(
            f"{target.label}: Its {name} is not the source's. The weights are from another update, or a converter has "
            f"scaled or folded them. Give --into the converted weights of the checkpoint that has {adam.label}."
        )
        self.name, self.is_trained = name, is_trained


class MatchedState(NamedTuple):
    #: Each parameter has its weight's shape, and a master.
    optimizer: OptimizerState
    #: The target's weights that are only a rounding of their master, with that master.
    rounded: dict[str, Tensor]
    #: For each weight that has rows of padding on one side only, a sentence that says so.
    padding: tuple[str, ...] = ()
    #: The source's values of buffers that the target's one step has changed, such as a running mean.
    restored: Mapping[str, Tensor] = FrozenMap()


def precision_of(master: Tensor, weight: Tensor) -> str | None:
    """The type to which a master has to be rounded to give a weight; None if there is none."""
    if master.size != weight.size:
        return None
    if master.origin and (master.origin, master.dtype) == (weight.origin, weight.dtype):
        return master.dtype
    narrower = weight.dtype if weight.width < master.width or weight.dtype in _NARROW else master.dtype
    for dtype in dict.fromkeys((narrower, *_NARROW)):
        if all(_are_alike(a, b, dtype) for a, b in zip(_floats(master), _floats(weight), strict=True)):
            return dtype
    return None


def are_one_weight(one: Tensor, other: Tensor) -> bool:
    """Whether either is the other, or a rounding of it."""
    return bool(precision_of(one, other) or precision_of(other, one))


def begin_alike(one: Tensor, other: Tensor) -> bool:
    head = (min(_HEAD, one.size, other.size),)
    return are_one_weight(one.part(0, head), other.part(0, head))


def _floats(tensor: Tensor) -> Iterator[Values]:
    return (tensors.decoded(block, tensor.dtype) for block in tensor.blocks())


def _are_alike(master: Values, weight: Values, dtype: str) -> bool:
    same = tensors.decoded(tensors.encoded(master, dtype), dtype) == weight
    if dtype == "bfloat16" and not same.all():
        same |= cut_to_bfloat16(master) == weight
    return bool(same.all())


def by_key(weights: Weights) -> dict[str, Tensor]:
    """The floating-point weights that have values."""
    return {
        parameter_key(name): tensor for name, tensor in weights.tensors.items() if tensor.size and tensor.is_floating
    }


def first_difference(one: Weights, other: Weights) -> str | None:
    """The first weight that both have, with other values."""
    ours, theirs = by_key(one), by_key(other)
    return next((key for key in ours if key in theirs and not are_one_weight(ours[key], theirs[key])), None)


def with_masters(adam: OptimizerState, own: Weights) -> OptimizerState:
    """Where the optimizer keeps no copy of its own, the weights beside it are the masters."""
    names = weights_names(adam, own)

    def completed(parameter: ParameterState) -> ParameterState:
        weight = own.tensors.get(names.get(parameter.key, ""))
        master = parameter.master or weight
        if not master:
            raise CheckpointError(
                f"{own.label}: It has no weight named {parameter.name}, so nothing shows that the target's weights "
                "are of the same update. Give the folder that has the model's file beside the optimizer's."
            )
        shape = (weight or master).shape
        slots = {**parameter.slots, "master weight": master}
        for slot, tensor in slots.items():
            if tensor.size != (weight or master).size or not (parameter.is_flat or tensor.shape == shape):
                raise CheckpointError(
                    f"{adam.label}: The {slot} of {parameter.name} has the shape {tensor.shape}, and the weight has "
                    f"{shape}. Give the optimizer's state and the weights of one run."
                )
        return replace(parameter, master=master).reshape(shape)

    return adam.with_parameters(map(completed, adam.parameters))


def weights_names(adam: OptimizerState, weights: Weights) -> dict[str, str]:
    """Each parameter's weight. Of two that are tied, a file may have kept the other."""
    names = {parameter_key(name): name for name, tensor in weights.tensors.items() if tensor.size}
    keys = {parameter.key for parameter in adam.parameters}
    spare = [name for key, name in names.items() if key not in keys]
    absent = [p for p in adam.parameters if p.key not in names]
    if len(absent) == 1 and (held := absent[0].master or absent[0].first_slot) and len(held.shape) > 1:
        alike = [name for name in spare if weights.tensors[name].shape == held.shape]
        names |= {absent[0].key: alike[0]} if len(alike) == 1 else {}
    return {key: name for key, name in names.items() if key in keys}


def has_the_same_parameters(adam: OptimizerState, target: Weights) -> bool:
    names = weights_names(adam, target)
    return all(p.key in names and target.tensors[names[p.key]].shape == p.master_weights.shape for p in adam.parameters)


def distinct_weights(adam: OptimizerState, weights: Weights) -> dict[str, Tensor]:
    """By the keys of the parameters and of whatever is frozen, without second copies of a trained matrix.

    That decides no tie: a target that has both copies as parameters is refused.
    """
    names = weights_names(adam, weights)
    held = {key: weights.tensors[name] for key, name in names.items()}
    trained, values = set(names.values()), ValueIndex(dict(held))
    origins = {tensor.origin for tensor in held.values() if tensor.origin}
    for name, tensor in weights.tensors.items():
        if name in trained or not (tensor.size and tensor.is_floating) or tensor.origin in origins:
            continue
        alike = (held[key] for key in values.roundings_of(tensor)) if len(tensor.shape) > 1 else ()
        if not any(other.shape == tensor.shape and are_one_weight(other, tensor) for other in alike):
            held[parameter_key(name)] = tensor
    return held


def are_all_named_in(weights: Weights, parameters: Iterable[ParameterState]) -> bool:
    return {parameter.key for parameter in parameters} <= set(map(parameter_key, weights.tensors))


def by_name(adam: OptimizerState, own: Weights, target: Weights, may_restore: bool) -> MatchedState:
    """Proves each of the target's weights that the source has, trained or frozen.

    With `may_restore`, one that is not trained and differs gets the source's values.
    """
    names = weights_names(adam, target)
    rounded: dict[str, Tensor] = {}
    for parameter in adam.parameters:
        name, master = names[parameter.key], parameter.master_weights
        precision = precision_of(master, target.tensors[name])
        if precision is None:
            raise OtherWeightsError(adam, target, name)
        if precision != master.dtype:
            rounded[name] = master
    trained, saved = (
        set(names.values()),
        {parameter_key(name): tensor for name, tensor in own.tensors.items() if tensor.size},
    )
    restored = {}
    for name, tensor in target.tensors.items():
        frozen = saved.get(parameter_key(name)) if tensor.size and name not in trained else None
        if not frozen or (are_one_weight if tensor.is_floating else tensors.are_equal)(frozen, tensor):
            continue
        if may_restore and frozen.shape == tensor.shape:
            restored[name] = frozen
        elif tensor.is_floating:
            raise OtherWeightsError(adam, target, name, is_trained=False)
    return MatchedState(adam, rounded, restored=restored)


def with_prefixes_of(target: Weights, adam: OptimizerState, own: Weights) -> Iterator[tuple[OptimizerState, Weights]]:
    """The source under each prefix that gives its parameters the target's names, as a wrapper's `self.model` does."""
    keys = [parameter.key for parameter in adam.parameters]
    theirs = by_key(target)
    parts = keys[0].split(".")
    for depth in range(len(parts) - 1):
        old = "".join(f"{part}." for part in parts[:depth])
        if not all(key.startswith(old) for key in keys):
            return
        rest = keys[0].removeprefix(old)
        for new in (key.removesuffix(rest) for key in theirs if f".{key}".endswith(f".{rest}")):
            if new != old and all(new + key.removeprefix(old) in theirs for key in keys):
                renamed = (replace(p, name=new + str(p.name).removeprefix(old)) for p in adam.parameters)
                inner = {
                    parameter_key(name): t for name, t in own.tensors.items() if parameter_key(name).startswith(old)
                }
                moved = {new + key.removeprefix(old): tensor for key, tensor in inner.items()}
                yield adam.with_parameters(renamed), replace(own, tensors=moved)
