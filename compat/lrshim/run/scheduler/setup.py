"""A scheduler at work: its settings, its groups and its counter."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lrshim.run.scheduler.formula import Settings
from lrshim.schedule.clock import NO_LEAD, Clock, Lead
from lrshim.schedule.values import FrozenMap

if TYPE_CHECKING:
    from lrshim.run.releases import Release
    from lrshim.run.scheduler import Scheduler
    from lrshim.schedule.state import State


@dataclass(frozen=True)
class Setup:
    """A scheduler with its settings and its optimizer's groups, at a reading of its counter."""

    scheduler: Scheduler
    settings: Settings
    groups: Sequence[Settings]
    clock: Clock
    counter: float
    #: Updates done, and updates to go if that is known.
    step: int = 0
    to_go: int | None = None
    #: Just built, with no state loaded.
    fresh: bool = False
    lead: Lead = NO_LEAD
    #: The one of the scheduler's releases that it runs on, if that is known.
    release: Release | None = None
    #: For a launcher's own loop: the samples that it is to skip and its batch size, each None if not known.
    data: tuple[int | None, int | None] | None = None

    @property
    def last(self) -> float | None:
        """The counter when the run ends."""
        return None if self.to_go is None else self.clock.advance(self.counter, self.to_go)

    @property
    def iteration_for_the_data(self) -> int:
        """The iteration at which a loop that skips whole batches goes on with the data, or comes nearest to it."""
        samples, batch_size = self.data or (None, None)
        return round(samples / batch_size) if samples is not None and batch_size else self.step + self.lead.updates

    @property
    def rates(self) -> list[float]:
        return [self.scheduler.rate(self.settings, group).at(self.counter) for group in self.groups]

    def state(self, stock: bool = False) -> State:
        """The schedule; with `stock`, including the faults that the adapter corrects."""
        from lrshim.schedule.state import Group, State  # stepping an adapter has no need of these

        scheduler, settings = self.scheduler, self.settings
        groups: dict[FrozenMap, Group] = {}
        options = [FrozenMap(group) for group in self.groups]
        for group in dict.fromkeys(options):
            rate = scheduler.stock_rate(self, group) if stock else scheduler.rate(settings, group)
            groups[group] = Group(
                rate, scheduler.weight_decay(settings, group), group, scheduler.momentum(settings, group)
            )
        return State(
            tuple(groups[group] for group in options),
            self.clock,
            self.counter,
            self.step,
            end=scheduler.end(settings),
            known_until=scheduler.known_until(settings),
            scheduler=scheduler.name,
            settings=FrozenMap(settings),
        )
