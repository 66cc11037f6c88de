"""Turns whatever a user passes as a source into a snapshot, and that into a State."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from lrshim.errors import CheckpointError, LrshimError, MissingFactError, OwnCodeError, about
from lrshim.formats.plan import Place
from lrshim.reading import adjust, live, weigh
from lrshim.run import assembly, contents, stamp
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
    elif isinstance(source, (str, os.PathLike)) and Path(source).suffix.lower() in (".csv", ".tsv"):
        from lrshim.reading import tables

        return tables.of_file(Path(source), given)
    elif isinstance(source, (str, os.PathLike)):
        from lrshim.reading import layouts

        checkpoint = layouts.open_checkpoint(Path(source), given).with_the_recorded_batch()
        snapshot = checkpoint.as_source(
            given, lambda described: weigh.weigh(described, given, config_facts(given)).state
        )
    else:
        return live.snapshot_of(source)
    if snapshot.slot.state is None and snapshot.counter is None and given.step is None:
        described = "If the run saves none, describe it with --scheduler, --set, --step and --lr."
        raise no_scheduler(snapshot.label, " ".join([*snapshot.notes, described]))
    is_stored_state = snapshot.slot.state and snapshot.slot.state.get("format") == STATE_FORMAT
    return State.from_json(snapshot.slot.state or {}) if is_stored_state else snapshot


def _in_memory(saved: Mapping[Any, Any], given: Given) -> Snapshot:
    document = contents.InMemory(label(saved), saved)
    snapshot = assembly.from_file(contents.scan(document, Place(Path()), given.steps_per_epoch))
    if snapshot.slot.state is None and snapshot.counter is None and not (snapshot.slot.groups or snapshot.launch):
        return replace(snapshot, slot=Slot(saved, stamp.stamp_of(saved)))  # refused further on, with its keys
    return snapshot


def config_facts(given: Given) -> dict[str, Fact]:
    if given.config is None:
        return {}
    from lrshim.run.config import Config

    return Config.at(Path(given.config), given).facts(given.told())


class Read(NamedTuple):
    state: State
    #: What it was weighed from.
    snapshot: Snapshot | None = None


def state_of(source: Any, given: Given) -> State:
    return _read(source, given).state


def _read(source: Any, given: Given) -> Read:
    try:
        return _as_saved(source, given)
    except OwnCodeError:
        from lrshim.reading import sampling

        if given.until is None or not sampling.can_be_sampled(source):
            raise
    with about(label(source)):
        return Read(adjust.from_here_on(adjust.with_counts(sampling.state_of(source, given), given), given))


def _as_saved(source: Any, given: Given) -> Read:
    config = config_facts(given)
    with about(label(given.config if source is None else source)), naming_variables(config):
        try:
            snapshot = snapshot_of(source, given)
        except CheckpointError:
            if not _is_a_launch(source, given):
                raise
            return _read(None, replace(given, config=source))
        if isinstance(snapshot, State):
            return Read(adjust.from_here_on(adjust.confirmed(snapshot, given, config), given))
        if not (snapshot.slot.state or snapshot.slot.groups or snapshot.launch) and _is_a_launch(source, given):
            return _read(None, replace(given, config=source))
        return Read(weigh.read(snapshot, given, config), snapshot)


def _is_a_launch(source: Any, given: Given) -> bool:
    """Whether a file that is no checkpoint is what --config takes."""
    if given.config is not None or not (isinstance(source, (str, os.PathLike)) and os.path.isfile(source)):
        return False
    from lrshim.formats import configs, launches
    from lrshim.run.config import Config

    if Path(source).suffix.lower() in (*launches.SCRIPT_SUFFIXES, *configs.YAML_SUFFIXES):
        return True
    try:
        return Config.at(Path(source), given).is_recognised
    except LrshimError:
        return False


@contextmanager
def naming_variables(config: Mapping[str, Fact]) -> Iterator[None]:
    """A fact that is asked for may be one that the launch has, behind a variable."""
    try:
        yield
    except MissingFactError as error:
        behind = config.get(error.fact)
        if behind and not behind.is_known and str(behind.value) not in str(error):
            error.args = (f"{error} In the launch, {behind.value}.",)
        raise


def in_updates(source: Any, given: Given) -> Read:
    """With a State that can be counted in updates. Carry alone can do without, from samples to samples."""
    read = _read(source, given)
    with about(label(source)):
        read.state.clock.require_size()
    return read


def state_in_updates(source: Any, given: Given) -> State:
    return in_updates(source, given).state
