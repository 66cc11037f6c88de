"""A schedule for a loop that steps its scheduler once an epoch."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from lrshim.errors import CheckpointError, missing
from lrshim.reading import tables
from lrshim.schedule import compare
from lrshim.schedule.epochs import by_updates
from lrshim.schedule.state import State


def state_for(state: State, length: int) -> State:
    """Return the schedule with one step for each epoch, where an epoch has `length` optimizer steps."""
    if state.horizon is None:
        raise missing(
            "until", "The target steps its scheduler once an epoch, and the run has no known end", "its optimizer steps"
        )
    first, last = state.first_known // length, -(-state.horizon // length)
    updates = np.maximum(np.arange(first, last) * length, state.first_known) - float(state.step)
    columns = [tables.Columns(compare.values(state, group.rate, updates)) for group in state.groups]
    held = tables.state_of(columns, first, state.step // length, [g.options for g in state.groups], "", last)
    gap = compare.gap(
        state, by_updates(replace(held, until=state.horizon), length, state.step), state.horizon - state.step
    )
    if not gap.exact:
        raise CheckpointError(
            f"The target's loop steps the scheduler once in {length} optimizer steps, and the source's {gap.quantity} "
            "changes within an epoch.",
            "Make the script step it once per optimizer step, and save a checkpoint of that.",
        )
    note = f"The target steps its scheduler once an epoch of {length} optimizer steps, so the lengths are in epochs."
    return replace(held, sources=state.sources, notes=(*state.notes, note), known_until=None)
