"""The rates in TensorBoard's event files."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lrshim.errors import CheckpointError, LrshimError
from lrshim.formats import files
from lrshim.logs.points import Log
from lrshim.run.framework import LogRow

_NAME = "tfevents"
_RATE = re.compile(r"(^|[/_ ])(learning[ _-]?rate|lr)($|[-/ ])", re.IGNORECASE)
_BESIDE_A_RATE = re.compile(r"(momentum|weight_decay)$")
#: A record starts with its length and that number's checksum, and ends with its data's.
_HEADER, _FRAME_BYTES = struct.Struct("<QI"), 16


def are_at(path: Path) -> bool:
    return bool(_files(_split(path)[0]))


def read(given: Path) -> Log:
    path, wanted = _split(given)
    by_tag: dict[str, list[LogRow]] = {}
    for file in _files(path):
        for tag, step, rate in _scalars(file):
            if tag == wanted or (not wanted and _RATE.search(tag) and not _BESIDE_A_RATE.search(tag)):
                by_tag.setdefault(tag, []).append((step, repr(rate)))
    # A tag that mentions samples has them for its steps.
    by_updates = {tag: rows for tag, rows in by_tag.items() if not re.search("samples|tokens", tag, re.IGNORECASE)}
    chosen = by_updates or {tag: rows for tag, rows in by_tag.items() if "samples" in tag.lower()}
    first = next(iter(chosen.values()), [])
    if not first or any(rows != first for rows in chosen.values()):
        cause = f"It has several rates: {', '.join(chosen):.400}" if first else "No tag in it names a rate"
        cause = f"It has no numbers under the tag {wanted!r:.80}" if wanted else cause
        raise CheckpointError(f"{path}: {cause}. Give one of its tags, as in --log '{path}#TAG'.")
    log = Log.of_rows(first)
    log.counts_samples = not by_updates
    return log


def _split(given: Path) -> tuple[Path, str]:
    path, mark, tag = str(given).rpartition("#")
    return (Path(path), tag) if mark and not files.is_there(given) else (given, "")


def _files(path: Path) -> list[Path]:
    """Oldest first: a name starts with the time at which its launch did."""
    found = path.rglob(f"*{_NAME}*") if path.is_dir() else [path] if _NAME in path.name else []
    return sorted((file for file in found if not file.is_dir()), key=lambda file: file.name)


def _scalars(path: Path) -> Iterator[tuple[str, int, float]]:
    try:
        from google.protobuf.message import DecodeError
        from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c
    except ImportError:
        raise LrshimError(
            f"{path}: Event files need the tensorboard package. Run `pip install tensorboard`, or export the rate "
            "as a CSV."
        ) from None

    with files.opened_as_it_is(path) as file:
        done, size = 0, path.stat().st_size
        try:
            for record in RawEventFileLoader(str(path.absolute())).Load():
                event = Event.FromString(record)
                for value in event.summary.value:
                    if (number := _number(value)) is not None and event.step >= 0:
                        yield value.tag, event.step, number
                done += len(record) + _FRAME_BYTES
        except DecodeError:
            pass  # refused below
        # The loader stops in silence at a damaged record, as it does at one that is still being written.
        file.seek(done)
        if len(header := file.read(_HEADER.size)) < _HEADER.size:
            return
        length, checksum = _HEADER.unpack(header)
        if checksum != masked_crc32c(header[:8]) or done + length + _FRAME_BYTES <= size:
            raise CheckpointError(f"It is damaged after {done} bytes. Copy it again, or give the other event files.")


def _number(value: Any) -> float | None:
    if value.HasField("simple_value"):
        return float(value.simple_value)
    tensor, numbers = value.tensor, [*value.tensor.float_val, *value.tensor.double_val]
    # Its types 1 and 2 are float32 and float64.
    packed = {(1, 4): "<f", (2, 8): "<d"}.get((tensor.dtype, len(tensor.tensor_content)))
    numbers += struct.unpack(packed, tensor.tensor_content) if packed else ()
    return float(numbers[0]) if len(numbers) == 1 else None
