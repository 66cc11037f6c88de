"""Settles whose each moment is, where a layout has only indexes.

Each group is taken to list its parameters in the model's order. A second solution is a refusal, never a choice.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lrshim.errors import CheckpointError
from lrshim.formats import files
from lrshim.formats.tensors import Shape
from lrshim.formats.weights import Weights
from lrshim.optimizer import matching
from lrshim.optimizer.adam import Adam, Parameter, key_of, unwrapped

_BUFFERS = (".running_mean", ".running_var", ".inv_freq")
_MOST_WAYS_OPEN = 20_000
#: For each group, the names of its parameters.
Solution = list[list[str]]


class OrderError(CheckpointError):
    """The names of the optimizer's parameters, in its order, would settle it."""


@dataclass(frozen=True)
class Model:
    """What may be a parameter, in the model's order."""

    shapes: Mapping[str, Shape | None]
    #: The names in each group, where the loop that builds the optimizer is known.
    groups: Sequence[Sequence[str]] = ()
    #: The other names of tied weights.
    ties: Mapping[str, str] = field(default_factory=dict)
    #: Whether the user has said that the optimizer lists them in this order.
    is_stated: bool = False
    #: Gives its parameters' values, for a file whose keys are not their names. It holds them all in memory.
    load: Callable[[], Weights] | None = None

    @classmethod
    def of(cls, weights: Weights) -> Model:
        firsts: dict[Any, str] = {}
        ties: dict[str, str] = {}
        for name, tensor in weights.tensors.items():
            first = firsts.setdefault((tensor.origin, tensor.shape) if tensor.origin and tensor.size else name, name)
            ties |= {unwrapped(name): unwrapped(first)} if first != name else {}
        held = {unwrapped(name): weights.tensors[name] for name in firsts.values()}
        return cls(
            {
                name: t.shape if t.size else None
                for name, t in held.items()
                if t.is_floating and not name.endswith(_BUFFERS)
            },
            ties=ties,
        )


def named(adam: Adam, models: Iterable[Model], weights: Weights) -> Adam:
    if all(parameter.name for parameter in adam.parameters):
        return adam
    held = {key_of(name): tensor for name, tensor in weights.tensors.items()}

    def fits(parameter: Parameter, name: str, shape: Shape | None) -> bool:
        weight = held.get(key_of(name))
        if parameter.first is None or not (shape := weight.shape if weight and weight.size else shape):
            return True
        alike = math.prod(shape) == parameter.first.size if parameter.is_flat else shape == parameter.first.shape
        return alike and not (weight and parameter.master and not matching.begin_alike(parameter.master, weight))

    doubt = "nothing gives the order of the model's parameters"
    for model in models:
        if model.is_stated and (listed := _as_listed(adam, model, fits)):
            return listed
        found = _solutions(adam, model, fits, by_its_groups=True) or _solutions(adam, model, fits, by_its_groups=False)
        if len(found) == 1 and not (model.groups or model.is_stated):
            # Many scripts sort each group by name.
            by_name = _solutions(adam, replace(model, shapes=dict(sorted(model.shapes.items()))), fits, False)
            found += [solution for solution in by_name if solution != found[0] and len(adam.groups) > 1]
        if len(found) == 1:
            return _with_names(adam, found[0])
        doubt = _doubt(found) if found else "their shapes do not follow the order of the model's parameters"
    if only := _without_an_order(adam, Model.of(weights), fits):
        return _with_names(adam, only)
    raise OrderError(f"{adam.label}: Its moments have no names, and {doubt}.")


def _as_listed(adam: Adam, model: Model, fits: Fits) -> Adam | None:
    """A list that leaves out those with no moments says that they are frozen."""
    if len(model.shapes) < len(list(adam.parameters)):
        trained = (replace(g, parameters=tuple(p for p in g.parameters if p.first)) for g in adam.groups)
        adam = replace(adam, groups=tuple(trained))
    parameters = list(adam.parameters)
    if len(parameters) != len(model.shapes) or not all(map(fits, parameters, model.shapes, model.shapes.values())):
        return None
    return _with_names(adam, [list(model.shapes)])


def _with_names(adam: Adam, solution: Solution) -> Adam:
    names = (name for names in solution for name in names)
    return adam.with_each(replace(p, name=name) for p, name in zip(adam.parameters, names, strict=True))


def _doubt(found: Sequence[Solution]) -> str:
    pairs = (pair for groups in zip(*found[:2], strict=True) for pair in zip(*groups, strict=True))
    one, other = next((pair for pair in pairs if pair[0] != pair[1]), ("a parameter", "another"))
    return f"their shapes leave it open whether one is that of {one} or of {other}, as when some are frozen"


Fits = Callable[[Parameter, str, Shape | None], bool]
#: The latest choice of a group for a name, and those before it.
_Choices = tuple[int, str, "_Choices"] | None


