"""Rewrites the schedule in an engine's checkpoint. If the optimizer's state moves, the output is universal."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from lrshim.checkpoint.reader import CheckpointReader
from lrshim.checkpoint.schedule_edits import schedule_edits
from lrshim.checkpoint.writer import CheckpointWriter, Groups, MuonRule, TargetRequirements
from lrshim.errors import CheckpointError
from lrshim.formats import files
from lrshim.formats.plan import Assign, DataPosition, Edit, KeyPath, Plan, WriteText
from lrshim.formats.torchfile.nodes import view
from lrshim.formats.weights import Weights
from lrshim.frameworks.deepspeed import muon, universal
from lrshim.frameworks.deepspeed.files import TRACKERS, UNIVERSAL, is_engine_file, is_tag, model_files
from lrshim.frameworks.deepspeed.model_parallel import ModelParallelFiles
from lrshim.frameworks.deepspeed.reader import DeepSpeedReader
from lrshim.frameworks.deepspeed.zero import EngineFiles
from lrshim.optimizer import kinds
from lrshim.optimizer.state import OptimizerState
from lrshim.run.exported import Export
from lrshim.run.launch_record import Requirements
from lrshim.run.run import Run
from lrshim.schedule.state import State

_LAUNCH = "lrshim-ds-config.json"


class DeepSpeedWriter(CheckpointWriter):
    """For a script's own loop around the engine."""

    replaced: EngineFiles | None

    loads_by_name = loads_an_adapter_file = needs_tied_names = True

    @property
    def _engine(self) -> DeepSpeedReader | None:
        """The template, if it is an engine's checkpoint."""
        return self.template if isinstance(self.template, DeepSpeedReader) else None

    def launch_file(self, run: Run, export: Export) -> tuple[str, str] | None:
        return config_file(run, export, self._engine)

    def next_step(self, output: Path, run: Run) -> str:
        if isinstance(self.replaced, ModelParallelFiles):
            return ""  # the run's own launcher builds the model and the engine
        config = f"    config={str(output / _LAUNCH)!r})"
        load = f"engine.load_checkpoint({str(output)!r})"
        if universal.needs_the_scripts_optimizer(run.optimizer, self.replaced):
            call = self.optimizer_calls(run)[""]
            start = f"import {call.partition('.')[0]}\noptimizer = {call}"
            return f"{start}\nengine, *_ = deepspeed.initialize(model=model, optimizer=optimizer,\n{config}\n{load}"
        return f"engine, *_ = deepspeed.initialize(model=model, model_parameters=groups,\n{config}\n{load}"

    def optimizer_kinds(self) -> Collection[kinds.OptimizerKind]:
        return (*kinds.ELEMENTWISE, kinds.MUON)

    def trains_the_models_weights(self) -> bool:
        return False

    def muon_rule(self, wanted: kinds.MuonSettings, lr_ratio: float) -> MuonRule:
        return muon.rule(wanted)

    def read_weights(self) -> Weights:
        return universal.weights_of(self.replaced) if self.replaced else super().read_weights()

    def arrange_tensors(self, run: Run, replaced: OptimizerState | None) -> Run:
        run = universal.arrange(run, replaced)
        return run.with_optimizer(muon.arrange(run.optimizer)) if run.optimizer.kind is kinds.MUON else run

    def fit_schedule(self, schedule: State, optimizer: OptimizerState | None) -> tuple[State, Groups]:
        if optimizer is None:
            require_groups(self.template)
        return schedule, self.group_options(optimizer)

    def requirements(self, run: Run, export: Export) -> TargetRequirements:
        if not run.optimizers:
            return TargetRequirements(loading=new_peak(export, self._engine))
        if run.optimizer.kind is kinds.MUON:
            loading = muon.launch(run.optimizer, export.conversion.base_lrs[0])
            return TargetRequirements(loading=loading, recorded=Requirements(max_zero_stage=0))
        # Stage 3 loads only Adam's state, and only the settings that all groups share.
        has_several_lrs = len({group["lr"] for group in export.conversion.param_groups}) > 1
        recorded = Requirements(
            max_zero_stage=2 if has_several_lrs or run.optimizer.kind is not kinds.ADAM_KIND else None
        )
        return TargetRequirements(loading=loading_launch(run, export, self.replaced), recorded=recorded)

    def plan(self, run: Run, export: Export) -> Plan:
        launcher = export.setup.scheduler.launcher
        step = launcher.iteration(export.setup)
        own = self.replaced
        if run.optimizers and not isinstance(own, ModelParallelFiles):
            return self._plan_with_the_optimizer(run, export, step)
        assert isinstance(self.template, DeepSpeedReader)
        plan = plan_schedule(self.template, export, step, engine_has_the_scheduler=True)
        # The engine leaves the data to the loop around it, and only Megatron's loop goes by what is saved here.
        consumed = launcher.saved_arguments(export.conversion.launch, export.setup).get("consumed_train_samples")
        plan = plan if consumed is None else replace(plan, data_position=DataPosition(step, consumed))
        return universal.in_place_of_the_shards(plan, own, run, export) if isinstance(own, ModelParallelFiles) else plan

    def _plan_with_the_optimizer(self, run: Run, export: Export, step: int) -> Plan:
        own = self.replaced
        config = {key: value for key, value in own.config.items() if key != "scheduler"} if own else {}
        config |= {key: value for key, value in export.conversion.launch.items() if isinstance(value, dict)}
        if run.optimizer.kind is kinds.MUON:
            engine_state = universal.engine_state(run.optimizer, export, step, config)
            return muon.plan(self.require_a_folder(), run, export, step, engine_state)
        plan = universal.plan(self.require_a_folder(), own, run, export, step, config)
        if own is None:
            weights = tuple(self.weight_edits(run)) if self.is_new else ()
            return replace(plan, edits=(*plan.edits, *weights))
        # The loop around the engine may keep the scheduler in a file of its own.
        beside = tuple(place for place in self.entry.state_at if not is_engine_file(place.path))
        edits = schedule_edits(self.entry._replace(state_at=beside, groups_at=()), export)
        return replace(plan, edits=(*plan.edits, *edits))


