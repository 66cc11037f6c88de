"""Works out how many optimizer steps an epoch has.

No file gives the size of the data, but a checkpoint's counters bound it.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Mapping
from typing import Any, NamedTuple

from lrshim.formats.scalars import as_count
from lrshim.schedule.values import is_number

_SIZES = range(1, 1 << 50)


class Batching(NamedTuple):
    """The samples in a batch over all ranks, and the batches in an optimizer step."""

    samples: int
    accumulated: int
    drops_last: bool

    @property
    def batch_size(self) -> int:
        return self.samples * self.accumulated

    def updates(self, size: int, drops_remainder: bool) -> int:
        batches = size // self.samples if self.drops_last else -(-size // self.samples)
        return max(1, batches // self.accumulated if drops_remainder else -(-batches // self.accumulated))


class Epoch(NamedTuple):
    """The length of a saved run's epoch, and the batches with which it had that length."""

    batching: Batching
    updates: int
    #: Whether the release may be one of those, early in 4, that leave out an epoch's last short optimizer step.
    may_drop_remainder: bool

    def under(self, batching: Batching) -> range:
        """Return the lengths that an epoch of the same data can have with other batches."""
        if batching == self.batching:
            return range(self.updates, self.updates + 1)
        counts = []
        for drops in {False, self.may_drop_remainder}:
            first, after = (
                bisect_left(_SIZES, count, key=lambda size: self.batching.updates(size, drops))
                for count in (self.updates, self.updates + 1)
            )
            counts += [batching.updates(size, drops) for size in (_SIZES[first], _SIZES[after - 1])]
        return range(min(counts), max(counts) + 1)


def steps_in_an_epoch(arguments: Mapping[str, Any], state: Mapping[str, Any]) -> int | None:
    """Return the optimizer steps in one epoch, or None if the checkpoint's counters do not agree on that."""
    total, done, epoch = as_count(state.get("max_steps")), as_count(state.get("global_step")), state.get("epoch")
    epochs, by_epochs = arguments.get("num_train_epochs"), not as_count(arguments.get("max_steps"))
    if not (total and done and isinstance(epoch, (int, float)) and is_number(epoch) and epoch > 1e-12):
        return None
    # `epoch` counts batches, of which an epoch's last optimizer step can have fewer.
    near = math.ceil(done / epoch - 1e-6)
    if by_epochs and isinstance(epochs, (int, float)) and is_number(epochs):
        return next((count for count in (near, near - 1) if count > 0 and math.ceil(epochs * count) == total), None)
    return near if near and math.ceil(total / near) == state.get("num_train_epochs") else None
