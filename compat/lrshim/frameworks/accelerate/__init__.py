"""Accelerate has no schedulers of its own. It wraps others, and steps them once for each process."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from lrshim.run.framework import Framework

if TYPE_CHECKING:
    from lrshim.run.checkpoint import Checkpoint
    from lrshim.run.receiver import Maker


def _layouts() -> tuple[type[Checkpoint], ...]:
    from lrshim.frameworks.accelerate.checkpoint import Accelerate

    return (Accelerate,)


def _makers() -> dict[str, Maker]:
    from lrshim.frameworks.accelerate.receiver import SavedState

    return {"": SavedState.beside}


def _ticks_of_wrapper(wrapper: Any) -> int | None:
    if not hasattr(wrapper, "split_batches"):
        return None
    each = (
        wrapper.step_with_optimizer and not wrapper.split_batches and type(wrapper).__name__ == "AcceleratedScheduler"
    )
    return int(sys.modules["accelerate.state"].PartialState().num_processes) if each else 1


FRAMEWORK = Framework((), layouts=_layouts, makers=_makers, ticks_of_wrapper=_ticks_of_wrapper)
