"""The training loop's own counters, which skipped updates and ramps part from the scheduler's."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from functools import reduce

from lrshim.schedule.values import FrozenMap


@dataclass(frozen=True)
class Progress:
    iteration: int | None = None
    samples: int | None = None
    skipped: int | None = None
    epoch: int | None = None
    #: Adam counts the updates that were really made.
    optimizer_steps: int | None = None
    loss_scaling: bool = False
    #: By how much a conversion set the loop's iteration ahead of the scheduler, to keep the place in the data.
    offset: int = 0
    #: By how much a conversion left the optimizer's step ahead of the loop's iteration. None if it did not record that.
    optimizer_offset: int | None = 0
    #: Where each counter came from.
    origins: FrozenMap = field(default_factory=FrozenMap)

    def counting(self, origin: str, **counters: int | None) -> Progress:
        """With counters that outrank its own; None leaves one as it is."""
        known = {name: value for name, value in counters.items() if value is not None}
        return replace(self, **known, origins=FrozenMap({**self.origins, **dict.fromkeys(known, origin)}))  # type: ignore[arg-type]

    def completed_by(self, other: Progress) -> Progress:
        absent = {item.name: getattr(other, item.name) for item in fields(self) if getattr(self, item.name) is None}
        origins = FrozenMap({**other.origins, **self.origins})
        return replace(self, **absent, loss_scaling=self.loss_scaling or other.loss_scaling, origins=origins)

    @staticmethod
    def joined(several: Iterable[Progress]) -> Progress:
        """The first known value of each counter."""
        return reduce(Progress.completed_by, several, Progress())

    def skips_explain(self, step: int) -> bool:
        """Whether skipped updates are why a scheduler at this update is behind the loop's iteration."""
        iteration = self.iteration or 0
        if iteration - step == self.skipped:
            return True
        likely = likely_skips(iteration) if self.loss_scaling else min(likely_skips(iteration), iteration // 4)
        # Where the loop counts samples, they say more than an Adam that may be older than this schedule.
        updates_were_made = self.samples is None and (self.optimizer_steps or 0) > step
        return iteration - step <= (likely if self.skipped is None else self.skipped) and not updates_were_made


def likely_skips(iteration: int) -> int:
    """The most updates that a healthy loss scaler skips: some while it settles, then one in each window."""
    return 32 + iteration // 50
