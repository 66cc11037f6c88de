"""Finds which kind of log a file is, and reads it."""

from __future__ import annotations

from pathlib import Path

from lrshim import registry
from lrshim.errors import CheckpointError, about
from lrshim.formats import files
from lrshim.logs import events, table
from lrshim.logs.points import Log

_MOST_MIB = 1024


def read(path: Path) -> Log:
    """Return the learning rates in a log file, in TensorBoard's events, or in a checkpoint folder's own log."""
    path = in_folder(path) or path
    log = events.read(path) if events.has_event_files(path) else _read_text_log(path)
    if not log:
        raise CheckpointError(
            "The log has no learning rates.",
            "Give the framework's own log or state file, TensorBoard's events, or a CSV with a step and a learning "
            "rate column.",
            path=path,
        )
    return log


def in_folder(folder: Path) -> Path | None:
    """Return the log file that a framework keeps inside this checkpoint folder, or None if there is none."""
    inside = (folder / name for name in registry.LOG_FILES)
    return next(filter(files.is_there, inside), None)


def _read_text_log(path: Path) -> Log:
    gzipped = path.suffix.lower() == ".gz"
    read_lines = registry.load(registry.PRINTED_LOG)
    pieces = map(files.without_colours, files.read_pieces(path, _MOST_MIB, gzipped))
    if log := Log(map(read_lines, pieces)):
        return log
    text = files.without_colours(files.read_text(path, _MOST_MIB, gzipped))
    with about(path):
        own = (registry.load(reader)(text) for reader in registry.LOG_FILES.values())
        rows = next((rows for rows in own if rows is not None), None)
        return Log.of_rows(table.rows(text) if rows is None else rows)
