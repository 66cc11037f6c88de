"""A folder that `Accelerator.load_state` takes, made from some weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lrshim.formats.plan import Edit, Place, Plan, Replace
from lrshim.formats.weights import Weights
from lrshim.frameworks.torch import receivers, scaler
from lrshim.optimizer import naming, state_dict
from lrshim.optimizer.adam import Adam, key_of, unwrapped
from lrshim.optimizer.matching import Matched
from lrshim.optimizer.naming import Model
from lrshim.run.exported import Export
from lrshim.run.receiver import Models, Receiver

#: load_state opens one of these, and needs every key of the model in it.
WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_WITHOUT_THE_BASE = (
    "The adapter's base weights are not on this machine, so the output has only the adapter's. Build the model on its "
    "base, and load with accelerator.load_state(folder, strict=False)."
)


class SavedState(Receiver):
    def grouped(self, adam: Adam, models: Models) -> Adam:
        return naming.as_in(super().grouped(adam, models), models())

    def loadable(self, matched: Matched, models: Models) -> Weights:
        held, root = self.weights, receivers.folder_of(self)
        if (root / "adapter_config.json").exists():
            return self._with_the_base(matched, models)
        is_wrapped = any(name != unwrapped(name) for name in held.tensors)
        is_opened = held.home or (held.entry and held.entry.name in WEIGHTS)
        return held if is_opened and not is_wrapped else self.saved_anew(WEIGHTS[0])

    def _with_the_base(self, matched: Matched, models: Models) -> Weights:
        """An adapter's file has neither the base's weights nor the names that the live model has."""
        live = {parameter.key: str(parameter.name) for parameter in naming.as_in(matched.adam, models()).parameters}
        load_base = next((model.load_base for model in models() if model.load_base), dict)
        own = {live.get(key_of(name), name): tensor for name, tensor in self.weights.tensors.items()}
        return replace(self.saved_anew(WEIGHTS[0]), tensors={**load_base(), **own})

    def requirements(self, export: Export, matched: Matched) -> Mapping[str, Any]:
        """A prepared scheduler is stepped once for each process."""
        return (
            {"processes": round(export.setup.clock.size)} if export.setup.scheduler.formula.stepped_per_process else {}
        )

    def plan(self, export: Export, matched: Matched, models: Models) -> Plan:
        root, adam = receivers.folder_of(self), matched.adam
        optimizer = state_dict.new(adam, receivers.rates_for(export), None)
        edits: list[Edit] = [
            Replace(Place(root / "optimizer.bin"), optimizer, receivers.NEW),
            *receivers.scheduler_file(root / "scheduler.bin", export),
            *([scaler.new(root, adam.loss_scale)] if adam.loss_scale and adam.precision == "fp16" else []),
            *self.with_masters(matched),
        ]
        notes = [f"{receivers.how_to_build(adam)} Then call accelerator.load_state."]
        is_an_adapter = (root / "adapter_config.json").exists()
        if is_an_adapter and len(Model.of(self.weights).shapes) <= len(list(adam.parameters)):
            notes.append(_WITHOUT_THE_BASE)
        return Plan(root, tuple(edits), tuple(notes))
