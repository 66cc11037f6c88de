"""Whether a launch names the checkpoint that is checked."""

from __future__ import annotations

import os
from pathlib import Path

from lrshim.check.report import Report
from lrshim.run.arguments import Load
from lrshim.run.launcher import Finding

OTHER = "other-checkpoint"


def examine(load: Load, root: Path, must_match: bool, report: Report) -> None:
    """A path that is not here may still be this checkpoint's, as a container sees it."""
    premise = "This is for a launch that loads this checkpoint."
    if not load.is_set:
        report.notes.append(f"{premise} It has no {load.setting}, so its script must do that.")
    elif load.path is None or _leads_to(load.path, root):
        return
    elif must_match and os.path.exists(load.path):
        fix = f"Correct {load.setting}, or check that checkpoint. If it is a copy of this one, give --ignore {OTHER}."
        report.findings.append(Finding(OTHER, f"The launch loads {load.path}, and not {root}.", fix))
    else:
        report.notes.append(f"{premise} Its {load.setting} is {load.path:.200}, which must lead to it.")


def _leads_to(path: str, root: Path) -> bool:
    """A run's folder leads to the checkpoints in it."""
    return os.path.exists(path) and root.resolve().is_relative_to(Path(path).resolve())
