"""Reads a DeepSpeed checkpoint at any ZeRO stage or in the universal form, whichever loop ran the engine."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lrshim.checkpoint import assembly, contents
from lrshim.checkpoint.optimizer_files import OptimizerFiles
from lrshim.checkpoint.reader import CheckpointReader, no_scheduler
from lrshim.errors import Problem
from lrshim.formats import files
from lrshim.formats.plan import KeyPath
from lrshim.formats.scalars import as_count
from lrshim.formats.torchfile.file import TorchFile
from lrshim.formats.torchfile.nodes import view
from lrshim.frameworks.deepspeed.config import EngineFacts, is_sharded
from lrshim.frameworks.deepspeed.files import (
    UNIVERSAL,
    engine_paths,
    files_in,
    form_of,
    is_model_parallel,
    latest_tags,
    model_files,
    require_every_rank,
)
from lrshim.frameworks.deepspeed.splits import fork_of
from lrshim.run.config import NO_CONFIG, TrainingConfig
from lrshim.run.facts import Fact, fact_if
from lrshim.run.overrides import Overrides
from lrshim.run.saved_run import SavedRun, SchedulerEntry

if TYPE_CHECKING:
    from lrshim.formats.weights import Weights


@dataclass(frozen=True, eq=False, repr=False)
class DeepSpeedReader(CheckpointReader):
    #: Each tag's folder, by the tracker that names it or by "". Two tags are the same step, in both forms.
    tags: Mapping[str, Path]
    engine_config: Mapping[str, Any]
    batch_size: int
    #: The codes of --ignore.
    accepted: Collection[str] = ()

    @classmethod
    def open_folder(cls, folder: Path, overrides: Overrides) -> DeepSpeedReader | None:
        tags, notes = latest_tags(folder)
        if not tags:
            return None
        main = next(iter(tags.values()))
        first = TorchFile(model_files(main)[0])
        config = view(first.plain(view(first.root).get("ds_config")))
        keys = ("dp_world_size", "mp_world_size", "global_steps", "global_samples")
        data_parallel, model_parallel, steps, samples = (
            as_count(first.plain(view(first.root).get(key))) for key in keys
        )
        parallelism = _parallelism(tags.values(), config, data_parallel or 1, model_parallel or 1, first.path.name)
        saved = _read_ranks(folder, tags.values(), first, overrides)
        saved = saved.with_config(_launch_beside(main / "configs", overrides)).with_config(parallelism)
        is_scaled = saved.progress.loss_scaling or view(config.get("fp16")).get("enabled") is True
        saved = saved._replace(
            progress=saved.progress._replace(loss_scaling=is_scaled),
            has_stock_loop=saved.scheduler.state is not None,
            notes=notes,
            problems=tuple(_problems(saved.scheduler)),
        )
        batch_size = samples // steps if steps and samples else as_count(config.get("train_batch_size")) or 0
        return cls(folder, saved, tags, dict(config), batch_size, overrides.ignore)

    @property
    def layout(self) -> str:
        return "deepspeed"

    @property
    def own_folder(self) -> Path:
        return next(iter(self.tags.values()))

    @cached_property
    def optimizer_files(self) -> OptimizerFiles | None:
        top = view(TorchFile(model_files(self.own_folder)[0]).root)
        # Megatron-DeepSpeed and GPT-NeoX save `args`. Their runs can go on split, even if they began on one rank.
        is_of_a_fork = fork_of(view(top.get("args"))) and form_of(self.own_folder) in ("stage 1 or 2", "universal")
        if self.saved.scheduler.groups_at and (is_of_a_fork or is_model_parallel(self.own_folder)):
            from lrshim.frameworks.deepspeed.model_parallel import ModelParallelFiles

            return ModelParallelFiles(self.saved.scheduler, self.root, self.accepted)
        return super().optimizer_files

    @property
    def loop_state(self) -> Mapping[str, Any]:
        from lrshim.frameworks.deepspeed.zero import SLICING, EngineFiles

        own = self.optimizer_files
        return {SLICING: own.slicing_entries} if isinstance(own, EngineFiles) else {}

    def loaded_files(self) -> list[Path]:
        """Return the files of a pipeline's layers and of experts. The ranks' own files have been opened already."""
        return [path for tag in self.tags.values() for path in sorted(tag.glob("layer_*model_states.pt"))]

    def read_weights(self) -> Weights:
        if self.optimizer_files:
            return self.optimizer_files.whole_weights()
        from lrshim.formats import weights
        from lrshim.frameworks.deepspeed.slices import Slices

        if is_model_parallel(self.own_folder):
            return Slices(self.own_folder, self.accepted).weights()
        return weights.read(model_files(self.own_folder)[0])

    def sample_order(self) -> dict[str, Any]:
        """The engine counts micro-batches, and knows nothing of epochs."""
        shown = {"steps_span_epochs": True}
        if self.record:
            return shown
        ranks = as_count(view(TorchFile(model_files(self.own_folder)[0]).root).get("dp_world_size"))
        config = self.engine_config
        at_once = (as_count(config.get("train_batch_size")) or 0) // (
            as_count(config.get("gradient_accumulation_steps")) or 1
        )
        size = as_count(config.get("train_micro_batch_size_per_gpu")) or at_once // (ranks or 1)
        return {**shown, "ranks": ranks, "micro_batch_size": size or None}

    def model_folders(self) -> tuple[Path, ...]:
        return self.root, self.own_folder, self.own_folder.parent

    def training_files(self) -> list[Path]:
        return engine_paths(self.root)

    def as_source(self, overrides: Overrides) -> SavedRun:
        if self.saved.scheduler.state is None and overrides.step is None:
            fix = "If the script stepped its own, describe it with --scheduler, --set and --step."
            raise no_scheduler(self.root, fix)
        return super().as_source(overrides)


def _read_ranks(folder: Path, tags: Iterable[Path], first: TorchFile, overrides: Overrides) -> SavedRun:
    others = (path for tag in tags for path in files_in(tag) if path != first.path)
    found = [contents.scan(first, KeyPath(first.path), overrides.steps_per_epoch)]
    found += (contents.read(path, overrides.steps_per_epoch) for path in others)
    return assembly.from_files(str(folder), found)


def _parallelism(
    tags: Collection[Path], config: Mapping[str, Any], data_parallel: int, model_parallel: int, origin: str
) -> TrainingConfig:
    """Return the ranks and the engines that can load the tags, and refuse a tag that lacks a rank's file."""
    for tag in tags:
        # A universal checkpoint loads on any number of ranks, from the first rank's file.
        require_every_rank(tag, 1 if files.is_there(tag / UNIVERSAL) else data_parallel, model_parallel)
    forms = tuple(map(form_of, tags))
    ranks = data_parallel * model_parallel if "universal" not in forms and is_sharded(config) else None
    own = EngineFacts(forms=Fact(forms, origin), model_parallel=Fact(model_parallel, origin))
    return TrainingConfig(ranks_for_the_shards=fact_if(ranks, origin)).with_own(own)


def _launch_beside(folder: Path, overrides: Overrides) -> TrainingConfig:
    """GPT-NeoX copies its launch files into the checkpoint."""
    if not folder.is_dir():
        return NO_CONFIG
    from lrshim.launch.user_launch import UserLaunch

    launch = UserLaunch.from_path(folder, overrides)
    return launch.read(Overrides(steps_per_epoch=overrides.steps_per_epoch)) if launch.is_recognised else NO_CONFIG


def _problems(entry: SchedulerEntry) -> Iterator[Problem]:
    if "last_batch_iteration" in (entry.state or {}) and not entry.groups:
        cause = "There is no optimizer state, and DeepSpeed's schedulers do not set the learning rate when they load."
        fix = (
            "The first optimizer step would use the warm-up's first learning rate. Import the scheduler from "
            "lrshim.deepspeed."
        )
        yield Problem("first-rate", cause, fix)
