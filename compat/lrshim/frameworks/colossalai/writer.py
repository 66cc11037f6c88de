"""Makes a script's files for ColossalAI, which its Booster loads with any plugin."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from lrshim.errors import CheckpointError
from lrshim.formats.plan import Plan
from lrshim.frameworks.colossalai import fused
from lrshim.frameworks.torch.writer import ScriptWriter
from lrshim.optimizer import kinds
from lrshim.run.exported import Export
from lrshim.run.run import Run

_FUSED_ORDER = "fused-order"


class BoosterWriter(ScriptWriter):
    def optimizer_kinds(self) -> Collection[kinds.OptimizerKind]:
        """The plugins shard a parameter's state, so that must have a value for each element."""
        return kinds.ELEMENTWISE

    def next_step(self, output: Path, run: Run) -> str:
        """A boosted model's own `load_state_dict` neither shards the weights nor sets the master weights."""
        if not self.is_new:
            return ""
        loads = (("model", "model", "model.safetensors"), ("optimizer", "optimizer", "optimizer.pt"))
        loads_of_all = (*loads, ("lr_scheduler", "scheduler", "scheduler.pt"))
        return "\n".join(f"booster.load_{kind}({own}, {str(output / name)!r})" for kind, own, name in loads_of_all)

    def plan(self, run: Run, export: Export) -> Plan:
        plan = super().plan(run, export)
        return replace(plan, notes=(*plan.notes, *_notes(run))) if run.optimizers and not self.replaced else plan


def _notes(run: Run) -> Iterator[str]:
    if len(set(run.weights.tensors.values())) < len(run.weights.tensors):
        yield "GeminiPlugin refuses the second name of a tied weight. With that plugin, give load_model strict=False."
    has_fused = any(f"{fused.MODULE}." in parameter.key for parameter in run.optimizer.parameters)
    if has_fused and _FUSED_ORDER not in run.accepted:
        raise CheckpointError(
            f"HybridParallelPlugin with tp_size above 1 would load the moments of {fused.MODULE} in the wrong order.",
            "For such a launch, save a checkpoint after one step of it, and give that to --into. For any other launch, "
            f"give --ignore {_FUSED_ORDER}.",
        )
