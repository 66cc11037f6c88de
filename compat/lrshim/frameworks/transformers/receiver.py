"""Trainer's checkpoint as what takes Adam's state: plain, with FSDP, or with DeepSpeed."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from lrshim.errors import CheckpointError
from lrshim.formats import files, weights
from lrshim.formats.plan import Edit, Place, Plan, Replace, WriteText
from lrshim.formats.torchfile.nodes import view
from lrshim.formats.weights import Weights
from lrshim.frameworks.deepspeed import universal
from lrshim.frameworks.deepspeed.zero import Engine
from lrshim.frameworks.torch import receivers, scaler
from lrshim.frameworks.transformers import model, new_optimizer, rewriting
from lrshim.frameworks.transformers.checkpoint import Trainer
from lrshim.optimizer import naming, state_dict
from lrshim.optimizer.matching import MatchedState
from lrshim.optimizer.names import strip_wrappers
from lrshim.optimizer.state import OptimizerState
from lrshim.run.checkpoint import Checkpoint, Groups
from lrshim.run.exported import Export
from lrshim.run.given import Given
from lrshim.run.receiver import Models, Receiver
from lrshim.run.rewriting import schedule_edits
from lrshim.run.snapshot import Slot
from lrshim.run.store import Store
from lrshim.schedule.state import State

_AUTO = "auto"
_SIZES = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


@dataclass(frozen=True)
class Plain(Receiver):
    checkpoint: Trainer

    @classmethod
    def beside(cls, folder: Checkpoint, weights: Weights) -> Receiver:
        if not folder.root.is_dir():
            raise CheckpointError(f"{folder.root}: Trainer resumes from a folder. Give --into the one with this file.")
        trainer = Trainer.in_folder(folder.root, Given())
        return cls(replace(trainer, slot=Slot(), engine=None, has_optimizer=False), weights)

    @property
    def is_decoupled(self) -> bool | None:
        return super().is_decoupled if self.store else True

    def grouped(self, adam: OptimizerState, models: Models) -> OptimizerState:
        if self.store:
            return super().grouped(adam, models)
        new_optimizer.require_adamw(self.checkpoint.root, self.checkpoint.arguments)
        return adam.regroup(model.trainers_groups(adam, models(), self.checkpoint.root))

    def loadable(self, matched: MatchedState, models: Models) -> Weights:
        """Trainer opens only its own file names, and skips in silence any key that is not a parameter's name."""
        held, root = self.weights, self.checkpoint.root
        is_wrapped = any(name != strip_wrappers(name) for name in held.tensors)
        is_opened = held.home or (held.entry and held.entry.name in weights.PRETRAINED_FILES)
        if self.store or (is_opened and not is_wrapped):
            return held
        is_an_adapter = (root / model.ADAPTER).exists()
        return self.saved_anew("adapter_model.safetensors" if is_an_adapter else "model.safetensors")

    def receive(self, state: State, adam: OptimizerState) -> tuple[State, Groups]:
        return super().receive(replace(state, processes=1), adam)

    def launch(self, export: Export, adam: OptimizerState) -> Mapping[str, Any]:
        clipping = {} if adam.clipping is None else {"max_grad_norm": adam.clipping}
        own = [name for name in ("fp16", "bf16") if self.checkpoint.arguments.get(name) is True]
        if adam.precision is None:
            return {**clipping, **dict.fromkeys(own, True)}
        return {**clipping, **dict.fromkeys(own, False), **dict.fromkeys(adam.half_precision, True)}

    def requirements(self, export: Export, matched: MatchedState) -> Mapping[str, Any]:
        return {"model_dtype": "float32"} if matched.rounded else {}

    def plan(self, export: Export, matched: MatchedState, models: Models) -> Plan:
        return rewriting.plan(self.checkpoint, export, lambda step: self._files(export, matched, models, step))

    def _files(self, export: Export, matched: MatchedState, models: Models, step: int) -> Plan:
        trainer, adam = self.checkpoint, matched.optimizer
        if self.store:
            edits = [*self.store.edits(adam), *schedule_edits(replace(trainer.slot, state_at=()), export)]
        else:
            optimizer = state_dict.new(adam, receivers.rates_for(export), new_optimizer.is_fused(trainer.arguments))
            edits = [Replace(Place(trainer.root / "optimizer.pt"), optimizer, receivers.NEW)]
        edits += [*self._scaler(adam), *self.with_masters(matched), *self._config(matched)]
        # Without fp16 Trainer has no scaler, and fails on finding a file for one.
        stale = {trainer.root / scaler.FILE} if adam.precision in ("bf16", "fp32") else set()
        return Plan(trainer.root, tuple(edits), self._notes(matched), frozenset(stale))

    def _scaler(self, adam: OptimizerState) -> list[Edit]:
        return (
            [scaler.new(self.checkpoint.root, adam.loss_scale)] if adam.loss_scale and adam.precision == "fp16" else []
        )

    def _config(self, matched: MatchedState) -> Iterator[Edit]:
        """from_pretrained would round the masters to the type that the config names."""
        path = self.checkpoint.root / model.CONFIG
        config = files.read_json(path) if matched.rounded and path.is_file() else {}
        if narrow := [key for key in ("dtype", "torch_dtype") if config.get(key) in ("bfloat16", "float16")]:
            text = json.dumps({**config, **dict.fromkeys(narrow, "float32")}, indent=2) + "\n"
            yield WriteText(path, text, (f"{narrow[0]}: {config[narrow[0]]} -> float32",))

    def _notes(self, matched: MatchedState) -> tuple[str, ...]:
        note = "The weights are now the source's masters. Build the model in float32, or they are rounded again."
        return (note,) if matched.rounded else ()


