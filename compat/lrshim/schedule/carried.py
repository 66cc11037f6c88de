"""A carried schedule: the source run's curve, followed by a scheduler of another framework."""

from __future__ import annotations

from dataclasses import dataclass, replace

from lrshim.schedule import json_form
from lrshim.schedule.clock import Clock
from lrshim.schedule.state import State, read_state

_FORMAT = "lrshim.carried"


@dataclass(frozen=True)
class Carried:
    """A source run's schedule, tied to the counter of the scheduler that now follows it (the carrier).

    The run is at `state` when the carrier's counter reads `origin`. `clock` is the clock of that counter.
    """

    state: State
    carrier: str
    clock: Clock
    origin: float

    def to_json(self) -> str:
        return json_form.dumps(self, _FORMAT)

    @staticmethod
    def from_json(stored: object) -> Carried:
        readers = {"state": read_state, "carrier": json_form.text, "clock": json_form.clock, "origin": json_form.number}
        return json_form.loads(stored, _FORMAT, lambda data: json_form.build(Carried, data, readers))

    def tick(self, counter: float) -> float:
        """Return the position on the source's curve when the carrier's counter reads `counter`."""
        state = self.state
        if self.clock.unit == state.clock.unit == "sample":
            return state.position + (counter - self.origin)
        return max(0, state.clock.advance(state.position, self.clock.steps_between(self.origin, counter)))

    def at(self, counter: float) -> State:
        """Return the source's State when the carrier's counter reads `counter`."""
        known = self.clock.per_update is not None
        updates = round(self.clock.steps_between(self.origin, counter)) if known else 0
        return replace(self.state, position=self.tick(counter), step=max(0, self.state.step + updates))
