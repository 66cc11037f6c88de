"""Writes a Megatron checkpoint: a new one, or a copy with another schedule and perhaps another optimizer."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lrshim.checkpoint.reader import CheckpointReader
from lrshim.checkpoint.schedule_edits import schedule_edits
from lrshim.checkpoint.writer import CheckpointWriter, Groups, MuonRule, SkipsSchedulerError, TargetRequirements
from lrshim.errors import CheckpointError
from lrshim.formats import dcp, pasteable
from lrshim.formats.dcp_items import Items
from lrshim.formats.plan import NOWHERE, Assign, DataPosition, Edit, KeyPath, Plan, WriteText
from lrshim.formats.scalars import as_count
from lrshim.formats.weights import Weights
from lrshim.frameworks.megatron import (
    distributed,
    flags,
    groups,
    history,
    item_names,
    model_flags,
    moved_groups,
    muon,
    new_folder,
    reshardable,
    run_settings,
    saved_arguments,
    sidecars,
    stacks,
)
from lrshim.frameworks.megatron.facts import MegatronFacts
from lrshim.frameworks.megatron.optimizer_files import PADDING
from lrshim.frameworks.megatron.param_scheduler import PARAM_SCHEDULER
from lrshim.frameworks.megatron.reader import CARRY, MODEL_FILES, SCHEDULER_SKIPPED, TRACKER, MegatronReader
from lrshim.models.config import ModelConfig
from lrshim.models.layout import DeclaredModel
from lrshim.optimizer import kinds
from lrshim.optimizer.state import OptimizerState
from lrshim.run.exported import Export
from lrshim.run.facts import ABSENT
from lrshim.run.run import Run
from lrshim.run.saved_run import SavedRun, SchedulerEntry
from lrshim.schedule.regroup import with_weight_decay
from lrshim.schedule.state import State
from lrshim.schedule.values import FrozenMap

_ITERATION = re.compile(r"iter_\d+|release")
_GIVE_TORCH_DIST = (
    "Leave out --into, and lrshim converts the weights too. Or give --into a torch_dist checkpoint of the weights, as "
    "converters write it, or as --no-save-optim does."
)
_LAUNCH = "lrshim-megatron-flags.txt"


class MegatronWriter(CheckpointWriter):
    template: MegatronReader

    knows_its_embeddings = has_own_models = keeps_master_weights = True
    padding_effect = PADDING

    @classmethod
    def in_place(cls, template: CheckpointReader, framework: str) -> CheckpointWriter | None:
        assert isinstance(template, MegatronReader)
        if framework != "megatron":
            return None
        if not dcp.is_distributed(template.folder):
            cause = "The checkpoint is in the torch format, which loads only at the parallelism that saved it."
            raise CheckpointError(cause, _GIVE_TORCH_DIST)
        # Whatever training state the template has, all of it is written anew.
        blank = template.saved._replace(scheduler=SchedulerEntry(), problems=())
        return cls(replace(template, saved=blank))

    @classmethod
    def beside_weights(cls, root: Path, layout: str) -> CheckpointWriter:
        raise CheckpointError("The target is not a checkpoint of Megatron's.", _GIVE_TORCH_DIST)

    @classmethod
    def new(cls, layout: str) -> CheckpointWriter:
        return cls(MegatronReader(NOWHERE, SavedRun(str(NOWHERE)), NOWHERE, ()))

    def declare_model(self, config: ModelConfig, folder: Path | None) -> DeclaredModel:
        from lrshim.frameworks.megatron import gpt_model

        return gpt_model.declare(config)

    def model_file_edits(self, run: Run, subfolder: str = MODEL_FILES) -> Iterator[Edit]:
        return super().model_file_edits(run, subfolder)

    def launch_file(self, run: Run, export: Export) -> tuple[str, str] | None:
        lines = (shlex.join(pasteable.words(flag, value)) + "\n" for flag, value in export.conversion.launch.items())
        return (_LAUNCH, "".join(lines)) if export.conversion.launch else None

    def next_step(self, output: Path, run: Run) -> str:
        if self.template.folder == self.root != NOWHERE:
            return ""
        load, launch = shlex.quote(str(output)), shlex.quote(str(output / _LAUNCH))
        return f"xargs torchrun ... pretrain_gpt.py ... --load {load} \\\n    < {launch}"

    def _model_arguments(self, run: Run) -> Mapping[str, Any]:
        if not self.is_new:
            return self.template.loop_state
        return run.model.settings if run.model else run.settings.loop_state

    def optimizer_kinds(self) -> Collection[kinds.OptimizerKind]:
        """Megatron fails when it loads SGD's state from torch_dist, even its own.

        A template's Adam items stay in its index, where they would be taken for a part of Muon's state.
        """
        has_state = not self.is_new and item_names.has_moments(Items(self.template.folder))
        return (kinds.ADAM_KIND,) if has_state else (kinds.ADAM_KIND, kinds.MUON)

    def muon_rule(self, wanted: kinds.MuonSettings, lr_ratio: float) -> MuonRule:
        return muon.rule(wanted, lr_ratio)

    def read_weights(self) -> Weights:
        return stacks.weights_in(self.template.folder, Items(self.template.folder))

    def is_decoupled(self, weights: Weights) -> bool:
        return True

    def arrange_tensors(self, run: Run, replaced: OptimizerState | None) -> Run:
        return run.with_optimizer(moved_groups.arrange(run, self._model_arguments(run)))

    def fit_schedule(self, schedule: State, optimizer: OptimizerState | None) -> tuple[State, Groups]:
        own = self.template.saved.config
        named, saved_groups = schedule.to_version, moved_groups.options(optimizer) if optimizer else self.entry.groups
        if schedule.batch_size is None and as_count(own.batch_size.value):
            schedule = replace(schedule, batch_size=own.batch_size.value)
            schedule = schedule.with_notes(
                f"The batch size, {schedule.batch_size}, is the target's; the source records none."
            )
        if SCHEDULER_SKIPPED in self.template.saved.problems:
            cause = "The checkpoint has weights and no training state, so Megatron would skip any scheduler in it."
            raise SkipsSchedulerError(cause, schedule, CARRY, path=self.root)
        schedule = self._with_the_sequence_length(self._with_the_release(schedule))
        if optimizer:
            moved_groups.require_a_release_that_loads_them(optimizer, named, schedule.to_version)
            schedule = groups.matched(schedule, saved_groups)
        elif saved_groups:
            schedule = groups.matched(schedule, groups.marked(saved_groups, own.embedding_lr.value))
        old, first = self.entry.state or {}, schedule.groups[0]
        lacks_weight_decay = first.weight_decay is None and "weight_decay" not in first.options
        if lacks_weight_decay and old.get("wd_incr_style") == "constant":
            schedule = with_weight_decay(schedule, old["end_wd"])
        return schedule, saved_groups

    def _with_the_release(self, schedule: State) -> State:
        """Unless the user names a release, the run goes on with the one that saved the template."""
        launcher, saved = PARAM_SCHEDULER.launcher, self.template.saved.config.releases.value
        shown = launcher.releases_that_save(self.entry.groups, saved or launcher.releases)
        if not schedule.to_version and (saved or len(shown) == 1):
            return replace(schedule, to_version=str(shown[-1]))
        return schedule

    def _with_the_sequence_length(self, schedule: State) -> State:
        """Later releases spell a batch ramp in tokens."""
        clock, length = schedule.clock, self.template.saved.config.scheduler_args.get("seq_length", ABSENT).value
        if clock.ramp and "--seq-length" not in clock.ramp_flags and length is not None:
            return replace(
                schedule, clock=replace(clock, ramp_flags=FrozenMap({**clock.ramp_flags, "--seq-length": length}))
            )
        return schedule

    def requirements(self, run: Run, export: Export) -> TargetRequirements:
        release = export.source.to_version
        if run.model and release and (ignored := model_flags.ignored_rope_factor(run.model.settings, release)):
            raise CheckpointError(ignored.cause, ignored.fix)
        needed = reshardable.requirements(run) if run.optimizers else TargetRequirements()
        seed = run.settings.data_order.get("seed")
        own_seed = self.template.config.data_order.get("seed", ABSENT).value or run_settings.DEFAULT_SEED
        if export.conversion.launch and seed not in (None, own_seed):
            return needed._replace(launch={"--seed": seed})
        return needed

    def plan(self, run: Run, export: Export) -> Plan:
        template, setup = self.template, export.setup
        arguments, tops = saved_arguments.after_launch(export.conversion.launch, setup), template.tops
        iteration = flags.iteration(setup)
        name, position = f"iter_{iteration:07d}", DataPosition(iteration, flags.consumed(setup))
        notes = tuple(self._notes(run, export, name, iteration))
        edits: list[Edit] = []
        if self.is_new:
            edits += new_folder.edits(self.root / name, run, export, self._new_arguments(run, arguments))
            return Plan(
                self.root, (*edits, WriteText(self.root / TRACKER, str(iteration))), notes, data_position=position
            )
        if run.optimizers:
            edits += reshardable.edits(template.folder, tops[0], run, export)
            arguments |= {"no_save_optim": None, "save_optim": True, **muon.arguments_for(run.optimizer)}
            tops = () if distributed.lacks_common_state(tops[0]) else tops
        edits += schedule_edits(self.entry, export)
        edits += _argument_edits(tops, arguments)
        edits += sidecars.edits(self.root, template.folder, setup, arguments)
        if template.folder == self.root:
            return Plan(self.root, tuple(edits), notes, data_position=position)
        renamed = () if template.folder.name == name else (f"{template.folder.name} -> {name}",)
        edits.append(WriteText(self.root / TRACKER, str(iteration), renamed))
        others = {path for path in self.root.iterdir() if _ITERATION.fullmatch(path.name)} - {template.folder}
        return Plan(self.root, tuple(edits), notes, frozenset(others), {template.folder.name: name}, position)

    def _new_arguments(self, run: Run, launched: Mapping[str, Any]) -> dict[str, Any]:
        """Return the saved `args`.

        A load compares some of them with the launch, and lrshim reads the model from them.
        """
        precision = reshardable.requirements(run).recorded.precision
        return {
            # A load compares each of these two only with a launch that has --vocab-file, or the same flag.
            "tokenizer_type": "GPT2BPETokenizer",
            "data_parallel_random_init": True,
            **self._model_arguments(run),
            **{name: value for name, value in launched.items() if not (run.model and name in run.model.settings)},
            **{name: name == precision for name in ("bf16", "fp16")},
            **muon.arguments_for(run.optimizer),
            "no_save_rng": True,
            "no_save_optim": None,
        }

    def _notes(self, run: Run, export: Export, name: str, iteration: int) -> Iterator[str]:
        if self.template.folder == self.root != NOWHERE:
            yield f"This is one iteration's folder. Name it {name}, beside a {TRACKER} that holds {iteration}."
        if self.template.saved.config.own(MegatronFacts).is_bridge.is_set:
            keys = saved_arguments.bridge_keys(export.conversion.launch, export.setup)
            overrides = shlex.join(f"{key}={json.dumps(value, separators=(',', ':'))}" for key, value in keys.items())
            yield f"Megatron-Bridge takes keys in place of the flags: {overrides}"
        if run.optimizers:
            yield from self._notes_on_the_model(run, export)
            yield "Remove --no-load-rng after the resumed run's first save."

    def _notes_on_the_model(self, run: Run, export: Export) -> Iterator[str]:
        if (
            run.model
            and not export.source.to_version
            and (ignored := model_flags.ignored_rope_factor(run.model.settings, history.RELEASES[0]))
        ):
            yield f"{ignored.cause} Resume on 0.20 or later."
        if self.is_new and run.settings.loop_state.get("fp8"):
            yield "FP8's scaling factors do not move, and start again."
        if moved_groups.norm_decay(run.optimizer):
            yield "The source decays its norms' weights. The flag for that is in Megatron 0.21 and later."
        if size := reshardable.expert_parallel(run):
            loads, other = (
                ("only at an expert parallelism of 1, with the experts at the usual tensor parallelism", "N")
                if size == 1
                else ("at any expert parallelism but 1", "1")
            )
            yield f"The optimizer's state loads {loads}. For another, convert with --expert-parallel {other}."


def _argument_edits(tops: Iterable[KeyPath], arguments: Mapping[str, Any]) -> Iterator[Edit]:
    # The saved arguments of a release that lacks one of these gain it only if it is set.
    stated = {name: value for name, value in arguments.items() if value and name != "iteration"}
    unset = {name: value for name, value in arguments.items() if name not in stated}
    for top in tops:
        yield Assign(top, {"iteration": arguments["iteration"]})
        yield Assign(top.below("args"), unset, "args.")
        yield Assign(top.below("args"), stated, "args.", add=True)