def config_file(run: Run, export: Export, own: DeepSpeedReader | None) -> tuple[str, str]:
    """Return the name and the text of a whole config. `own` is the template's engine."""
    config: dict[str, Any] = dict(own.engine_config) if own else {"zero_optimization": {"stage": 2}}
    launch = export.conversion.launch
    if batch_size := run.settings.batch_size:
        # The engine works out the accumulation from the number of processes.
        config = {key: value for key, value in config.items() if key != "gradient_accumulation_steps"}
        config["train_batch_size"] = batch_size
    config.pop("scheduler", None)
    config |= {key: value for key, value in launch.items() if key == "scheduler" or key in export.loading}
    return _LAUNCH, json.dumps(config, indent=2, default=str) + "\n"


def new_peak(export: Export, own: DeepSpeedReader | None) -> dict[str, Any]:
    """Return the config's `optimizer` section if its `lr` changes, since a scheduler may take that as its peak."""
    section, lr = view(own.engine_config.get("optimizer") if own else None), export.conversion.base_lrs[0]
    params = view(section.get("params"))
    if "type" not in section or "scheduler" not in export.conversion.launch or params.get("lr") == lr:
        return {}
    return {"optimizer": {**section, "params": {**params, "lr": lr}}}


def loading_launch(run: Run, export: Export, own: EngineFiles | None) -> dict[str, Any]:
    built = universal.optimizer_config(run.optimizer, own, export.conversion.base_lrs[0])
    return {**built, **universal.loading_config(run.optimizer, own)}


def require_groups(engine: CheckpointReader) -> None:
    if not engine.saved.scheduler.groups:
        raise CheckpointError(
            "The checkpoint has no optimizer state, which is where DeepSpeed takes the first learning rate from.",
            "Save a checkpoint from the engine first, or call lrshim.resume on a scheduler from lrshim.deepspeed.",
            path=engine.root,
        )


def plan_schedule(engine: DeepSpeedReader, export: Export, step: int, engine_has_the_scheduler: bool) -> Plan:
    """Return the plan that changes only the schedule and the counters, and names the tags after the new step."""
    root, entry = engine.root, engine.saved.scheduler
    edits = list(schedule_edits(entry, export))
    for tag in engine.tags.values():
        for path in model_files(tag):
            if engine_has_the_scheduler and not entry.state:
                edits.append(Assign(KeyPath(path), {"lr_scheduler": export.conversion.state_dict}, add=True))
            edits += _model_file_edits(engine, KeyPath(path), export, step)
        if files.is_there(tag / UNIVERSAL):  # stage 3 reads a copy of the first group
            first_group = KeyPath(tag / UNIVERSAL, keys=("optimizer_state_dict", "param_groups", 0))
            edits.append(Assign(first_group, export.conversion.param_groups[0], "group 0 "))
    if root in engine.tags.values():
        return Plan(root, tuple(edits))
    left_out = {path for path in root.iterdir() if is_tag(path) and path not in engine.tags.values()}
    left_out |= {root / tracker for tracker in TRACKERS if tracker not in engine.tags}
    renamed = {}
    for tracker, tag in engine.tags.items():
        if (name := re.sub(r"^global_step\d+", f"global_step{step}", tag.name)) != tag.name:
            renamed[tag.name] = name
            usual_tracker = TRACKERS[1] if files.is_there(tag / UNIVERSAL) else TRACKERS[0]
            edits.append(WriteText(root / (tracker or usual_tracker), name, (f"{tag.name} -> {name}",)))
    return Plan(root, tuple(edits), (), frozenset(left_out), renamed)


def _model_file_edits(engine: DeepSpeedReader, top: KeyPath, export: Export, step: int) -> Iterator[Edit]:
    conversion, setup = export.conversion, export.setup
    samples = step * engine.batch_size if export.source.samples is None else export.source.samples
    counters = {"global_steps": step, "iteration": step, "global_samples": samples}
    yield Assign(top, {**counters, "skipped_steps": setup.skipped.steps})
    yield Assign(top.below("ds_config", "optimizer", "params"), {"lr": conversion.base_lrs[0]}, "ds_config optimizer ")
    if "scheduler" in conversion.launch or engine.engine_config.get("scheduler"):
        yield Assign(top.below("ds_config"), {"scheduler": conversion.launch.get("scheduler")}, "ds_config ", add=True)
    yield Assign(top.below("args"), setup.scheduler.launcher.saved_arguments(conversion.launch, setup), "args.")
