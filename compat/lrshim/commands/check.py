"""Checks a checkpoint, and the launch that is to resume it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from lrshim.checking import health
from lrshim.checking.report import Report
from lrshim.reading import questions
from lrshim.run.given import Given


def check(checkpoint: Path, command: Sequence[str], log: Path | None, facts: Given) -> Report:
    with questions.all_at_once(checkpoint, facts):
        return health.check(checkpoint, facts, log, command)
