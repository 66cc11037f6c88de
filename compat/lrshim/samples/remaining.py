"""The indexes that the unbroken run would draw, from its next optimizer step to its end."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, overload

from lrshim import registry
from lrshim.errors import SettingsError, missing
from lrshim.run.sample_order import CYCLIC, CYCLIC_BY_RANK, ONE_PASS, SEQUENTIAL, SampleOrder
from lrshim.samples.batches import BatchSampler

#: How many indexes are made into a list at a time.
_BLOCK = 1 << 14


class RemainingSamples(Sequence[int]):
    """What `lrshim.remaining_samples` returns. Only one epoch's permutation is in memory, as a tensor."""

    def __init__(self, order: SampleOrder, dataset_length: int) -> None:
        order.require_length(dataset_length)
        if order.until is None:
            raise missing("until", "The run's end is not known", "the optimizer steps in the whole run")
        self.order, self._length = order, dataset_length
        #: The training loop's count of optimizer steps before the first of these samples, and after the last.
        self.first_step, self.until = order.first_step, order.until
        self.batch_size = order.batch_size
        self._samples, self._slots = order.epoch_samples(dataset_length), order.epoch_slots(dataset_length)
        self._start = order.position(dataset_length)
        self._permutation: tuple[tuple[int, int], Any] | None = None
        if order.padding == ONE_PASS and (needed := self._drawn_before(self.until)) > dataset_length:
            raise SettingsError(
                f"The dataset has {dataset_length} samples, and the run draws {needed} in one pass.",
                "Build the dataset as the source's launch did, for the whole run.",
            )

    def _drawn_before(self, step: int) -> int:
        """Return how many samples the run has drawn, from its very start, before an optimizer step."""
        position = self.order.advance(self._start, step - self.first_step, self.batch_size, self._length)
        if self.order.padding == ONE_PASS:
            return sum(steps * size for steps, size in self.order.after(step - self.first_step).done)
        epoch, offset = divmod(position, self._slots)
        return epoch * self._samples + min(offset, self._samples)

    def step(self, step: int) -> list[int]:
        """Return the indexes of one optimizer step, which is numbered as the training loop counts."""
        if not self.first_step <= step < self.until:
            cause = f"There is no step {step}: the samples are those of steps {self.first_step} to {self.until - 1}."
            raise SettingsError(cause, "Load the checkpoint first, and count the optimizer steps from the run's start.")
        return self._between(self._drawn_before(step), self._drawn_before(step + 1))

    def batch_sampler(
        self, micro_batch_size: int, *, ranks: int, rank: int | str, step: int | Callable[[], int]
    ) -> BatchSampler:
        """Return one rank's micro-batches from an optimizer step on, for a DataLoader's `batch_sampler`.

        `rank="all"` gives every rank's in turn, for a wrapper that deals them out. `step` may be a function, which is
        called when the loader starts.
        """
        return BatchSampler(
            self.step, range(self.first_step, self.until), self.batch_size, micro_batch_size, ranks, rank, step
        )

    def __len__(self) -> int:
        return self._drawn_before(self.until) - self._drawn_before(self.first_step)

    @overload
    def __getitem__(self, index: int) -> int: ...

    @overload
    def __getitem__(self, index: slice) -> list[int]: ...

    def __getitem__(self, index: int | slice) -> int | list[int]:
        drawn = range(self._drawn_before(self.first_step), self._drawn_before(self.until))[index]
        if isinstance(drawn, int):
            return self._between(drawn, drawn + 1)[0]
        return (
            self._between(drawn.start, drawn.stop) if drawn.step == 1 else [self._between(n, n + 1)[0] for n in drawn]
        )

    def __iter__(self) -> Iterator[int]:
        for start in range(0, len(self), _BLOCK):
            yield from self[start : start + _BLOCK]

    def __repr__(self) -> str:
        return f"<{len(self):,} remaining samples, for steps {self.first_step} to {self.until - 1}>"

    def _between(self, start: int, stop: int) -> list[int]:
        found: list[int] = []
        while start < stop:
            epoch, offset = divmod(start, self._samples)
            count = min(stop - start, self._samples - offset)
            found += self._in_an_epoch(epoch, range(offset, offset + count))
            start += count
        return found

    def _in_an_epoch(self, epoch: int, offsets: range) -> list[int]:
        order, size = self.order, self.order.micro_batch_size
        if order.shuffle == SEQUENTIAL:
            return [offset % self._length for offset in offsets]
        if order.shuffle == CYCLIC:
            return self._permuted(self._length // size * size, epoch, offsets)
        if order.shuffle == CYCLIC_BY_RANK:
            share, at_once = self._samples // order.ranks, order.samples_at_once
            places = self._permuted(share, epoch, [offset // at_once * size + offset % size for offset in offsets])
            return [offset % at_once // size * share + place for offset, place in zip(offsets, places, strict=True)]
        seed = order.seed + (epoch if order.reshuffles else 0)
        return self._permuted(self._length, seed, [offset % self._length for offset in offsets])

    def _permuted(self, length: int, seed: int, places: Sequence[int]) -> list[int]:
        if self._permutation is None or self._permutation[0] != (length, seed):
            self._permutation = None  # frees the last epoch's before the next is made
            self._permutation = (length, seed), registry.load(registry.PERMUTATION)(length, seed)
        indexes: list[int] = self._permutation[1][list(places)].tolist()
        return indexes
