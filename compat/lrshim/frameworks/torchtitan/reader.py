"""Reads torchtitan's checkpoint, which records neither the curve nor the model's settings."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lrshim.checkpoint import assembly, contents
from lrshim.checkpoint.optimizer_files import OptimizerFiles
from lrshim.checkpoint.reader import CheckpointReader, Loop
from lrshim.errors import CheckpointError, LrshimError, about
from lrshim.formats import dcp, files
from lrshim.formats.dcp_items import Items
from lrshim.formats.files import as_path
from lrshim.formats.scalars import as_count
from lrshim.frameworks.torchtitan.config import TitanFacts
from lrshim.frameworks.torchtitan.file_names import MODEL_FILES, SAVED_JOB, STEPS
from lrshim.frameworks.torchtitan.optimizer_files import ROTARY_TABLE, TitanFiles, saved_weights
from lrshim.frameworks.torchtitan.schedulers import SCHEDULER, WHOLE_STATE
from lrshim.launch.kinds import read_saved_arguments
from lrshim.run import launch_record
from lrshim.run.config import NO_CONFIG, TrainingConfig
from lrshim.run.facts import Fact, first_known
from lrshim.run.overrides import NO_OVERRIDES, Overrides
from lrshim.run.saved_run import SavedRun

if TYPE_CHECKING:
    from lrshim.formats.tensors import Tensor
    from lrshim.formats.weights import Weights
    from lrshim.models.layout import DeclaredModel

STEP = "train_state.step"
#: Where the stock data loaders save their number of ranks, from 0.4 and before.
_RANKS = ("dataloader.dp_world_size", "dataloader.world_size")
_EMA_NOTE = "The checkpoint has a moving average of the weights, which lrshim does not move."


@dataclass(frozen=True, eq=False, repr=False)
class TitanReader(CheckpointReader):
    #: --config among these may describe the model, and so may the Hugging Face config in `model_folder`.
    overrides: Overrides = NO_OVERRIDES
    model_folder: Path | None = None

    loop = Loop(has_launcher=True, has_independent_counters=True, averages_over_tokens=True, samples_call="")
    has_own_models = True

    @classmethod
    def open_folder(cls, folder: Path, overrides: Overrides) -> CheckpointReader | None:
        if not dcp.is_distributed(folder):
            return None
        index = dcp.Index(folder)
        if not {STEP, "lr_scheduler.last_epoch"} <= index.places.keys():
            has_only_weights = re.fullmatch(r"step-\d+", folder.name) and "tok_embeddings.weight" in index.places
            return cls(folder, SavedRun(str(folder)), overrides) if has_only_weights else None
        saved, step = assembly.from_file(contents.read(folder)), index.item(STEP)
        progress = saved.progress.with_counters(STEP, iteration=as_count(step.plain(step.root)))
        for scheduler in (SCHEDULER, WHOLE_STATE):
            if scheduler.saved.matches(saved.scheduler.state or {}):
                # A fork may have a scheduler of its own, so --scheduler outranks this.
                named = Fact(scheduler.name, "the checkpoint's layout", is_assumed=True)
                saved = saved.with_config(TrainingConfig(scheduler=named))
        notes = (*saved.notes, _EMA_NOTE) if any(name.startswith("ema.") for name in index.places) else saved.notes
        found = cls(folder, saved._replace(progress=progress, has_stock_loop=True, notes=notes), overrides)
        return replace(found, saved=found.saved.with_config(found._recorded_config()))

    @property
    def converted_folder(self) -> Path:
        """The output of the conversion that this step is in, if there is one."""
        return self.root.parent.parent if self.root.parent.name == STEPS else self.root

    def record_folders(self) -> tuple[Path, ...]:
        return self.root, self.converted_folder

    def _recorded_config(self) -> TrainingConfig:
        """A conversion records its settings, and its recipe has each later launch save its whole config."""
        if self.record:
            return read_saved_arguments(self.record.launch, launch_record.NAME)
        if files.is_there(job := self.converted_folder / SAVED_JOB):
            # The latest launch need not be the one that saved this step.
            return read_saved_arguments(files.read_json(job), SAVED_JOB).map(Fact.assumed)
        return NO_CONFIG

    @cached_property
    def _stated_config(self) -> TrainingConfig:
        if self.overrides.config is None:
            return NO_CONFIG
        from lrshim.launch.user_launch import UserLaunch

        launch = UserLaunch.from_path(as_path(self.overrides.config), self.overrides)
        return launch.read(self.overrides.for_the_source_launch())

    @cached_property
    def config(self) -> TrainingConfig:
        """The clipping and the precision are only in the job's config."""
        stated, saved = self._stated_config, super().config
        clipping, precision = (
            first_known(stated.clipping, saved.clipping),
            first_known(stated.precision, saved.precision),
        )
        return replace(saved, clipping=clipping, precision=precision)

    @cached_property
    def _facts(self) -> TitanFacts:
        return self._stated_config.own(TitanFacts).completed_by(self.saved.config.own(TitanFacts))

    @cached_property
    def _items(self) -> Items:
        return Items(self.root)

    def as_source(self, overrides: Overrides) -> SavedRun:
        if self.saved.scheduler.state is None and overrides.step is None:
            raise CheckpointError(
                "The checkpoint has only weights, as torchtitan saves them for a seed checkpoint and, with "
                "last_save_model_only, at the last step.",
                "Give another step-N folder. To move only the weights and a schedule, give --step and --config.",
                path=self.root,
            )
        saved, size = super().as_source(overrides), self._facts.rank_batch_size.value
        ranks = next((as_count(self._items.value(name)) for name in _RANKS if name in self._items.names), None)
        if size and ranks:
            batch_size = Fact(size * ranks, "the config and the data loader's ranks", is_assumed=True)
            return saved.with_config(TrainingConfig(batch_size=batch_size))
        return saved

    @cached_property
    def optimizer_files(self) -> OptimizerFiles | None:
        entry = self.saved.scheduler
        return TitanFiles(entry, self.root, self._query_groups) if entry.groups_at else None

    def _query_groups(self, weights: Mapping[str, Tensor]) -> int:
        stated: Any = (self._facts.model.value or {}).get("n_kv_heads")
        with about(self.root):
            return as_count(stated) or self._model(weights, self.model_folder).config.key_value_heads

    @property
    def has_a_data_loader(self) -> bool:
        return any(name.startswith("dataloader.") for name in self._items.names)

    @property
    def has_weights(self) -> bool:
        return bool(saved_weights(self._items).tensors)

    def read_weights(self) -> Weights:
        return self.optimizer_files.weights if self.optimizer_files else saved_weights(self._items)

    def model_folders(self) -> tuple[Path, ...]:
        return (self.converted_folder / MODEL_FILES,)

    def with_model_folder(self, folder: Path | None) -> CheckpointReader:
        return replace(self, model_folder=folder)

    def needs_translation_to(self, other: CheckpointReader) -> bool:
        """Releases differ in their parameters, and an empty template has none."""
        if not (isinstance(other, TitanReader) and dcp.is_distributed(other.root)):
            return True
        return self.read_weights().tensors.keys() != other.read_weights().tensors.keys()

    def declared_model(self, weights: Weights, folder: Path | None) -> DeclaredModel:
        return self._model(weights.tensors, folder)

    def tied_names(self, weights: Weights) -> Mapping[str, str]:
        """Two runs of any model can be compared as they are. A move asks for the model again, and is refused there."""
        with suppress(LrshimError):
            return self._model(weights.tensors, self.model_folder).ties
        return {}

    def _model(self, weights: Mapping[str, Tensor], folder: Path | None) -> DeclaredModel:
        from lrshim.frameworks.torchtitan import llama

        scales_rope = not any(name.endswith(ROTARY_TABLE) for name in self._items.names)
        return llama.read(self._facts.model.value, folder, weights, scales_rope)
