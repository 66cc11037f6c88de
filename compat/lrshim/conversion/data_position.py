"""Says in words whether the run goes on at the same position in its data."""

from __future__ import annotations

from lrshim.formats.plan import DataPosition
from lrshim.schedule.state import State

BY_WHOLE_BATCHES = (
    "That counts whole batches. If the source's epochs ended in a short batch, it used up to one batch less in each."
)
SAME_SAMPLES = "The data goes on where the source left it, with the same samples."
STATE_IT = "To move the order, give --data-order."


def with_a_call(call: str) -> str:
    return f"For the same samples, call {call}."


def note(source: State, reached: DataPosition | None, has_one_order: bool = False) -> str:
    """`reached` is where the target's loader goes on, if the conversion sets that.

    `has_one_order` says whether both sides are known to draw their samples in the same order.
    """
    updates, samples = source.step + source.skipped.steps, source.samples
    used = f"{updates} steps of data" if samples is None else f"{samples} samples"
    if reached is None:
        return f"Only the count of samples moves, not their order. Start your data loader after {used}."
    if samples is None or reached.samples is None:
        kept = reached.updates == updates
        there = f"{reached.updates} steps, at the source's batch size"
    else:
        kept = reached.samples == samples
        there = f"{reached.samples} samples, with a global batch of {source.batch_size}"
    if not kept:
        return (
            f"The place in the data is NOT kept: the source used {used}, and the target goes on after {there}. "
            "No stock settings keep both it and the curve; --carry does, unless the batch size changes."
        )
    if has_one_order:
        return f"The data goes on where the source left it: after {there}."
    return (
        f"Only the count of samples moves, not their order. The target's loader goes on after {there}; if it orders "
        "the data in another way than the source's, some samples are repeated and others are skipped."
    )
