"""Checks whether a launch's saves would destroy checkpoints that are already in its output folder."""

from __future__ import annotations

import math
import os
import re
from pathlib import Path
from typing import NamedTuple

from lrshim.errors import MissingFactError, Problem
from lrshim.launch.arguments import Arguments

OVERWRITES = "overwrites-checkpoints"


class Saves(NamedTuple):
    """How a training loop names its checkpoints, and how a finished one is told from an interrupted save."""

    #: Captures the step in a checkpoint's name.
    name_pattern: str
    #: A save that was interrupted has none of these files, and is no loss.
    last_files: tuple[str, ...]


def lost_checkpoints(args: Arguments, setting: str, saves: Saves, kept: int | None = None) -> Problem | None:
    """`setting` names the launch's output folder. `kept` is how many checkpoints the launch keeps, if it rotates."""
    resumed = args.context.checkpoint
    if resumed is None or resumed.folder is None or resumed.iteration is None:
        return None
    checkpoint, step = resumed.folder, resumed.iteration
    try:
        folder = args.path(setting)
    except MissingFactError:
        # The run's own folder is the likely one, so the question is asked only if that one would lose something.
        if any(number > step for number in _numbered(checkpoint.parent, saves)):
            raise
        return None
    existing = _numbered(folder, saves) if folder else {}
    fix = f"Set {setting} to a new folder. If they may go, give --ignore {OVERWRITES}."
    if later := [path for number, path in sorted(existing.items()) if number > step]:
        cause = f"The launch resumes at step {step} and saves into {folder}, where it would overwrite {_listed(later)}."
        return Problem(OVERWRITES, cause, fix)
    is_own = any(path.resolve() == checkpoint.resolve() for path in existing.values())
    # An ordinary requeue goes on rotating its own checkpoints, as the unbroken run would have.
    rotates_as_before = is_own and (args.saved.checkpoints_kept.value or math.inf) <= (kept or 0)
    if kept and existing and not rotates_as_before:
        oldest = [path for _, path in sorted(existing.items())]
        cause = f"The launch keeps only the latest {kept} in {folder}, so its saves would delete {_listed(oldest)}."
        return Problem(OVERWRITES, cause, fix)
    return None


def _numbered(folder: Path, saves: Saves) -> dict[int, Path]:
    if not os.path.isdir(folder) or not os.access(folder, os.R_OK):
        return {}
    named = {int(found[1]): path for path in folder.iterdir() if (found := re.fullmatch(saves.name_pattern, path.name))}
    return {step: path for step, path in named.items() if any(any(path.glob(last)) for last in saves.last_files)}


def _listed(paths: list[Path]) -> str:
    return ", ".join(path.name for path in paths[:3]) + (f" and {len(paths) - 3} more" if len(paths) > 3 else "")
