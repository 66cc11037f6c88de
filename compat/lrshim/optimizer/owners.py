"""Infers the names of an optimizer's parameters, where a layout has only their indexes.

The order is known if the user lists it, if the master weights match the weights by value, if no other order fits the
shapes, or if the groups are known to follow the model's order. Otherwise only the user's script knows the order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from lrshim.errors import CheckpointError
from lrshim.formats.tensors import Shape
from lrshim.formats.weights import Weights
from lrshim.optimizer.model_order import Shapes, Solution, apply_solution, find_solutions
from lrshim.optimizer.name_list import NameList
from lrshim.optimizer.names import parameter_key
from lrshim.optimizer.naming import Model
from lrshim.optimizer.state import OptimizerState, ParameterState
from lrshim.optimizer.value_index import ValueIndex


class UnknownOrderError(CheckpointError):
    """Only the script that built an optimizer knows the order of the optimizer's parameters."""

    def __init__(self, message: str, needs_a_list: bool = False, lacks_a_model: bool = False) -> None:
        super().__init__(message)
        #: True if the model's order has been tried and did not decide, so that only a list of names can.
        self.needs_a_list = needs_a_list
        #: True if that attempt failed because nothing gives the model's order.
        self.lacks_a_model = lacks_a_model


@dataclass(frozen=True)
class Evidence:
    """What is known about the order of one optimizer's parameters."""

    #: The weights that were saved with the optimizer.
    weights: Weights
    #: Returns each description of the model, the best first. Building a description can take seconds.
    models: Callable[[], Iterable[Model]]
    #: Whether the framework built the optimizer, in the model's order.
    is_built_by_the_framework: bool = False
    #: Whether the user has said that each group lists its parameters in the model's order.
    has_model_order: bool = False
    #: A source's frozen parameters can be dropped from its groups. A target's must keep their indexes.
    is_the_source: bool = True


def is_named(optimizer: OptimizerState) -> bool:
    """Return whether every parameter has a name."""
    return all(parameter.name for parameter in optimizer.parameters)


def by_list(optimizer: OptimizerState, name_list: NameList, evidence: Evidence) -> OptimizerState:
    """Return the optimizer with the names of a user's list, or raise if the shapes or the master weights disagree.

    A source's list may leave out all parameters that have no state. Those parameters are then frozen, and dropped.
    """
    trained = optimizer.filter_parameters(lambda parameter: parameter.has_state)
    if evidence.is_the_source and len(name_list.lines) == len(list(trained.parameters)):
        optimizer = trained
    named = name_list.name_parameters(optimizer, _collect_shapes(name_list, evidence))
    index = ValueIndex(evidence.weights.tensors)
    for parameter in named.parameters:
        if not parameter.master:
            continue
        equal_keys = set(map(parameter_key, index.find_roundings(parameter.master)))
        if equal_keys and parameter.key not in equal_keys:
            cause = f"The master weights in this place are those of {min(equal_keys)}"
            raise name_list.error_at(str(parameter.name), cause)
    return named


def _collect_shapes(name_list: NameList, evidence: Evidence) -> Shapes:
    """Return the shapes of the saved weights by key, and those of as many models as it takes to cover the list.

    A file may lack a tied weight's name or an adapter's base model, or have other keys than the model's parameters.
    """
    shapes: dict[str, Shape | None] = {
        parameter_key(name): tensor.shape if tensor.size else None for name, tensor in evidence.weights.tensors.items()
    }
    listed_keys, models = set(map(parameter_key, name_list.lines)), iter(evidence.models())
    while not listed_keys <= shapes.keys() and (model := next(models, None)):
        shapes = {parameter_key(name): shape for name, shape in model.all_shapes.items()} | shapes
    return shapes


def by_evidence(optimizer: OptimizerState, evidence: Evidence) -> OptimizerState:
    """Return the optimizer with a name for every parameter. Raise UnknownOrderError unless exactly one order fits."""
    if is_named(optimizer):
        return optimizer
    optimizer = _name_unique_fits(optimizer, evidence.weights)
    if is_named(optimizer):
        return optimizer
    problem = f"{optimizer.label}: The optimizer's state has indexes in place of names"
    if not (evidence.is_built_by_the_framework or evidence.has_model_order):
        raise UnknownOrderError(f"{problem}, and only the script that built the optimizer knows their order.")
    cause, lacks_a_model = "nothing gives the order of the model's parameters", True
    for model in evidence.models():
        solutions, solved_for = _solve_in_model_order(optimizer, model, evidence)
        if len(solutions) == 1:
            return apply_solution(solved_for, solutions[0])
        if solutions:
            raise UnknownOrderError(f"{problem}, and {_describe_ambiguity(solutions)}.", needs_a_list=True)
        cause, lacks_a_model = "their shapes do not follow the order of the model's parameters", False
    raise UnknownOrderError(f"{problem}, and {cause}.", needs_a_list=True, lacks_a_model=lacks_a_model)


