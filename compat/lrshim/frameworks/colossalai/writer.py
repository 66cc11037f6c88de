"""Makes a script's files for ColossalAI, which its Booster loads with any plugin."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from lrshim.formats.plan import Plan
from lrshim.frameworks.colossalai import fused
from lrshim.frameworks.torch.writer import ScriptWriter
from lrshim.run.exported import Export
from lrshim.run.run import Run


class BoosterWriter(ScriptWriter):
    def next_step(self, output: Path) -> str:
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
    if any(f"{fused.MODULE}." in parameter.key for parameter in run.optimizer.parameters):
        yield (
            f"HybridParallelPlugin with tp_size above 1 would load the moments of {fused.MODULE} in the wrong order. "
            "For that plugin, save a checkpoint after one step of your launch, and give it to --into."
        )
