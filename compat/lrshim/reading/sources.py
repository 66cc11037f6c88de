"""Turns whatever a user passes as a source into a snapshot, and that into a State."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lrshim.errors import about
from lrshim.formats.plan import Place
from lrshim.reading import adjust, live, weigh
from lrshim.run import assembly, contents, facts, stamp
from lrshim.run.checkpoint import no_scheduler
from lrshim.run.facts import Fact
from lrshim.run.given import Given
from lrshim.run.snapshot import Slot, Snapshot
from lrshim.schedule.state import STATE_FORMAT, State


def label(source: Any) -> str:
    """How refusals name a source."""
    if isinstance(source, (str, os.PathLike)):
        return os.fsdecode(source)
    if source is None:
        return "The run as described"
    return "The state dict" if isinstance(source, Mapping) else type(source).__name__


def snapshot_of(source: Any, given: Given) -> Snapshot | State:
    """What a source shows; a State if it needs no weighing."""
    if isinstance(source, State):
        return source
    if source is None:
        return Snapshot(label=label(source))
    if isinstance(source, Mapping):
        snapshot = _in_memory(source, given)
    elif isinstance(source, (str, os.PathLike)):
        from lrshim.reading import layouts

        checkpoint = layouts.open_checkpoint(Path(source), given)
        snapshot = checkpoint.as_source(given, lambda described: weigh.weigh(described, given, {}).state)
    else:
        return live.snapshot_of(source)
    if snapshot.slot.state is None and snapshot.counter is None and given.step is None:
        described = "If the run saves none, describe it with --scheduler, --set, --step and --lr."
        raise no_scheduler(snapshot.label, " ".join([*snapshot.notes, described]))
    is_stored_state = snapshot.slot.state and snapshot.slot.state.get("format") == STATE_FORMAT
    return State.from_json(snapshot.slot.state or {}) if is_stored_state else snapshot


def _in_memory(saved: Mapping[Any, Any], given: Given) -> Snapshot:
    document = contents.InMemory(label(saved), saved)
    snapshot = assembly.of_one(contents.scan(document, Place(Path()), given.steps_per_epoch))
    if snapshot.slot.state is None and snapshot.counter is None and not (snapshot.slot.groups or snapshot.launch):
        return replace(snapshot, slot=Slot(saved, stamp.stamp_of(saved)))  # refused further on, with its keys
    return snapshot


def config_facts(given: Given, implied: Mapping[str, Any] | None = None) -> dict[str, Fact]:
    return {} if given.config is None else facts.of_config(Path(given.config), given.steps_per_epoch, implied)


def state_of(source: Any, given: Given) -> State:
    config = config_facts(given)
    with about(label(given.config if source is None else source)):
        snapshot = snapshot_of(source, given)
        if isinstance(snapshot, State):
            return adjust.from_here_on(adjust.confirmed(snapshot, given, config), given)
        return weigh.read(snapshot, given, config)


def state_in_updates(source: Any, given: Given) -> State:
    """A State that can be counted in updates. Carry alone can do without, from samples to samples."""
    state = state_of(source, given)
    with about(label(source)):
        state.clock.require_size()
    return state
