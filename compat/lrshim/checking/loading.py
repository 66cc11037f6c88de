"""Checks whether a launch loads this checkpoint, and has what it needs to follow a carried curve."""

from __future__ import annotations

import os
import re
from pathlib import Path

from lrshim.checking.report import Report
from lrshim.checkpoint import finding
from lrshim.checkpoint.reader import CheckpointReader
from lrshim.errors import LrshimError, MissingFactError, Problem
from lrshim.formats import files
from lrshim.launch.user_launch import UserLaunch
from lrshim.run.config import Load
from lrshim.run.overrides import NO_OVERRIDES

OTHER, CARRY_LOST = "other-checkpoint", "carry-lost"


def examine(load: Load, checkpoint: CheckpointReader, is_a_command: bool, report: Report) -> None:
    """Report a launch that loads another checkpoint. Only a command's relative paths surely start from here."""
    if not isinstance(checkpoint.root, Path) and str(load.path).rstrip("/") == str(checkpoint.root):
        return  # the same URL
    if load.path is not None and os.path.exists(load.path):
        loaded = _checkpoint_at(Path(load.path)) if load.takes_the_latest else None
        # A loop can keep the scheduler in a subfolder of what its launch names.
        if loaded and checkpoint.own_folder.resolve().is_relative_to(loaded.resolve()):
            return
        if not load.takes_the_latest and Path(load.path).resolve() == checkpoint.root.resolve():
            return
        if (
            is_a_command
            or os.path.isabs(load.path)
            or checkpoint.root.resolve().is_relative_to(Path(load.path).resolve())
        ):
            fix = (
                f"Correct {load.setting}, or check that checkpoint. If it is a copy of this one, give --ignore {OTHER}."
            )
            report.findings.append(
                Problem(OTHER, f"The launch loads {loaded or load.path}, and not {checkpoint.own_folder}.", fix)
            )
            return
    if not load.is_set:
        cause = f"The launch has no {load.setting}, so it may start from scratch. Set that to {checkpoint.root}"
        way = "If the script loads this checkpoint by itself"
    elif load.path is None:
        cause = f"The launch does not spell out its {load.setting}. Write the path there"
        way = "If it is this checkpoint"
    else:
        cause = f"The launch's {load.setting} is {load.path:.200}, which does not lead to this checkpoint from here"
        way = "If it does where the job runs"
    report.questions.append(MissingFactError(f"{cause}. {way}, give --ignore {OTHER}.", "ignore"))


def _checkpoint_at(path: Path) -> Path | None:
    """Return the folder of the checkpoint that a path means, which is the latest one for a run's folder."""
    try:
        return finding.open_checkpoint(path, NO_OVERRIDES).own_folder
    except LrshimError:
        return None


def script_has(launch: UserLaunch, pattern: str) -> bool:
    """True if a Python file that the launch runs matches a regular expression, outside its comments."""
    programs = {word for program in launch.programs for word in program.name.split() if word.endswith(".py")}
    texts = (files.read_text(Path(name), files.MOST_CONFIG_MIB) for name in sorted(programs) if os.path.isfile(name))
    return any(re.search(rf"(?m)^[^#\n]*{pattern}", text) for text in texts)


def examine_carrier(checkpoint: CheckpointReader, launch: UserLaunch, report: Report) -> None:
    """Ask unless the script uses a drop-in or callback, since a stock scheduler ignores a carried curve."""
    pattern, words = checkpoint.loop.carrier_pattern, checkpoint.loop.carrier_name
    if not script_has(launch, pattern):
        question = (
            f"The checkpoint carries a curve, which the run follows only with {words}, and lrshim does not see that "
            f"in the launch's script. Add it. If the script has it, give --ignore {CARRY_LOST}."
        )
        report.questions.append(MissingFactError(question, "ignore"))
