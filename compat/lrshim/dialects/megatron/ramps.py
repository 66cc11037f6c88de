"""Megatron's two spellings of a growing batch, as clocks."""

from __future__ import annotations

import math
import re
from itertools import pairwise
from typing import Any

from lrshim.dialects.arguments import as_number
from lrshim.dialects.scheduler import require
from lrshim.schedule.clock import Clock
from lrshim.schedule.values import FrozenMap, is_number, is_whole

_SUFFIXES = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}
_AMOUNT = r"(\d{1,18}(?:\.\d{1,18})?(?:E\d)?)([KMBT]?)"
_MOST_INCREMENTS = 100_000


def read_ramp(spelled: Any, steady: Clock) -> Clock:
    """The `batch_ramp` fact, whose thresholds are samples in either spelling."""
    return stepped(spelled, None) if ":" in spelled else rampup(spelled, int(steady.size))


def rampup(spelled: Any, batch_size: int) -> Clock:
    """--rampup-batch-size START INCREMENT SAMPLES."""
    parts = spelled.replace(",", " ").split() if isinstance(spelled, str) else spelled
    numbers = [as_number(part) for part in parts] if isinstance(parts, (list, tuple)) else []
    problem = f"The batch ramp is {spelled!r:.60}. Give START INCREMENT SAMPLES, with a batch size that it reaches"
    require(len(numbers) == 3 and all(is_number(n) and is_whole(n) and n >= 0 for n in numbers), problem)
    start, increment, samples = map(int, numbers)
    require(0 < start <= batch_size and increment and (batch_size - start) % increment == 0, problem)
    count = (batch_size - start) // increment
    require(count <= _MOST_INCREMENTS, problem)
    ramp = []
    for index in range(count if samples else 0):
        # The first sample count at which Megatron's own floating-point division moves on.
        near = math.ceil((index + 1) * samples / count)
        stop = next(n for n in range(near - 1, near + 3) if int(n / (samples / count)) > index)
        ramp.append((stop, start + index * increment))
    spelling = {"--rampup-batch-size": [start, increment, samples], "--global-batch-size": batch_size}
    return Clock("sample", batch_size, tuple(ramp), FrozenMap(spelling))


def stepped(spelled: str, seq_length: int | None) -> Clock:
    """--step-batch-size-schedule "THRESHOLD:BATCH ...", in tokens if there is a sequence length."""
    problem = f'The batch schedule is {spelled!r:.60}. Give THRESHOLD:BATCH pairs from 0, as in "0:768 250B:1536"'
    entries = []
    for entry in spelled.upper().replace(",", " ").split():
        found = re.fullmatch(f"{_AMOUNT}:{_AMOUNT}", entry)
        require(found, problem)
        assert found
        threshold, size = (int(float(found[i]) * _SUFFIXES[found[i + 1]]) for i in (1, 3))
        entries.append((threshold // (seq_length or 1), size))
    entries.sort()
    require(entries and entries[0][0] == 0 and all(size for _, size in entries), problem)
    ramp = tuple((stop, size) for (_, size), (stop, _) in pairwise(entries))
    spelling = {"--step-batch-size-schedule": spelled, "--seq-length": seq_length} if seq_length else {}
    return Clock("sample", entries[-1][1], ramp, FrozenMap(spelling))