class WithFsdp(Plain):
    def loadable(self, matched: MatchedState, models: Models) -> Weights:
        return self.weights

    def launch(self, export: Export, adam: OptimizerState) -> Mapping[str, Any]:
        return {**super().launch(export, adam), **({} if self.store else {"fsdp": True})}

    def _files(self, export: Export, matched: MatchedState, models: Models, step: int) -> Plan:
        root, fused = self.checkpoint.root, new_optimizer.is_fused(self.checkpoint.arguments)
        edits = (
            *receivers.fsdp_edits(root, self.weights, export, matched, models, fused),
            *self._scaler(matched.optimizer),
        )
        if self.weights.home or (self.weights.entry and self.weights.entry.name not in weights.FSDP_FORMS):
            edits = (*edits, *self.with_masters(matched), *self._config(matched))
        return Plan(root, edits, self._notes(matched), receivers.fsdp_files(root))


class WithEngine(Plain):
    @property
    def _own(self) -> Engine | None:
        return self.store if isinstance(self.store, Engine) else None

    def loadable(self, matched: MatchedState, models: Models) -> Weights:
        return self.weights

    def requirements(self, export: Export, matched: MatchedState) -> Mapping[str, Any]:
        """Stage 3 loads only the settings that all groups share, and Trainer builds its second group with no decay."""
        decays = [group.hyperparameters.weight_decay for group in matched.optimizer.groups]
        rates = {update["lr"] for update in export.conversion.param_groups}
        return {"max_zero_stage": 2} if len(rates) > 1 or (len(set(decays)) > 1 and decays[1]) else {}

    def grouped(self, adam: OptimizerState, models: Models) -> OptimizerState:
        """The order within a group does not count here, so Trainer's groups need no more than the names."""
        if not self._own:
            listed = naming.Model({parameter.key: None for parameter in adam.parameters})
            adam = adam.regroup(model.trainers_groups(adam, [listed], self.checkpoint.root))
        return universal.grouped(adam, self.own, models)

    def launch(self, export: Export, adam: OptimizerState) -> Mapping[str, Any]:
        if self._own and "lr_scheduler_type" not in export.conversion.launch:
            return universal.Universal(self.checkpoint, self.weights, self.store, self.own).launch(export, adam)
        return {**super().launch(export, adam), "deepspeed": self._engine_config(adam)}

    def _engine_config(self, adam: OptimizerState) -> dict[str, Any]:
        automatic = {"gradient_clipping": _AUTO, "bf16": {"enabled": _AUTO}, "fp16": {"enabled": _AUTO}}
        config = dict(self._own.config) if self._own else {"zero_optimization": {"stage": 2}, **automatic}
        config = {key: value for key, value in config.items() if key not in ("scheduler", "steps_per_print")}
        if section := view(config.get("optimizer")):
            filled = dict.fromkeys(("lr", "betas", "eps", "weight_decay"), _AUTO)
            config["optimizer"] = {**section, "params": {**view(section.get("params")), **filled}}
        own = {
            key: _AUTO if key == "gradient_clipping" else value
            for key, value in universal.loading(adam, self._own).items()
        }
        return {**config, **dict.fromkeys(_SIZES, _AUTO), **own}

    def _files(self, export: Export, matched: MatchedState, models: Models, step: int) -> Plan:
        launch, saved = export.conversion.launch, self._own.config if self._own else {}
        return universal.plan(self, export, matched, step, launch.get("deepspeed") or {**saved, **launch})


def in_place(checkpoint: Checkpoint, store: Store | None, to: str) -> Receiver | None:
    if not (isinstance(checkpoint, Trainer) and store):
        return None
    if isinstance(store, Engine):
        return WithEngine(checkpoint, universal.weights_of(store), store)
    return (WithFsdp if checkpoint.layout_name else Plain)(checkpoint, store.weights, store)
