"""Where `lrshim.resume` puts a scheduler. The call stays in the script, so it also runs after each requeue."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from lrshim.errors import LrshimError, warn
from lrshim.export.target_counter import carry
from lrshim.reading.saved_rates import mismatch
from lrshim.schedule.carried import Carried
from lrshim.schedule.state import State

if TYPE_CHECKING:
    from lrshim._adapter.base import Adapter


def where_it_stands(adapter: Adapter, source: State) -> State | None:
    """The source at the adapter's own position, if the adapter has already followed it further."""
    if adapter._carried:
        return _on_its_carried_curve(adapter._carried, adapter._counter(), source, type(adapter).__name__)
    if adapter._filled_with is not None:
        return _after_a_distributed_load(adapter, source)
    return None


def _on_its_carried_curve(carried: Carried, counter: float, source: State, name: str) -> State | None:
    held = carried.at(counter)
    if held.clock.unit != source.clock.unit and held.batch_size and source.batch_size:
        held, source = held.in_samples(), source.in_samples()  # only one of them was given another batch size
    if {group.rate for group in held.groups} >= {group.rate for group in source.groups}:
        return replace(source, position=held.position, step=held.step) if held.position > source.position else None
    if held.step > max(source.step, carried.state.step):
        warn(
            f"{name} has carried another curve to update {held.step}, and goes back to the source's update "
            f"{source.step}. To change the plan from where it stands, re-plan `lrshim.read(scheduler)` instead."
        )
    return None


def _after_a_distributed_load(adapter: Adapter, source: State) -> State | None:
    """Such a load brings the position and not the curve, so the saved rates have to show which curve it was."""
    carried, counter = carry(source, adapter._scheduler, adapter._param_groups()), adapter._counter()
    if counter <= carried.origin:
        return None
    saved = adapter._restored_rates() or adapter._filled_with
    if not saved:
        raise LrshimError(
            f"{type(adapter).__name__} was loaded from a distributed checkpoint that is further on than this source, "
            "and no saved rate shows whether it carried this curve. If it did, call lrshim.resume before the load, or "
            "give it that checkpoint's folder. To go back to this source, call lrshim.release(scheduler) first."
        )
    there = carried.at(counter)
    return None if mismatch(there, saved, "") else replace(source, position=there.position, step=there.step)
