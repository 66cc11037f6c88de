"""Names an indexed optimizer's parameters, given that each group lists them in the model's order.

Frozen parameters and several groups can leave more than one solution. The caller then refuses, and never chooses.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from lrshim.formats.tensors import Shape
from lrshim.optimizer.name_list import fits_shape
from lrshim.optimizer.names import parameter_key
from lrshim.optimizer.state import OptimizerState, ParameterState

#: The search gives up after a fixed number of partial solutions and some more for each name, so that its time stays in
#: proportion to the model's size.
_STEP_LIMIT, _STEP_LIMIT_PER_NAME = 200_000, 200
#: For each group, the names of its parameters.
Solution = list[list[str]]
Shapes = Mapping[str, Shape | None]
#: A linked list of choices, the latest first: a group's index, the name that the group got, and the earlier choices.
_Choices = tuple[int, str, "_Choices"] | None


def find_solutions(optimizer: OptimizerState, shapes: Shapes, members: Sequence[Sequence[str]] = ()) -> list[Solution]:
    """Return the ways to name the parameters that fit their shapes, but at most two.

    `members` has the names that each group may hold, if the rule that made the groups is known. A parameter that
    already has a name keeps that name. Two empty solutions mean that there are too many ways to search.
    """
    groups = [group.parameters for group in optimizer.groups]
    taken = {parameter.key for parameter in optimizer.parameters if parameter.name}
    if not members and len(groups) > 1:
        return _search_all_groups(groups, shapes, taken)
    members = members or [list(shapes)]
    if len(members) != len(groups):
        return []
    # Every solution lies between the solution that takes the earliest names and the solution that takes the latest.
    earliest, latest = [], []
    for parameters, names in zip(groups, members, strict=True):
        forwards = _assign_greedily(parameters, names, shapes, taken)
        if len(forwards) < len(parameters):
            return []
        earliest.append(forwards)
        latest.append(_assign_greedily(parameters[::-1], names[::-1], shapes, taken)[::-1])
    return [earliest] if earliest == latest else [earliest, latest]


def apply_solution(optimizer: OptimizerState, solution: Solution) -> OptimizerState:
    """Return the optimizer with the solution's names."""
    names = (name for group in solution for name in group)
    return optimizer.with_parameters(replace(p, name=name) for p, name in zip(optimizer.parameters, names, strict=True))


def _may_have_key(parameter: ParameterState, key: str, shape: Shape | None, taken: set[str]) -> bool:
    if parameter.name:
        return parameter.key == key
    return key not in taken and fits_shape(parameter, shape)


def _assign_greedily(
    parameters: Sequence[ParameterState], names: Sequence[str], shapes: Shapes, taken: set[str]
) -> list[str]:
    """Return the first name that fits each parameter in turn. The list is short if the names run out."""
    assigned: list[str] = []
    for name in names:
        if len(assigned) == len(parameters):
            break
        if _may_have_key(parameters[len(assigned)], parameter_key(name), shapes[name], taken):
            assigned.append(name)
    return assigned


def _search_all_groups(groups: Sequence[Sequence[ParameterState]], shapes: Shapes, taken: set[str]) -> list[Solution]:
    """Return at most two solutions, where any name may go to any group or be frozen.

    The search walks the model once. For each count of named parameters in each group, it keeps two ways to get there.
    """
    parameter_count, names_left = sum(map(len, groups)), len(shapes)
    ways: dict[tuple[int, ...], list[_Choices]] = {(0,) * len(groups): [None]}
    steps = 0
    for name, shape in shapes.items():
        key = parameter_key(name)
        names_left -= 1
        next_ways: dict[tuple[int, ...], list[_Choices]] = {}
        for counts, paths in ways.items():
            may_be_frozen = parameter_count - sum(counts) <= names_left and key not in taken
            if may_be_frozen:
                next_ways.setdefault(counts, []).extend(paths)
            for index, group in enumerate(groups):
                if counts[index] < len(group) and _may_have_key(group[counts[index]], key, shape, taken):
                    next_counts = (*counts[:index], counts[index] + 1, *counts[index + 1 :])
                    next_ways.setdefault(next_counts, []).extend((index, name, path) for path in paths)
        ways = {counts: paths[:2] for counts, paths in next_ways.items()}
        steps += len(ways) * len(groups)
        if steps > _STEP_LIMIT + _STEP_LIMIT_PER_NAME * len(shapes):
            return [[], []]
    return [_to_solution(path, len(groups)) for path in ways.get(tuple(map(len, groups)), [])]


def _to_solution(choices: _Choices, group_count: int) -> Solution:
    solution: Solution = [[] for _ in range(group_count)]
    while choices:
        index, name, choices = choices
        solution[index].append(name)
    return [names[::-1] for names in solution]
