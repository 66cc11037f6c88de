"""Everything that a source shows, before any of it is weighed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lrshim.dialects import registry
from lrshim.dialects.arguments import UNSET, Arguments
from lrshim.dialects.scheduler import Finding
from lrshim.errors import MissingFactError, SettingsError

#: What the name of a fact begins with if it is a constructor's argument.
SETTING = "settings."


class Found(NamedTuple):
    """A fact's value, or the MissingFactError that says why there is none."""

    value: Any
    origin: str
    #: A default or a derived value, which anything stated outranks without contradiction.
    assumed: bool = False


@dataclass
class Progress:
    """The training loop's own counters, which skipped updates and ramps part from the scheduler's."""

    iteration: int | None = None
    samples: int | None = None
    skipped: int | None = None
    optimizer_steps: int | None = None
    loss_scaling: bool = False


@dataclass
class Evidence:
    label: str
    #: The scheduler's state dict, in plain values, and where it was.
    state: Mapping[Any, Any] | None = None
    state_origin: str = "the saved state"
    #: The optimizer's groups, without their parameters.
    groups: list[dict[str, Any]] = field(default_factory=list)
    #: Facts from saved launch arguments and from the files around the state.
    found: dict[str, Found] = field(default_factory=dict)
    progress: Progress = field(default_factory=Progress)
    #: The scheduler's counter, where the loop keeps it and there is no state.
    counter: float | None = None
    #: Whether the groups hold the rate that the last update used, not the next one's.
    rates_trail: bool = False
    #: For a live stock scheduler: each scheduler that it may be, with its settings and groups.
    live: dict[str, tuple[dict[str, Any], list[dict[str, Any]]]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    def add(self, found: Mapping[str, Found]) -> None:
        """Take facts that are not yet known."""
        for name, fact in found.items():
            if name not in self.found or isinstance(self.found[name].value, MissingFactError):
                self.found[name] = fact


def launch_facts(values: Mapping[Any, Any], origin: str, steps_per_epoch: int | None = None) -> dict[str, Found]:
    """The facts in some framework's launch arguments; none if no dialect recognises them."""
    arguments = Arguments(values, steps_per_epoch)
    readers = (registry.dialect(framework).read_launch for framework in registry.FRAMEWORKS)
    recipes = next((recipes for read in readers if (recipes := read(arguments))), {})
    found = {}
    for name, recipe in recipes.items():
        arguments.used_default = False
        try:
            value = recipe()
        except MissingFactError as error:
            value = error
        except ArithmeticError:
            raise SettingsError(f"{origin} gives no usable {name.rpartition('.')[2]}. Check its sizes.") from None
        if value is not None:
            found[name] = Found(None if value is UNSET else value, origin, arguments.used_default)
    return found
