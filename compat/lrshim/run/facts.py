"""Facts about a run, each with its origin, and those that launch arguments give."""

from __future__ import annotations

import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from lrshim.errors import MissingFactError, SettingsError
from lrshim.run import registry
from lrshim.run.arguments import UNSET, Arguments
from lrshim.run.launch_kind import LaunchKind

#: What the name of a fact begins with if it is a constructor's argument.
SETTING = "settings."


class Fact(NamedTuple):
    """A value, or the MissingFactError that says why there is none."""

    value: Any
    origin: str
    #: A default or a derived value, which anything stated outranks without contradiction.
    assumed: bool = False

    @property
    def is_known(self) -> bool:
        return not isinstance(self.value, MissingFactError)


Facts = Mapping[str, Fact]


def joined(*several: Facts) -> Facts:
    """The first known value of each fact."""
    facts: dict[str, Fact] = {}
    for some in several:
        facts |= {name: fact for name, fact in some.items() if name not in facts or not facts[name].is_known}
    return MappingProxyType(facts)


def known(facts: Facts) -> dict[str, Any]:
    return {name: fact.value for name, fact in facts.items() if fact.is_known}


def without_settings(facts: Facts) -> dict[str, Fact]:
    return {name: fact for name, fact in facts.items() if not name.startswith(SETTING)}


def of_launch(values: Mapping[Any, Any], origin: str, steps_per_epoch: int | None = None) -> dict[str, Fact]:
    """The facts in the arguments that a run has saved; none if no framework recognises them."""
    arguments = Arguments(values, {"steps_per_epoch": steps_per_epoch})
    kind = kind_of(arguments) if values else None
    return worked_out(kind, arguments, origin) if kind else {}


def kind_of(arguments: Arguments) -> LaunchKind | None:
    """By the program's name, or else by its arguments."""
    kinds = registry.launch_kinds()
    named = (kind for kind in kinds if kind.program and re.search(kind.program, arguments.program))
    return next(named, None) or next((kind for kind in kinds if kind.recognises(arguments)), None)


def worked_out(kind: LaunchKind, arguments: Arguments, origin: str) -> dict[str, Fact]:
    facts = {}
    for name, recipe in kind.recipes(arguments).items():
        arguments.used_default = False
        try:
            value = recipe()
        except MissingFactError as error:
            value = error
        except ArithmeticError:
            raise SettingsError(f"{origin} gives no usable {name.rpartition('.')[2]}. Check its sizes.") from None
        if value is not None:
            facts[name] = Fact(None if value is UNSET else value, origin, arguments.used_default)
    return facts
