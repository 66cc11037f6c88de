"""A folder that `Accelerator.load_state` takes, made from some weights."""

from __future__ import annotations

from functools import partial

from lrshim.errors import CheckpointError
from lrshim.formats import safetensors, tensors
from lrshim.formats.plan import Edit, Make, Place, Plan, Replace
from lrshim.frameworks.torch import receivers, scaler
from lrshim.optimizer import state_dict
from lrshim.optimizer.matching import Matched
from lrshim.run.exported import Export
from lrshim.run.receiver import Models, Receiver

_WEIGHTS = "model.safetensors"


class SavedState(Receiver):
    def plan(self, export: Export, matched: Matched, models: Models) -> Plan:
        root, adam = receivers.folder_of(self), matched.adam
        if (root / "adapter_config.json").exists():
            raise CheckpointError(
                "It holds an adapter, and load_state needs the whole model. Give --into a folder that save_state has "
                "written with these weights."
            )
        edits: list[Edit] = [
            Replace(
                Place(root / "optimizer.bin"), state_dict.new(adam, receivers.rates_for(export), None), receivers.NEW
            ),
            *receivers.scheduler_file(root / "scheduler.bin", export),
            *([scaler.new(root, adam.loss_scale)] if adam.loss_scale else []),
        ]
        old = frozenset(place.path for place in self.weights.places.values())
        if old in ({root / _WEIGHTS}, {root / "pytorch_model.bin"}):
            edits, old = [*edits, *self.with_masters(matched)], frozenset()
        else:  # it loads one file, with one name for a tied weight
            held = receivers.whole_model(self.weights, matched)
            held = dict({tensor.origin or tensor: (name, tensor) for name, tensor in reversed(held.items())}.values())
            edits.append(
                Make(root / _WEIGHTS, partial(safetensors.write, held, None), tensors.bytes_in(held), "the weights")
            )
            old |= frozenset(root.glob("*model*.index.json"))
        notes = [f"{receivers.how_to_build(adam)} Then call accelerator.load_state."]
        if export.setup.scheduler.per_process:
            notes.append(
                "A prepared scheduler ticks once for each process, and this one is set for "
                f"{export.setup.clock.size:g}. For another number, give --to-processes."
            )
        return Plan(root, tuple(edits), tuple(notes), old)
