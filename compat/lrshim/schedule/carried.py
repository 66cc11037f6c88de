"""A schedule that rides on another scheduler's counter."""

from __future__ import annotations

from dataclasses import dataclass, replace

from lrshim.schedule.clock import Clock
from lrshim.schedule.state import State


@dataclass(frozen=True)
class Carried:
    """`state` stands where the carrier's counter, which runs on `clock`, reads `origin`."""

    state: State
    carrier: str
    clock: Clock
    origin: float

    def tick(self, counter: float) -> float:
        """The carried curve's tick at a reading of the carrier's counter."""
        state = self.state
        if self.clock.unit == state.clock.unit == "sample":
            return state.position + (counter - self.origin)
        return max(0, state.clock.advance(state.position, self.clock.updates_between(self.origin, counter)))

    def at(self, counter: float) -> State:
        known = self.clock.per_update is not None
        updates = round(self.clock.updates_between(self.origin, counter)) if known else 0
        return replace(self.state, position=self.tick(counter), step=max(0, self.state.step + updates))
