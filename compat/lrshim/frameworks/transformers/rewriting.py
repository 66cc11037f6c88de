"""The edits that make a Trainer checkpoint, or a folder of weights, resume on an export."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lrshim.errors import CheckpointError
from lrshim.formats import files
from lrshim.formats.plan import Assign, DataPlace, Edit, Place, Plan, Replace, WriteText
from lrshim.formats.scalars import as_count
from lrshim.formats.torchfile.nodes import Global, Opaque, view
from lrshim.frameworks.transformers import records, run_settings
from lrshim.frameworks.transformers.saved_launch import ARGUMENTS, STATE
from lrshim.run import stamp
from lrshim.run.exported import Aside, Conversion, Export
from lrshim.run.rewriting import schedule_edits

if TYPE_CHECKING:
    from lrshim.frameworks.transformers.checkpoint import Trainer

SCHEDULER = "scheduler.pt"
SAME_IN_DEEPSPEED = {"linear": "WarmupDecayLR", "cosine": "WarmupCosineLR", "constant_with_warmup": "WarmupLR"}


def plan(trainer: Trainer, export: Export, optimizer: Callable[[int], Plan] | None = None) -> Plan:
    """`optimizer` plans that one's files, for a global_step."""
    conversion, setup, root, engine = export.conversion, export.setup, trainer.root, trainer.engine
    by_trainer, in_engine = "lr_scheduler_type" in conversion.launch, bool(engine and engine.slot.state)
    if not (by_trainer or in_engine):
        raise CheckpointError(f"{root}: Trainer builds only transformers' schedulers here. Give --to transformers.")
    step = setup.scheduler.launcher.iteration(setup) if by_trainer else setup.step + setup.lead.updates
    # Trainer refuses a DeepSpeed schedule whose lengths are not its own.
    params = view(view(conversion.launch.get("scheduler")).get("params"))
    total = conversion.launch.get("max_steps") or params.get("total_num_steps") or (setup.to_go and step + setup.to_go)

    if optimizer:
        base = optimizer(step)
    else:
        base = engine.rewrite_at(export, step, in_engine) if engine else Plan(root, tuple(_optimizer(trainer, export)))
    # From another Trainer, the best checkpoint so far and the callbacks' state go on too.
    edits, state = list(base.edits), export.training.loop_state or trainer.trainer_state
    if files.is_there(root / SCHEDULER) or not in_engine:
        edits.append(Replace(Place(root / SCHEDULER), conversion.state_dict, f"the state of {conversion.scheduler}"))
    counters = {"global_step": step, **({"max_steps": total} if total else {}), **_loop_settings(trainer, export)}
    edits.append(_progress(trainer, state, counters, _records(export, step, by_trainer)))
    if trainer.arguments:
        edits.append(Assign(Place(root / ARGUMENTS), _arguments(trainer, conversion, total)))

    notes = list(base.notes)
    if params:
        notes.append(
            f"Give Trainer learning_rate={conversion.base_lrs[0]!r}, warmup_steps={params['warmup_num_steps']} and "
            f"max_steps={total}: it refuses values that differ from the config's."
        )
    if trainer.trainer_state and trainer.trainer_state.get("global_step") == export.source.step != step:
        notes.append(f"Trainer counts on from global_step {step}, not from {export.source.step}, and so do its logs.")
    if "save_steps" not in {**state, **counters}:
        notes.append(
            f"Trainer will save every {run_settings.DEFAULT_INTERVAL} steps, whatever its arguments say, since the "
            "source records no interval. For another, convert with --interval save=N; log=N and eval=N work alike."
        )
    if stamp.KEY in (conversion.state_dict or {}) and by_trainer:
        notes.append("Give Trainer callbacks=[lrshim.trainer.CarryCallback()], or it ignores the carried curve.")
    notes.append(Aside("Resume with trainer.train(resume_from_checkpoint=...)."))
    place = DataPlace(step, export.source.batch_size and step * export.source.batch_size)
    return replace(base, edits=tuple(edits), notes=tuple(notes), data_place=place)


