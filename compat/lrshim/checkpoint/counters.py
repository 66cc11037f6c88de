"""Checks the optimizer's step count against a checkpoint's other counters."""

from __future__ import annotations

from lrshim.checkpoint.reader import CheckpointReader
from lrshim.errors import Problem
from lrshim.run import metadata
from lrshim.run.overrides import Overrides
from lrshim.run.progress import likely_skips

OPTIMIZER_STEP = "optimizer-step"


def disagreement(
    checkpoint: CheckpointReader, optimizer_step: int, scheduler_step: int, is_scaled: bool, overrides: Overrides
) -> Problem | None:
    """`is_scaled` is True if the optimizer has a loss scaler, which skips a step after an overflow."""
    # `--steps-per-epoch 1` is how a user says that the scheduler was restarted.
    is_explained = OPTIMIZER_STEP in overrides.ignore or overrides.steps_per_epoch == 1
    expected = {} if is_explained else _expected_steps(checkpoint, scheduler_step)
    known = {name: count for name, count in expected.items() if count is not None}
    if not known or any(optimizer_step in _plausible_steps(checkpoint, count, is_scaled) for count in known.values()):
        return None
    name, count = next(iter(known.items()))
    cause = (
        f"The optimizer has made {optimizer_step} steps, and {name} has counted {count}, so the optimizer's state may "
        "be from another save than the rest."
    )
    fix = f"Copy the whole checkpoint again. If one of them was restarted on purpose, give --ignore {OPTIMIZER_STEP}."
    return Problem(OPTIMIZER_STEP, cause, fix)


def _expected_steps(checkpoint: CheckpointReader, scheduler_step: int) -> dict[str, int | None]:
    """Return each counter that the optimizer's step can be compared with, by what did the counting."""
    saved, progress = checkpoint.saved, checkpoint.saved.progress
    if checkpoint.loop.has_independent_counters:
        return {}
    if checkpoint.record:
        return {"the conversion that wrote it": checkpoint.record.optimizer_step}
    # A conversion sets the scheduler's counter to fit the curve, and a carried curve counts as its source did.
    is_carried = metadata.KEY in (saved.scheduler.state or {}) and progress.iteration is None
    if progress.optimizer_offset is None or saved.scheduler.metadata.exported or is_carried:
        return {}
    if progress.iteration is not None and saved.has_stock_loop:
        return {"the loop": progress.iteration + progress.optimizer_offset, "the scheduler": scheduler_step}
    return {"the scheduler": scheduler_step, "the loop": progress.iteration}


def _plausible_steps(checkpoint: CheckpointReader, count: int, is_scaled: bool) -> range:
    if checkpoint.record:
        return range(count, count + 1)
    progress, files = checkpoint.saved.progress, checkpoint.optimizer_files
    # Scripts step a scheduler before or after they save, and some engines make a first step to allocate their state.
    slack = 0 if checkpoint.loop.has_launcher and not (files and files.keeps_master_weights) else 1
    skipped = progress.skipped or (likely_skips(count) if is_scaled or progress.loss_scaling else 0)
    return range(count - skipped - slack, count + slack + 1)
