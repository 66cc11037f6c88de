"""A Trainer checkpoint: plain, with DeepSpeed or FSDP, or nothing but weights or a trainer_state.json."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lrshim.checkpoints import files
from lrshim.checkpoints.checkpoint import Checkpoint, Edit, merged, no_scheduler, read_file, rewrite_file
from lrshim.checkpoints.contents import as_count
from lrshim.checkpoints.deepspeed import DeepSpeed
from lrshim.checkpoints.torchfile.file import TorchFile, write_new
from lrshim.checkpoints.torchfile.nodes import Global, Opaque, view
from lrshim.dialects.scheduler import Finding
from lrshim.errors import CheckpointError, about
from lrshim.schedule.state import State
from lrshim.translate import stamp
from lrshim.translate.evidence import SETTING, Evidence, Found, launch_facts
from lrshim.translate.facts import Facts

if TYPE_CHECKING:
    from lrshim.checkpoints.output import Plan
    from lrshim.translate.export import Conversion

STATE, _ARGUMENTS, _SCHEDULER = "trainer_state.json", "training_args.bin", "scheduler.pt"
_SAME_IN_DEEPSPEED = {
    "linear": "WarmupDecayLR",
    "cosine": "WarmupCosineLR",
    "constant_with_warmup": "WarmupLR",
}


class Trainer(Checkpoint):
    layout = "Trainer"
    launched = True

    def __init__(self, path: Path, state_file: Path | None = None) -> None:
        """With `state_file`, only that file is read."""
        super().__init__(path)
        self.alone, self.state_file = state_file is not None, state_file or path / STATE
        self.engine = None if self.alone else DeepSpeed.at(path)
        self.optimizer = next(
            (p for n in ("optimizer.pt", "optimizer.bin", "optimizer_0") if self._has(p := path / n)), None
        )
        self.trainer_state = files.read_json(self.state_file) if files.is_there(self.state_file) else {}
        self.arguments_file = TorchFile(path / _ARGUMENTS) if self._has(path / _ARGUMENTS) else None
        self.arguments = self.arguments_file.plain(view(self.arguments_file.root)) if self.arguments_file else {}

    def _has(self, path: Path) -> bool:
        return not self.alone and files.is_there(path)

    @classmethod
    def at(cls, folder: Path) -> Checkpoint | None:
        # A finished run leaves a trainer_state.json beside its checkpoints, which hold more.
        if files.is_there(folder / _SCHEDULER) and files.is_there(folder / _ARGUMENTS):
            return cls(folder)
        return cls(folder) if files.is_there(folder / STATE) and not any(folder.glob("checkpoint-[0-9]*/")) else None

    def saved(self, facts: Facts) -> Evidence:
        parts = [read_file(self.path / _SCHEDULER, facts)] if self._has(self.path / _SCHEDULER) else []
        if parts and parts[0].state is None:
            raise no_scheduler(self.path / _SCHEDULER, "Use another copy of the checkpoint.")
        if self.engine:
            parts.append(engine := self.engine.saved(facts))
            self.in_engine = engine.state is not None
        elif self.optimizer:
            parts.append(read_file(self.optimizer, facts))
        evidence = merged([Evidence(str(self.state_file if self.alone else self.path)), *parts])
        evidence.progress.iteration = as_count(self.trainer_state.get("global_step"))
        evidence.progress.loss_scaling |= self.arguments.get("fp16") is True or self._has(self.path / "scaler.pt")
        self._add_arguments(evidence)
        evidence.findings += self._findings(evidence)
        return evidence

    def _add_arguments(self, evidence: Evidence) -> None:
        total = as_count(self.trainer_state.get("max_steps"))
        with about(self.path / _ARGUMENTS):
            found = launch_facts({**self.arguments, **({"max_steps": total} if total else {})}, _ARGUMENTS)
        if "scheduler" in evidence.found:
            found = {name: fact for name, fact in found.items() if not name.startswith(SETTING)}
        evidence.add({**found, "processes": Found(1, "Trainer, which ticks once an update")})
        if total:
            evidence.found.update(dict.fromkeys(("until", "settings.num_training_steps"), Found(total, STATE)))
        if batch_size := self._batch_size():
            evidence.add({"batch_size": Found(batch_size, f"{STATE} and {_ARGUMENTS}")})
        self._doubt_arguments(evidence)

    def _batch_size(self) -> int | None:
        """None if the two files disagree: the state keeps the first launch's, and versions differ in which they use."""
        ranks = view(view(self.arguments_file.root).get("distributed_state")) if self.arguments_file else {}
        names = ("per_device_train_batch_size", "gradient_accumulation_steps", "_n_gpu")
        each, accumulated, gpus = (as_count(self.arguments.get(name)) or 0 for name in names)
        each *= max(1, gpus)
        if each != self.trainer_state.get("train_batch_size"):
            return None
        return each * accumulated * (as_count(ranks.get("num_processes")) or 0)

    def _doubt_arguments(self, evidence: Evidence) -> None:
        """Trainer(optimizers=...) can be handed a scheduler that the arguments know nothing of."""
        bases, named = (evidence.state or {}).get("base_lrs"), evidence.found.get("scheduler")
        if self.engine or not (isinstance(bases, list) and named) or stamp.stamp_of(evidence.state):
            return
        other_peak = self.arguments.get("learning_rate") not in bases
        if other_peak or len(bases) != 2:
            evidence.notes.append(
                "The optimizer is not the one that these arguments build. If Trainer was handed a scheduler too, "
                "describe it with --scheduler and --set."
            )
            for name, found in evidence.found.items():
                evidence.found[name] = found._replace(assumed=name == "scheduler" or name.startswith(SETTING))
        if other_peak:
            evidence.found["suggested"] = evidence.found.pop("scheduler")

    def _record(self) -> Any:
        """What lrshim's callback keeps in trainer_state.json."""
        return view(view(view(self.trainer_state.get("stateful_callbacks")).get(stamp.KEY)).get("attributes"))

    def _findings(self, evidence: Evidence) -> list[Finding]:
        findings = []
        if not (self.engine or self.alone or self._record() or (self.optimizer and evidence.state)):
            absent = "scheduler.pt" if self.optimizer else "optimizer file"
            cause = f"There is no {absent}, so Trainer skips the scheduler in silence and the warm-up restarts."
            fix = (
                "Run `lrshim convert SOURCE --to transformers --into` this folder, or add lrshim.trainer.CarryCallback."
            )
            findings.append(Finding("scheduler-skipped", cause, fix))
        asked, ran = (
            self.arguments.get("lr_scheduler_type"),
            view(self.engine and self.engine.config.get("scheduler")).get("type"),
        )
        if isinstance(asked, str) and ran and ran != _SAME_IN_DEEPSPEED.get(asked):
            cause = f"TrainingArguments ask for {asked}, but the DeepSpeed config names {ran}, and that is what runs."
            evidence.notes.append(cause)
            findings.append(
                Finding(
                    "config-overrides",
                    cause,
                    "Keep the config's scheduler to stay on the curve, or re-plan the rest.",
                )
            )
        return findings

    def evidence(self, facts: Facts) -> Evidence:
        evidence, record = self.saved(facts), self._record()
        if evidence.state is None and record and evidence.progress.iteration is not None:
            counter = evidence.progress.iteration - (record["lead"] if isinstance(record.get("lead"), int) else 0)
            evidence.state = {
                stamp.KEY: record.get(stamp.KEY),
                "last_epoch": counter,
                "base_lrs": [0.0],
                "lr_lambdas": [],
            }
        elif evidence.state is None and facts.step is None:
            if evidence.progress.iteration is None:
                raise no_scheduler(evidence.label, "It has no global_step either. Give a Trainer checkpoint.")
            from lrshim.checkpoints import trainer_log

            trainer_log.stand_in(evidence, self.trainer_state, facts)
        return evidence

    def prepare(self, state: State, saved: Evidence, facts: Facts) -> State:
        if self.alone:
            raise CheckpointError(f"{self.state_file}: It has no weights. Give the checkpoint's folder.")
        if self.engine:
            self.engine.prepare(state, saved, facts)
        elif not self.optimizer:
            from lrshim.checkpoints import trainer_optimizer

            self.new_optimizer, note = trainer_optimizer.for_weights(self.path, state, self.arguments)
            saved.groups = self.new_optimizer["param_groups"]
            state = state.noting(note)
        return replace(state, processes=1)

    def rewrite(self, plan: Plan, conversion: Conversion, saved: Evidence) -> None:
        setup, launch = conversion._setup, conversion.launch
        by_trainer = "lr_scheduler_type" in launch
        if not (by_trainer or (self.engine and self.in_engine)):
            raise CheckpointError(
                f"{self.path}: Trainer builds only transformers' schedulers here. Give --to transformers."
            )
        step = (int(setup.counter) if by_trainer else setup.step) + setup.lead.updates
        if self.engine:
            self.engine.rewrite(plan, conversion, saved, self.in_engine, step)
        else:
            self._rewrite_optimizer(plan, conversion)
        if self._has(self.path / _SCHEDULER) or not (self.engine and self.in_engine):
            plan.writers[self.path / _SCHEDULER] = lambda out, advance: write_new(out, conversion.state_dict)
            plan.changed(self.path / _SCHEDULER, f"the state of {conversion.scheduler}")
        # Trainer refuses a DeepSpeed schedule whose lengths are not its own.
        params = view(view(launch.get("scheduler")).get("params"))
        total = launch.get("max_steps") or params.get("total_num_steps") or (setup.to_go and step + setup.to_go)
        if params:
            plan.notes.append(
                f"Give Trainer learning_rate={conversion.base_lrs[0]!r}, warmup_steps={params['warmup_num_steps']} and "
                f"max_steps={total}: it refuses values that differ from the config's."
            )
        self._rewrite_state(plan, {"global_step": step, **({"max_steps": total} if total else {})})
        if self.arguments_file:
            self._rewrite_arguments(plan, self.arguments_file, conversion, total)
        if stamp.KEY in (conversion.state_dict or {}) and by_trainer:
            plan.notes.append(
                "Give Trainer callbacks=[lrshim.trainer.CarryCallback()], or it ignores the carried curve."
            )
        plan.notes.append(
            f"Resume with trainer.train(resume_from_checkpoint=...). Trainer skips {step} updates of data."
        )

    def _rewrite_optimizer(self, plan: Plan, conversion: Conversion) -> None:
        if self.optimizer is None:
            for group, update in zip(self.new_optimizer["param_groups"], conversion.param_groups, strict=True):
                group.update(update)
            plan.writers[self.path / "optimizer.pt"] = lambda out, advance: write_new(out, self.new_optimizer)
            plan.changed(self.path / "optimizer.pt", "new, with the model's groups and no moments")
        else:
            rewrite_file(plan, self.optimizer, conversion)

    def _rewrite_state(self, plan: Plan, counters: dict[str, Any]) -> None:
        state = dict(self.trainer_state)
        if not state:
            intervals = {
                name: count
                for name in ("logging_steps", "save_steps", "eval_steps")
                if (count := as_count(self.arguments.get(name)))
            }
            state = {
                "train_batch_size": as_count(self.arguments.get("per_device_train_batch_size")) or 8,
                **intervals,
            }
            plan.notes.append(
                f"On resume, {STATE} outranks your logging_steps, save_steps and eval_steps (500 unless "
                "set there), and "
                f"before transformers 5 your batch size too (train_batch_size is {state['train_batch_size']}). "
                "Edit it to match."
            )
        callbacks = {"TrainerControl": {}, **view(state.get("stateful_callbacks"))}
        callbacks.pop(stamp.KEY, None)
        history = state.get("log_history")
        if isinstance(history, list) and any("learning_rate" in view(row) for row in history):
            # They would be taken for evidence about the new schedule.
            state["log_history"] = [{k: v for k, v in view(row).items() if k != "learning_rate"} for row in history]
            plan.changed(self.state_file, "log_history: without the old schedule's rates")
        plan.write_text(
            self.state_file,
            json.dumps({**state, **counters, "stateful_callbacks": callbacks}, indent=2) + "\n",
        )
        for key, value in counters.items():
            if state.get(key) != value:
                plan.changed(self.state_file, f"{key}: {state.get(key)} -> {value}")

    def _rewrite_arguments(self, plan: Plan, document: TorchFile, conversion: Conversion, total: int | None) -> None:
        values = {"learning_rate": conversion.base_lrs[0], **({"max_steps": total} if total else {})}
        ran = view(conversion.launch.get("scheduler"))
        if ran:
            kind = next(name for name, same in _SAME_IN_DEEPSPEED.items() if same == ran["type"])
            values.update(
                lr_scheduler_type=kind, warmup_steps=ran["params"]["warmup_num_steps"], lr_scheduler_kwargs={}
            )  # type: ignore[call-overload]
        else:
            values.update(conversion.launch)
        if self.arguments.get("warmup_ratio"):
            values["warmup_ratio"] = 0.0
        old = view(document.root).get("lr_scheduler_type")
        if isinstance(old, Opaque) and "lr_scheduler_type" in values:
            enum = old.args[0] if old.name == "getattr" else old.callee
            values["lr_scheduler_type"] = Opaque(Global(*enum), (values["lr_scheduler_type"],))  # type: ignore[assignment]
        Edit(plan, document.path, document).update(document.root, values)
        plan.writers[document.path] = document.write


class Pretrained(Trainer):
    """A folder of `save_pretrained`: weights, and nothing about training."""

    layout = "save_pretrained"

    @classmethod
    def at(cls, folder: Path) -> Checkpoint | None:
        weights = any(folder.glob("*.safetensors")) or any(folder.glob("*model*.bin"))
        described = (folder / "config.json").exists() or (folder / "adapter_config.json").exists()
        return cls(folder) if weights and described and not any(folder.glob("*sched*")) else None
