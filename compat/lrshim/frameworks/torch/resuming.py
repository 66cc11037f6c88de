"""What is shared by trainers that resume from their own output folder, and that can leave parts of it unloaded."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from lrshim.errors import MissingFactError
from lrshim.run.arguments import Arguments, Load
from lrshim.scheduler import Setup
from lrshim.scheduler.launcher import Finding, Launcher, Loaded, Relaunch

#: The fact in which a launch lists its `Skipped` parts.
SKIPS_STATE = "skips_state"
#: A setting of the launch, and what starts over because of it.
Skipped = tuple[str, str]
OPTIMIZER, DATA, STEP = "the optimizer's state", "the position in the data", "the count of steps"


class PartialLoader(Launcher):
    """Reports the parts of a checkpoint, other than the scheduler, that a launch does not load."""

    def loaded(self, setup: Setup, relaunch: Relaunch) -> Loaded:
        findings = [
            Finding("state-skipped", f"The launch has {setting}, so {part} starts over.", "Take that setting out.")
            for setting, part in relaunch.facts.get(SKIPS_STATE, ())
        ]
        return Loaded(setup, findings)


def is_checked(args: Arguments) -> bool:
    """True if these arguments are the next launch, which `check` compares with a checkpoint."""
    return args.is_typed and bool(args.saved)


def from_folder(setting: str, path: Callable[[], str | None]) -> Load:
    """Return the load of a launch that resumes by itself. The path is None if the launch does not spell it out."""
    try:
        return Load(setting, True, path())
    except MissingFactError:
        return Load(setting, True, None)


def takes_fallback(own_folder: Load, pattern: str, fallback: Load | None) -> bool:
    """True if the launch starts from `fallback`, which it does only while its own folder has no checkpoint.

    Where neither path is on this machine, the launch is taken to resume the run in its own folder.
    """
    if not (fallback and fallback.path and os.path.exists(fallback.path)):
        return False
    return own_folder.path is not None and not any(Path(own_folder.path).glob(pattern))
