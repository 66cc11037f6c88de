"""Finds the wrappers around a scheduler. A wrapper does not announce itself, so only the call stack shows it."""

from __future__ import annotations

import inspect
from typing import Any

_MOST_FRAMES = 12


def find_callers(scheduler: Any, method: str) -> list[Any]:
    """Return the wrappers of `scheduler` whose own method named `method` is running now, innermost first."""
    found, frame = [scheduler], inspect.currentframe()
    for _ in range(_MOST_FRAMES):
        if frame is None:
            break
        caller = frame.f_locals.get("self") if frame.f_code.co_name == method else None
        attributes = getattr(caller, "__dict__", {})
        if any(held is found[-1] for held in (attributes.get("scheduler"), *attributes.get("_schedulers", ()))):
            found.append(caller)
        frame = frame.f_back
    return found[1:]
