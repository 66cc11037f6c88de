"""Proves that the target's weights are the source's, and gives each of the target's parameters its state."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from lrshim.errors import CheckpointError
from lrshim.formats import weights
from lrshim.formats.tensors import Tensor
from lrshim.formats.weights import Weights
from lrshim.optimizer import accounting, matching
from lrshim.optimizer.matching import MatchedState, OtherWeightsError
from lrshim.optimizer.names import parameter_key
from lrshim.optimizer.naming import Model
from lrshim.optimizer.state import OptimizerState
from lrshim.run.receiver import Receiver
from lrshim.run.store import Store, model_at


def require_one_set(held: Weights) -> None:
    """Where nothing proves which of a folder's sets of weights is the run's, they must all be the same."""
    for rival in weights.rivals(held):
        if name := matching.first_difference(held, rival):
            raise CheckpointError(
                f"{held.label} and {rival.label} have different values for {name}, so one of them is of another "
                "update. Give a folder that has only the run's own; links to its files will do."
            )


def source_weights(adam: OptimizerState, store: Store) -> Weights:
    own = store.weights
    require_one_set(own)
    if matching.are_all_named_in(own, (parameter for parameter in adam.parameters if not parameter.master)):
        return own
    return as_parameters(own, model_at(store.checkpoint.root))


def as_parameters(held: Weights, model: Model | None) -> Weights:
    """Under the names of the model's parameters, for a file that has other keys."""
    return model.load() if model and model.load and not model.is_in(held) else held


def matched(adam: OptimizerState, own: Weights, receiver: Receiver) -> tuple[Receiver, MatchedState]:
    """The receiver has the first of its folder's sets of weights that is the source's."""
    refusals = []
    for held in _sets(receiver.weights):
        try:
            proved, found = _matched(adam, own, held, model_at(receiver.checkpoint.root, build=False), receiver)
        except CheckpointError as error:
            refusals.append(error)
            continue
        return replace(receiver, weights=proved), found
    if isinstance(refusals[0], OtherWeightsError):
        for side in (own, receiver.weights):
            accounting.require_finite_weight(side, refusals[0].name)
    raise refusals[0]


def _sets(first: Weights) -> Iterator[Weights]:
    yield first
    with suppress(CheckpointError):  # the first set's refusal says more than a damaged second one
        yield from weights.rivals(first)


def _matched(
    adam: OptimizerState, own: Weights, target: Weights, model: Model | None, receiver: Receiver
) -> tuple[Weights, MatchedState]:
    """By the parameters' names if those fit, and otherwise by the weights' values."""
    root, keys = receiver.checkpoint.root, set(map(parameter_key, target.tensors))
    # A script may hand its optimizer the frozen base too, which an adapter's file does not have.
    if all(parameter.key in keys for parameter in adam.parameters if parameter.has_state):
        adam = adam.filter_parameters(lambda parameter: parameter.key in keys)
    if not matching.are_all_named_in(target, adam.parameters) and not any(matching.with_prefixes_of(target, adam, own)):
        target = as_parameters(target, model_at(root))
    sides = [(adam, own), *matching.with_prefixes_of(target, adam, own)]
    refusal, proved, may_restore = None, [], bool(receiver.store and target.places)
    for renamed, saved in sides:
        if matching.has_the_same_parameters(renamed, target):
            try:
                proved.append((matching.by_name(renamed, saved, target, may_restore), saved))
            except OtherWeightsError as error:
                refusal = refusal or error  # unless a converter has only reordered some rows
            if proved and renamed is adam:
                break
    if len(proved) == 1:
        return target, _accounted(*proved[0], target, model, receiver)
    if refusal and not refusal.is_trained:
        raise refusal
    from lrshim.optimizer import mapping

    described = model_at(root)
    try:
        is_of_the_file = described and described.is_in(target)
        return target, mapping.by_values(
            adam, own, target, described if described and is_of_the_file else Model.of(target)
        )
    except CheckpointError as error:
        raise refusal or error from None


def _accounted(
    found: MatchedState, own: Weights, target: Weights, model: Model | None, receiver: Receiver
) -> MatchedState:
    trained = set(matching.weights_names(found.optimizer, target).values())
    # Building a model takes seconds, and only a weight with no state can be tied to another.
    has_others = any(t.is_floating and t.size for name, t in target.tensors.items() if name not in trained)
    if model is None and has_others and found.rounded:
        model = model_at(receiver.checkpoint.root)
    if model and not model.is_in(target):
        model = None
    if model and not receiver.store:
        accounting.require_each_trainable(found.optimizer, own, target, model)
    return accounting.with_tied_copies(found, own, target, model)


def are_the_same(own: Mapping[str, Tensor], theirs: Mapping[str, Tensor], by_names_alone: bool) -> bool:
    """A first look at whether two sets of weights are of one step of one run. A move then proves every value."""
    common = [key for key in own if key in theirs and own[key].shape == theirs[key].shape]
    differing = [key for key in common if not matching.begin_alike(own[key], theirs[key])]
    if len(common) == min(len(own), len(theirs)) and (by_names_alone or not differing):
        return True
    matrices = [key for key in common if len(own[key].shape) > 1]
    if 2 * len(set(matrices) & set(differing)) > len(matrices):
        return False
    from lrshim.optimizer import mapping

    smaller, larger = sorted((own, theirs), key=lambda held: sum(tensor.size for tensor in held.values()))
    return mapping.has_every_matrix(larger, smaller)


def values_of(store: Store) -> dict[str, Tensor]:
    """Its weights. A layout that shards them has only the masters."""
    if any(tensor.is_floating and not tensor.size for tensor in store.weights.tensors.values()):
        return {parameter_key(p.name): p.master for p in store.adam.parameters if p.name and p.master and p.master.size}
    return matching.by_key(store.weights)
