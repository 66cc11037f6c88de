"""Megatron's two ways to specify a growing batch size, read into a Clock and written from one."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from lrshim.errors import require
from lrshim.formats.scalars import as_number
from lrshim.frameworks.megatron import history
from lrshim.schedule.clock import Clock
from lrshim.schedule.values import FrozenMap, is_number, is_whole, plain
from lrshim.scheduler.releases import Release

_SUFFIXES = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}
_AMOUNT = r"(\d{1,18}(?:\.\d{1,18})?(?:E\d)?)([KMBT]?)"
_MOST_INCREMENTS = 100_000
#: Stands in for a sequence length that is not known. With a length of 1, thresholds in tokens equal those in samples.
IN_SAMPLES = 1


def read_ramp(spelled: Any, steady: Clock) -> Clock:
    """Return the clock for the `batch_ramp` fact, which is in either of Megatron's forms and counts samples.

    `steady` is the clock once the ramp is over.
    """
    return stepped(spelled, None) if ":" in spelled else rampup(spelled, int(steady.size))


def rampup(spelled: Any, batch_size: int, seq_length: int | None = None) -> Clock:
    """Return the clock for --rampup-batch-size START INCREMENT SAMPLES, which ends on `batch_size`."""
    parts = spelled.replace(",", " ").split() if isinstance(spelled, str) else spelled
    numbers = [as_number(part) for part in parts] if isinstance(parts, (list, tuple)) else []
    problem = (
        f"The batch ramp is {spelled!r:.60}. Give START INCREMENT SAMPLES, with a batch size that the ramp reaches"
    )
    require(len(numbers) == 3 and all(is_number(part) and is_whole(part) and part >= 0 for part in numbers), problem)
    start, increment, samples = map(int, numbers)
    require(0 < start <= batch_size and increment and (batch_size - start) % increment == 0, problem)
    count = (batch_size - start) // increment
    require(count <= _MOST_INCREMENTS, problem)
    ramp = []
    for index in range(count if samples else 0):
        # The first sample count at which Megatron's own floating-point division gives the next batch size.
        near = math.ceil((index + 1) * samples / count)
        stop = next(seen for seen in range(near - 1, near + 3) if int(seen / (samples / count)) > index)
        ramp.append((stop, start + index * increment))
    spelling = {"--rampup-batch-size": [start, increment, samples], "--global-batch-size": batch_size}
    length = {"--seq-length": seq_length} if seq_length else {}
    return Clock("sample", batch_size, tuple(ramp), FrozenMap({**spelling, **length}))


def stepped(spelled: str, seq_length: int | None) -> Clock:
    """Return the clock for --step-batch-size-schedule "THRESHOLD:BATCH ...".

    The thresholds are in tokens if `seq_length` is given, and in samples otherwise.
    """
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


def rounded_down(clock: Clock, multiple: int) -> Clock:
    """Return the clock with each batch size rounded down to a multiple, as --decrease-batch-size-if-needed does."""
    sizes = [int(size) // multiple * multiple for size in (*(size for _, size in clock.ramp), clock.size)]
    require(all(sizes), f"The batch is smaller than one micro-batch on each rank, {multiple}")
    ramp = tuple((stop, size) for (stop, _), size in zip(clock.ramp, sizes, strict=False))
    return Clock("sample", sizes[-1], ramp, clock.ramp_flags)


def step_schedule_text(clock: Clock, seq_length: int) -> str:
    """Return the value of --step-batch-size-schedule that gives the clock's batch sizes."""
    starts = [0, *(round(stop) for stop, _ in clock.ramp)]
    sizes = dict(zip(starts, [*(size for _, size in clock.ramp), clock.size], strict=True))
    return " ".join(f"{start * seq_length}:{int(size)}" for start, size in sizes.items())


def batch_flags(clock: Clock, consumed: int) -> Iterator[tuple[dict[str, Any], tuple[Release, ...]]]:
    """Yield each set of flags that gives the clock's batch sizes from `consumed` samples on.

    Each comes with the releases that follow those flags.
    """
    if not clock.ramps_after(consumed):
        yield {"--global-batch-size": int(clock.size)}, history.RELEASES
        return
    own, legs = plain(clock.ramp_flags), clock.legs(consumed)
    seq_length, text = own.pop("--seq-length", IN_SAMPLES), own.get("--step-batch-size-schedule")
    if (
        "--rampup-batch-size" in own
        and rampup(own["--rampup-batch-size"], own["--global-batch-size"]).legs(consumed) == legs
    ):
        yield own, tuple(release for release in history.RELEASES if release < history.STEPS_THE_BATCH)
    if not text or stepped(text, seq_length).legs(consumed) != legs:
        text = step_schedule_text(clock, seq_length)
    flags = {"--step-batch-size-schedule": text, "--seq-length": seq_length}
    yield flags, tuple(release for release in history.RELEASES if release >= history.STEPS_THE_BATCH)
