"""The reader of a checkpoint format."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from lrshim import registry
from lrshim.checkpoint import optimizer_files
from lrshim.checkpoint.optimizer_files import OptimizerFiles
from lrshim.errors import CheckpointError
from lrshim.formats import files
from lrshim.run import launch_record
from lrshim.run.config import TrainingConfig
from lrshim.run.facts import Fact
from lrshim.run.launch_record import LaunchRecord
from lrshim.run.overrides import Overrides
from lrshim.run.sample_order import SampleOrder, UnknownOrder
from lrshim.run.saved_run import SavedRun
from lrshim.schedule.state import State

if TYPE_CHECKING:
    from lrshim.formats.weights import Weights
    from lrshim.models.layout import DeclaredModel
    from lrshim.optimizer.parameter_map import ParameterMap
    from lrshim.optimizer.state import OptimizerState


_ANY_ADAMW = re.compile(r"adamw(_\w*fused)?", re.IGNORECASE)


class Loop(NamedTuple):
    """What is known of the training loop that saves a format."""

    #: Set if the loop's own data loader goes on from the saved counters. "" if the script has its own loader.
    name: str = ""
    #: True if a launcher builds the scheduler, so that only the settings that the launcher can express will do.
    has_launcher: bool = False
    #: True if the optimizer's step may rightly differ from the loop's counters. Such a loop skips or repeats optimizer
    #: steps without recording that, or it saves all counters in one file, which cannot be a mix of two saves.
    has_independent_counters: bool = False
    #: A regular expression for the code with which a script follows a carried curve, and a description of that code.
    carrier_pattern: str = r"\b(from|import) lrshim\b"
    carrier_name: str = "lrshim's drop-in scheduler"
    #: True if a step's loss is the mean over all of its tokens.
    averages_over_tokens: bool = False
    #: The function with which a script for this loop goes on with a run's samples. "" if its loader cannot be replaced.
    samples_call: str = "lrshim.remaining_samples"


@dataclass(frozen=True, eq=False, repr=False)
class CheckpointReader:
    """An opened checkpoint. Opening reads the scheduler, the counters and the launch, and tensors are read later.

    This class by itself stands for a folder that has only weights.
    """

    #: The file or folder that a converted checkpoint is a copy of.
    root: Path
    saved: SavedRun

    loop: ClassVar[Loop] = Loop()
    #: True if the framework builds models of its own. Every other framework trains the module that a script gives it.
    has_own_models: ClassVar[bool] = False

    @classmethod
    def open_folder(cls, folder: Path, overrides: Overrides) -> CheckpointReader | None:
        """Return the checkpoint in a folder, or None if the folder is in another format."""
        return None

    @classmethod
    def open_file(cls, path: Path, choice: str, overrides: Overrides) -> CheckpointReader | None:
        """Return the checkpoint that a file stands for, or None. `choice` is the PLACE in FILE#PLACE."""
        return None

    @property
    def layout(self) -> str:
        """The value of --layout that makes this kind of checkpoint."""
        return ""

    @property
    def own_folder(self) -> Path:
        """The folder of this one save, inside a run's folder that may have other saves."""
        return self.root

    # The settings

    def record_folders(self) -> Iterable[Path]:
        """Return the folders in which a conversion that wrote this checkpoint may have left its record."""
        return (self.root, self.root.parent) if self.root == self.own_folder else (self.root,)

    @cached_property
    def record(self) -> LaunchRecord | None:
        """The record of the conversion that wrote this checkpoint. A later save into the same folder outdates it."""
        record = next(filter(None, map(LaunchRecord.in_folder, self.record_folders())), None)
        if record and record.iteration is not None and self.saved.progress.iteration is not None:
            return record if record.iteration == self.saved.progress.iteration else None
        return record if self.saved.scheduler.metadata.exported else None

    @cached_property
    def config(self) -> TrainingConfig:
        """The settings with which the run goes on: the saved ones, or those that a conversion has recorded."""
        return self.record.requires.applied_to(self.saved.config) if self.record else self.saved.config

    @property
    def loop_state(self) -> Mapping[str, Any]:
        """What the loop saves besides its counters, which a move to the same loop keeps."""
        return {}

    def sample_order(self) -> SampleOrder | UnknownOrder | dict[str, Any]:
        """Return how the run draws its samples, or those fields of a SampleOrder that the checkpoint shows."""
        return {}

    def as_source(self, overrides: Overrides) -> SavedRun:
        """Return the saved run whose schedule is to be resolved, with whatever stands in for a missing scheduler."""
        batch_size = self.record and self.record.requires.batch_size
        if type(batch_size) is not int or batch_size < 1 or self.saved.config.batch_size.is_set:
            return self.saved
        # A conversion records the batch size, which the files of most loops do not.
        return self.saved.with_config(TrainingConfig(batch_size=Fact(batch_size, launch_record.NAME, is_assumed=True)))

    def complete_from_log(self, saved: SavedRun, described: State | None, overrides: Overrides) -> SavedRun:
        """For a source with `needs_its_log`. `described` is the schedule that its arguments or the user give."""
        return saved

    # The optimizer

    @cached_property
    def optimizer_files(self) -> OptimizerFiles | None:
        return optimizer_files.detect(self.saved.scheduler, self.root)

    @cached_property
    def optimizer(self) -> OptimizerState:
        """The state of the optimizer that the scheduler drives. Its clipping and precision may come from the launch."""
        from lrshim.optimizer import recognition

        assert self.optimizer_files
        found, config = self.optimizer_files.state, self.config
        clipping = config.clipping.value if found.clipping is None else found.clipping
        found = replace(found, clipping=clipping, precision=found.precision or config.precision.value)
        if config.optimizer.value and found.is_decoupled is None:
            if not _ANY_ADAMW.fullmatch(config.optimizer.value):
                raise recognition.not_movable(config.optimizer.value, found.label)
            return replace(found, is_decoupled=True)
        return found

    def read_optimizers(self) -> tuple[OptimizerState, ...]:
        """Return every optimizer. One that another scheduler drives is only named, and its state counts as unread."""
        from lrshim.optimizer.state import OptimizerState

        others = (OptimizerState(name, (), unread=(name,)) for name in self.saved.scheduler.other_optimizers)
        return self.optimizer, *others

    def framework_built(self, optimizer: OptimizerState) -> bool:
        """True if the framework, and not the user's script, built this optimizer, so that its order is known."""
        return False

    @property
    def unread_optimizer_file(self) -> Path | None:
        """A file whose name says that it has optimizer state, if no optimizer was found in the checkpoint."""
        if self.saved.scheduler.groups_at or not self.own_folder.is_dir():
            return None
        for path in sorted(self.own_folder.glob("*optim*")):
            # Some frameworks put "optim" in the name of the file that has the weights too.
            if "model" not in path.name and path.suffix not in (".json", ".yaml", ".txt", ".py"):
                return path
        return None

    # The model

    @property
    def wraps_its_model(self) -> bool:
        """True if the saved module is usually a wrapper that has the model as an attribute."""
        return False

    @property
    def has_weights(self) -> bool:
        if self.optimizer_files and self.optimizer_files.has_moments:
            return self.optimizer_files.keeps_master_weights or bool(self.optimizer_files.weights.tensors)
        return bool(self.read_weights().tensors)

    def read_weights(self) -> Weights:
        """Return every weight with its values, also if only the optimizer's shards have those."""
        from lrshim.checkpoint import weight_files

        if self.optimizer_files and self.optimizer_files.has_moments:
            return self.optimizer_files.whole_weights()
        return weight_files.find(self.root)

    def model_folders(self) -> Iterable[Path]:
        """Return the folders that may have the model's config and tokenizer, the likeliest first."""
        return (self.root, self.root / "model") if self.root.is_dir() else (self.root.parent,)

    def with_model_folder(self, folder: Path | None) -> CheckpointReader:
        """Return the reader to take the tensors from, for a format whose weights depend on the model's config."""
        return self

    def needs_translation_to(self, other: CheckpointReader) -> bool:
        """True if the same model has other parameters in the other checkpoint, which may be an empty template."""
        return (self.has_own_models or other.has_own_models) and type(self) is not type(other)

    def declared_model(self, weights: Weights, folder: Path | None) -> DeclaredModel:
        """Return the model with every setting, or refuse one that lrshim cannot move. `folder` has its config."""
        model: DeclaredModel = registry.load(registry.READ_DECLARED_MODEL)(folder)
        return model

    def tied_names(self, weights: Weights) -> Mapping[str, str]:
        """For a framework that saves a tied weight twice: return the first name of each, by its second."""
        return {}

    def usual_names(self, weights: Weights) -> ParameterMap | None:
        """Return the map to the names that the framework usually has, if this checkpoint may have others."""
        return None

    # The files

    def random_state_files(self) -> Iterable[Path]:
        """Return the files with the random generators' state, which a move to the same loop keeps."""
        return ()

    def loaded_files(self) -> Iterable[Path]:
        """Return what a resume opens besides the scheduler's and the optimizer's state. Some may be missing."""
        from lrshim.checkpoint import weight_files

        if not self.root.is_dir():
            return ()
        folders = [self.root, *(path for path in self.root.glob("*") if path.is_dir())]
        usual = (folder / name for folder in folders for name in weight_files.usual_names())
        # A folder of safetensors is in `folders`, so its files are listed by themselves.
        return [path for path in usual if files.is_there(path) and not any(path.glob("*.safetensors"))]

    def training_files(self) -> Iterable[Path]:
        """Return the files of training state, besides the scheduler entry's, that another layout has no use for."""
        return ()

    def loop_files(self) -> Iterable[Path]:
        """Return the files that only this loop reads. They would make another loop's checkpoint look like this one."""
        return ()


def no_scheduler(path: object, fix: str) -> CheckpointError:
    return CheckpointError("There is no scheduler state here.", fix, path=path)
