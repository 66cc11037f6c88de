"""Reads learning rates from TensorBoard's event files."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lrshim.errors import CheckpointError, LrshimError
from lrshim.formats import files
from lrshim.logs.points import Log
from lrshim.logs.rows import LogRow

_NAME = "tfevents"
_LR_TAG = re.compile(r"(^|[/_ ])(learning[ _-]?rate|lr)($|[-/ ])", re.IGNORECASE)
_NOT_LR_TAG = re.compile(r"(momentum|weight_decay)$")
#: A record starts with its length and that length's checksum, and ends with its data's checksum.
_HEADER, _FRAME_BYTES = struct.Struct("<QI"), 16


def has_event_files(path: Path) -> bool:
    """Return True if the path, which may end in `#TAG`, is an event file or a folder that holds some."""
    return bool(_event_files(_split_tag(path)[0]))


def read(given: Path) -> Log:
    """Return the learning rates logged at `PATH` or `PATH#TAG`. Without a tag, all learning-rate tags must agree."""
    path, wanted = _split_tag(given)
    by_tag: dict[str, list[LogRow]] = {}
    for file in _event_files(path):
        for tag, step, rate in _read_scalars(file):
            if tag == wanted or (not wanted and _LR_TAG.search(tag) and not _NOT_LR_TAG.search(tag)):
                by_tag.setdefault(tag, []).append((step, repr(rate)))
    # A tag that mentions samples or tokens uses that count, and not the optimizer step, as its x axis.
    by_steps = {tag: rows for tag, rows in by_tag.items() if not re.search("samples|tokens", tag, re.IGNORECASE)}
    chosen = by_steps or {tag: rows for tag, rows in by_tag.items() if "samples" in tag.lower()}
    first = next(iter(chosen.values()), [])
    if not first or any(rows != first for rows in chosen.values()):
        if wanted:
            cause = f"The log has no numbers under the tag {wanted!r:.80}"
        elif first:
            cause = f"The log has several learning rates: {', '.join(chosen):.400}"
        else:
            cause = "None of its tags names a learning rate"
        raise CheckpointError(f"{cause}.", f"Give one of its tags, as in --log '{path}#TAG'.", path=path)
    log = Log.of_rows(first)
    log.counts_samples = not by_steps
    return log


def _split_tag(given: Path) -> tuple[Path, str]:
    """Split `PATH#TAG` into the path and the tag, unless a file has that whole name."""
    path, mark, tag = str(given).rpartition("#")
    return (files.as_path(path), tag) if mark and not files.is_there(given) else (given, "")


def _event_files(path: Path) -> list[Path]:
    """Return the event files at a path, oldest first. A file's name starts with the time of its launch."""
    if not path.is_dir():
        return [path] if _NAME in path.name else []
    return sorted((file for file in path.rglob(f"*{_NAME}*") if not file.is_dir()), key=lambda file: file.name)


def _read_scalars(path: Path) -> Iterator[tuple[str, int, float]]:
    """Yield (tag, step, value) for each scalar in an event file."""
    try:
        from google.protobuf.message import DecodeError
        from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c
    except ImportError:
        raise LrshimError(
            "Event files need the tensorboard package.",
            "Run `pip install tensorboard`, or export the learning rate as a CSV.",
            path=path,
        ) from None

    with files.opened_as_it_is(path) as file:
        done, size = 0, path.stat().st_size
        try:
            for record in RawEventFileLoader(str(path.absolute())).Load():
                event = Event.FromString(record)
                for value in event.summary.value:
                    if (number := _scalar_value(value)) is not None and event.step >= 0:
                        yield value.tag, event.step, number
                done += len(record) + _FRAME_BYTES
        except DecodeError:
            pass  # refused below
        # TensorBoard's loader stops silently both at a damaged record and at an unfinished one. Tell them apart.
        file.seek(done)
        if len(header := file.read(_HEADER.size)) < _HEADER.size:
            return
        length, checksum = _HEADER.unpack(header)
        if checksum != masked_crc32c(header[:8]) or done + length + _FRAME_BYTES <= size:
            raise CheckpointError(
                f"The log is damaged after {done} bytes.", "Copy it again, or give the other event files."
            )


def _scalar_value(value: Any) -> float | None:
    if value.HasField("simple_value"):
        return float(value.simple_value)
    tensor, numbers = value.tensor, [*value.tensor.float_val, *value.tensor.double_val]
    # TensorFlow's dtypes 1 and 2 are float32 and float64.
    packed = {(1, 4): "<f", (2, 8): "<d"}.get((tensor.dtype, len(tensor.tensor_content)))
    if packed:
        numbers += struct.unpack(packed, tensor.tensor_content)
    return float(numbers[0]) if len(numbers) == 1 else None