def _records(export: Export, step: int, by_trainer: bool) -> dict[str, Any]:
    setup, curve = export.setup, (export.conversion.state_dict or {}).get(stamp.KEY)
    carrying = records.of_carrying(curve, step, setup.counter) if curve and by_trainer else {}
    offset = step - int(setup.counter) - setup.lead.updates
    return {**records.of_converting(step, offset, export.optimizer_step), **carrying}


def _optimizer(trainer: Trainer, export: Export) -> Iterator[Edit]:
    if trainer.has_optimizer:
        yield from schedule_edits(replace(trainer.slot, state_at=()), export)
        return
    from lrshim.frameworks.transformers import new_optimizer

    optimizer, _ = new_optimizer.for_weights(trainer.root, export.source, trainer.arguments)
    for group, update in zip(optimizer["param_groups"], export.conversion.param_groups, strict=True):
        group.update(update)
    yield Replace(Place(trainer.root / "optimizer.pt"), optimizer, "new, with the model's groups and no moments")


def _loop_settings(trainer: Trainer, export: Export) -> dict[str, Any]:
    """On a resume, trainer_state.json outranks the arguments' intervals, and before transformers 5 their batch too."""
    arguments, found = trainer.arguments, {}
    for kind, name in run_settings.INTERVALS.items():
        own = trainer.trainer_state.get(name) or as_count(arguments.get(name))
        if steps := export.training.intervals.get(kind) or own:
            found[name] = steps
    name, devices = "per_device_train_batch_size", as_count(arguments.get("_n_gpu")) or 1
    if micro := export.conversion.launch.get(name):
        found["train_batch_size"] = micro * devices
    else:
        found["train_batch_size"] = (
            trainer.trainer_state.get("train_batch_size")
            or (as_count(arguments.get(name)) or export.training.micro_batch_size or 8) * devices
        )
    return found


def _progress(trainer: Trainer, old: Mapping[str, Any], counters: dict[str, Any], kept: dict[str, Any]) -> WriteText:
    callbacks = {"TrainerControl": {}, **view(old.get("stateful_callbacks"))}
    callbacks.pop(records.CARRIED, None)
    callbacks.update(kept)
    new, history = {**old, **counters, "stateful_callbacks": callbacks}, old.get("log_history")
    changes = [f"{key}: {old.get(key)} -> {value}" for key, value in counters.items() if old.get(key) != value]
    if isinstance(history, list) and any("learning_rate" in view(row) for row in history):
        # They would be taken to show what the new schedule has done.
        new["log_history"] = [{k: v for k, v in view(row).items() if k != "learning_rate"} for row in history]
        changes.append("log_history: without the old schedule's rates")
    return WriteText(trainer.root / STATE, json.dumps(new, indent=2) + "\n", tuple(changes))


def _arguments(trainer: Trainer, conversion: Conversion, total: int | None) -> dict[str, Any]:
    values: dict[str, Any] = {"learning_rate": conversion.base_lrs[0], **({"max_steps": total} if total else {})}
    if ran := view(conversion.launch.get("scheduler")):
        kind = next(name for name, same in SAME_IN_DEEPSPEED.items() if same == ran["type"])
        values.update(lr_scheduler_type=kind, warmup_steps=ran["params"]["warmup_num_steps"], lr_scheduler_kwargs={})
    else:
        values.update({name: value for name, value in conversion.launch.items() if name != "output_dir"})
    if trainer.arguments.get("warmup_ratio"):
        values["warmup_ratio"] = 0.0
    old = trainer.kind_of_schedule
    if isinstance(old, Opaque) and "lr_scheduler_type" in values:
        enum = old.args[0] if old.name == "getattr" else old.callee
        values["lr_scheduler_type"] = Opaque(Global(*enum), (values["lr_scheduler_type"],))
    return values
