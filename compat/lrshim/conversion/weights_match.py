"""Proves that the target's weights are the source's, and gives each of the target's parameters its state."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress

from lrshim.checkpoint import weight_files
from lrshim.checkpoint.models import model_in
from lrshim.checkpoint.reader import CheckpointReader
from lrshim.checkpoint.writer import CheckpointWriter
from lrshim.errors import CheckpointError
from lrshim.formats.tensors import Tensor
from lrshim.formats.weights import Weights
from lrshim.optimizer import accounting, matching, value_checks
from lrshim.optimizer.matching import MatchedState, OtherWeightsError
from lrshim.optimizer.names import parameter_key
from lrshim.optimizer.naming import Model
from lrshim.optimizer.state import OptimizerState
from lrshim.run.run import Run


def require_one_set(held: Weights) -> None:
    """Where nothing proves which of a folder's sets of weights is the run's, they must all be the same."""
    for rival in weight_files.other_sets(held):
        if name := matching.first_difference(held, rival):
            raise CheckpointError(
                f"{held.label} and {rival.label} have different values for {name}, so one of them is of another step.",
                "Give a folder that has only the run's own; links to its files will do.",
            )


def source_weights(optimizer: OptimizerState, source: CheckpointReader) -> Weights:
    assert source.optimizer_files
    own = source.optimizer_files.weights
    require_one_set(own)
    if matching.are_all_named_in(own, (parameter for parameter in optimizer.parameters if not parameter.master)):
        return own
    return as_parameters(own, model_in(source.root))


def as_parameters(weights: Weights, model: Model | None) -> Weights:
    """Return the weights under the names of the model's parameters, if their file has other keys."""
    return model.load() if model and model.load and not model.is_in(weights) else weights


def match(run: Run, target: Weights, writer: CheckpointWriter, is_the_source: bool) -> tuple[Weights, MatchedState]:
    """Return the first set of weights in the template that is the run's, and the optimizer's state under its names."""
    keeps_masters = is_the_source and writer.replaced and writer.replaced.keeps_master_weights
    if keeps_masters and matching.has_the_same_parameters(run.optimizer, target):
        # A comparison here would read a third of the checkpoint on one core, before any rank could start to write.
        return target, MatchedState(value_checks.with_compared_masters(run.optimizer, target), {})
    refusals = []
    for candidate in _sets(target):
        try:
            return _match_one_set(run.optimizer, run.weights, candidate, writer)
        except CheckpointError as error:
            refusals.append(error)
    if isinstance(refusals[0], OtherWeightsError):
        for side in (run.weights, target):
            value_checks.require_finite_weight(side, refusals[0].name)
    raise refusals[0]


def _sets(first: Weights) -> Iterator[Weights]:
    yield first
    with suppress(CheckpointError):  # the first set's refusal says more than a damaged second set does
        yield from weight_files.other_sets(first)


def _match_one_set(
    optimizer: OptimizerState, own: Weights, target: Weights, writer: CheckpointWriter
) -> tuple[Weights, MatchedState]:
    """Match by the parameters' names if those fit, and otherwise by the weights' values."""
    keys = set(map(parameter_key, target.tensors))
    # A script may hand its optimizer the frozen base too, which an adapter's file does not have.
    if all(parameter.key in keys for parameter in optimizer.parameters if parameter.has_state):
        optimizer = optimizer.filter_parameters(lambda parameter: parameter.key in keys)
    is_named = matching.are_all_named_in(target, optimizer.parameters)
    if not is_named and not any(matching.with_prefixes_of(target, optimizer, own)):
        target = as_parameters(target, model_in(writer.root))
    proved, refusal = _match_by_name(optimizer, own, target, may_restore=bool(writer.replaced and target.places))
    if len(proved) == 1:
        return target, _account_for_the_rest(*proved[0], target, writer)
    if refusal and not refusal.is_trained:
        raise refusal
    from lrshim.optimizer import mapping

    described = model_in(writer.root)
    model = described if described and described.is_in(target) else Model.of(target)
    try:
        return target, mapping.by_values(optimizer, own, target, model)
    except CheckpointError as error:
        raise refusal or error from None


def _match_by_name(
    optimizer: OptimizerState, own: Weights, target: Weights, may_restore: bool
) -> tuple[list[tuple[MatchedState, Weights]], OtherWeightsError | None]:
    """Return each way to match the names, as they are or with another prefix, and the first weight that differs."""
    refusal, proved = None, []
    for renamed, saved in [(optimizer, own), *matching.with_prefixes_of(target, optimizer, own)]:
        if not matching.has_the_same_parameters(renamed, target):
            continue
        try:
            proved.append((matching.by_name(renamed, saved, target, may_restore), saved))
        except OtherWeightsError as error:
            refusal = refusal or error  # the values may still match, if a converter has only reordered some rows
        if proved and renamed is optimizer:
            break
    return proved, refusal


def _account_for_the_rest(found: MatchedState, own: Weights, target: Weights, writer: CheckpointWriter) -> MatchedState:
    """Each weight that has no optimizer state must be frozen, or be tied to a weight that has."""
    model, trained = model_in(writer.root, build=False), set(matching.weights_names(found.optimizer, target).values())
    # Building a model takes seconds, and only a weight with no state can be tied to another.
    has_others = any(t.is_floating and t.size for name, t in target.tensors.items() if name not in trained)
    if model is None and has_others and found.rounded:
        model = model_in(writer.root)
    if model and not model.is_in(target):
        model = None
    if model and not writer.replaced:
        accounting.require_each_trainable(found.optimizer, own, target, model)
    return accounting.with_tied_copies(found, own, target, model)


def are_the_same(own: Mapping[str, Tensor], theirs: Mapping[str, Tensor], by_names_alone: bool) -> bool:
    """Take a first look at whether two sets of weights are of one step of one run. A move then proves every value."""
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


def values_of(checkpoint: CheckpointReader) -> dict[str, Tensor]:
    """Return the weights of a checkpoint with an optimizer. A layout that shards them has only the master weights."""
    assert checkpoint.optimizer_files
    weights = checkpoint.optimizer_files.weights
    if any(tensor.is_floating and not tensor.size for tensor in weights.tensors.values()):
        return {p.key: p.master for p in checkpoint.optimizer.parameters if p.name and p.master and p.master.size}
    return matching.by_key(weights)
