"""Whether a target's weights are those of the source's update."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from lrshim.errors import CheckpointError
from lrshim.formats import tensors
from lrshim.formats.tensors import Tensor, Values
from lrshim.formats.weights import Weights
from lrshim.optimizer.adam import Adam, Parameter, key_of

_HEAD = 64
_NARROW = ("bfloat16", "float16")


class Matched(NamedTuple):
    #: Each parameter has its weight's shape, and a master.
    adam: Adam
    #: The target's weights that are only a rounding of their master, with that master.
    rounded: dict[str, Tensor]
    notes: tuple[str, ...] = ()
    #: Whether one side has rows of padding that the other lacks.
    is_padded: bool = False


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


def begin_alike(master: Tensor, weight: Tensor) -> bool:
    head = (min(_HEAD, master.size, weight.size),)
    return precision_of(master.part(0, head), weight.part(0, head)) is not None


def _floats(tensor: Tensor) -> Iterator[Values]:
    return (tensors.decoded(block, tensor.dtype) for block in tensor.blocks())


def _are_alike(master: Values, weight: Values, dtype: str) -> bool:
    same = tensors.decoded(tensors.encoded(master, dtype), dtype) == weight
    if dtype == "bfloat16" and not same.all():  # some kernels cut the low bits off, where torch rounds
        same |= (master.astype("<f4").view("<u4") & 0xFFFF0000).view("<f4") == weight
    return bool(same.all())


def with_masters(adam: Adam, own: Weights) -> Adam:
    """Where the optimizer keeps no copy of its own, the weights beside it are the masters."""
    names = _weights_names(adam, own)

    def completed(parameter: Parameter) -> Parameter:
        weight = own.tensors.get(names.get(parameter.key, ""))
        master = parameter.master or weight
        if not master or (parameter.first and parameter.first.size != master.size):
            raise CheckpointError(
                f"{own.label}: It has no weights that fit the moments of {parameter.name}, so nothing shows that the "
                "target's are of the same update. Give the folder that has the model's file beside the optimizer's."
            )
        shape = weight.shape if weight and weight.size == master.size else master.shape
        return replace(parameter, master=master).shaped(shape)

    return adam.with_each(map(completed, adam.parameters))


def _weights_names(adam: Adam, weights: Weights) -> dict[str, str]:
    """Each parameter's weight. Of two that are tied, a file may have kept the other."""
    names = {key_of(name): name for name, tensor in weights.tensors.items() if tensor.size}
    keys = {parameter.key for parameter in adam.parameters}
    spare = [name for key, name in names.items() if key not in keys]
    absent = [p for p in adam.parameters if p.key not in names]
    if len(absent) == 1 and (held := absent[0].master or absent[0].first):
        alike = [name for name in spare if weights.tensors[name].shape == held.shape]
        names |= {absent[0].key: alike[0]} if len(alike) == 1 else {}
    return {key: name for key, name in names.items() if key in keys}


def has_the_same_parameters(adam: Adam, target: Weights) -> bool:
    names = _weights_names(adam, target)
    return all(p.key in names and target.tensors[names[p.key]].shape == p.whole[2].shape for p in adam.parameters)


def distinct_weights(adam: Adam, weights: Weights) -> dict[str, Tensor]:
    """By the keys of the parameters and of whatever is frozen. A tied weight's second copy is left out."""
    names = _weights_names(adam, weights)
    held = {key: weights.tensors[name] for key, name in names.items()}
    trained, shapes = set(names.values()), {tensor.shape for tensor in held.values()}
    for name, tensor in weights.tensors.items():
        if name not in trained and tensor.size and tensor.is_floating:
            alike = (other for other in held.values() if other.shape == tensor.shape) if tensor.shape in shapes else ()
            if len(tensor.shape) < 2 or not any(
                begin_alike(other, tensor) and precision_of(other, tensor) for other in alike
            ):
                held[key_of(name)] = tensor
    return held


def are_all_named_in(weights: Weights, parameters: Iterable[Parameter]) -> bool:
    return {parameter.key for parameter in parameters} <= set(map(key_of, weights.tensors))


def require_the_same_frozen(adam: Adam, own: Weights, target: Weights) -> None:
    trained = {key_of(name) for side in (own, target) for name in _weights_names(adam, side).values()}
    untrained = {key_of(name): tensor for name, tensor in own.tensors.items() if tensor.size and tensor.is_floating}
    for name, tensor in target.tensors.items():
        frozen = None if key_of(name) in trained or not tensor.size else untrained.get(key_of(name))
        if frozen and not (precision_of(frozen, tensor) or precision_of(tensor, frozen)):
            raise other_weights(adam, target, name)


def by_name(adam: Adam, target: Weights) -> Matched:
    names = _weights_names(adam, target)
    rounded: dict[str, Tensor] = {}
    for parameter in adam.parameters:
        name, master = names[parameter.key], parameter.whole[2]
        precision = precision_of(master, target.tensors[name])
        if precision is None:
            raise other_weights(adam, target, name)
        rounded |= {name: master} if precision != master.dtype else {}
    trained = set(names.values())
    # A tied weight's other copy would undo the master, if it were loaded second.
    for master in list(rounded.values()):
        twins = (other for other, t in target.tensors.items() if other not in trained and t.shape == master.shape)
        rounded |= {other: master for other in twins if precision_of(master, target.tensors[other])}
    return Matched(adam, rounded)


def other_weights(adam: Adam, target: Weights, name: str) -> CheckpointError:
    return CheckpointError(
        f"{target.label}: Its {name} is not the source's. The weights are from another update, or a converter has "
        f"scaled or folded them. Give --into the converted weights of the checkpoint that has {adam.label}."
    )
