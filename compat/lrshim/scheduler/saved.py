"""Reading a scheduler's state dict, and finding the settings that it leaves out."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from lrshim.errors import FormatError, SettingsError, require
from lrshim.schedule.values import is_number
from lrshim.scheduler.formula import Formula, Settings
from lrshim.scheduler.setup import AnySetup


@dataclass(frozen=True)
class Parsed:
    """What a scheduler's state dict records, without help from the rest of the checkpoint or from the user."""

    counter: float
    settings: dict[str, Any] = field(default_factory=dict)
    groups: list[dict[str, Any]] = field(default_factory=list)
    #: Each group's learning rate when the state was saved. Empty if the scheduler does not save them.
    rates: list[float] = field(default_factory=list)
    notes: tuple[str, ...] = ()


class SavedState:
    """Recognises and parses a scheduler's state dict. Used as it is, it describes a scheduler that saves nothing."""

    def __init__(self, formula: Formula, *, unsaved: tuple[str, ...] = (), identified_by_keys: bool = True) -> None:
        self.formula = formula
        #: Settings that have a default but are not saved, so that a state dict cannot be read until they are given.
        self.unsaved = unsaved
        #: False if a commoner scheduler saves the same keys, and is preferred when nothing else names this one.
        self.identified_by_keys = identified_by_keys

    def is_usual(self, state: Settings) -> bool:
        """For a state that matches: False if the scheduler's present release would have saved it differently."""
        return True

    def matches(self, state: Settings) -> bool:
        """Return True if a state dict has the keys that this scheduler saves."""
        return False

    def parse(self, state: Settings) -> Parsed:
        """Return the counter, settings and groups in a state dict that `matches` has accepted."""
        raise NotImplementedError

    def is_equivalent(self, name: str, value: Any, settings: Settings) -> bool:
        """Return True if `value` would lead to the same state dict as the different value in `settings[name]`."""
        return False

    def needed_settings(self, settings: Settings, counter: float, parsed: Parsed | None) -> Iterable[str]:
        """Return the names of the settings that the curve from `counter` on depends on.

        `settings` has those that are known so far. `parsed` is None if the run has no state dict.
        """
        return (*self.formula.required, *(self.unsaved if parsed else ()))

    def complete_setup(self, setup: AnySetup, saved_lrs: Sequence[float]) -> tuple[AnySetup, float]:
        """Fill in the settings that no longer matter, or that follow from the saved learning rates.

        Return the filled setup, and the value of the counter from which its curve is known to be the run's.
        """
        return setup, 0


def saved_value(state: Settings, *keys: str) -> Any:
    """Return the value under the first of `keys` that the state dict has. Raise FormatError if it has none."""
    for key in keys:
        if key in state:
            return state[key]
    raise FormatError(f"The scheduler state lacks the key {keys[-1]!r}.", "Use a complete state_dict().")


def require_number(value: Any, name: str, least: float = 0) -> Any:
    """Return a saved counter or learning rate. Raise SettingsError unless it is finite and at least `least`."""
    if not (is_number(value) and math.isfinite(value) and value >= least):
        raise SettingsError(
            f"The saved {name} is {value!r:.60}, and must be a finite number of {least} or more.",
            "Use an earlier checkpoint.",
        )
    return value


def require_numbers(values: Any, name: str, least: float = 0) -> list[Any]:
    """Return a saved list with one number for each parameter group, after checking each with `require_number`."""
    require(isinstance(values, (list, tuple)) and values, f"The saved {name} must list a value for each group")
    return [require_number(value, name, least) for value in values]
