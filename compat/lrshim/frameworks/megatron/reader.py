"""Reads a Megatron checkpoint: a run's folder with its tracker, or one iteration's folder in any format."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lrshim.checkpoint.optimizer_files import OptimizerFiles
from lrshim.checkpoint.reader import CheckpointReader, Loop, no_scheduler
from lrshim.errors import CheckpointError, Problem
from lrshim.formats import dcp, files
from lrshim.formats.plan import KeyPath
from lrshim.formats.scalars import as_count
from lrshim.formats.torchfile.file import TorchFile
from lrshim.formats.torchfile.nodes import view
from lrshim.frameworks.megatron import distributed, history, ranks, sidecars
from lrshim.frameworks.megatron.model_provider import Provider
from lrshim.frameworks.megatron.optimizer_files import MegatronFiles
from lrshim.run.metadata import is_plain_data
from lrshim.run.overrides import Overrides
from lrshim.run.sample_order import CYCLIC, CYCLIC_BY_RANK, ONE_PASS, SEQUENTIAL, TO_BATCHES, SampleOrder, UnknownOrder
from lrshim.run.saved_run import SavedRun

if TYPE_CHECKING:
    from lrshim.formats.weights import Weights
    from lrshim.models.layout import DeclaredModel
    from lrshim.optimizer.parameter_map import ParameterMap

#: The subfolder in which a new checkpoint keeps the config and the tokenizer that the model came with.
MODEL_FILES = "huggingface"
TRACKER = "latest_checkpointed_iteration.txt"
CARRY = "lrshim.resume(opt_param_scheduler, SOURCE), with OptimizerParamScheduler imported from lrshim.megatron"
SCHEDULER_SKIPPED = Problem(
    "scheduler-skipped",
    "Megatron loads no scheduler from a release or a weights-only checkpoint, so the warm-up restarts.",
    f"Launch with the flags of `lrshim convert --fresh`, or call {CARRY}.",
)


@dataclass(frozen=True, eq=False, repr=False)
class MegatronReader(CheckpointReader):
    #: The iteration's folder, and each copy of the dict that has `iteration` and `args`.
    folder: Path
    tops: tuple[KeyPath, ...]

    loop = Loop("Megatron", has_launcher=True, has_independent_counters=True, samples_call="")
    has_own_models = True

    @classmethod
    def open_folder(cls, folder: Path, overrides: Overrides) -> CheckpointReader | None:
        root = folder
        if not (ranks.folders(root) or distributed.is_megatrons(root)):
            if (tracked := _tracked(root)) is None:
                return None
            folder = tracked
        if ranks.folders(folder):
            saved, tops = ranks.read(folder)
        else:
            saved, top = distributed.read(folder)
            tops = (top,)
        problems = (SCHEDULER_SKIPPED,) if folder.name == "release" or saved.scheduler.state is None else ()
        return cls(root, sidecars.read(folder, saved)._replace(label=str(root), problems=problems), folder, tops)

    @property
    def own_folder(self) -> Path:
        return self.folder

    @cached_property
    def optimizer_files(self) -> OptimizerFiles | None:
        return self._files if self.saved.scheduler.groups_at else None

    @cached_property
    def _files(self) -> MegatronFiles:
        return MegatronFiles(self.saved, self.folder, self.tops[0], lambda: self._arguments)

    @cached_property
    def _provider(self) -> Provider | None:
        """The configs that stand in for saved arguments, in a checkpoint that has none."""
        return None if distributed.saved(self.tops[0], "args") else sidecars.provider(self.folder)

    @cached_property
    def _arguments(self) -> Mapping[str, Any]:
        if not self.tops:
            return {}
        return self._provider.arguments() if self._provider else distributed.saved(self.tops[0], "args")

    @cached_property
    def loop_state(self) -> Mapping[str, Any]:
        """The saved arguments that are plain data."""
        return {name: value for name, value in self._arguments.items() if is_plain_data(value)}

    def sample_order(self) -> SampleOrder | UnknownOrder | dict[str, Any]:
        """Megatron's dataset shuffles inside itself, so the usual sampler reads its indexes in sequence."""
        arguments, used = self.loop_state, self.saved.progress.samples
        kind = arguments.get("dataloader_type") or "single"
        if used is None or kind not in ("single", "cyclic") or arguments.get("phase_transition_iterations"):
            return UnknownOrder("The run has a data loader of its own, or several phases of data.")
        facts = {"done": ((1, used),), "steps_span_epochs": True}
        if kind == "single":
            return {**facts, "shuffle": SEQUENTIAL, "padding": ONE_PASS, "ranks": 1, "micro_batch_size": 1}
        return {
            **facts,
            "shuffle": CYCLIC if arguments.get("data_sharding") is False else CYCLIC_BY_RANK,
            "padding": TO_BATCHES,
            "drop_last": True,
            "ranks": as_count(arguments.get("data_parallel_size")),
            "micro_batch_size": as_count(arguments.get("micro_batch_size")),
        }

    @property
    def has_weights(self) -> bool:
        if ranks.folders(self.folder):
            file = TorchFile(self.tops[0].path)
            return any(view(node) for key, node in view(file.root).items() if str(key).startswith("model"))
        return dcp.is_distributed(self.folder) and bool(self.read_weights().tensors)

    def read_weights(self) -> Weights:
        return self._files.weights

    def model_folders(self) -> tuple[Path, ...]:
        return self.root / MODEL_FILES, self.folder / MODEL_FILES, self.folder.parent / MODEL_FILES

    def declared_model(self, weights: Weights, folder: Path | None) -> DeclaredModel:
        from lrshim.frameworks.megatron import gpt_model

        if self._provider:
            self._provider.require_a_stock_model()
            return gpt_model.read(self._arguments, weights, may_be_old=False)
        # lrshim has written the arguments of a converted checkpoint itself.
        releases = () if self.record else self.saved.config.releases.value or history.RELEASES
        may_be_old = any(history.is_before(release, history.APPLIES_EVERY_FLAG) for release in releases)
        return gpt_model.read(self._arguments, weights, may_be_old)

    def usual_names(self, weights: Weights) -> ParameterMap:
        from lrshim.frameworks.megatron import parameter_names

        if ranks.folders(self.folder):
            return parameter_names.of_rank_files(weights, self.loop_state)
        return parameter_names.of_distributed(weights)

    def loaded_files(self) -> list[Path]:
        if ranks.folders(self.folder):
            return []  # the ranks' own files have been opened already
        return [self.folder, *filter(files.is_there, [self.folder / "metadata.json"])]

    def as_source(self, overrides: Overrides) -> SavedRun:
        if self.saved.scheduler.state is None and overrides.step is None:
            raise no_scheduler(self.root, "To go by its arguments or by --config, give --step: the steps done.")
        return super().as_source(overrides)


def _tracked(root: Path) -> Path | None:
    name = sidecars.latest(root)
    if name is None and files.is_there(root / TRACKER):
        text = files.read_text(root / TRACKER, most_mib=1).strip()
        if not re.fullmatch(r"\d{1,18}|release", text, re.ASCII):
            raise CheckpointError(
                f"The tracker holds {text!r:.40}, not an iteration.", "Give an iteration's folder.", path=root / TRACKER
            )
        name = text if text == "release" else f"iter_{int(text):07d}"
    if name is None:
        return None
    folder = root / name
    if not (ranks.folders(folder) or files.is_there(folder / distributed.COMMON_FILE) or dcp.is_distributed(folder)):
        if not folder.exists() and any(root.glob("global_step_*")):
            return None  # other trainers use this tracker's name for folders of their own
        raise CheckpointError(
            "The tracker names it, but it holds no checkpoint.", "Give an iteration's folder.", path=folder
        )
    return folder
