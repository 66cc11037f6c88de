"""The parts of a conversion that can lack a fact, without its search and its writing."""

from __future__ import annotations

from functools import cache
from pathlib import Path

from lrshim.export.conversion import targets
from lrshim.export.target import counter_for
from lrshim.reading.questions import Need
from lrshim.reading.sources import Read
from lrshim.run.given import Given


def of_target(to: str, path: Path | None = None) -> Need:
    from lrshim.reading import layouts

    opened = cache(lambda: layouts.open_checkpoint(path, Given()) if path else None)

    def need(read: Read, given: Given) -> Read:
        state, checkpoint = read.state, opened()
        if checkpoint and checkpoint.slot.state is None:
            return read  # it has no groups and no ticks of its own to ask about
        if checkpoint:
            from lrshim.export.into import suited

            state, _, _ = suited(state, checkpoint, to, given, checkpoint.receive)
        counter_for(state, targets(to)[0])
        return read

    return need


def of_adam(is_decoupled: bool | None) -> Need:
    def need(read: Read, given: Given) -> Read:
        from lrshim.export import moving

        moving.source_adam(moving.source_store(read.snapshot, ""), is_decoupled)
        return read

    return need
