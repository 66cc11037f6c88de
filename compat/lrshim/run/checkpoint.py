"""What every layout does: make a snapshot of a folder, and plan a copy of it with another schedule."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from lrshim.errors import CheckpointError
from lrshim.formats.plan import Plan
from lrshim.run.exported import Export
from lrshim.run.given import Given
from lrshim.run.rewriting import schedule_edits
from lrshim.run.snapshot import Snapshot
from lrshim.schedule.state import State

Groups = Sequence[Mapping[str, Any]]


class SkipsSchedulerError(CheckpointError):
    """The framework would load no scheduler from this target. `carry` says how to carry a curve into it."""

    def __init__(self, message: str, source: State, carry: str) -> None:
        super().__init__(message)
        self.source, self.carry = source, carry


@dataclass(frozen=True, kw_only=True)
class Checkpoint(Snapshot):
    """A snapshot of files. Its methods are functions of it and their arguments, in any order."""

    #: What a converted copy is a copy of.
    root: Path

    #: Layouts are tried from the lowest. From `LAST_RESORT` on, only if the folder has no numbered checkpoints.
    precedence: ClassVar[int]
    LAST_RESORT: ClassVar[int] = 100
    #: Whether a launcher builds the scheduler, so that only settings it can express will do.
    launched: ClassVar[bool] = False
    #: Whether `receive` can tell which group has the embeddings.
    knows_its_embeddings: ClassVar[bool] = False
    #: Whether `rewrite` sets the loop's epoch, so that a scheduler that is stepped by epochs can go on.
    counts_its_epochs: ClassVar[bool] = False

    @property
    def layout_name(self) -> str:
        """As --layout has it."""
        return ""

    def training_files(self) -> Iterable[Path]:
        """Those beside its slot's that a checkpoint of another layout has no use for."""
        return ()

    @classmethod
    def at(cls, folder: Path, given: Given) -> Checkpoint | None:
        """The checkpoint in a folder, if it has this layout."""
        return None

    @classmethod
    def in_file(cls, path: Path, choice: str, given: Given) -> Checkpoint | None:
        """The checkpoint that one file stands for, if it has this layout."""
        return None

    def as_source(self, given: Given, weigh: Callable[[Snapshot], State]) -> Snapshot:
        """With whatever stands in for a scheduler's state that it lacks."""
        return self

    def receive(self, state: State) -> tuple[State, Groups]:
        """A source adapted to this target, and the groups that it is for; or a refusal."""
        if self.slot.state is None:
            raise no_scheduler(
                self.root, " ".join([*self.notes, "Give a checkpoint that was saved with its scheduler."])
            )
        return state, self.slot.groups

    def rewrite(self, export: Export) -> Plan:
        notes = () if self.slot.groups else ("There are no optimizer groups, so set each `lr` yourself after loading.",)
        return Plan(self.root, schedule_edits(self.slot, export), notes)


def no_scheduler(path: object, way_forward: str) -> CheckpointError:
    return CheckpointError(f"{path}: There is no scheduler state in it. {way_forward}")
