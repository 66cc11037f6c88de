"""Names an indexed optimizer's parameters, given that each group lists them in the model's order.

Frozen parameters and several groups can leave more than one solution. The caller refuses that, and never chooses.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from lrshim.formats.tensors import Shape
from lrshim.optimizer.name_list import fits
from lrshim.optimizer.names import parameter_key
from lrshim.optimizer.state import OptimizerState, ParameterState

#: The search gives up after this many partial solutions, so that its time stays in proportion to the model's size.
_MOST_STEPS, _MOST_STEPS_A_NAME = 200_000, 200
#: For each group, the names of its parameters.
Solution = list[list[str]]
Shapes = Mapping[str, Shape | None]
#: The latest choice of a group for a name, and those before it.
_Choices = tuple[int, str, "_Choices"] | None


def solutions(adam: OptimizerState, shapes: Shapes, members: Sequence[Sequence[str]] = ()) -> list[Solution]:
    """At most two. `members` has the names that each group may hold, if the rule that made the groups is known.

    A parameter that already has a name keeps it. Two empty solutions mean that there are too many to search.
    """
    groups = [group.parameters for group in adam.groups]
    taken = {parameter.key for parameter in adam.parameters if parameter.name}
    if not members and len(groups) > 1:
        return _over_all_groups(groups, shapes, taken)
    members = members or [list(shapes)]
    if len(members) != len(groups):
        return []
    # Every solution lies between the one that takes the earliest names and the one that takes the latest.
    earliest, latest = [], []
    for parameters, names in zip(groups, members, strict=True):
        forwards = _first_fit(parameters, names, shapes, taken)
        if len(forwards) < len(parameters):
            return []
        earliest.append(forwards)
        latest.append(_first_fit(parameters[::-1], names[::-1], shapes, taken)[::-1])
    return [earliest] if earliest == latest else [earliest, latest]


def with_names(adam: OptimizerState, solution: Solution) -> OptimizerState:
    names = (name for group in solution for name in group)
    return adam.with_parameters(replace(p, name=name) for p, name in zip(adam.parameters, names, strict=True))


def _may_be(parameter: ParameterState, key: str, shape: Shape | None, taken: set[str]) -> bool:
    return parameter.key == key if parameter.name else key not in taken and fits(parameter, shape)


def _first_fit(
    parameters: Sequence[ParameterState], names: Sequence[str], shapes: Shapes, taken: set[str]
) -> list[str]:
    found: list[str] = []
    for name in names:
        if len(found) < len(parameters) and _may_be(parameters[len(found)], parameter_key(name), shapes[name], taken):
            found.append(name)
    return found


def _over_all_groups(groups: Sequence[Sequence[ParameterState]], shapes: Shapes, taken: set[str]) -> list[Solution]:
    """Walks the model once, with every way to have filled the groups so far."""
    total, left = sum(map(len, groups)), len(shapes)
    ways: dict[tuple[int, ...], list[_Choices]] = {(0,) * len(groups): [None]}
    steps = 0
    for name, shape in shapes.items():
        key, left = parameter_key(name), left - 1
        later: dict[tuple[int, ...], list[_Choices]] = {}
        for counts, paths in ways.items():
            if total - sum(counts) <= left and key not in taken:
                later.setdefault(counts, []).extend(paths)
            for index, group in enumerate(groups):
                if counts[index] < len(group) and _may_be(group[counts[index]], key, shape, taken):
                    grown = (*counts[:index], counts[index] + 1, *counts[index + 1 :])
                    later.setdefault(grown, []).extend((index, name, path) for path in paths)
        ways = {counts: paths[:2] for counts, paths in later.items()}
        steps += len(ways) * len(groups)
        if steps > _MOST_STEPS + _MOST_STEPS_A_NAME * len(shapes):
            return [[], []]
    return [_unrolled(path, len(groups)) for path in ways.get(tuple(map(len, groups)), [])]


def _unrolled(path: _Choices, count: int) -> Solution:
    solution: Solution = [[] for _ in range(count)]
    while path:
        index, name, path = path
        solution[index].append(name)
    return [names[::-1] for names in solution]
