"""What lrshim knows about one stock scheduler: a class or factory as its own framework ships it.

A scheduler's *counter* is the position that it keeps, in scheduler steps, samples or epochs. Its *settings* are the
constructor arguments that shape its curve.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Final

from lrshim.scheduler.formula import Formula, Settings
from lrshim.scheduler.launcher import Launcher
from lrshim.scheduler.live import LiveObject
from lrshim.scheduler.saved import Parsed, SavedState
from lrshim.scheduler.setup import SetupOf
from lrshim.scheduler.target import Proposals, Target

__all__ = [
    "Formula",
    "Launcher",
    "LiveObject",
    "Parsed",
    "Proposals",
    "SavedState",
    "Scheduler",
    "Settings",
    "Setup",
    "Target",
]


class Scheduler:
    """One stock scheduler: its names, and an object for each thing that lrshim does with it."""

    def __init__(
        self,
        formula: Formula,
        saved: SavedState,
        live: LiveObject,
        target: Target | None = None,
        launcher: Launcher | None = None,
        aliases: tuple[str, ...] = (),
    ) -> None:
        #: FRAMEWORK.CLASS_NAME, such as torch.StepLR. For a factory, CLASS_NAME is the function's name.
        self.name: Final = formula.name
        self.framework, _, self.class_name = self.name.partition(".")
        #: Other spellings of `class_name`.
        self.aliases: Final = aliases
        is_factory = aliases and self.class_name.islower()
        #: The name to print. A factory goes by its first alias, since its function's name is long.
        self.short_name: Final = f"{self.framework}.{aliases[0]}" if is_factory else self.name

        #: Validates settings and turns them into curves.
        self.formula: Final = formula
        #: Recognises and parses the scheduler's state dict.
        self.saved: Final = saved
        #: Reads the scheduler object of a running program.
        self.live: Final = live
        #: Sets the scheduler up to continue another's curve. None for a scheduler that is only a source.
        self.target: Final = target
        #: Spells the settings as the framework's flags or config, and predicts what a launch loads.
        self.launcher: Final = launcher or Launcher()

    def require_target(self) -> Target:
        """Return `target`, for a scheduler that is already known to be an export target."""
        assert self.target, f"{self.name} is only a source"
        return self.target

    def __repr__(self) -> str:
        return f"<Scheduler {self.name}>"


# The parts take a Setup and a Setup holds the whole Scheduler, so only this module can name the Scheduler's type.
if TYPE_CHECKING:
    Setup = SetupOf[Scheduler]
else:
    Setup = SetupOf
