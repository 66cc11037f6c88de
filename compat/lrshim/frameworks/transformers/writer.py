"""Writes a Trainer checkpoint, whose optimizer is in a plain file, in FSDP's files or in DeepSpeed's."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lrshim.checkpoint.reader import CheckpointReader
from lrshim.checkpoint.schedule_edits import schedule_edits
from lrshim.checkpoint.writer import CheckpointWriter, Groups, TargetRequirements
from lrshim.errors import CheckpointError
from lrshim.formats import files, tensors
from lrshim.formats.plan import NOWHERE, DataPosition, Edit, KeyPath, Plan, Replace
from lrshim.formats.torchfile.nodes import view
from lrshim.formats.weights import Weights
from lrshim.frameworks.deepspeed import universal
from lrshim.frameworks.deepspeed import writer as engine_writer
from lrshim.frameworks.deepspeed.zero import EngineFiles
from lrshim.frameworks.torch import fsdp, new_files, scaler
from lrshim.frameworks.transformers import loop_files, model_files, new_optimizer, run_settings, sample_order
from lrshim.frameworks.transformers.config import optimizer_family
from lrshim.frameworks.transformers.epochs import Batching
from lrshim.frameworks.transformers.file_names import SCHEDULER, WEIGHTS, WEIGHTS_INDEX
from lrshim.frameworks.transformers.groups import trainers_groups
from lrshim.frameworks.transformers.reader import TrainerReader
from lrshim.optimizer import kinds, state_dict
from lrshim.optimizer.naming import Model
from lrshim.optimizer.state import OptimizerState
from lrshim.run.exported import Export
from lrshim.run.launch_record import Requirements
from lrshim.run.overrides import NO_OVERRIDES
from lrshim.run.run import Run
from lrshim.run.sample_order import SampleOrder
from lrshim.run.saved_run import SavedRun, SchedulerEntry
from lrshim.schedule.state import State

_AUTO, _LAUNCH = "auto", "lrshim-trainer-args.json"
_SIZES = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_LION_DECAY = "Launch with bitsandbytes 0.50.2 or later. The Lion of 0.49 adds its weight decay to the gradient."


class TrainerWriter(CheckpointWriter):
    template: TrainerReader

    keeps_intervals = loads_an_adapter_file = True

    def optimizer_kinds(self) -> Collection[kinds.OptimizerKind]:
        """Under FSDP or DeepSpeed, only the state that Trainer's own new optimizer has would be loaded."""
        return (kinds.ADAM_KIND,) if self.layout in ("deepspeed", "fsdp") else new_optimizer.OPTIM

    def trains_the_models_weights(self) -> bool:
        return self.layout != "deepspeed"

    def casts_state_on_load(self, kind: kinds.OptimizerKind) -> bool:
        """Trainer's Lion is that of bitsandbytes, which keeps its state in float32."""
        return super().casts_state_on_load(kind) and kind is not kinds.LION

    @classmethod
    def in_place(cls, template: CheckpointReader, framework: str) -> CheckpointWriter | None:
        return cls(template, template.optimizer_files, template.layout) if template.optimizer_files else None

    @classmethod
    def beside_weights(cls, root: Path, layout: str) -> CheckpointWriter:
        if not root.is_dir():
            raise CheckpointError("Trainer resumes from a folder.", "Give --into the one with this file.", path=root)
        found = TrainerReader.read_any_folder(root, NO_OVERRIDES)
        blank = replace(found, saved=found.saved._replace(scheduler=SchedulerEntry()), engine=None, has_optimizer=False)
        return cls(blank, layout=layout)

    @classmethod
    def new(cls, layout: str) -> CheckpointWriter:
        return cls(TrainerReader(NOWHERE, SavedRun(str(NOWHERE)), {}, {}), layout=layout)

    def weights_file(self, run: Run, is_an_adapter: bool) -> str:
        is_large = tensors.bytes_in(dict(run.weights.tensors)) > files.SHARD_BYTES
        return (
            WEIGHTS_INDEX if not is_an_adapter and (is_large or run.model) else super().weights_file(run, is_an_adapter)
        )

    def launch_file(self, run: Run, export: Export) -> tuple[str, str] | None:
        if not loop_files.is_built_by_trainer(export):
            return engine_writer.config_file(run, export, self.template.engine)
        return _LAUNCH, json.dumps(export.conversion.launch, indent=2) + "\n"

    def next_step(self, output: Path, run: Run) -> str:
        resume = f"trainer.train(resume_from_checkpoint={str(output)!r})"
        if self.template.engine and self.template.engine.saved.scheduler.state:
            return resume
        launch = f"launch = json.load(open({str(output / _LAUNCH)!r}))"
        return f"{launch}\nargs = TrainingArguments(**{{**your_arguments, **launch}})\n{resume}"

    @property
    def _engine_files(self) -> EngineFiles | None:
        return self.replaced if isinstance(self.replaced, EngineFiles) else None

    def read_weights(self) -> Weights:
        return universal.weights_of(self._engine_files) if self._engine_files else super().read_weights()

    def is_decoupled(self, weights: Weights) -> bool | None:
        return super().is_decoupled(weights) if self.replaced else True

    def arrange_tensors(self, run: Run, replaced: OptimizerState | None) -> Run:
        if self.layout == "deepspeed":
            # The order within a group does not count for the engine, so the names alone are enough.
            names = Model({parameter.key: None for parameter in run.optimizer.parameters})
            return universal.arrange(run if replaced else self._in_trainers_groups(run, [names]), replaced)
        if replaced:
            return super().arrange_tensors(run, replaced)
        run = self._in_trainers_groups(run, run.models)
        # Trainer opens only its own file names, and skips in silence any key that is not a parameter's name.
        if self.layout == "fsdp" or new_files.is_loaded_as_it_is(run.weights, WEIGHTS):
            return run
        return self.with_weights_in(run, self.weights_file(run, self.has_an_adapter(run)))

    def _in_trainers_groups(self, run: Run, models: Iterable[Model]) -> Run:
        return run.with_optimizer(run.optimizer.regroup(trainers_groups(run.optimizer, models, self.root)))

    def fit_schedule(self, schedule: State, optimizer: OptimizerState | None) -> tuple[State, Groups]:
        if not (self.is_new or self.root.is_dir()):
            raise CheckpointError("The target has no weights.", "Give the checkpoint's folder.", path=self.root)
        schedule, trainer = replace(schedule, processes=1), self.template
        if trainer.engine:
            engine_writer.require_groups(trainer.engine)
        if optimizer or trainer.engine or trainer.has_optimizer:
            return schedule, self.group_options(optimizer)
        new, note = new_optimizer.for_weights(self.root, schedule, trainer.arguments)
        return schedule.with_notes(note), new["param_groups"]

    # What the launch needs

    def requirements(self, run: Run, export: Export) -> TargetRequirements:
        launch = self._loop_arguments(run, export) if loop_files.is_built_by_trainer(export) else {}
        for_samples = self._sample_arguments(run, export, launch)
        if for_samples is not None and run.settings.loop != self.template.loop.name:
            launch |= for_samples
        return self._for_the_optimizer(run, export, launch)._replace(keeps_the_samples=for_samples is not None)

    def _sample_arguments(self, run: Run, export: Export, launch: Mapping[str, Any]) -> dict[str, Any] | None:
        """Return the arguments with which Trainer's own loader goes on with the run's samples, or None."""
        order, settings = run.sample_order, run.settings
        if not isinstance(order, SampleOrder):
            return None
        is_from_trainer = settings.loop == self.template.loop.name
        ranks = settings.processes or (order.ranks if is_from_trainer else None)
        if not (ranks and (is_from_trainer or loop_files.is_built_by_trainer(export))):
            return None
        at_once = ranks * launch.get("per_device_train_batch_size", order.micro_batch_size)
        batching = Batching(at_once, max(1, order.batch_size // at_once), drops_last=False)
        wanted = order._replace(first_step=loop_files.global_step(export))
        found = sample_order.stock_arguments(wanted, ranks, batching)
        # From Trainer, the launch has the source's own arguments. Those are no use if `use_samples` gave the order.
        own_seed = next((s for s in map(settings.data_order.get, ("data_seed", "seed")) if type(s) is int), None)
        return None if is_from_trainer and found and found.get("data_seed", own_seed) != own_seed else found

    def _for_the_optimizer(self, run: Run, export: Export, launch: dict[str, Any]) -> TargetRequirements:
        if not run.optimizers:
            own = self.template.config.optimizer.value
            return TargetRequirements(
                launch | ({"optim": own} if export.conversion.launch and own not in (None, "AdamW") else {}),
                engine_writer.new_peak(export, self.template.engine),
            )
        if self.layout == "deepspeed":
            return TargetRequirements(launch, self._engine_loading(run, export), _engine_requirements(run, export))
        loading = self._precision_arguments(run.optimizer)
        if self.layout == "fsdp" and not self.replaced:
            loading["fsdp"] = True
        optim, family = new_optimizer.OPTIM[run.optimizer.kind], None
        was_another = run.optimizer.bitsandbytes_bits or self.template.config.optimizer.value not in (None, "AdamW")
        if not self.replaced and (was_another or run.optimizer.kind is not kinds.ADAM_KIND):
            loading["optim"], family = optim, optimizer_family(optim)
        recorded = Requirements(model_dtype="float32" if run.master_weights else None, optimizer=family)
        return TargetRequirements(launch, loading, recorded)

    def _loop_arguments(self, run: Run, export: Export) -> dict[str, Any]:
        settings = run.settings
        added: dict[str, Any] = {
            **run_settings.batch_arguments(settings, self.template.saved.config),
            **run_settings.data_order_arguments(settings, self.template.arguments),
        }
        # Trainer names a checkpoint after global_step, so a run that counts from further back reuses names.
        has_saved_so_far = settings.is_the_source_run and settings.loop == self.template.loop.name
        goes_back = loop_files.global_step(export) < export.source.step + export.source.skipped.steps
        if self.output and has_saved_so_far and goes_back:
            added["output_dir"] = run_settings.new_output_dir(self.output)
        return added

    def _precision_arguments(self, optimizer: OptimizerState) -> dict[str, Any]:
        arguments: dict[str, Any] = {} if optimizer.clipping is None else {"max_grad_norm": optimizer.clipping}
        own = [name for name in ("fp16", "bf16") if self.template.arguments.get(name) is True]
        if optimizer.precision is None:
            return {**arguments, **dict.fromkeys(own, True)}
        return {**arguments, **dict.fromkeys(own, False), **dict.fromkeys(optimizer.half_precision, True)}

    def _engine_loading(self, run: Run, export: Export) -> dict[str, Any]:
        own = self._engine_files
        if own and not loop_files.is_built_by_trainer(export):
            return engine_writer.loading_launch(run, export, own)
        automatic = {"gradient_clipping": _AUTO, "bf16": {"enabled": _AUTO}, "fp16": {"enabled": _AUTO}}
        config = dict(own.config) if own else {"zero_optimization": {"stage": 2}, **automatic}
        config = {key: value for key, value in config.items() if key not in ("scheduler", "steps_per_print")}
        if section := view(config.get("optimizer")):
            filled = dict.fromkeys(("lr", "betas", "eps", "weight_decay"), _AUTO)
            config["optimizer"] = {**section, "params": {**view(section.get("params")), **filled}}
        loading = universal.loading_config(run.optimizer, own)
        if "gradient_clipping" in loading:
            loading["gradient_clipping"] = _AUTO
        config |= {**dict.fromkeys(_SIZES, _AUTO), **loading}
        return {**self._precision_arguments(run.optimizer), "deepspeed": config}

    # The files

    def plan(self, run: Run, export: Export) -> Plan:
        trainer, conversion, step = self.template, export.conversion, loop_files.global_step(export)
        is_in_the_engine = bool(trainer.engine and trainer.engine.saved.scheduler.state)
        if not (loop_files.is_built_by_trainer(export) or is_in_the_engine):
            cause = "Trainer builds only transformers' schedulers here."
            raise CheckpointError(cause, "Give --to transformers.", path=self.root)
        if run.optimizers:
            plan = self._plan_moved_optimizer(run, export, step)
        elif trainer.engine:
            plan = engine_writer.plan_schedule(trainer.engine, export, step, is_in_the_engine)
        else:
            plan = Plan(self.root, tuple(self._schedule_in_the_optimizer(export)))
        edits, notes = loop_files.plan(trainer, run, export)
        if files.is_there(self.root / SCHEDULER) or not is_in_the_engine:
            change = f"the state of {conversion.scheduler}"
            edits.insert(0, Replace(KeyPath(self.root / SCHEDULER), conversion.state_dict, change))
        position = DataPosition(step, export.source.batch_size and step * export.source.batch_size)
        return replace(plan, edits=(*plan.edits, *edits), notes=(*plan.notes, *notes), data_position=position)

    def _schedule_in_the_optimizer(self, export: Export) -> Iterator[Edit]:
        if self.template.has_optimizer:
            yield from schedule_edits(self.entry._replace(state_at=()), export)
            return
        optimizer, _ = new_optimizer.for_weights(self.root, export.source, self.template.arguments)
        for group, update in zip(optimizer["param_groups"], export.conversion.param_groups, strict=True):
            group.update(update)
        yield Replace(KeyPath(self.root / "optimizer.pt"), optimizer, "new, with the model's groups and no moments")

    def _plan_moved_optimizer(self, run: Run, export: Export, step: int) -> Plan:
        root, optimizer, launch = self.root, run.optimizer, export.conversion.launch
        if self.layout == "deepspeed":
            own = self._engine_files
            config = launch.get("deepspeed") or {**(own.config if own else {}), **launch}
            plan = universal.plan(root, own, run, export, step, config)
            return (
                replace(plan, edits=(*plan.edits, *self.weight_edits(run), *self.config_edits(run)))
                if self.is_new
                else plan
            )
        is_fused = new_optimizer.is_fused(self.template.arguments)
        notes = (_LION_DECAY,) if optimizer.kind is kinds.LION and optimizer.has_weight_decay else ()
        edits: list[Edit] = []
        if self.layout == "fsdp":
            edits += [*fsdp.edits(root, run, export, is_fused), *new_files.scaler_file(root, optimizer)]
            if run.weights.home or (run.weights.entry and not fsdp.has_its_weights(run.weights)):
                edits += [*self.weight_edits(run), *self.config_edits(run)]
            return Plan(root, tuple(edits), notes, fsdp.paths(root))
        if self.replaced:
            edits += [*self.replaced.replace_state(optimizer), *self._schedule_in_the_optimizer(export)]
        else:
            # The only Lion that Trainer can build is that of bitsandbytes.
            form = state_dict.EntryForm(is_of_bitsandbytes=optimizer.kind is kinds.LION)
            saved = state_dict.new(optimizer, new_files.group_lrs(export), is_fused, form=form)
            edits.append(Replace(KeyPath(root / "optimizer.pt"), saved, new_files.NEW))
        edits += [*new_files.scaler_file(root, optimizer), *self.weight_edits(run), *self.config_edits(run)]
        # Without fp16 Trainer has no scaler, and fails if it finds a file for one.
        stale = {root / scaler.FILE} if optimizer.precision in ("bf16", "fp32") else set()
        return Plan(root, tuple(edits), notes, frozenset(stale))

    def config_edits(self, run: Run) -> Iterator[Edit]:
        return model_files.config_edits(self.root, run, for_a_resume=self.is_new)


def _engine_requirements(run: Run, export: Export) -> Requirements:
    """Stage 3 loads only the settings that all groups share, and Trainer builds its second group with no decay."""
    decays = [group.hyperparameters.weight_decay for group in run.optimizer.groups]
    has_several_lrs = len({group["lr"] for group in export.conversion.param_groups}) > 1
    return Requirements(max_zero_stage=2 if has_several_lrs or (len(set(decays)) > 1 and decays[1]) else None)
