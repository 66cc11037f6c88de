"""The training loop's own counters. Skipped optimizer steps and batch ramps make them differ from the scheduler's."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

from lrshim.schedule.values import FrozenMap


class Progress(NamedTuple):
    iteration: int | None = None
    samples: int | None = None
    skipped: int | None = None
    epoch: int | None = None
    #: The optimizer's own count, which leaves out the steps that a loss scaler skipped.
    optimizer_steps: int | None = None
    loss_scaling: bool = False
    #: By how much a conversion set the loop's iteration ahead of the scheduler, to keep the position in the data.
    offset: int = 0
    #: By how much a conversion left the optimizer's step ahead of the loop's iteration. None if that is not recorded.
    optimizer_offset: int | None = 0
    #: Where each counter came from, by the counter's name.
    origins: FrozenMap = FrozenMap()

    def with_counters(self, origin: str, **counters: int | None) -> Progress:
        """Return a copy with these counters. None leaves a counter as it is."""
        known = {name: value for name, value in counters.items() if value is not None}
        if not known:
            return self
        return self._replace(**known, origins=FrozenMap({**self.origins, **dict.fromkeys(known, origin)}))  # type: ignore[arg-type]

    def completed_by(self, other: Progress) -> Progress:
        """Return a copy that takes each counter that it lacks from `other`."""
        absent = {name: getattr(other, name) for name in self._fields if getattr(self, name) is None}
        origins = FrozenMap({**other.origins, **self.origins})
        return self._replace(**absent, loss_scaling=self.loss_scaling or other.loss_scaling, origins=origins)

    def skips_explain(self, step: int) -> bool:
        """True if skipped optimizer steps are why a scheduler at `step` is behind the loop's iteration."""
        iteration = self.iteration or 0
        if iteration - step == self.skipped:
            return True
        most = self.skipped
        if most is None:
            most = likely_skips(iteration) if self.loss_scaling else min(likely_skips(iteration), iteration // 4)
        # Where the loop counts samples, they say more than an optimizer that may be older than this schedule.
        steps_were_made = self.samples is None and (self.optimizer_steps or 0) > step
        return iteration - step <= most and not steps_were_made


NO_PROGRESS = Progress()


def join_progress(several: Iterable[Progress]) -> Progress:
    """Return the first known value of each counter."""
    return reduce(Progress.completed_by, several, NO_PROGRESS)


def likely_skips(iteration: int) -> int:
    """Return the most optimizer steps that a healthy loss scaler skips: some while it settles, then one a window."""
    return 32 + iteration // 50
