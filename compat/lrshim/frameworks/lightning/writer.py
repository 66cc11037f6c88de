"""Rewrites Lightning's checkpoint, and moves its fit loop's counters to the source's step."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from lrshim.checkpoint.writer import CheckpointWriter
from lrshim.errors import CheckpointError
from lrshim.formats.plan import Assign, KeyPath, Plan
from lrshim.formats.torchfile.nodes import at, view
from lrshim.frameworks.lightning.reader import FIT_LOOP, LightningReader, epoch_length, step_counter_keys
from lrshim.run.exported import Export
from lrshim.run.run import Run


class LightningWriter(CheckpointWriter):
    template: LightningReader

    counts_its_epochs = True

    def plan(self, run: Run, export: Export) -> Plan:
        plan, template = super().plan(run, export), self.template
        length = epoch_length(template.fit_loop)
        steps_done = export.source.step if export.steps_done is None else export.steps_done
        wanted = steps_done + export.source.skipped.steps
        added = wanted - template.global_step
        epochs, rest = divmod(added, length) if length else (0, added)
        if rest and export.steps_done is not None:
            raise CheckpointError(
                f"The checkpoint was saved after {template.global_step % (length or 1)} optimizer steps of an epoch, "
                f"and the source after {wanted % (length or 1)}, so its scheduler would step at other updates.",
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

        def advance(keys: tuple[str, ...], by: int) -> Assign:
            counts = {key: value + by for key, value in view(at(template.fit_loop, keys)).items() if type(value) is int}
            return Assign(KeyPath(self.root, keys=(*FIT_LOOP, *keys)), counts, "the loop's ")

        epoch = (template.saved.progress.epoch or 0) + epochs
        yield Assign(KeyPath(self.root), {"global_step": template.global_step + steps, "epoch": epoch})
        yield advance((*step_counter_keys(template.fit_loop), "total"), steps)
        yield advance(("epoch_loop.state_dict",), steps)
        yield from (advance(("epoch_progress", part), epochs) for part in ("total", "current"))
        is_by_epochs = template.saved.config.steps_per_epoch.is_set
        yield advance(("epoch_loop.scheduler_progress", "total"), epochs if is_by_epochs else steps)
