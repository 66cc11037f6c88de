"""What a framework's module hands to the registry."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lrshim.dialects.arguments import Arguments, Recipes
    from lrshim.dialects.scheduler import Scheduler
    from lrshim.schedule.clock import Clock


@dataclass(frozen=True)
class Dialect:
    #: Plainest first, which is the order in which exports prefer them.
    schedulers: tuple[Scheduler, ...]
    #: The facts in this framework's launch arguments; None for another framework's.
    read_launch: Callable[[Arguments], Recipes | None] = lambda arguments: None
    #: Schedulers that have no fixed curve, by a key that only their state has or by their short name.
    refused: Mapping[str, str] = field(default_factory=dict)
    #: The clock for a batch ramp as its users spell it, given the clock without one.
    read_ramp: Callable[[Any, Clock], Clock] = lambda spelled, clock: clock
    #: Other spellings of the framework's name.
    aliases: tuple[str, ...] = ()
