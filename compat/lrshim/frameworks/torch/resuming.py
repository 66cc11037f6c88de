"""Helpers for trainers that resume from their own output folder, and that can leave parts of a checkpoint unloaded."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from lrshim.errors import MissingFactError
from lrshim.run.config import Load, SchedulerSkip

#: The parts of a checkpoint that such a trainer can leave unloaded, as a finding names them.
OPTIMIZER, DATA, STEP = "the optimizer's state", "the position in the data", "the count of steps"


def skip_if(setting: str | None) -> SchedulerSkip | None:
    return SchedulerSkip(setting) if setting else None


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
