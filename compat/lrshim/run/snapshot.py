"""Everything that a source shows, before any of it is weighed. Nothing in it changes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lrshim.formats.plan import Place
from lrshim.optimizer.kinds import Holding
from lrshim.run.facts import Facts
from lrshim.run.progress import Progress
from lrshim.schedule.values import FrozenMap
from lrshim.scheduler.launcher import Finding


class SavedGroup(NamedTuple):
    place: Place
    options: FrozenMap
    #: Whether it is one parameter's copy of its group.
    per_parameter: bool = False


@dataclass(frozen=True)
class Slot:
    """One scheduler's state, the groups of the optimizer that it drives, and where both are."""

    #: In plain values. None if the run saved none.
    state: Mapping[Any, Any] | None = None
    #: What an adapter or an export added to the state.
    stamp: Mapping[str, Any] = field(default_factory=FrozenMap)
    origin: str = "the saved state"
    groups: tuple[FrozenMap, ...] = ()
    #: Each copy of the state, and the groups in each file or item that has any.
    state_at: tuple[Place, ...] = ()
    groups_at: tuple[tuple[SavedGroup, ...], ...] = ()
    #: Whether the state's keys stand at the top of a file, beside other things.
    shares_its_file: bool = False
    #: Why it is not certain which optimizer the scheduler drives; "" if it is.
    doubt: str = ""
    #: What stands beside each list of groups.
    holdings: tuple[Holding, ...] = ()
    #: The names of the checkpoint's optimizers that this scheduler does not drive.
    other_optimizers: tuple[str, ...] = ()


class Live(NamedTuple):
    """What a scheduler object holds and does not save."""

    settings: Mapping[str, Any]
    groups: tuple[Mapping[str, Any], ...]


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    label: str
    slot: Slot = Slot()
    progress: Progress = field(default_factory=Progress)
    #: From saved launch arguments, and from the files around the state.
    launch: Facts = field(default_factory=FrozenMap)
    #: Whether a framework's own loop stepped the scheduler, so that a tick is what that loop makes it.
    own_loop: bool = False
    #: The scheduler's counter, where the loop keeps it and there is no state.
    counter: float | None = None
    #: Whether the groups hold the rate that the last update used, not the next one's.
    rates_trail: bool = False
    #: For a live stock scheduler: each scheduler that it may be.
    live: Mapping[str, Live] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()
