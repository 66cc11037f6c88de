"""What every layout does: make a snapshot of a folder, and plan a copy of it with another schedule."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from lrshim.errors import CheckpointError
from lrshim.formats import files, weights
from lrshim.formats.plan import Edit, Plan
from lrshim.optimizer.state import OptimizerState
from lrshim.run.exported import Export
from lrshim.run.facts import Fact
from lrshim.run.given import Given
from lrshim.run.launch_record import NAME as RECORD_NAME
from lrshim.run.launch_record import LaunchRecord
from lrshim.run.rewriting import schedule_edits
from lrshim.run.snapshot import Snapshot
from lrshim.run.training import SAVED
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
    #: The loop whose data loader goes on by the saved counters; "" if the script has a loader of its own.
    loader: ClassVar[str] = ""
    #: Whether the loop takes its intervals of saving, logging and evaluating from the checkpoint.
    keeps_intervals: ClassVar[bool] = False
    #: Whether the optimizer's step may rightly differ from the loop's counters: the loop skips or repeats optimizer
    #: steps without recording that, or saves all counters in one file, which cannot be of two saves.
    has_independent_counters: ClassVar[bool] = False
    #: A pattern for what a script has if it follows a carried curve, and that in words.
    carrier: ClassVar[tuple[str, str]] = (r"\b(from|import) lrshim\b", "lrshim's drop-in scheduler")

    @property
    def own_folder(self) -> Path:
        """The folder of this one save, inside a run's folder that may have others."""
        return self.root

    @cached_property
    def record(self) -> LaunchRecord | None:
        """The record of the conversion that wrote this checkpoint. A later save into the same folder outdates it."""
        folders = [self.root, self.root.parent] if self.root == self.own_folder else [self.root]
        record = next(filter(None, map(LaunchRecord.in_folder, folders)), None)
        if record and record.iteration is not None and self.progress.iteration is not None:
            return record if record.iteration == self.progress.iteration else None
        return record if "exported" in self.slot.stamp.get("facts", {}) else None

    @property
    def settings(self) -> dict[str, Any]:
        """The known facts of the launch that goes on from it."""
        saved = {
            name: fact.value for name, fact in self.launch.items() if fact.is_known and not _is_a_default(name, fact)
        }
        return self.record.over(saved) if self.record else saved

    @property
    def unread_optimizer(self) -> Path | None:
        """A file that has optimizer state by its name, if no optimizer was found in the checkpoint."""
        if self.slot.groups_at or not self.own_folder.is_dir():
            return None
        return next((path for path in sorted(self.own_folder.glob("*optim*")) if _holds_state(path)), None)

    @property
    def loop_state(self) -> Mapping[str, Any]:
        """What its loop keeps besides the counters, for a move to the same loop."""
        return {}

    def with_the_recorded_batch(self) -> Checkpoint:
        """A conversion records the batch size, which the files of most loops do not."""
        batch_size = self.record and self.record.requires.get("batch_size")
        if type(batch_size) is not int or batch_size < 1 or "batch_size" in self.launch:
            return self
        return replace(self, launch={**self.launch, "batch_size": Fact(batch_size, RECORD_NAME, assumed=True)})

    def counter_edits(self, old_step: int, new_step: int) -> Iterable[Edit]:
        """For a move in place: the edits to a script's own counters, which `rewrite` knows nothing of."""
        return ()

    def has_built(self, adam: OptimizerState) -> bool:
        """Whether the framework, and not the script, built this optimizer."""
        return False

    def loaded_files(self) -> Iterable[Path]:
        """What a resume opens, besides the scheduler's and the optimizer's state. Any of them may be missing."""
        folders = [self.root, *(path for path in self.root.glob("*") if path.is_dir())] if self.root.is_dir() else []
        usual = (folder / name for folder in folders for name in (*weights.FSDP_FORMS, *weights.PRETRAINED_FILES))
        return filter(files.is_there, usual)

    def launch_for(self, export: Export) -> Mapping[str, Any]:
        """What a launch from a converted copy needs for `export.training`, and would not have without being told."""
        return {}

    @property
    def layout_name(self) -> str:
        """As --layout has it."""
        return ""

    def training_files(self) -> Iterable[Path]:
        """Those beside its slot's that a checkpoint of another layout has no use for."""
        return ()

    def loop_files(self) -> Iterable[Path]:
        """Those that only its own loop reads. They would make another loop's checkpoint look like this one."""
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


def _holds_state(path: Path) -> bool:
    """Some frameworks put "optim" in the name of the file that has the weights too."""
    return "model" not in path.name and path.suffix not in (".json", ".yaml", ".txt", ".py")


def _is_a_default(name: str, fact: Fact) -> bool:
    """Saved arguments are whole, so a setting that they lack is unknown and does not have its default."""
    return name.startswith(SAVED) and fact.assumed


def no_scheduler(path: object, way_forward: str) -> CheckpointError:
    return CheckpointError(f"{path}: There is no scheduler state in it. {way_forward}")
