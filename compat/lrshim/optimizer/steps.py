"""Finds the step count that Adam's bias correction uses for each parameter. Optimizers keep the count in three ways.

- torch's Adam, and most others, count in each parameter's state. Two parameters can rightly differ.
- The fused Adams of Apex and Transformer Engine count in the group. A count in a parameter's state is then left from a
  file that they loaded, and is stale.
- One fused Adam starts each parameter at the group's `step`, and never advances that. This Adam counts in the state of
  the group's last parameter, and uses that count for the whole group.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from lrshim.errors import CheckpointError
from lrshim.optimizer.kinds import EXP_AVG_SQ
from lrshim.optimizer.state import ParameterState


def resolve_steps(parameters: Sequence[ParameterState], group_step: int | None, label: str) -> list[ParameterState]:
    """Return one group's parameters, each with the count that the optimizer would continue from."""
    trained = [parameter for parameter in parameters if parameter.has_state]
    shared = None if group_step is None or not trained else _find_shared_step(trained, group_step, label)
    resolved = [p if shared is None or not p.has_state else replace(p, step=shared) for p in parameters]
    second_moments = (p.slots[EXP_AVG_SQ] for p in resolved if not p.step and EXP_AVG_SQ in p.slots)
    if any(block.any() for moment in second_moments for block in islice(moment.blocks(), 1)):
        raise CheckpointError(
            "The optimizer has moments at step 0, so it never advanced its bias correction, as SkipStepAdamW does "
            "without step_increment_bugfix. No target's Adam would make the same updates.",
            path=label,
        )
    return resolved


def _find_shared_step(trained: Sequence[ParameterState], group_step: int, label: str) -> int | None:
    """Return the count that the whole group uses, or None if each parameter has its own count."""
    counts = [parameter.step for parameter in trained]
    if max(counts) < group_step:
        return group_step
    advanced = [parameter for parameter in trained if parameter.step > group_step]
    if not advanced or group_step not in counts:
        return None
    # Past step 0, the group's count may be a leftover that torch's Adam loaded and ignored.
    if group_step and (len(advanced) > 1 or advanced[0] is not trained[-1]):
        return None
    dtypes = {slot.dtype for parameter in trained if (slot := parameter.first_slot)}
    if len(advanced) != len(dtypes) or len({parameter.step for parameter in advanced}) > 1:
        raise CheckpointError(
            "FusedAdam miscounted the steps of a group, which happens if the group mixes dtypes or its last parameter "
            "sometimes has no gradient. No target's Adam would use the same bias correction.",
            path=label,
        )
    return advanced[0].step


def require_one(parameters: Sequence[ParameterState], label: str) -> int:
    """Return the step count of a group's parameters, for a target that keeps one count. Raise if the counts differ."""
    trained = [parameter for parameter in parameters if parameter.has_state]
    step = max((parameter.step for parameter in trained), default=0)
    if behind := next((parameter for parameter in trained if parameter.step != step), None):
        raise CheckpointError(
            f"{behind.name} has had {behind.step} of its group's {step} optimizer steps, and the target's fused Adam "
            "keeps one count for a group.",
            "Give a target that uses torch's AdamW.",
            path=label,
        )
    return step
