"""A user's list of an optimizer's parameters, in the optimizer's order."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping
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
    #: The number of the line that each name is on, in the list's order.
    lines: Mapping[str, int]

    @classmethod
    def at(cls, path: Path) -> NameList:
        """Read a file that has one name on each line, or a list as Python or JSON prints it."""
        lines: dict[str, int] = {}
        for number, line in enumerate(files.read_text(path, most_mib=64).splitlines(), 1):
            words = _WORD.findall(line.partition("#")[0])
            # A number beside a name only counts the lines. A number by itself is a name, as in a ParameterList.
            for word in [word for word in words if not _NUMBERING.fullmatch(word)] or words:
                if (name := strip_wrappers(word)) in lines:
                    raise CheckpointError(
                        f"{path}, line {number}: {name:.200} is on line {lines[name]} too. {_PRINT_AGAIN}"
                    )
                lines[name] = number
        if not lines:
            raise CheckpointError(f"The file has no names. {_PRINT_AGAIN}", path=path)
        return cls(path, lines)

    @property
    def model(self) -> Model:
        """The model that has the listed parameters, in the listed order. Their shapes are not known."""
        return Model(dict.fromkeys(self.lines), is_stated=True)

    def error_at(self, name: str, cause: str) -> CheckpointError:
        """Return an error that points at the line of a name."""
        return CheckpointError(f"{self.path}, line {self.lines[name]}: {cause}. {_PRINT_AGAIN}")

    def name_parameters(self, optimizer: OptimizerState, shapes: Mapping[str, Shape | None]) -> OptimizerState:
        """Return an indexed optimizer with the list's names. `shapes` has the model's parameters, by key."""
        self.require_known(shapes)
        parameters = list(optimizer.parameters)
        for index, (name, parameter) in enumerate(zip(self.lines, parameters, strict=False)):
            shape = shapes[parameter_key(name)]
            if parameter.first_slot and not fits_shape(parameter, shape):
                raise self.error_at(
                    name,
                    f"{name} has the shape {shape}, and the moments of parameter {index} in {optimizer.label} have "
                    f"{parameter.first_slot.shape}. A name is missing or out of place by this line",
                )
        if len(self.lines) != len(parameters):
            raise self._explain_wrong_length(optimizer.label, len(parameters), shapes)
        return optimizer.with_parameters(replace(p, name=name) for p, name in zip(parameters, self.lines, strict=True))

    def _explain_wrong_length(self, label: str, expected: int, keys: Collection[str]) -> CheckpointError:
        names = list(self.lines)
        counts = f"The list has {len(names)} names, and {label} has {expected} parameters"
        if len(names) > expected:
            return self.error_at(names[expected], f"{counts}. {names[expected]} is one too many")
        unlisted = set(keys) - set(map(parameter_key, names))
        example = f", such as {min(unlisted)}" if len(unlisted) == expected - len(names) else ""
        return self.error_at(names[-1], f"{counts}. Names are missing{example}")

    def require_known(self, keys: Mapping[str, object]) -> None:
        """Raise if the list has a name whose key is not among the model's `keys`."""
        for name in self.lines:
            if parameter_key(name) not in keys:
                raise self.error_at(name, f"{name!r:.200} is not the name of one of the model's parameters")

    def selecting_from(self, optimizer: OptimizerState) -> OptimizerState:
        """Return a named optimizer with only the listed parameters.

        Raise if the list lacks a parameter that has state, or has a name that the optimizer lacks.
        """
        self.require_known({parameter.key: parameter for parameter in optimizer.parameters})
        listed = set(map(parameter_key, self.lines))
        if unlisted := [p.key for p in optimizer.parameters if p.has_state and p.key not in listed]:
            raise self.error_at(list(self.lines)[-1], f"The list ends without {unlisted[0]}, which the run trains")
        return optimizer.filter_parameters(lambda parameter: parameter.key in listed)


def fits_shape(parameter: ParameterState, shape: Shape | None) -> bool:
    """Return whether a parameter's slots can belong to a weight of this shape. An unknown shape fits any slots."""
    slot = parameter.first_slot
    if slot is None or shape is None:
        return True
    return math.prod(shape) == slot.size if parameter.is_flat else shape == slot.shape
