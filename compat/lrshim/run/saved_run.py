"""A run as a reader found it. Some of its settings may still be unknown."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from lrshim.errors import Problem
from lrshim.formats.plan import KeyPath
from lrshim.optimizer.recognition import OptimizerSummary
from lrshim.run.config import NO_CONFIG, TrainingConfig
from lrshim.run.metadata import NO_METADATA, Metadata
from lrshim.run.progress import NO_PROGRESS, Progress
from lrshim.schedule.values import FrozenMap


class SavedGroup(NamedTuple):
    """One of an optimizer's parameter groups in a file."""

    place: KeyPath
    options: FrozenMap
    #: True in a file that has a copy of the group for each parameter.
    per_parameter: bool = False


class SchedulerEntry(NamedTuple):
    """One scheduler's saved state, the groups of the optimizer that it drives, and where both are."""

    #: In plain values. None if the run saved no scheduler.
    state: Mapping[Any, Any] | None = None
    metadata: Metadata = NO_METADATA
    #: How messages name the place of the state.
    origin: str = "the saved state"
    groups: tuple[FrozenMap, ...] = ()
    #: Each copy of the state, and the groups in each file or item that has any.
    state_at: tuple[KeyPath, ...] = ()
    groups_at: tuple[tuple[SavedGroup, ...], ...] = ()
    #: True if the state's keys stand at the top of a file, beside other things.
    shares_its_file: bool = False
    #: Why it is not certain which optimizer the scheduler drives. "" if that is certain.
    doubt: str = ""
    #: A summary of the optimizer state that stands beside each list of groups.
    optimizers: tuple[OptimizerSummary, ...] = ()
    #: The names of the checkpoint's optimizers that this scheduler does not drive.
    other_optimizers: tuple[str, ...] = ()
    #: For Muon beside Adam: each one's number of groups. `state_at` then has each one's own scheduler.
    group_counts: tuple[int, ...] = ()


class LiveSettings(NamedTuple):
    """What a scheduler object holds and does not save."""

    settings: Mapping[str, Any] = FrozenMap()
    groups: tuple[Mapping[str, Any], ...] = ()


class SavedRun(NamedTuple):
    #: How messages name the source.
    label: str
    scheduler: SchedulerEntry = SchedulerEntry()
    progress: Progress = NO_PROGRESS
    #: From the saved launch arguments, and from the files around the scheduler's state.
    config: TrainingConfig = NO_CONFIG
    #: True if a framework's own training loop stepped the scheduler, so that the unit of a scheduler step is known.
    has_stock_loop: bool = False
    #: The scheduler's counter, for a loop that keeps the counter itself and saves no scheduler state.
    counter: float | None = None
    #: True if that counter is only an estimate, which the checkpoint's log must confirm.
    needs_its_log: bool = False
    #: True if the groups hold the learning rate that the last optimizer step used, and not that of the next step.
    lr_trails: bool = False
    #: For a live stock scheduler: each scheduler that the object may be, by name.
    live: Mapping[str, LiveSettings] = FrozenMap()
    notes: tuple[str, ...] = ()
    problems: tuple[Problem, ...] = ()

    def with_config(self, config: TrainingConfig) -> SavedRun:
        """Return a copy that takes from `config` each fact that this run does not know."""
        return self._replace(config=self.config.completed_by(config))

    def with_scheduler(self, **changes: Any) -> SavedRun:
        """Return a copy with some fields of its scheduler entry replaced."""
        return self._replace(scheduler=self.scheduler._replace(**changes))
