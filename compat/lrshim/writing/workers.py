"""Writes one rank's items, on threads. Reading, checking and writing a block all release the interpreter's lock."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import NamedTuple

from lrshim.formats import content
from lrshim.formats.content import Remainder
from lrshim.formats.edits import Rewrite
from lrshim.formats.files import Advance
from lrshim.writing.items import WriteItem
from lrshim.writing.stage import Finished, Stage

#: A thread waits for the disk about half of its time. Each has its own blocks, so their number bounds the memory.
_THREADS_PER_CORE, _MOST_THREADS, _MOST_REMOTE_THREADS = 2, 8, 4


class Job(NamedTuple):
    """One rank's share of an output."""

    stage: Stage
    items: dict[int, WriteItem]
    rank: int = 0
    #: True if the job reads or writes object storage.
    is_remote: bool = False


def run(job: Job, advance: Advance, is_wanted: Callable[[], bool] = lambda: True) -> dict[int, Finished]:
    """Return each item's result by its number. `is_wanted` turns False when another rank has failed."""
    stopping = False

    def on_progress(size: int) -> None:
        if stopping:
            raise InterruptedError
        advance(size)

    def write(number: int) -> Finished | None:
        if not is_wanted():
            return None
        finished = write_item(job, job.items[number], on_progress)
        job.stage.record(number, job.items[number], finished.remainder, job.rank)
        return finished

    with ThreadPoolExecutor(_threads(job)) as pool:
        try:
            futures = {number: pool.submit(write, number) for number in job.items}
            for future in wait(futures.values(), return_when=FIRST_EXCEPTION).done:
                future.result()
        finally:
            stopping = True
            pool.shutdown(cancel_futures=True)
    return {number: finished for number, future in futures.items() if (finished := future.result())}


def write_item(job: Job, item: WriteItem, advance: Advance) -> Finished:
    if item.link_to and job.stage.try_link(item):
        advance(item.size)
        return Finished(Remainder([], []))
    pieces, changes = item.content.parse() if isinstance(item.content, Rewrite) else (item.content, ())
    part = None if item.offset is None else range(item.skipped, item.skipped + item.size)
    block = content.REMOTE_BLOCK if job.is_remote else content.LOCAL_BLOCK
    with job.stage.open(item) as out:
        remainder = content.write(pieces, out, advance, part, block)
    return Finished(remainder if part else Remainder([], []), changes)


def _threads(job: Job) -> int:
    if job.is_remote:
        return _MOST_REMOTE_THREADS
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(_THREADS_PER_CORE * cores, _MOST_THREADS)
