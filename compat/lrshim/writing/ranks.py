"""Shares one conversion among the ranks that torchrun starts, over gloo.

Rank 0 plans, sends each rank its items, and commits when all have finished. The other ranks only write.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from lrshim.errors import LrshimError, UnreadableError
from lrshim.formats.files import Advance

if TYPE_CHECKING:
    from lrshim.writing.stage import Finished
    from lrshim.writing.workers import Job

#: A rank waits for as long as rank 0 plans or another rank writes. A rank that dies ends the wait at once.
_TO_JOIN, _TO_WAIT = timedelta(minutes=15), timedelta(days=7)
_FAILED = "failed"


#: Takes the number of bytes to write, and gives the function that is told of those bytes as they are written.
Progress = Callable[[int], AbstractContextManager[Advance]]


class Ranks:
    """This process alone."""

    rank, size = 0, 1

    def __init__(self, progress: Progress) -> None:
        self.progress = progress

    def run(self, jobs: Sequence[Job], advance: Advance) -> dict[int, Finished]:
        """On rank 0: have each rank write its job, and return every item's result by its number."""
        from lrshim.writing import workers

        return workers.run(jobs[0], advance)


ALONE = Ranks(lambda total: nullcontext(lambda size: None))


class TorchrunRanks(Ranks):
    def __init__(self, progress: Progress) -> None:
        import torch.distributed

        super().__init__(progress)
        dist: Any = torch.distributed
        self._dist = dist
        with _reporting_lost_ranks():
            store, self.rank, self.size = next(dist.rendezvous("env://", timeout=_TO_JOIN))
            # torchrun's store outlives a restart of the ranks.
            self._store = dist.PrefixStore(f"lrshim/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
            dist.init_process_group("gloo", timeout=_TO_WAIT, world_size=self.size, rank=self.rank, store=self._store)
        self._is_in_a_job = False

    def run(self, jobs: Sequence[Job], advance: Advance) -> dict[int, Finished]:
        self._is_in_a_job = True
        results = self._write(self._scatter([(os.getcwd(), job) for job in jobs])[1], advance)
        self._is_in_a_job = False
        if error := next((result for result in results if isinstance(result, Exception)), None):
            raise error
        return {number: finished for result in results for number, finished in result.items()}

    def serve(self) -> None:
        """On every other rank: write what rank 0 sends, until rank 0 has finished. Rank 0 reports the outcome."""
        while message := self._scatter(None):
            folder, job = message
            with suppress(OSError):  # a relative path then fails with its own name
                os.chdir(folder)
            self._write(job, lambda size: None)
        self._dist.destroy_process_group()

    def dismiss(self) -> None:
        """On rank 0: let the other ranks exit. If they are still writing, torchrun stops them."""
        if not self._is_in_a_job:
            with suppress(UnreadableError):
                self._scatter([None] * self.size)
                self._dist.destroy_process_group()

    def _scatter(self, messages: list[Any] | None) -> Any:
        received = [None]
        with _reporting_lost_ranks():
            self._dist.scatter_object_list(received, messages)
        return received[0]

    def _write(self, job: Job, advance: Advance) -> list[Any]:
        """Write this rank's job. On rank 0, return each rank's result or error."""
        from lrshim.writing import workers

        result: Any
        try:
            result = workers.run(job, advance, self._has_no_failure)
        except (LrshimError, OSError) as error:
            result = error
            with _reporting_lost_ranks():
                self._store.add(_FAILED, 1)
        results: list[Any] = [None] * self.size
        with _reporting_lost_ranks():
            self._dist.gather_object(result, None if self.rank else results)
        return results

    def _has_no_failure(self) -> bool:
        with _reporting_lost_ranks():
            return not self._store.add(_FAILED, 0)


@contextmanager
def joined(progress: Progress) -> Iterator[Ranks]:
    """Yield the ranks on rank 0. Any other rank serves rank 0, and then exits without entering the block."""
    if not _is_started_by_torchrun():
        yield Ranks(progress)
        return
    ranks = TorchrunRanks(progress)
    if ranks.rank:
        ranks.serve()
        sys.exit(0)
    try:
        yield ranks
    finally:
        ranks.dismiss()


def _is_started_by_torchrun() -> bool:
    """A training job's subprocess inherits torchrun's variables, so torchrun's own command line is required too."""
    has_ranks = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
    return has_ranks and sys.orig_argv[1:4] == ["-u", "-m", "lrshim"]


@contextmanager
def _reporting_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = f"A rank has died or cannot be reached ({str(error).splitlines()[0]:.200})."
        raise UnreadableError(cause, "Run the same command again.") from None
