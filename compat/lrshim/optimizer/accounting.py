"""Accounts for every tensor of a move, whatever the layouts are. Anything left over is an error that names it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from lrshim.errors import CheckpointError
from lrshim.formats import tensors
from lrshim.formats.tensors import Tensor
from lrshim.formats.weights import Weights
from lrshim.optimizer import matching
from lrshim.optimizer.matching import MatchedState
from lrshim.optimizer.names import parameter_key
from lrshim.optimizer.naming import Model
from lrshim.optimizer.state import OptimizerState
from lrshim.optimizer.value_index import ValueIndex

_EARLIER = "Convert an earlier checkpoint."


def require_all_state_read(adam: OptimizerState) -> None:
    if adam.unread:
        others = f" and {len(adam.unread) - 1} more" if len(adam.unread) > 1 else ""
        raise CheckpointError(
            f"{adam.label}: The optimizer's state has {adam.unread[0]:.200}{others}, which lrshim cannot give to any "
            "parameter and would lose."
        )


def require_distinct_names(adam: OptimizerState) -> None:
    for key, count in Counter(parameter.key for parameter in adam.parameters).items():
        if count > 1:
            raise CheckpointError(f"{adam.label}: The optimizer has {count} parameters named {key}.")


def require_state_for_each_weight(adam: OptimizerState, own: Weights, buffers: Collection[str]) -> None:
    """For a layout whose groups do not list their members, where missing state does not show a frozen parameter."""
    known = {parameter.key for parameter in adam.parameters} | set(map(parameter_key, buffers))
    if absent := [key for key in matching.distinct_weights(adam, own) if key not in known]:
        others = f" and {len(absent) - 1} more weights" if len(absent) > 1 else ""
        raise CheckpointError(
            f"{adam.label}: There is no optimizer state for {absent[0]}{others}, and this layout does not record "
            "which parameters are frozen. If the run froze them, give --names with a file that lists the trained "
            "parameters, one a line."
        )


def require_usable_values(adam: OptimizerState) -> None:
    """A NaN or an infinity in the state would reach the weights in the next optimizer step."""
    for parameter in adam.parameters:
        for slot, tensor in {**parameter.slots, "weight": parameter.master}.items():
            if not tensor or not tensor.size:
                continue
            low, high = _bounds(tensor)
            fault = _fault(low, high) or ("a negative value" if slot in adam.kind.second_moments and low < 0 else "")
            if fault:
                raise CheckpointError(f"{adam.label}: The {slot} of {parameter.name} has {fault}. {_EARLIER}")
            if slot in adam.kind.second_moments and high > 0 and not parameter.step:
                raise CheckpointError(
                    f"{adam.label}: {parameter.name} has moments and a step count of 0, so the next update's bias "
                    "correction would be wrong."
                )


def require_finite_weight(weights: Weights, name: str) -> None:
    """A NaN equals nothing, so without this it would pass for a weight of another update."""
    if (tensor := matching.by_key(weights).get(parameter_key(name))) and (fault := _fault(*_bounds(tensor))):
        raise CheckpointError(f"{weights.label}: The weight {name} has {fault}. {_EARLIER}")


def have_equal_totals(one: OptimizerState, other: OptimizerState) -> bool:
    """Whether two optimizers have the same moments, as far as sums show. Those need no names and no order."""

    def total(optimizer: OptimizerState, slot: str) -> float:
        held = (parameter.slots[slot] for parameter in optimizer.parameters if slot in parameter.slots)
        blocks = (tensors.decoded(block, tensor.dtype) for tensor in held for block in tensor.blocks())
        return sum(float(abs(block).sum(dtype="<f8")) for block in blocks)

    slots = dict.fromkeys((*one.kind.slots, *other.kind.slots))
    return all(math.isclose(total(one, slot), total(other, slot), rel_tol=1e-6) for slot in slots)


def _bounds(tensor: Tensor) -> tuple[float, float]:
    """The least and the greatest value, which are NaN if any value is."""
    import numpy as np

    blocks = (tensors.decoded(block, tensor.dtype) for block in tensor.blocks())
    extremes = np.array([(block.min(), block.max()) for block in blocks])
    return float(extremes.min()), float(extremes.max())


def _fault(low: float, high: float) -> str:
    if math.isnan(low):
        return "a NaN"
    return "an infinite value" if math.inf in (-low, high) else ""


def with_tied_copies(matched: MatchedState, own: Weights, target: Weights, model: Model | None) -> MatchedState:
    """Give a master to each other name of its weight too, since a stale copy that is loaded second would undo it.

    Equal values do not show a tie. Shared storage does, and so does the model, or a name that the source did not save.
    """
    trained = matching.weights_names(matched.optimizer, target)
    masters = {trained[p.key]: p.master_weights for p in matched.optimizer.parameters}
    trained_names = set(trained.values())
    others = {n: t for n, t in target.tensors.items() if n not in trained_names and t.size and t.is_floating}
    own_ties = Model.of(own).ties
    families = _families([own_ties, Model.of(target).ties, model.ties if model else {}])
    saved, values = matching.by_key(own), ValueIndex({name: target.tensors[name] for name in matched.rounded})
    by_family = {families[parameter_key(name)]: name for name in masters if parameter_key(name) in families}
    rounded = dict(matched.rounded)
    for name, tensor in others.items():
        twin = by_family.get(families.get(parameter_key(name), ""))
        if twin and not matching.are_one_weight(masters[twin], tensor):
            raise matching.OtherWeightsError(matched.optimizer, target, name)
        is_known_apart = model or (own.is_ordered and parameter_key(name) in saved) or len(tensor.shape) < 2
        if not (twin or is_known_apart):
            alike = (other for other in sorted(values.roundings_of(tensor)) if masters[other].shape == tensor.shape)
            twin = next((other for other in alike if matching.are_one_weight(masters[other], tensor)), None)
            if twin and parameter_key(name) in saved:
                raise CheckpointError(
                    f"{target.label}: {name} has the values of {twin}, and nothing shows whether the two are tied or "
                    "one is frozen. Put the model's config.json beside the weights, or give them in float32."
                )
        if twin in matched.rounded:
            rounded[name] = matched.rounded[twin]
    return matched._replace(rounded=rounded)


def _families(several: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """For each name of a tied weight, one name that stands for them all."""
    heads: dict[str, str] = {}
    for alias, name in (pair for ties in several for pair in ties.items()):
        old, new = (heads.setdefault(key, key) for key in (parameter_key(alias), parameter_key(name)))
        heads = {key: new if head == old else head for key, head in heads.items()}
    return heads


def require_each_trainable(adam: OptimizerState, own: Weights, target: Weights, model: Model) -> None:
    """Each parameter that the target's model trains has state, or is a weight that the source saved and froze."""
    trained = {parameter_key(model.ties.get(str(p.name), p.key)) for p in adam.parameters}
    frozen = matching.by_key(own).keys() - set(map(parameter_key, Model.of(own).ties))
    for key in map(parameter_key, model.shapes):
        if key not in trained and key not in frozen:
            raise CheckpointError(
                f"{target.label}: The model has the parameter {key}, which the source neither trains nor has frozen. "
                "Give the source's own model, with the same weights tied."
            )
