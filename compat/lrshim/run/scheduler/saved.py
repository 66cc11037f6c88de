"""Reading a scheduler's saved state, and the settings that it leaves out."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from lrshim.errors import FormatError, SettingsError, require
from lrshim.run.scheduler.formula import Formula, Settings
from lrshim.run.scheduler.setup import Setup
from lrshim.schedule.values import is_number


@dataclass(frozen=True)
class Parsed:
    """What a state dict says by itself."""

    counter: float
    settings: dict[str, Any] = field(default_factory=dict)
    groups: list[dict[str, Any]] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False, kw_only=True)
class SavedForm(Formula):
    #: Settings that have a default but are not saved, so that a state cannot be read without them.
    unsaved: tuple[str, ...] = ()
    #: Whether its keys alone point to it; not so if another scheduler saves the same keys and curve.
    told_by_keys: bool = True

    #: A setting that holds `optimizer.defaults["lr"]`, which the `lr` fact also gives.
    default_lr_setting: ClassVar[str] = ""
    #: The constructor's starting position, and how far it is behind the counter.
    start_setting: ClassVar[tuple[str, int]] = ("", 0)
    #: Settings of something else that it schedules, without which the rate is still known.
    beside_the_rate: ClassVar[tuple[str, ...]] = ()
    #: Constructor arguments that do not shape the curve.
    inert: ClassVar[tuple[str, ...]] = ()

    def matches(self, state: Settings) -> bool:
        """Whether a state dict's keys look like this scheduler's."""
        raise NotImplementedError

    def parse(self, state: Settings) -> Parsed:
        raise NotImplementedError

    def normalised(self, settings: Settings) -> dict[str, Any]:
        """A user's settings, spelled as `parse` spells them."""
        return dict(settings)

    def same_setting(self, name: str, given: Any, settings: Settings) -> bool:
        """Whether a value that differs from the saved one is another way to say the same."""
        return False

    def needed(self, settings: Settings, counter: float, saved: Parsed | None) -> Iterable[str]:
        """The settings that the remaining curve depends on."""
        return (*self.required, *(self.unsaved if saved else ()))

    def complete(self, setup: Setup, rates: Sequence[float]) -> tuple[Setup, float]:
        """Fill in what was not needed or follows from the saved rates; also say from which tick it is known."""
        return setup, 0


def value_of(state: Settings, *keys: str) -> Any:
    """A saved value, under the first of its names that is present."""
    for key in keys:
        if key in state:
            return state[key]
    raise FormatError(f"The scheduler state lacks the key {keys[-1]!r}. Use a complete state_dict().")


def amount(value: Any, name: str, least: float = 0) -> Any:
    """A saved counter or rate, once it is known to be usable."""
    if not (is_number(value) and math.isfinite(value) and value >= least):
        raise SettingsError(
            f"The saved {name} is {value!r:.60}, and must be a finite number of {least} or more. "
            "Use an earlier checkpoint."
        )
    return value


def amounts(values: Any, name: str, least: float = 0) -> list[Any]:
    require(isinstance(values, (list, tuple)) and values, f"The saved {name} must list a rate for each group")
    return [amount(value, name, least) for value in values]
