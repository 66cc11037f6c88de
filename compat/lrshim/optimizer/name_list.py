"""A user's list of an optimizer's parameters, in the optimizer's order."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from lrshim.errors import CheckpointError
from lrshim.formats import files
from lrshim.formats.tensors import Shape
from lrshim.optimizer.names import parameter_key, strip_wrappers
from lrshim.optimizer.naming import Model
from lrshim.optimizer.state import OptimizerState, ParameterState

_WORD = re.compile(r"[^\s,;'\"\[\]()]+")
_NUMBERING = re.compile(r"\d+[.:]?")
_PRINT_AGAIN = "Print the list again from the script, with one name a line and nothing else."


@dataclass(frozen=True)
class NameList:
    path: Path
    #: The line that each name is on, in the list's order.
    lines: Mapping[str, int]

    @classmethod
    def at(cls, path: Path) -> NameList:
        """From a file with a name a line, or with a list as Python or JSON prints it."""
        lines: dict[str, int] = {}
        for number, line in enumerate(files.read_text(path, most_mib=64).splitlines(), 1):
            words = _WORD.findall(line.partition("#")[0])
            # A number beside a name only counts the lines. By itself it is a name, as in a ParameterList.
            for word in [word for word in words if not _NUMBERING.fullmatch(word)] or words:
                if (name := strip_wrappers(word)) in lines:
                    raise CheckpointError(
                        f"{path}, line {number}: {name:.200} is on line {lines[name]} too. {_PRINT_AGAIN}"
                    )
                lines[name] = number
        if not lines:
            raise CheckpointError(f"{path}: The file has no names. {_PRINT_AGAIN}")
        return cls(path, lines)

    @property
    def model(self) -> Model:
        return Model(dict.fromkeys(self.lines), is_stated=True)

    def problem(self, name: str, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.path}, line {self.lines[name]}: {cause}. {_PRINT_AGAIN}")

    def applied_to(self, adam: OptimizerState, shapes: Mapping[str, Shape | None]) -> OptimizerState:
        """Name an indexed optimizer's parameters. `shapes` has each of the model's, by its key."""
        self.require_known(shapes)
        parameters = list(adam.parameters)
        for index, (name, parameter) in enumerate(zip(self.lines, parameters, strict=False)):
            if not fits(parameter, shapes[parameter_key(name)]):
                assert parameter.first_slot
                raise self.problem(
                    name,
                    f"{name} has the shape {shapes[parameter_key(name)]}, and the moments of parameter {index} in "
                    f"{adam.label} have {parameter.first_slot.shape}. A name is missing or out of place by this line",
                )
        if len(self.lines) != len(parameters):
            last = list(self.lines)[min(len(self.lines) - 1, len(parameters))]
            unlisted = shapes.keys() - set(map(parameter_key, self.lines))
            hint = f", such as {min(unlisted)}" if len(unlisted) == len(parameters) - len(self.lines) > 0 else ""
            odd = "Names are missing" + hint if len(self.lines) < len(parameters) else f"{last} is one too many"
            raise self.problem(
                last, f"The list has {len(self.lines)} names, and {adam.label} has {len(parameters)} parameters. {odd}"
            )
        return adam.with_parameters(replace(p, name=name) for p, name in zip(parameters, self.lines, strict=True))

    def require_known(self, keys: Mapping[str, object]) -> None:
        for name in self.lines:
            if parameter_key(name) not in keys:
                raise self.problem(name, f"{name!r:.200} is not the name of one of the model's parameters")

    def selecting_from(self, adam: OptimizerState) -> OptimizerState:
        """For an optimizer that has its names: the list must have each parameter with moments, and no others."""
        self.require_known({parameter.key: parameter for parameter in adam.parameters})
        listed = set(map(parameter_key, self.lines))
        if unlisted := [p.key for p in adam.parameters if p.has_state and p.key not in listed]:
            raise self.problem(list(self.lines)[-1], f"The list ends without {unlisted[0]}, which the run trains")
        return adam.filter_parameters(lambda parameter: parameter.key in listed)


def fits(parameter: ParameterState, shape: Shape | None) -> bool:
    """Whether its moments can be those of a weight of this shape."""
    if parameter.first_slot is None or shape is None:
        return True
    return math.prod(shape) == parameter.first_slot.size if parameter.is_flat else shape == parameter.first_slot.shape
