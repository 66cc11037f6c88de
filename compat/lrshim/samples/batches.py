"""Deals each optimizer step's samples out to the ranks and to their micro-batches."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from lrshim.errors import SettingsError, require, warn

ALL_RANKS = "all"


class MicroBatch(NamedTuple):
    indexes: list[int]
    #: Multiplying the micro-batch's mean loss by this makes the step's loss the mean over the step's samples.
    loss_weight: float = 1.0


def split(samples: list[int], count: int, most: int) -> list[MicroBatch]:
    """Return `count` micro-batches of at most `most` samples. None is empty, since every rank has to take part."""
    # Repeating all of a short step's samples alike leaves their mean as it is.
    repeated = samples * (count // math.gcd(len(samples), count))
    if (size := len(repeated) // count) <= most:
        return [MicroBatch(repeated[start : start + size]) for start in range(0, len(repeated), size)]
    parts = [samples[len(samples) * index // count : len(samples) * (index + 1) // count] for index in range(count)]
    return [MicroBatch(part or samples[:1], len(part) * count / len(samples)) for part in parts]


class BatchSampler:
    """One rank's micro-batches, as lists of indexes. Every optimizer step has the same number of them."""

    def __init__(
        self,
        samples_of: Callable[[int], list[int]],
        steps: range,
        batch_size: int,
        micro_batch_size: int,
        ranks: int,
        rank: int | str,
        step: int | Callable[[], int],
    ) -> None:
        for name, value in (("micro_batch_size", micro_batch_size), ("ranks", ranks)):
            require(type(value) is int and value > 0, f"{name} is {value!r:.40}. Give a whole number of 1 or more")
        require(rank == ALL_RANKS or rank in range(ranks), f'rank is {rank!r:.40}. Give 0 to {ranks - 1}, or "all"')
        if batch_size % (ranks * micro_batch_size):
            raise SettingsError(
                f"The run's global batch of {batch_size} samples is no multiple of {ranks} ranks times "
                f"{micro_batch_size} samples.",
                "Choose another micro-batch size, or convert the run with --to-batch-size.",
            )
        #: The micro-batches that each rank has to accumulate in one optimizer step.
        self.accumulation = batch_size // (ranks * micro_batch_size)
        #: False for a loop that weights its micro-batches by their sizes itself.
        self.warns_of_uneven_steps = True
        self._samples_of, self._steps, self._step = samples_of, steps, step
        self._size, self._ranks = micro_batch_size, ranks
        self._own = slice(None) if isinstance(rank, str) else slice(rank, None, ranks)
        if not callable(step):
            self._steps = self._steps_left()

    def _steps_left(self) -> range:
        step = self._step() if callable(self._step) else self._step
        if step != self._steps.stop:
            self._samples_of(step)  # refuses a step that the run does not have
        return range(step, self._steps.stop)

    def _micro_batches(self) -> Iterator[tuple[int, MicroBatch]]:
        for step in self._steps_left():
            for batch in split(self._samples_of(step), self.accumulation * self._ranks, self._size)[self._own]:
                yield step, batch

    def __iter__(self) -> Iterator[list[int]]:
        for step, batch in self._micro_batches():
            if batch.loss_weight == 0 or (batch.loss_weight != 1 and self.warns_of_uneven_steps):
                self._warn(step)
            yield batch.indexes

    def _warn(self, step: int) -> None:
        if self._own != slice(None) and not self.warns_of_uneven_steps:
            return
        warn(
            f"Step {step} is the short last one of an epoch, and its samples do not split evenly over the "
            "micro-batches, so some count for more than others. To keep their mean, multiply each micro-batch's loss "
            "by the matching item of the sampler's loss_weights()."
        )

    def loss_weights(self) -> Iterator[float]:
        """Yield a factor for each micro-batch's mean loss. It is 1, except in a short step that splits unevenly."""
        self.warns_of_uneven_steps = False
        return (batch.loss_weight for _, batch in self._micro_batches())

    def __len__(self) -> int:
        return len(self._steps) * len(range(self.accumulation * self._ranks)[self._own])
