"""A scheduler at one point of a run: its settings, its optimizer's groups and its counter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from lrshim.schedule.clock import NONE_SKIPPED, Clock, Skipped
from lrshim.schedule.values import FrozenMap
from lrshim.scheduler.formula import Formula, Settings

if TYPE_CHECKING:
    from lrshim.schedule.curve import Curve
    from lrshim.schedule.state import State
    from lrshim.scheduler.releases import Release

    class _HasFormula(Protocol):
        @property
        def formula(self) -> Formula: ...


SchedulerT = TypeVar("SchedulerT", bound="_HasFormula")


@dataclass(frozen=True)
class SetupOf(Generic[SchedulerT]):
    """A scheduler with its settings and its optimizer's groups, at one value of its counter.

    Outside this package, use it as `lrshim.scheduler.Setup`, whose `scheduler` has the type `Scheduler`.
    """

    scheduler: SchedulerT
    settings: Settings
    groups: Sequence[Settings]
    clock: Clock
    counter: float
    #: The optimizer steps that are done, and those that remain (None if the run's length is not known).
    step: int = 0
    to_go: int | None = None
    #: True if the scheduler has just been built, and loads no state dict.
    fresh: bool = False
    skipped: Skipped = NONE_SKIPPED
    #: The framework's release, from among its launcher's `releases`. None if it is not known.
    release: Release | None = None
    #: If the framework's own loop resumes the run: the samples that it must skip and its batch size, each None if
    #: it is not known.
    data: tuple[int | None, int | None] | None = None

    @property
    def last(self) -> float | None:
        """The counter's value at the end of the run, or None if the run's length is not known."""
        return None if self.to_go is None else self.clock.advance(self.counter, self.to_go)

    @property
    def iteration_for_the_data(self) -> int:
        """The iteration at which a loop that skips whole batches comes nearest to the run's position in the data."""
        samples, batch_size = self.data or (None, None)
        return round(samples / batch_size) if samples is not None and batch_size else self.step + self.skipped.steps

    @property
    def base_lrs(self) -> list[float]:
        """The learning rate that each of the optimizer's groups must be built with."""
        return self.scheduler.formula.base_lrs(self.settings, self.groups)

    @property
    def rates(self) -> list[float]:
        """Each group's learning rate at the current value of the counter."""
        formula = self.scheduler.formula
        return [formula.lr_curve(self.settings, group).at(self.counter) for group in self.groups]

    def state(self, lr_curve: Callable[[Settings], Curve] | None = None) -> State:
        """Return the schedule as a State. `lr_curve`, if given, builds each group's curve in place of the formula."""
        from lrshim.schedule.state import Group, State  # imported late, as stepping an adapter does not need it

        formula, settings = self.scheduler.formula, self.settings
        options = [FrozenMap(group) for group in self.groups]
        distinct: dict[FrozenMap, Group] = {}
        for group in dict.fromkeys(options):
            curve = lr_curve(group) if lr_curve else formula.lr_curve(settings, group)
            weight_decay = formula.weight_decay_curve(settings, group)
            distinct[group] = Group(curve, weight_decay, group, formula.momentum_curve(settings, group))
        return State(
            tuple(distinct[group] for group in options),
            self.clock,
            self.counter,
            self.step,
            end=formula.end(settings),
            known_until=formula.known_until(settings),
            scheduler=formula.name,
            settings=FrozenMap(settings),
        )


#: A Setup, for the base classes of a Scheduler's parts, which are defined before Scheduler.
AnySetup = SetupOf[Any]
