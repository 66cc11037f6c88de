"""Accelerate's wrapper around a live scheduler."""

from __future__ import annotations

import sys
from typing import Any


def scheduler_steps_per_call(wrapper: Any) -> int | None:
    """Return how often the wrapper's `step` steps the scheduler inside, or None for any other kind of object."""
    if not hasattr(wrapper, "split_batches"):
        return None
    if wrapper.step_with_optimizer and not wrapper.split_batches and type(wrapper).__name__ == "AcceleratedScheduler":
        return int(sys.modules["accelerate.state"].PartialState().num_processes)
    return 1
