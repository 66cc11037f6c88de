"""A new plan for the rest of a run, as a step of any command."""

from __future__ import annotations

from typing import NamedTuple

from lrshim.reading.sources import Read
from lrshim.run.given import Given


class Changes(NamedTuple):
    """The arguments of `lrshim.replan`."""

    end: int | None = None
    decay: str | None = None
    floor: float | None = None
    rewarm: int | None = None
    peak: float | None = None

    def __bool__(self) -> bool:
        return any(change is not None for change in self)

    def applied(self, read: Read, given: Given) -> Read:
        if not self:
            return read
        from lrshim.schedule.replan import replanned

        return read._replace(state=replanned(read.state, *self))
