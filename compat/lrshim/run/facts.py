"""Facts about a run, each with its origin, and those that launch arguments give."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from lrshim.errors import CheckpointError, MissingFactError, SettingsError, about
from lrshim.run import registry
from lrshim.run.arguments import UNSET, Arguments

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
    """The facts in some framework's launch arguments; none if no framework recognises them."""
    arguments = Arguments(values, steps_per_epoch)
    readers = (framework.read_launch for framework in registry.frameworks()) if values else ()
    recipes = next((recipes for read in readers if (recipes := read(arguments))), {})
    facts = {}
    for name, recipe in recipes.items():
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


def of_config(path: Path, steps_per_epoch: int | None, implied: Mapping[str, Any] | None = None) -> dict[str, Fact]:
    """A folder stands for all the YAML and JSON in it. `implied` has what the launcher works out for itself."""
    from lrshim.formats import configs

    paths = sorted([*path.glob("*.y*ml"), *path.glob("*.json")]) if path.is_dir() else [path]
    with about(path):
        values = {key: value for part in paths for key, value in configs.load(part).items()}
        facts = of_launch({**(implied or {}), **values}, path.name, steps_per_epoch)
        if not facts and not path.is_dir():
            kinds = ", ".join(framework.config_kind for framework in registry.frameworks() if framework.config_kind)
            raise CheckpointError(
                f"It has no learning-rate settings that lrshim knows. Give one of: {kinds}. Or give them with --set."
            )
    return facts