def _solve_in_model_order(
    optimizer: OptimizerState, model: Model, evidence: Evidence
) -> tuple[list[Solution], OptimizerState]:
    """Return the solutions, and the optimizer that they are for, which may have lost its frozen parameters."""
    # A framework's rule for the groups differs between releases. If the rule does not fit, try the model's order alone.
    has_group_rule = evidence.is_built_by_the_framework and model.groups
    if has_group_rule and (solutions := find_solutions(optimizer, model.shapes, model.groups)):
        return solutions, optimizer
    solutions = find_solutions(optimizer, model.shapes)
    if solutions or not model.with_frozen:
        return solutions, optimizer
    solutions = find_solutions(optimizer, model.with_frozen)
    trained = optimizer.filter_parameters(lambda parameter: parameter.has_state)
    if len(solutions) > 1 and evidence.is_the_source and len(list(trained.parameters)) == len(model.shapes):
        # The parameters with no state are the frozen base model, whose order does not matter.
        return find_solutions(trained, model.shapes), trained
    return solutions, optimizer


def _describe_ambiguity(solutions: Sequence[Solution]) -> str:
    """Return a clause that names the first parameter on which two solutions differ."""
    first, second = ([name for group in solution for name in group] for solution in solutions[:2])
    differences = (pair for pair in zip(first, second, strict=True) if pair[0] != pair[1])
    one, other = next(differences, ("one parameter", "another"))
    return f"the model's order leaves it open whether an index means {one} or {other}, as when some are frozen"


def _name_unique_fits(optimizer: OptimizerState, weights: Weights) -> OptimizerState:
    """Return the optimizer with a name for each parameter that fits only one weight, by master weights or by shape."""
    shapes = Model.of(weights).shapes
    if None in shapes.values():
        return optimizer
    parameters = list(optimizer.parameters)
    names = [parameter.name for parameter in parameters]
    unnamed_by_candidates: dict[frozenset[str], list[int]] = {}
    for index, candidates in enumerate(_find_candidates(parameters, weights, shapes)):
        if not names[index]:
            unnamed_by_candidates.setdefault(candidates, []).append(index)
    taken = {name for name in names if name}
    # Small sets go first: a name that one parameter takes can leave a single name for a parameter with a larger set.
    for candidates in sorted(unnamed_by_candidates, key=len):
        indexes = unnamed_by_candidates[candidates]
        if len(indexes) == 1 and len(free := candidates - taken) == 1:
            names[indexes[0]] = next(iter(free))
            taken |= free
    return optimizer.with_parameters(replace(p, name=name) for p, name in zip(parameters, names, strict=True))


def _find_candidates(
    parameters: Iterable[ParameterState], weights: Weights, shapes: Shapes
) -> Iterator[frozenset[str]]:
    """Yield, for each parameter, the names of the weights that the parameter may belong to."""
    # Each name is listed under its shape, under its size for a flat parameter, and under None for a stateless one.
    grouped: dict[Shape | int | None, list[str]] = {}
    for name, shape in shapes.items():
        for extent in (shape, math.prod(shape or ()), None):
            grouped.setdefault(extent, []).append(name)
    names_by_extent = {extent: frozenset(names) for extent, names in grouped.items()}
    name_of = {parameter_key(name): name for name in shapes}
    keyed = ((parameter_key(name), tensor) for name, tensor in weights.tensors.items())
    index = ValueIndex({name_of[key]: tensor for key, tensor in keyed if key in name_of})
    for parameter in parameters:
        candidates = names_by_extent.get(_extent_of(parameter), frozenset())
        yield candidates & index.find_roundings(parameter.master) if parameter.master else candidates


def _extent_of(parameter: ParameterState) -> Shape | int | None:
    """Return the shape of a parameter's slots, or their size if they are flat, or None if it has no slots."""
    slot = parameter.first_slot
    if slot is None:
        return None
    return slot.size if parameter.is_flat else slot.shape
