"""The flags that give the rest of a run a new plan."""

from __future__ import annotations

from typing import NamedTuple

from lrshim.reading.needs import Needs
from lrshim.schedule.state import State


class NewPlan(NamedTuple):
    """The arguments of `lrshim.replan`."""

    end: int | None = None
    decay: str | None = None
    floor: float | None = None
    rewarm: int | None = None
    peak: float | None = None

    def __bool__(self) -> bool:
        return any(value is not None for value in self)

    @property
    def needs(self) -> Needs:
        return Needs(end=bool(self) and self.end is None)

    def applied_to(self, schedule: State) -> State:
        if not self:
            return schedule
        from lrshim.schedule.replan import apply_new_plan

        return apply_new_plan(schedule, *self)
