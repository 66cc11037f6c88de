"""Rewrites a Megatron checkpoint: its schedule, saved arguments and tracker, and its optimizer if that moves."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lrshim.checkpoint.reader import CheckpointReader
from lrshim.checkpoint.schedule_edits import schedule_edits
from lrshim.checkpoint.writer import CheckpointWriter, Groups, SkipsSchedulerError, TargetRequirements
from lrshim.errors import CheckpointError
from lrshim.formats import dcp
from lrshim.formats.dcp_items import Items
from lrshim.formats.plan import Assign, DataPosition, Edit, KeyPath, Plan, WriteText
from lrshim.formats.scalars import as_count
from lrshim.formats.weights import Weights
from lrshim.frameworks.megatron import flags, groups, reshardable, run_settings, saved_arguments, sidecars, stacks
from lrshim.frameworks.megatron.facts import MegatronFacts
from lrshim.frameworks.megatron.optimizer_files import PADDING
from lrshim.frameworks.megatron.param_scheduler import PARAM_SCHEDULER
from lrshim.frameworks.megatron.reader import CARRY, SCHEDULER_SKIPPED, TRACKER, MegatronReader
from lrshim.optimizer.state import OptimizerState
from lrshim.run.exported import Export
from lrshim.run.facts import ABSENT
from lrshim.run.run import Run
from lrshim.run.saved_run import SchedulerEntry
from lrshim.schedule.regroup import with_weight_decay
from lrshim.schedule.state import State
from lrshim.schedule.values import FrozenMap

_ITERATION = re.compile(r"iter_\d+|release")
_GIVE_TORCH_DIST = (
    "Give --into a torch_dist checkpoint of the weights, as converters write it, or as --no-save-optim does."
)


class MegatronWriter(CheckpointWriter):
    template: MegatronReader

    knows_its_embeddings = True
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
        blank = template.saved._replace(scheduler=SchedulerEntry(groups=reshardable.GROUPS), problems=())
        return cls(replace(template, saved=blank))

    @classmethod
    def beside_weights(cls, root: Path, layout: str) -> CheckpointWriter:
        raise CheckpointError("The target is not a checkpoint of Megatron's.", _GIVE_TORCH_DIST)

    def read_weights(self) -> Weights:
        return stacks.weights_in(self.template.folder, Items(self.template.folder))

    def is_decoupled(self, weights: Weights) -> bool:
        return True

    def arrange_tensors(self, run: Run, replaced: OptimizerState | None) -> Run:
        return run.with_optimizer(reshardable.group_parameters(run, self.template.tops[0]))

    def fit_schedule(self, schedule: State, optimizer: OptimizerState | None) -> tuple[State, Groups]:
        own = self.template.saved.config
        if optimizer:
            reshardable.require_a_release_that_loads_it(schedule.to_version)
        if schedule.batch_size is None and as_count(own.batch_size.value):
            schedule = replace(schedule, batch_size=own.batch_size.value)
            schedule = schedule.with_notes(
                f"The batch size, {schedule.batch_size}, is the target's; the source records none."
            )
        if SCHEDULER_SKIPPED in self.template.saved.problems:
            cause = "The checkpoint has weights and no training state, so Megatron would skip any scheduler in it."
            raise SkipsSchedulerError(cause, schedule, CARRY, path=self.root)
        schedule = self._with_the_sequence_length(self._with_the_release(schedule))
        if self.entry.groups:
            schedule = groups.matched(schedule, groups.marked(self.entry.groups, own.embedding_lr.value))
        old, first = self.entry.state or {}, schedule.groups[0]
        lacks_weight_decay = first.weight_decay is None and "weight_decay" not in first.options
        if lacks_weight_decay and old.get("wd_incr_style") == "constant":
            schedule = with_weight_decay(schedule, old["end_wd"])
        return schedule, self.entry.groups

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
        needed = reshardable.requirements(run) if run.optimizers else TargetRequirements()
        seed = run.settings.data_order.get("seed")
        own_seed = self.template.config.data_order.get("seed", ABSENT).value or run_settings.DEFAULT_SEED
        if export.conversion.launch and seed not in (None, own_seed):
            return needed._replace(launch={"--seed": seed})
        return needed

    def plan(self, run: Run, export: Export) -> Plan:
        template, setup = self.template, export.setup
        arguments, tops = saved_arguments.after_launch(export.conversion.launch, setup), template.tops
        edits: list[Edit] = []
        if run.optimizers:
            edits += reshardable.edits(template.folder, tops[0], run, export)
            arguments |= {"no_save_optim": None, "save_optim": True}
            tops = () if reshardable.lacks_common_state(tops[0]) else tops
        edits += schedule_edits(self.entry, export)
        edits += _argument_edits(tops, arguments)
        edits += sidecars.edits(self.root, template.folder, setup, arguments)
        iteration = flags.iteration(setup)
        name, position = f"iter_{iteration:07d}", DataPosition(iteration, flags.consumed(setup))
        notes = tuple(self._notes(run, export, name, iteration))
        if template.folder == self.root:
            return Plan(self.root, tuple(edits), notes, data_position=position)
        renamed = () if template.folder.name == name else (f"{template.folder.name} -> {name}",)
        edits.append(WriteText(self.root / TRACKER, str(iteration), renamed))
        others = {path for path in self.root.iterdir() if _ITERATION.fullmatch(path.name)} - {template.folder}
        return Plan(self.root, tuple(edits), notes, frozenset(others), {template.folder.name: name}, position)

    def _notes(self, run: Run, export: Export, name: str, iteration: int) -> Iterator[str]:
        if self.template.folder == self.root:
            yield f"This is one iteration's folder. Name it {name}, beside a {TRACKER} that holds {iteration}."
        if self.template.saved.config.own(MegatronFacts).is_bridge.is_set:
            keys = saved_arguments.bridge_keys(export.conversion.launch, export.setup)
            overrides = shlex.join(f"{key}={json.dumps(value, separators=(',', ':'))}" for key, value in keys.items())
            yield f"Megatron-Bridge takes keys in place of the flags: {overrides}"
        if run.optimizers:
            yield "Leave --no-load-rng out again once the run has saved a checkpoint of its own."


def _argument_edits(tops: Iterable[KeyPath], arguments: Mapping[str, Any]) -> Iterator[Edit]:
    # The saved arguments of a release that lacks one of these gain it only if it is set.
    stated = {name: value for name, value in arguments.items() if value and name != "iteration"}
    unset = {name: value for name, value in arguments.items() if name not in stated}
    for top in tops:
        yield Assign(top, {"iteration": arguments["iteration"]})
        yield Assign(top.below("args"), unset, "args.")
        yield Assign(top.below("args"), stated, "args.", add=True)
