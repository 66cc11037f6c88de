"""The parts of a conversion that can lack a fact, without its search and its writing."""

from __future__ import annotations

from typing import Any

from lrshim.export.conversion import targets
from lrshim.export.request import Target
from lrshim.export.target import counter_for
from lrshim.reading.questions import Need
from lrshim.reading.sources import Read
from lrshim.run.given import Given


def of_target(to: str) -> Need:
    def need(read: Read, given: Given) -> Read:
        counter_for(read.state, targets(to)[0])
        return read

    return need


def of_checkpoint(target: Target) -> Need:
    def need(read: Read, given: Given) -> Read:
        from lrshim.export import into, moving, optimizer_choice, receivers
        from lrshim.run.checkpoint import Checkpoint
        from lrshim.run.launch_record import MOVED
        from lrshim.run.store import store_of

        source = read.snapshot if isinstance(read.snapshot, Checkpoint) else None
        if not opened:
            checkpoint = receivers.opened(target.path)
            choice = optimizer_choice.choose(source, checkpoint, receivers.for_its_loop(target, checkpoint))
            opened.append((checkpoint, choice.outcome == MOVED))
        checkpoint, is_moved = opened[0]
        if is_moved and (store := store_of(source)):
            moving.source_adam(store, target.is_decoupled)
        elif checkpoint.slot.state is not None and not target.layout:  # otherwise it has no groups to ask about
            state, _, _ = into.suited(read.state, checkpoint, target.to, given, checkpoint.receive)
            counter_for(state, targets(target.to)[0])
        return read

    # A need is tried once for each trial answer, and the choice can take a pass over the weights.
    opened: list[tuple[Any, bool]] = []
    return need
