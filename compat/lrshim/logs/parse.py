"""Reads the rates that a run logged."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from lrshim.errors import CheckpointError, about
from lrshim.formats import files
from lrshim.formats.scalars import as_number
from lrshim.logs import table
from lrshim.logs.match import Log, Point
from lrshim.run import registry
from lrshim.run.framework import LogRow
from lrshim.schedule.values import is_number


def read(path: Path) -> Log:
    if path.is_dir():
        inside = [path / entry.log_file for entry in registry.frameworks() if entry.log_file][::-1]
        path = next(filter(files.is_there, inside), path)
    text = files.read_text(path, most_mib=1024, gzipped=path.suffix.lower() == ".gz")
    with about(path):
        return parse(files.without_colours(text))


def parse(text: str) -> Log:
    own = (entry.read_log(text) for entry in registry.frameworks())
    rows = next((rows for rows in own if rows is not None), None)
    log = of_rows(table.rows(text) if rows is None else rows)
    if not log.points:
        raise CheckpointError(
            "It has no learning rates. Give the framework's own log or state file, "
            "or a CSV with a step and a rate column."
        )
    return log


def of_rows(rows: Iterable[LogRow]) -> Log:
    points: dict[int, Point] = {}
    digits, decimals = 1, 0
    for step, text, samples, skipped in rows:
        rate = as_number(text)
        if is_number(rate):
            # A restarted run logs some steps again, and the later entry is the one that counted.
            points[step] = Point(step, float(rate), samples, skipped)
            mantissa, _, exponent = text.strip().lower().partition("e")
            digits = max(digits, len(re.sub(r"\D", "", mantissa).lstrip("0")))
            decimals = max(decimals, len(mantissa.partition(".")[2]) - int(exponent or 0))
    return Log(tuple(points[step] for step in sorted(points)), digits, min(decimals, 300))
