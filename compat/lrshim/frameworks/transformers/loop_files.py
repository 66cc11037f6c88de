"""The edits to trainer_state.json and training_args.bin that make Trainer resume on an export."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from lrshim.formats.plan import NOWHERE, Assign, Edit, KeyPath, WriteText
from lrshim.formats.scalars import as_count
from lrshim.formats.torchfile.nodes import Global, Opaque, view
from lrshim.frameworks.transformers import records, run_settings
from lrshim.frameworks.transformers.file_names import ARGUMENTS, STATE
from lrshim.frameworks.transformers.reader import SAME_IN_DEEPSPEED, TrainerReader
from lrshim.run import metadata
from lrshim.run.exported import Conversion, Export
from lrshim.run.run import Run
from lrshim.schedule.values import Aside


def is_built_by_trainer(export: Export) -> bool:
    """True if Trainer builds the scheduler from its own arguments, and False if DeepSpeed's config does."""
    return "lr_scheduler_type" in export.conversion.launch


def global_step(export: Export) -> int:
    setup = export.setup
    return (
        setup.scheduler.launcher.iteration(setup) if is_built_by_trainer(export) else setup.step + setup.skipped.steps
    )


def plan(trainer: TrainerReader, run: Run, export: Export) -> tuple[list[Edit], list[str]]:
    """Return the edits, and the notes for the user."""
    conversion, step = export.conversion, global_step(export)
    # Trainer refuses a DeepSpeed schedule whose lengths are not its own.
    params = view(view(conversion.launch.get("scheduler")).get("params"))
    to_go = export.setup.to_go
    total = conversion.launch.get("max_steps") or params.get("total_num_steps") or (to_go and step + to_go)
    # From another Trainer, the best checkpoint so far and the callbacks' state go on too.
    state = run.settings.loop_state or trainer.trainer_state
    counters = {"global_step": step, **({"max_steps": total} if total else {}), **_loop_settings(trainer, run, export)}
    edits: list[Edit] = [_progress(trainer, state, counters, _records(run, export, step))]
    if trainer.arguments:
        edits.append(Assign(KeyPath(trainer.root / ARGUMENTS), _arguments(trainer, conversion, total)))
    notes = []
    if params:
        notes.append(
            f"Give Trainer learning_rate={conversion.base_lrs[0]!r}, warmup_steps={params['warmup_num_steps']} and "
            f"max_steps={total}: it refuses values that differ from the config's."
        )
    return edits, [*notes, *_notes(trainer, run, export, has_a_save_interval="save_steps" in {**state, **counters})]


def _notes(trainer: TrainerReader, run: Run, export: Export, has_a_save_interval: bool) -> Iterator[str]:
    step = global_step(export)
    if trainer.trainer_state.get("global_step") == export.source.step != step:
        yield f"Trainer counts on from global_step {step}, not from {export.source.step}, and so do its logs."
    if not has_a_save_interval:
        yield (
            f"Trainer will save and log every {run_settings.DEFAULT_INTERVAL} steps, whatever its arguments say, since "
            "the source records no interval. For another, convert with --interval save=N; log=N and eval=N work alike."
        )
    if trainer.root == NOWHERE and "per_device_train_batch_size" not in export.conversion.launch:
        known = {"--batch-size N": run.settings.batch_size, "--to-processes N": run.settings.processes}
        flags = " and ".join(flag for flag, value in known.items() if not value)
        yield f"The arguments have no batch size. Add yours, or convert with {flags}, and lrshim works it out."
    if metadata.KEY in (export.conversion.state_dict or {}) and is_built_by_trainer(export):
        yield "Give Trainer callbacks=[lrshim.trainer.CarryCallback()], or it ignores the carried curve."
    yield Aside("Resume with trainer.train(resume_from_checkpoint=...).")


def _records(run: Run, export: Export, step: int) -> dict[str, Any]:
    setup, curve = export.setup, (export.conversion.state_dict or {}).get(metadata.KEY)
    carrying = records.of_carrying(curve, step, setup.counter) if curve and is_built_by_trainer(export) else {}
    offset = step - int(setup.counter) - setup.skipped.steps
    return {**records.of_converting(step, offset, run.optimizer_step), **carrying}


def _loop_settings(trainer: TrainerReader, run: Run, export: Export) -> dict[str, Any]:
    """On a resume, trainer_state.json outranks the arguments' intervals, and before transformers 5 their batch too."""
    arguments, found = trainer.arguments, {}
    for kind, name in run_settings.INTERVALS.items():
        own = trainer.trainer_state.get(name) or as_count(arguments.get(name))
        if steps := run.settings.intervals.get(kind) or own:
            found[name] = steps
    name, devices = "per_device_train_batch_size", as_count(arguments.get("_n_gpu")) or 1
    if micro := export.conversion.launch.get(name):
        found["train_batch_size"] = micro * devices
    else:
        found["train_batch_size"] = (
            trainer.trainer_state.get("train_batch_size")
            or (as_count(arguments.get(name)) or run.settings.micro_batch_size or 8) * devices
        )
    return found


def _progress(
    trainer: TrainerReader, old: Mapping[str, Any], counters: dict[str, Any], kept: dict[str, Any]
) -> WriteText:
    callbacks = {"TrainerControl": {}, **view(old.get("stateful_callbacks"))}
    callbacks = {name: state for name, state in callbacks.items() if name not in (records.CARRIED, records.SAMPLES)}
    callbacks.update(kept)
    new, history = {**old, **counters, "stateful_callbacks": callbacks}, old.get("log_history")
    changes = [f"{key}: {old.get(key)} -> {value}" for key, value in counters.items() if old.get(key) != value]
    if isinstance(history, list) and any("learning_rate" in view(row) for row in history):
        # They would be taken to show what the new schedule has done.
        new["log_history"] = [{k: v for k, v in view(row).items() if k != "learning_rate"} for row in history]
        changes.append("log_history: without the old schedule's learning rates")
    return WriteText(trainer.root / STATE, json.dumps(new, indent=2) + "\n", tuple(changes))


def _arguments(trainer: TrainerReader, conversion: Conversion, total: int | None) -> dict[str, Any]:
    values: dict[str, Any] = {"learning_rate": conversion.base_lrs[0], **({"max_steps": total} if total else {})}
    if ran := view(conversion.launch.get("scheduler")):
        kind = next(name for name, same in SAME_IN_DEEPSPEED.items() if same == ran["type"])
        values.update(lr_scheduler_type=kind, warmup_steps=ran["params"]["warmup_num_steps"], lr_scheduler_kwargs={})
    else:
        values.update({name: value for name, value in conversion.launch.items() if name != "output_dir"})
    if trainer.arguments.get("warmup_ratio"):
        values["warmup_ratio"] = 0.0
    old = trainer.pickled_scheduler_type
    if isinstance(old, Opaque) and "lr_scheduler_type" in values:
        enum = old.args[0] if old.name == "getattr" else old.callee
        values["lr_scheduler_type"] = Opaque(Global(*enum), (values["lr_scheduler_type"],))
    return values
