"""Settles which parameter each moment belongs to, where a layout has only indexes.

The order is known if the user lists it, if the master weights match the weights by value, if no other order fits the
shapes, or if the groups are known to follow the model's order. Otherwise only the user's script knows it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from lrshim.errors import CheckpointError
from lrshim.formats.tensors import Shape
from lrshim.formats.weights import Weights
from lrshim.optimizer import model_order
from lrshim.optimizer.model_order import Solution
from lrshim.optimizer.name_list import NameList
from lrshim.optimizer.names import parameter_key
from lrshim.optimizer.naming import Model
from lrshim.optimizer.state import OptimizerState, ParameterState
from lrshim.optimizer.value_index import ValueIndex


class UnknownOrderError(CheckpointError):
    """Only the script that built an optimizer knows the order of its parameters."""

    def __init__(self, message: str, needs_a_list: bool = False, lacks_a_model: bool = False) -> None:
        super().__init__(message)
        #: Whether the model's order has been tried, and whether that failed because nothing gives the order.
        self.needs_a_list, self.lacks_a_model = needs_a_list, lacks_a_model


@dataclass(frozen=True)
class Evidence:
    """What is known of one optimizer's order."""

    #: The weights that were saved with the optimizer.
    weights: Weights
    #: Gives each description of the model, the best first. Building one can take seconds.
    models: Callable[[], Iterable[Model]]
    #: Whether the framework built the optimizer, in the model's order.
    is_built_by_the_framework: bool = False
    #: The user's word that each group lists its parameters in the model's order.
    has_model_order: bool = False
    #: A source's frozen members can be dropped. A target's keep their indexes.
    is_the_source: bool = True


def is_named(adam: OptimizerState) -> bool:
    return all(parameter.name for parameter in adam.parameters)


def by_list(adam: OptimizerState, listed: NameList, evidence: Evidence) -> OptimizerState:
    """A source's list that leaves out every member with no moments says that those are frozen."""
    with_moments = adam.filter_parameters(lambda parameter: parameter.has_state)
    if evidence.is_the_source and len(listed.lines) == len(list(with_moments.parameters)):
        adam = with_moments
    shapes: dict[str, Shape | None] = {
        parameter_key(n): t.shape if t.size else None for n, t in evidence.weights.tensors.items()
    }
    # A file may lack a tied weight's name or an adapter's base, or have other keys than the model's parameters.
    models = iter(evidence.models())
    while not shapes.keys() >= set(map(parameter_key, listed.lines)) and (model := next(models, None)):
        shapes = {
            **{parameter_key(name): shape for name, shape in (model.with_frozen or model.shapes).items()},
            **shapes,
        }
    named = listed.applied_to(adam, shapes)
    values = ValueIndex(evidence.weights.tensors)
    for parameter in named.parameters:
        alike = set(map(parameter_key, values.roundings_of(parameter.master))) if parameter.master else set()
        if alike and parameter.key not in alike:
            raise listed.problem(str(parameter.name), f"The master weights in this place are those of {min(alike)}")
    return named


def by_evidence(adam: OptimizerState, evidence: Evidence) -> OptimizerState:
    """Raises UnknownOrderError unless exactly one order fits."""
    if is_named(adam):
        return adam
    adam = _without_an_order(adam, evidence.weights)
    if is_named(adam):
        return adam
    lead = f"{adam.label}: The optimizer's state has indexes in place of names"
    if not (evidence.is_built_by_the_framework or evidence.has_model_order):
        raise UnknownOrderError(f"{lead}, and only the script that built the optimizer knows their order.")
    cause, lacks_a_model = "nothing gives the order of the model's parameters", True
    for model in evidence.models():
        found, candidate = _in_model_order(adam, model, evidence)
        if len(found) == 1:
            return model_order.with_names(candidate, found[0])
        if found:
            raise UnknownOrderError(f"{lead}, and {_doubt(found)}.", needs_a_list=True)
        cause, lacks_a_model = "their shapes do not follow the order of the model's parameters", False
    raise UnknownOrderError(f"{lead}, and {cause}.", needs_a_list=True, lacks_a_model=lacks_a_model)


def _in_model_order(adam: OptimizerState, model: Model, evidence: Evidence) -> tuple[list[Solution], OptimizerState]:
    """The solutions, and the optimizer that they are for, which may have lost its frozen members."""
    # The framework's rule for the groups differs between releases, so a misfit goes on to the model's order alone.
    has_a_rule = evidence.is_built_by_the_framework and model.groups
    if has_a_rule and (found := model_order.solutions(adam, model.shapes, model.groups)):
        return found, adam
    found = model_order.solutions(adam, model.shapes)
    if found or not model.with_frozen:
        return found, adam
    found = model_order.solutions(adam, model.with_frozen)
    trained = adam.filter_parameters(lambda parameter: parameter.has_state)
    if len(found) > 1 and evidence.is_the_source and len(list(trained.parameters)) == len(model.shapes):
        # The members with no moments are the frozen base, whose order does not matter.
        return model_order.solutions(trained, model.shapes), trained
    return found, adam


def _doubt(found: Sequence[Solution]) -> str:
    pairs = (pair for groups in zip(*found[:2], strict=True) for pair in zip(*groups, strict=True))
    one, other = next((pair for pair in pairs if pair[0] != pair[1]), ("a parameter", "another"))
    return f"the model's order leaves it open whether one is that of {one} or of {other}, as when some are frozen"


def _without_an_order(adam: OptimizerState, weights: Weights) -> OptimizerState:
    """Name each parameter that fits only one weight, by its master's values or by its shape."""
    shapes = Model.of(weights).shapes
    if None in shapes.values():
        return adam
    parameters = list(adam.parameters)
    names = [parameter.name for parameter in parameters]
    open_sets: dict[frozenset[str], list[int]] = {}
    for index, candidates in enumerate(_candidates(parameters, weights, shapes)):
        if not names[index]:
            open_sets.setdefault(candidates, []).append(index)
    taken = set(filter(None, names))
    # A name that one parameter takes can leave a single name for another, which has a larger set.
    for candidates in sorted(open_sets, key=len):
        if len(open_sets[candidates]) == 1 and len(free := candidates - taken) == 1:
            (names[open_sets[candidates][0]],) = free
            taken |= free
    return adam.with_parameters(replace(p, name=name) for p, name in zip(parameters, names, strict=True))


def _candidates(
    parameters: Iterable[ParameterState], weights: Weights, shapes: model_order.Shapes
) -> Iterator[frozenset[str]]:
    """For each parameter, the weights that it may belong to."""
    grouped: dict[object, list[str]] = {}
    for name, shape in shapes.items():
        for likeness in (shape, math.prod(shape or ()), None):
            grouped.setdefault(likeness, []).append(name)
    alike = {likeness: frozenset(names) for likeness, names in grouped.items()}
    by_key = {parameter_key(name): name for name in shapes}
    values = ValueIndex(
        {by_key[parameter_key(n)]: tensor for n, tensor in weights.tensors.items() if parameter_key(n) in by_key}
    )
    for parameter in parameters:
        first = parameter.first_slot
        fitting = alike.get(first and (first.size if parameter.is_flat else first.shape), frozenset())
        yield fitting & values.roundings_of(parameter.master) if parameter.master else fitting
