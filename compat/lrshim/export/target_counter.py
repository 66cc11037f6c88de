"""Puts a State on a target's counter."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from lrshim.schedule.carried import Carried
from lrshim.schedule.clock import Clock, epoch_clock
from lrshim.schedule.regroup import fitted
from lrshim.schedule.state import State
from lrshim.scheduler import Scheduler, releases
from lrshim.scheduler.releases import Release


def counter_for(state: State, scheduler: Scheduler) -> tuple[Clock, float]:
    """Return the target's clock, and what its counter would read had it run from the start."""
    if scheduler.formula.unit == state.clock.unit != "step":
        return state.clock, state.position
    if scheduler.formula.unit == "sample":
        clock = Clock("sample", state.known_batch_size())
    elif scheduler.formula.unit == "epoch":
        clock = epoch_clock(state.steps_per_epoch)
        return clock, state.step / round(1 / clock.size)
    else:
        clock = Clock("step", (state.processes or 1) if scheduler.formula.stepped_per_process else 1)
    state.clock.require_size()
    return clock, state.step * clock.size


def release_for(state: State, scheduler: Scheduler) -> Release | None:
    """Return the release that the user gave, or else the source's release if the run stays in its framework."""
    version = state.to_version or (state.from_version if state.framework == scheduler.framework else None)
    return releases.named(version, scheduler.launcher.releases) if version and scheduler.launcher.releases else None


def carry(state: State, scheduler: Scheduler, groups: Sequence[Mapping[str, Any]] | None) -> Carried:
    """Put a State on a scheduler's counter, for an optimizer with these groups if they are known."""
    clock, counter = counter_for(state, scheduler)
    return Carried(fitted(state, groups) if groups else state, scheduler.name, clock, counter)
