"""Decides the position at which `lrshim.resume` puts a scheduler.

The call stays in the user's script, so it also runs after each requeue, when the scheduler is already further along
than the source.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Protocol

from lrshim._adapter.groups import Group
from lrshim.errors import LrshimError, warn
from lrshim.export.target_counter import carry
from lrshim.reading.saved_lrs import mismatch
from lrshim.schedule.carried import Carried
from lrshim.schedule.state import State
from lrshim.scheduler import Scheduler


class Adapter(Protocol):
    """The members of a drop-in scheduler that this module reads."""

    _scheduler: Scheduler
    _carried: Carried | None
    _filled_with: list[float] | None

    def _counter(self) -> float: ...

    def _param_groups(self) -> list[Group]: ...

    def _restored_lrs(self) -> list[float]: ...


def advance_to_adapter(adapter: Adapter, source: State) -> State | None:
    """Return the source moved to the adapter's position, if the adapter has already followed its curve further.

    Otherwise return None, and the run resumes at the source's own position.
    """
    if adapter._carried:
        return _advance_along_carried_curve(adapter._carried, adapter._counter(), source, type(adapter).__name__)
    if adapter._filled_with is not None:
        return _advance_after_distributed_load(adapter, source)
    return None


def _advance_along_carried_curve(carried: Carried, counter: float, source: State, name: str) -> State | None:
    """Return the source at the adapter's position, if the carried curve is the source's and is further along."""
    held = carried.at(counter)
    if held.clock.unit != source.clock.unit and held.batch_size and source.batch_size:
        held, source = held.in_samples(), source.in_samples()  # only one of the two was given a new batch size
    if {group.rate for group in held.groups} >= {group.rate for group in source.groups}:
        return replace(source, position=held.position, step=held.step) if held.position > source.position else None
    if held.step > max(source.step, carried.state.step):
        warn(
            f"{name} has carried another curve to step {held.step}, and goes back to the source's step "
            f"{source.step}. To change the plan from the current step, re-plan `lrshim.read(scheduler)` instead."
        )
    return None


def _advance_after_distributed_load(adapter: Adapter, source: State) -> State | None:
    """Return the source at the loaded position, if the loaded learning rates are on the source's curve.

    A load by torch.distributed.checkpoint brings the position but not the carried curve, so only the learning rates can
    show which curve the run was on.
    """
    carried, counter = carry(source, adapter._scheduler, adapter._param_groups()), adapter._counter()
    if counter <= carried.origin:
        return None
    saved = adapter._restored_lrs() or adapter._filled_with
    if not saved:
        raise LrshimError(
            f"{type(adapter).__name__} was loaded from a distributed checkpoint that is further on than this source, "
            "and no saved learning rate shows whether the run carried this curve.",
            "If it did, call lrshim.resume before the load, or pass that checkpoint's folder as the source. To go back "
            "to this source, call lrshim.release(scheduler) first.",
        )
    there = carried.at(counter)
    return None if mismatch(there, saved, "") else replace(source, position=there.position, step=there.step)
