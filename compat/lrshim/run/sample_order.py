"""How a run draws its samples, and where it stands in them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from lrshim.errors import CheckpointError, ContradictionError, MissingFactError, SettingsError

#: `shuffle`: none; torch's permutation of the whole data for seed + epoch; or one of whole batches for the epoch alone,
#: which is either of all samples or of each rank's own share.
SEQUENTIAL, SEEDED, CYCLIC, CYCLIC_BY_RANK = "sequential", "seeded", "cyclic", "cyclic by rank"
#: `padding`: an epoch goes on with its own first samples until each rank has a whole micro-batch, or until the ranks
#: have equally many samples. Or there is one pass, over data that is long enough for the run.
TO_BATCHES, TO_RANKS, ONE_PASS = "to batches", "to ranks", "one pass"
_MOST_LENGTHS = 1 << 16


class UnknownOrder(NamedTuple):
    """A run's order cannot be reproduced. `cause` is a sentence on why."""

    cause: str


class SampleOrder(NamedTuple):
    """docs/formats.md explains each field."""

    shuffle: str
    padding: str
    ranks: int
    micro_batch_size: int
    batch_size: int
    seed: int = 0
    reshuffles: bool = True
    drop_last: bool = False
    #: True if an optimizer step can have micro-batches of two epochs. None if that is not known.
    steps_span_epochs: bool | None = None
    #: The optimizer steps that are done, as pairs of their number and their batch size.
    done: tuple[tuple[int, int], ...] = ()
    #: The training loop's count of optimizer steps at that point, and at the run's end.
    first_step: int = 0
    until: int | None = None
    #: What the checkpoint shows of an epoch's length, at the first batch size, and what the user has said of the data.
    steps_per_epoch: int | None = None
    dataset_length: int | None = None

    @property
    def samples_at_once(self) -> int:
        """The samples in one micro-batch of every rank."""
        return self.ranks * self.micro_batch_size

    def epoch_samples(self, length: int) -> int:
        """Return how many samples an epoch draws from data of this length, with those that it draws twice."""
        at_once = self.samples_at_once
        if self.padding == ONE_PASS:
            return length
        if self.padding == TO_RANKS:
            length = _round_up(length, self.ranks)
        if self.drop_last:
            return length // at_once * at_once
        return _round_up(length, at_once) if self.padding == TO_BATCHES and self.ranks > 1 else length

    def epoch_slots(self, length: int) -> int:
        """Return an epoch's length in the positions that steps count. A short micro-batch has empty positions."""
        samples = self.epoch_samples(length)
        return _round_up(samples, self.samples_at_once) if self.steps_span_epochs else samples

    def advance(self, position: int, steps: int, batch_size: int, length: int) -> int:
        """Return the position after some optimizer steps. A position counts the slots of all epochs."""
        slots = self.epoch_slots(length)
        epoch, offset = divmod(position, slots)
        left = -(-(slots - offset) // batch_size)
        if self.steps_span_epochs or steps < left:
            return position + steps * batch_size
        epochs, rest = divmod(steps - left, -(-slots // batch_size))
        return (epoch + 1 + epochs) * slots + rest * batch_size

    def position(self, length: int) -> int:
        position = 0
        for steps, batch_size in self.done:
            position = self.advance(position, steps, batch_size, length)
        return position

    def after(self, steps: int) -> SampleOrder:
        """Return the order after more optimizer steps."""
        done = self.done
        if done and done[-1][1] == self.batch_size:
            done = (*done[:-1], (done[-1][0] + steps, self.batch_size))
        elif steps:
            done = (*done, (steps, self.batch_size))
        return self._replace(done=done, first_step=self.first_step + steps)

    def require_length(self, length: int) -> None:
        """Raise if the run cannot have had data of this length, or if its steps depend on a fact that is not known."""
        if self.dataset_length not in (None, length):
            raise ContradictionError(
                f"The dataset has {length} samples, and the run's had {self.dataset_length}.", _SAME_DATA
            )
        samples, batch_size = self.epoch_samples(length), self.done[0][1] if self.done else self.batch_size
        if not samples:
            raise SettingsError(f"The dataset has {length} samples, which is not one whole batch.", _SAME_DATA)
        steps = -(-samples // batch_size)
        if self.steps_per_epoch not in (None, steps):
            raise ContradictionError(
                f"A dataset of {length} samples has {steps} optimizer steps in an epoch, at a batch size of "
                f"{batch_size}. The checkpoint's epochs have {self.steps_per_epoch}.",
                _SAME_DATA,
            )
        if self.steps_span_epochs is None and _round_up(samples, self.samples_at_once) % batch_size:
            raise MissingFactError(
                "An epoch ends in the middle of an optimizer step's micro-batches, and the checkpoint does not show "
                "whether that step goes on into the next epoch.",
                "data_order",
                fix="Add steps_span_epochs=true or steps_span_epochs=false to --data-order.",
            )

    def possible_lengths(self, period: int) -> Iterable[int]:
        """Return lengths that stand for all that the data can have, where `period` is a multiple of every batch."""
        if self.dataset_length:
            return [self.dataset_length]
        if not self.steps_per_epoch:
            return range(1 << 30, (1 << 30) + period)
        batch_size = self.done[0][1] if self.done else self.batch_size
        near = range(max(1, (self.steps_per_epoch - 2) * batch_size), (self.steps_per_epoch + 1) * batch_size)
        return [length for length in near if -(-self.epoch_samples(length) // batch_size) == self.steps_per_epoch]

    def draws_like(self, other: SampleOrder, for_lengths: Callable[[Iterable[bool]], bool] = all) -> bool:
        """True if another loader gives each remaining step the same samples, for all lengths that the data can have.

        With `for_lengths=any`, one such length is enough.
        """
        kinds = {
            (o.shuffle, o.batch_size, *((o.seed, o.reshuffles) if o.shuffle == SEEDED else ())) for o in (self, other)
        }
        period = math.lcm(self.samples_at_once, other.samples_at_once, self.batch_size)
        if len(kinds) > 1 or self.shuffle in (CYCLIC, CYCLIC_BY_RANK) or period > _MOST_LENGTHS:
            return False
        if self.padding == ONE_PASS:
            # Only a stated length says that the other loader is given the same dataset.
            return bool(self.dataset_length) and _total(self.done) == _total(other.done)
        if not (self.dataset_length or self.steps_per_epoch or self.done == other.done):
            return False
        return for_lengths(self._epochs_match(other, length) for length in self.possible_lengths(period))

    def _epochs_match(self, other: SampleOrder, length: int) -> bool:
        samples = self.epoch_samples(length)
        if samples != other.epoch_samples(length) or not samples:
            return samples == other.epoch_samples(length)
        if (
            self.steps_span_epochs != other.steps_span_epochs
            and _round_up(samples, self.samples_at_once) % self.batch_size
        ):
            return False
        return divmod(self.position(length), self.epoch_slots(length)) == divmod(
            other.position(length), other.epoch_slots(length)
        )

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any], label: object) -> SampleOrder:
        try:
            order = cls(**{**stored, "done": tuple((int(steps), int(size)) for steps, size in stored["done"])})
            sizes = (order.ranks, order.micro_batch_size, order.batch_size, *(size for _, size in order.done))
            counts = (
                order.seed,
                order.first_step,
                order.until or 0,
                order.steps_per_epoch or 0,
                order.dataset_length or 0,
            )
            is_whole = all(type(count) is int for count in (*sizes, *counts)) and min(sizes) > 0
        except (KeyError, TypeError, ValueError):
            is_whole = False
        if not is_whole or order.shuffle not in (SEQUENTIAL, SEEDED, CYCLIC, CYCLIC_BY_RANK):
            raise CheckpointError("The record of the samples' order is damaged.", "Convert the run again.", path=label)
        return order


_SAME_DATA = "Give the run's own training data, after any filtering or packing."


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _total(done: Iterable[tuple[int, int]]) -> int:
    return sum(steps * batch_size for steps, batch_size in done)
