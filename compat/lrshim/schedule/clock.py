"""How a scheduler's counter moves as the updates go by."""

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
    """A series of equal updates: the first one's number, the tick before it, and their size."""

    update: int
    tick: float
    size: float


class Lead(NamedTuple):
    """How far skipped updates have put the training loop ahead of its scheduler."""

    updates: int = 0
    #: None where the batch size is not known.
    samples: int | None = None


NO_LEAD = Lead()


@dataclass(frozen=True)
class Clock:
    """What one tick is, and how many an update takes."""

    unit: str = "step"
    #: None for a count of samples whose batch size nobody has given.
    per_update: float | None = 1
    #: (tick, size): an update that starts before the tick takes `size` ticks instead.
    ramp: tuple[tuple[float, float], ...] = ()
    #: The launcher's own flags for the ramp, so that an export can repeat them.
    ramp_flags: FrozenMap = field(default_factory=FrozenMap)

    @property
    def size(self) -> float:
        """Ticks an update, once any ramp is over."""
        return self.require_size()

    def require_size(self) -> float:
        if self.per_update is None:
            raise missing(
                "batch_size",
                "The scheduler counts samples, and the batch size is not recorded",
                "the samples in one update over all ranks, a whole number such as 2048; if your loop steps it "
                "by 1 an update, give --step instead",
            )
        return self.per_update

    def ramps_after(self, tick: float) -> bool:
        return bool(self.ramp) and tick < self.ramp[-1][0]

    def delayed(self, ticks: float) -> Clock:
        """The same ramp, with each change of size this much later."""
        return replace(self, ramp=tuple((max(0, stop + ticks), size) for stop, size in self.ramp))

    def legs(self, start: float) -> list[Leg]:
        legs, update, tick = [], 0, start
        for stop, size in self.ramp:
            if tick < stop:
                legs.append(Leg(update, tick, size))
                count = math.ceil((stop - tick) / size)
                update, tick = update + count, tick + count * size
        return [*legs, Leg(update, tick, self.size)]

    def advance(self, start: float, updates: float) -> float:
        """The tick that some updates lead to."""
        if not self.ramp:
            return start + updates * self.size
        legs = self.legs(start)
        leg = next((leg for leg in reversed(legs) if leg.update <= updates), legs[0])
        return leg.tick + (updates - leg.update) * leg.size

    def advance_all(self, start: float, updates: Floats) -> Floats:
        """`advance` for an ascending array."""
        first, *later = self.legs(start)
        ticks = first.tick + updates * first.size
        for leg in later:
            cut = int(updates.searchsorted(leg.update))
            ticks[cut:] = leg.tick + (updates[cut:] - leg.update) * leg.size
        return ticks

    def updates_between(self, start: float, stop: float) -> float:
        """The inverse of `advance`; fractional if no update lands on `stop`."""
        legs = self.legs(start)
        leg = next((leg for leg in reversed(legs) if leg.tick <= stop), legs[0])
        updates = leg.update + (stop - leg.tick) / leg.size
        nearest = round(updates)
        # Fractional epochs never add up exactly.
        slack = 1e-6 if self.unit == "epoch" else 1e-9
        return nearest if abs(updates - nearest) < slack else updates


def epoch_clock(steps_per_epoch: int | None) -> Clock:
    if steps_per_epoch is None:
        raise missing("steps_per_epoch", "The schedule counts epochs", "the updates in one epoch, a whole number")
    return Clock("epoch", 1 / steps_per_epoch)
