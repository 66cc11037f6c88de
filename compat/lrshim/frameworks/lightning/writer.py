"""Writes Lightning's checkpoint: a new one, or a copy with its fit loop's counters at the source's step."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from lrshim.checkpoint.writer import CheckpointWriter
from lrshim.errors import CheckpointError
from lrshim.formats.plan import Assign, KeyPath, Plan, Replace
from lrshim.formats.torchfile.nodes import at, view
from lrshim.frameworks.lightning.reader import FIT_LOOP, LightningReader, epoch_length, new_fit_loop, step_counters
from lrshim.frameworks.torch import new_files
from lrshim.optimizer import state_dict
from lrshim.optimizer.kinds import OptimizerKind
from lrshim.optimizer.names import strip_wrappers
from lrshim.run.exported import Export
from lrshim.run.run import Run

_FILE, _USUAL_ATTRIBUTE = "last.ckpt", "model"
#: Lightning migrates a checkpoint from this release, and no later release has changed the keys that lrshim writes.
_VERSION = "2.0.0"


class LightningWriter(CheckpointWriter):
    counts_its_epochs = needs_tied_names = wraps_its_model = True

    def optimizer_kinds(self) -> Collection[OptimizerKind]:
        return new_files.IN_ONE_STATE_DICT

    @property
    def _is_one_file(self) -> bool:
        return self.root.is_file() or bool(self.is_new and self.output and self.output.suffix == ".ckpt")

    def next_step(self, output: Path, run: Run) -> str:
        return f"trainer.fit(module, ckpt_path={str(output if self._is_one_file else output / _FILE)!r})"

    def _new_file(self, run: Run, export: Export) -> Plan:
        attribute = _USUAL_ATTRIBUTE if run.settings.attribute is None else run.settings.attribute
        prefix, step = f"{attribute}." if attribute else "", export.source.step + export.source.skipped.steps
        named = (replace(p, name=prefix + strip_wrappers(str(p.name))) for p in run.optimizer.parameters)
        optimizer = state_dict.new(run.optimizer.with_parameters(named), new_files.group_lrs(export), None)
        saved: dict[str, Any] = {
            "epoch": 0,
            "global_step": step,
            "pytorch-lightning_version": _VERSION,
            "state_dict": {prefix + name: tensor for name, tensor in new_files.model_state(run).items()},
            "loops": {"fit_loop": new_fit_loop(step)},
            "optimizer_states": [optimizer],
            "lr_schedulers": [export.conversion.state_dict],
        }
        for scaler in new_files.scaler_file(self.root, run.optimizer):
            saved["MixedPrecision"] = scaler.value
        path = self.root if self.is_new and self._is_one_file else self.require_a_folder() / _FILE
        where = f"has the model as self.{attribute} (--attribute sets that name)" if attribute else "is the model"
        end = "" if export.setup.to_go is None else f"={step + export.setup.to_go}"
        notes = (
            f'The checkpoint is for a LightningModule that {where}. Return the scheduler with interval="step", and '
            f"end the run by max_steps{end}.",
            *([new_files.how_to_build(run.optimizer)] if path == self.root else []),
        )
        return Plan(
            self.root, (Replace(KeyPath(path), saved, "new, with the weights and the optimizer's state"),), notes
        )

    def plan(self, run: Run, export: Export) -> Plan:
        if not isinstance(self.template, LightningReader):
            return self._new_file(run, export)
        plan, template = super().plan(run, export), self.template
        length = epoch_length(template.fit_loop)
        steps_done = export.source.step if export.steps_done is None else export.steps_done
        wanted = steps_done + export.source.skipped.steps
        added = wanted - template.global_step
        epochs, rest = divmod(added, length) if length else (0, added)
        if rest and export.steps_done is not None:
            raise CheckpointError(
                f"The checkpoint was saved after {template.global_step % (length or 1)} optimizer steps of an epoch, "
                f"and the source after {wanted % (length or 1)}, so its scheduler would step at other optimizer steps.",
                "Save one at the same place.",
            )
        notes = list(plan.notes)
        if rest:
            notes.append(
                "The target's epochs do not line up with the source's optimizer steps, so end the run by max_steps, "
                "not by max_epochs."
            )
        return replace(
            plan, edits=(*plan.edits, *self._counter_edits(added, 0 if rest else epochs)), notes=tuple(notes)
        )

    def _counter_edits(self, steps: int, epochs: int) -> Iterator[Assign]:
        template = self.template
        assert isinstance(template, LightningReader)

        def advance(keys: tuple[str, ...], by: int) -> Assign:
            counts = {key: value + by for key, value in view(at(template.fit_loop, keys)).items() if type(value) is int}
            return Assign(KeyPath(self.root, keys=(*FIT_LOOP, *keys)), counts, "the loop's ")

        epoch = (template.saved.progress.epoch or 0) + epochs
        yield Assign(KeyPath(self.root), {"global_step": template.global_step + steps, "epoch": epoch})
        yield from (advance((*keys, "total"), steps) for keys in step_counters(template.fit_loop))
        yield advance(("epoch_loop.state_dict",), steps)
        yield from (advance(("epoch_progress", part), epochs) for part in ("total", "current"))
        is_by_epochs = template.saved.config.steps_per_epoch.is_set
        yield advance(("epoch_loop.scheduler_progress", "total"), epochs if is_by_epochs else steps)
