"""The wrappers around a scheduler. None tells its scheduler that it is wrapped, so only the call shows it."""

from __future__ import annotations

import inspect
from typing import Any

_MOST_CALLS = 12


def calling(scheduler: Any, method: str) -> list[Any]:
    """The objects that hold a scheduler and whose own `method` is running now, innermost first."""
    found, frame = [scheduler], inspect.currentframe()
    for _ in range(_MOST_CALLS):
        if frame is None:
            break
        caller = frame.f_locals.get("self") if frame.f_code.co_name == method else None
        attributes = getattr(caller, "__dict__", {})
        if any(held is found[-1] for held in (attributes.get("scheduler"), *attributes.get("_schedulers", ()))):
            found.append(caller)
        frame = frame.f_back
    return found[1:]