def _solutions(adam: Adam, model: Model, fits: Fits, by_its_groups: bool) -> list[Solution]:
    """At most two. It walks the model once, with every way to have filled the groups so far."""
    groups = [group.parameters for group in adam.groups]
    if by_its_groups and len(model.groups) != len(groups):
        return []
    homes = {name: [index] for index, names in enumerate(model.groups) for name in names} if by_its_groups else {}
    total, left = sum(map(len, groups)), len(model.shapes)
    ways: dict[tuple[int, ...], list[_Choices]] = {(0,) * len(groups): [None]}
    for name, shape in model.shapes.items():
        left, later = left - 1, {}  # type: ignore[var-annotated]
        for counts, paths in ways.items():
            if total - sum(counts) <= left:
                later.setdefault(counts, []).extend(paths)
            for index in homes.get(name, range(len(groups))):
                if counts[index] < len(groups[index]) and fits(groups[index][counts[index]], name, shape):
                    grown = (*counts[:index], counts[index] + 1, *counts[index + 1 :])
                    later.setdefault(grown, []).extend((index, name, path) for path in paths)
        ways = {counts: paths[:2] for counts, paths in later.items()}
        if len(ways) * len(groups) > _MOST_WAYS_OPEN:
            return [[], []]
    return [_unrolled(path, len(groups)) for path in ways.get(tuple(map(len, groups)), [])]


def _unrolled(path: _Choices, count: int) -> Solution:
    solution: Solution = [[] for _ in range(count)]
    while path:
        index, name, path = path
        solution[index].append(name)
    return [names[::-1] for names in solution]


def _without_an_order(adam: Adam, model: Model, fits: Fits) -> Solution | None:
    """If each moment fits one weight alone."""
    solution: Solution = []
    for group in adam.groups:
        solution.append([])
        for parameter in group.parameters:
            fitting = [name for name, shape in model.shapes.items() if fits(parameter, name, shape)]
            if len(fitting) != 1:
                return None
            solution[-1] += fitting
    return solution if set(Counter(name for names in solution for name in names).values()) <= {1} else None


def having(keys: Iterable[str], models: Iterable[Model]) -> Model | None:
    """The first model that has them all."""
    wanted = set(keys)
    return next((model for model in models if wanted <= set(map(key_of, model.shapes))), None)


def as_in(adam: Adam, models: Iterable[Model]) -> Adam:
    """Under the names that the live model has. Those of an adapter's weights lack the adapter's own."""
    if not any("lora_" in p.key and p.name == p.key for p in adam.parameters):
        return adam
    live = (model for model in models if any(name != key_of(name) for name in model.shapes))
    if (model := having((parameter.key for parameter in adam.parameters), live)) is None:
        raise OrderError(f"{adam.label}: The target loads by name, and an adapter's file has other names.")
    names = {key_of(name): name for name in model.shapes}
    return adam.with_each(replace(parameter, name=names[parameter.key]) for parameter in adam.parameters)


def listed_in(path: Path) -> Model:
    """From a user's list: a name a line, or a list as Python or JSON prints it."""
    text = re.sub(r"#.*", "", files.read_text(path, most_mib=64))
    names = [word for word in re.findall(r"[^\s,;'\"\[\]()]+", text) if not word.isdigit()]
    if not names or len(set(names)) < len(names):
        raise CheckpointError(
            f"{path}: It has no names, or one twice. List each trained parameter once, and nothing else."
        )
    return Model(dict.fromkeys(map(unwrapped, names)), is_stated=True)


def cut_up(adam: Adam, weights: Weights) -> Adam:
    """Where each group is one flat tensor of whole parameters in the model's order, the masters show which."""
    flats = [group.parameters[0] for group in adam.groups]
    own: list[list[Parameter]] = [[] for _ in flats]
    starts = [0] * len(flats)
    held = {unwrapped(name): tensor for name, tensor in weights.tensors.items()}
    for name in Model.of(weights).shapes:
        weight, fitting = held[name], []
        for index, flat in enumerate(flats):
            if flat.master and starts[index] + weight.size <= flat.master.size:
                fitting += (
                    [index] if matching.precision_of(flat.master.part(starts[index], weight.shape), weight) else []
                )
        if len(fitting) > 1:
            raise CheckpointError(
                f"{adam.label}: The values of {name} are in two of its groups. Use a later checkpoint."
            )
        for index in fitting:
            flat = flats[index]
            first, second, master = (
                t and t.part(starts[index], weight.shape) for t in (flat.first, flat.second, flat.master)
            )
            own[index].append(Parameter(name, first, second, master, flat.step))
            starts[index] += weight.size
    if starts != [flat.master.size if flat.master else -1 for flat in flats]:
        raise CheckpointError(
            f"{adam.label}: Its masters are not its weights, in the model's order. Convert without --optimizer."
        )
    return replace(adam, groups=tuple(replace(g, parameters=tuple(p)) for g, p in zip(adam.groups, own, strict=True)))
