"""Rewrites the files that a script saves by itself, or makes such files beside some weights."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from lrshim.checkpoint import muon_pair
from lrshim.checkpoint.writer import CheckpointWriter, MuonRule
from lrshim.errors import CheckpointError
from lrshim.formats import files, safetensors
from lrshim.formats.plan import Assign, Edit, KeyPath, Plan, Replace
from lrshim.formats.torchfile.file import TorchFile
from lrshim.formats.torchfile.nodes import view
from lrshim.frameworks.torch import new_files
from lrshim.optimizer import kinds, state_dict
from lrshim.optimizer.kinds import MuonSettings, OptimizerKind
from lrshim.optimizer.state import OptimizerState
from lrshim.run.exported import Export
from lrshim.run.run import Run

#: The keys under which scripts save their own step count.
_COUNTERS = ("step", "steps", "global_step", "global_steps", "completed_steps", "iter", "iter_num", "iteration")


def _by_optimizer(optimizer: OptimizerState) -> dict[str, OptimizerState]:
    """Return each of torch's optimizers by the suffix of its files' names. Muon's groups come before Adam's."""
    muon, rest = (tuple(g for g in optimizer.groups if (g.kind is kinds.MUON) == own) for own in (True, False))
    if not (muon and rest):
        return {"": optimizer}
    return {"_muon": replace(optimizer, groups=muon), "": replace(optimizer, groups=rest)}


class ScriptWriter(CheckpointWriter):
    needs_tied_names = True

    def optimizer_kinds(self) -> Collection[OptimizerKind]:
        return kinds.KINDS

    def muon_rule(self, wanted: MuonSettings, lr_ratio: float) -> MuonRule:
        """torch's Muon takes whichever matrices the script gives it."""
        is_spectral = wanted.scale == kinds.SPECTRAL
        closest = wanted._replace(
            ns_coefficients=kinds.USUAL_COEFFICIENTS
            if isinstance(wanted.ns_coefficients, str)
            else wanted.ns_coefficients,
            scale=kinds.SPECTRAL if is_spectral else kinds.ASPECT_RATIO,
            scale_factor=kinds.RMS_OF_ADAMW if is_spectral else 1.0,
            split="",
            clips_the_update=False,
        )
        return MuonRule(closest, lambda name, shape: None if len(shape) == 2 else False)

    def optimizer_calls(self, run: Run) -> Mapping[str, str]:
        parts = _by_optimizer(run.optimizer)
        if len(parts) == 1:
            return super().optimizer_calls(run)
        count = len(parts["_muon"].groups)
        groups = {"_muon": f"groups[:{count}]", "": f"groups[{count}:]"}
        return {suffix: f"{new_files.class_of(part)}({groups[suffix]})" for suffix, part in parts.items()}

    def next_step(self, output: Path, run: Run) -> str:
        if self.replaced:
            return ""
        weights = (
            "from safetensors.torch import load_file",
            f"model.load_state_dict(load_file({str(output / 'model.safetensors')!r}))",
        )
        names = (f"{part}{suffix}" for suffix in _by_optimizer(run.optimizer) for part in ("optimizer", "scheduler"))
        others = (f"{name}.load_state_dict(torch.load({str(output / f'{name}.pt')!r}))" for name in names)
        return "\n".join((*(weights if self.is_new else ()), *others))

    def plan(self, run: Run, export: Export) -> Plan:
        if run.optimizers and not self.replaced:
            return self._new_files(run, export)
        self._require_torch_files()
        plan = super().plan(run, export)
        if not self.replaced:
            return plan
        return replace(plan, edits=(*plan.edits, *self._counter_edits(self.replaced.state.step, run.optimizer.step)))

    def _new_files(self, run: Run, export: Export) -> Plan:
        root = self.require_a_folder()
        # Fused Adams read a key that torch's own Adam ignores.
        groups = [{**group, "bias_correction": True} for group in new_files.group_lrs(export)]
        edits = [*new_files.scaler_file(root, run.optimizer), *self.weight_edits(run), *self.config_edits(run)]
        parts, state = _by_optimizer(run.optimizer), export.conversion.state_dict
        counts = [len(part.groups) for part in parts.values()]
        schedulers = muon_pair.split_state(state, counts) if state and len(parts) > 1 else [state] * len(parts)
        first = 0
        for (suffix, part), scheduler, count in zip(parts.items(), schedulers, counts, strict=True):
            saved = state_dict.new(part, groups[first : first + count], None)
            edits.append(Replace(KeyPath(root / f"optimizer{suffix}.pt"), saved, new_files.NEW))
            if scheduler:
                change = f"the state of {export.conversion.scheduler}"
                edits.append(Replace(KeyPath(root / f"scheduler{suffix}.pt"), scheduler, change))
            first += count
        return Plan(root, tuple(edits))

    def _require_torch_files(self) -> None:
        if not self.root.is_dir() and files.is_json(self.root):
            raise CheckpointError("Only torch files are rewritten.", "Leave out --into to write a new state.")
        for groups in self.entry.groups_at:
            if groups[0].place.path.suffix == safetensors.SUFFIX:
                raise CheckpointError(
                    "lrshim does not rewrite an optimizer that is one safetensors file.",
                    "Give --into a folder of the weights alone, and load the optimizer.pt that lrshim writes beside "
                    "them.",
                    path=groups[0].place.path,
                )

    def _counter_edits(self, old_step: int, new_step: int) -> Iterator[Edit]:
        """A script's counter that stands at the optimizer's step, or at that step's index, moves with the step."""
        places = (*self.entry.state_at, *(groups[0].place for groups in self.entry.groups_at))
        for path in dict.fromkeys(place.path for place in places if place.keys and place.path.is_file()):
            top = view(TorchFile(path).root)
            counts = {key: top[key] for key in _COUNTERS if type(top.get(key)) is int}
            moved = {key: count + new_step - old_step for key, count in counts.items() if old_step - count in (0, 1)}
            yield Assign(KeyPath(path), moved, "the script's ")
