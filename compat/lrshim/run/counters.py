"""Whether the optimizer's step count agrees with a checkpoint's other counters."""

from __future__ import annotations

from lrshim.run.checkpoint import Checkpoint
from lrshim.run.given import Given
from lrshim.run.progress import likely_skips
from lrshim.run.stamp import KEY
from lrshim.run.store import Store
from lrshim.scheduler.launcher import Finding

OPTIMIZER_STEP = "optimizer-step"


def disagreement(
    store: Store, optimizer_step: int, scheduler_step: int, is_scaled: bool, given: Given
) -> Finding | None:
    """`is_scaled` says whether the optimizer has a loss scaler, which skips a step after an overflow."""
    checkpoint = store.checkpoint
    progress, record = checkpoint.progress, checkpoint.record
    if checkpoint.has_independent_counters or OPTIMIZER_STEP in given.ignore or _is_explained_by(given):
        return None
    if record:
        counters = {"the conversion that wrote it": record.optimizer_step}
    elif progress.optimizer_offset is None or _has_a_counter_of_lrshims(checkpoint):
        return None
    elif progress.iteration is not None and checkpoint.own_loop:
        counters = {"the loop": progress.iteration + progress.optimizer_offset, "the scheduler": scheduler_step}
    else:
        counters = {"the scheduler": scheduler_step, "the loop": progress.iteration}
    known = {name: count for name, count in counters.items() if count is not None}
    # Scripts step a scheduler before or after they save, and some engines make a first step to allocate their state.
    slack = 0 if record or (checkpoint.launched and not store.keeps_masters) else 1
    for count in known.values():
        may_skip = is_scaled or progress.loss_scaling
        skipped = 0 if record else progress.skipped or (likely_skips(count) if may_skip else 0)
        if count - skipped - slack <= optimizer_step <= count + slack:
            return None
    if not known:
        return None
    name, count = next(iter(known.items()))
    cause = (
        f"The optimizer has made {optimizer_step} steps, and {name} has counted {count}, so the optimizer's state may "
        "be from another save than the rest."
    )
    fix = f"Copy the whole checkpoint again. If one of them was restarted on purpose, give --ignore {OPTIMIZER_STEP}."
    return Finding(OPTIMIZER_STEP, cause, fix)


def _is_explained_by(given: Given) -> bool:
    """`--steps-per-epoch 1` is how a user says that the scheduler was restarted."""
    return given.steps_per_epoch == 1


def _has_a_counter_of_lrshims(checkpoint: Checkpoint) -> bool:
    """An export sets the scheduler's counter to fit the curve, and a carried curve counts as its source did."""
    is_exported = "exported" in checkpoint.slot.stamp.get("facts", {})
    is_carried = KEY in (checkpoint.slot.state or {})
    return is_exported or (is_carried and checkpoint.progress.iteration is None)
