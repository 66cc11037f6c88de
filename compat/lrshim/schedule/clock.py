"""How far a scheduler's counter moves in each optimizer step."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from lrshim.errors import missing
from lrshim.schedule.values import FrozenMap

if TYPE_CHECKING:
    from lrshim.schedule.curve import Floats

UNITS = ("step", "sample", "epoch")


class Leg(NamedTuple):
    """A series of optimizer steps that each move the scheduler's counter by the same amount."""

    #: The index of the first optimizer step of the series, and the scheduler's counter just before that step.
    update: int
    position: float
    #: Scheduler steps per optimizer step.
    size: float


class Skipped(NamedTuple):
    """The optimizer steps that a loss scaler skipped, by which the training loop is ahead of its scheduler."""

    steps: int = 0
    #: The same distance in samples, or None if the batch size is not known.
    samples: int | None = None


NONE_SKIPPED = Skipped()


@dataclass(frozen=True)
class Clock:
    """The unit that a scheduler counts in, and how many of those units one optimizer step takes."""

    unit: str = "step"
    #: Scheduler steps per optimizer step. None if the scheduler counts samples and the batch size is not known.
    per_update: float | None = 1
    #: A batch-size ramp, as (stop, size) pairs: an optimizer step that starts before the counter reaches `stop` moves
    #: the counter by `size`, and not by `per_update`.
    ramp: tuple[tuple[float, float], ...] = ()
    #: The launcher's own flags for the ramp, so that an export can repeat them.
    ramp_flags: FrozenMap = field(default_factory=FrozenMap)

    @property
    def size(self) -> float:
        """The number of scheduler steps per optimizer step, once any batch-size ramp is over."""
        return self.require_size()

    def require_size(self) -> float:
        """Return the scheduler steps per optimizer step, or ask for the batch size if that is not known."""
        if self.per_update is None:
            raise missing(
                "batch_size",
                "The scheduler counts samples, and the batch size is not recorded",
                "the samples in one optimizer step over all ranks, a whole number such as 2048; if your loop "
                "advances the scheduler by 1 each step, give --step instead",
            )
        return self.per_update

    def ramps_after(self, position: float) -> bool:
        """Return True if the batch-size ramp is still going on at this position."""
        return bool(self.ramp) and position < self.ramp[-1][0]

    def delayed(self, delay: float) -> Clock:
        """Return this clock with each change of batch size `delay` scheduler steps later."""
        return replace(self, ramp=tuple((max(0, stop + delay), size) for stop, size in self.ramp))

    def legs(self, start: float) -> list[Leg]:
        """Split the optimizer steps from position `start` on into series of one batch size. The last never ends."""
        legs, update, position = [], 0, start
        for stop, size in self.ramp:
            if position < stop:
                legs.append(Leg(update, position, size))
                count = math.ceil((stop - position) / size)
                update, position = update + count, position + count * size
        return [*legs, Leg(update, position, self.size)]

    def advance(self, start: float, updates: float) -> float:
        """Return the scheduler's position after `updates` optimizer steps from position `start`."""
        if not self.ramp:
            return start + updates * self.size
        legs = self.legs(start)
        leg = next((leg for leg in reversed(legs) if leg.update <= updates), legs[0])
        return leg.position + (updates - leg.update) * leg.size

    def advance_all(self, start: float, updates: Floats) -> Floats:
        """Return the position after each number of optimizer steps in an ascending array, counted from `start`."""
        first, *later = self.legs(start)
        positions = first.position + updates * first.size
        for leg in later:
            cut = int(updates.searchsorted(leg.update))
            positions[cut:] = leg.position + (updates[cut:] - leg.update) * leg.size
        return positions

    def steps_between(self, start: float, stop: float) -> float:
        """Return the number of optimizer steps between two positions; a fraction if no step lands on `stop`."""
        legs = self.legs(start)
        leg = next((leg for leg in reversed(legs) if leg.position <= stop), legs[0])
        updates = leg.update + (stop - leg.position) / leg.size
        nearest = round(updates)
        # Fractional epochs never add up exactly.
        slack = 1e-6 if self.unit == "epoch" else 1e-9
        return nearest if abs(updates - nearest) < slack else updates


def epoch_clock(steps_per_epoch: int | None) -> Clock:
    if steps_per_epoch is None:
        raise missing(
            "steps_per_epoch", "The schedule counts epochs", "the optimizer steps in one epoch, a whole number"
        )
    return Clock("epoch", 1 / steps_per_epoch)
