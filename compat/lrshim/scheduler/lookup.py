"""Finds schedulers by their names and by the keys of their saved states."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any

from lrshim import registry
from lrshim.errors import LrshimError, OwnCodeError, SettingsError
from lrshim.registry import FRAMEWORKS, UNREADABLE_SCHEDULERS, UnreadableScheduler
from lrshim.scheduler import Scheduler

_WITH_SCHEDULERS = tuple(name for name, framework in FRAMEWORKS.items() if framework.state_keys is not None)


@cache
def of_framework(name: str) -> tuple[Scheduler, ...]:
    return tuple(registry.load(f"{name}.schedulers:SCHEDULERS")) if name in _WITH_SCHEDULERS else ()


def schedulers() -> tuple[Scheduler, ...]:
    """Return every scheduler, which imports every framework that has any."""
    return tuple(scheduler for name in _WITH_SCHEDULERS for scheduler in of_framework(name))


def framework_names() -> str:
    return ", ".join(sorted(_WITH_SCHEDULERS))


def by_full_name(name: str) -> Scheduler:
    return next(scheduler for scheduler in of_framework(name.partition(".")[0]) if scheduler.name == name)


def named(name: str) -> list[Scheduler]:
    """Return the schedulers that a user's name can mean: all of a framework's, or the generations of one class."""
    parts = name.strip().lower().removeprefix("lrshim.").split(".")
    framework = _framework_named(parts[0].replace("-", "_"), name)
    sources = FRAMEWORKS[framework].takes_schedulers_of or (framework,)
    usable = [scheduler for source in sources for scheduler in of_framework(source)]
    if len(parts) == 1:
        return usable
    short = parts[-1]
    for unreadable in UNREADABLE_SCHEDULERS:
        if unreadable.framework == framework and short in unreadable.names:
            raise _no_fixed_curve(unreadable)
    found = [scheduler for scheduler in usable if short == scheduler.class_name.lower()]
    found += [
        scheduler for scheduler in usable if short in map(str.lower, scheduler.aliases) and scheduler not in found
    ]
    if not found:
        names = ", ".join(scheduler.name for scheduler in usable)
        raise SettingsError(f"{name!r:.80} is not a scheduler that lrshim knows.", f"Choose from {names}.")
    return found


def _framework_named(first: str, whole_name: str) -> str:
    if first in _WITH_SCHEDULERS or (first in FRAMEWORKS and FRAMEWORKS[first].takes_schedulers_of):
        return first
    if by_alias := next((name for name, framework in FRAMEWORKS.items() if first in framework.aliases), None):
        return by_alias
    from difflib import get_close_matches

    hint = "".join(f"Did you mean {near}? " for near in get_close_matches(first[:80], FRAMEWORKS, n=1, cutoff=0.75))
    raise SettingsError(
        f"{whole_name!r:.80} is not a scheduler that lrshim knows.",
        f"{hint}Name it as FRAMEWORK.NAME, such as torch.StepLR; the frameworks are {framework_names()}.",
    )


def loop_named(name: str) -> str | None:
    """Return the framework that a name means, if that is a training loop with no schedulers of its own."""
    first = name.strip().lower().partition(".")[0].replace("-", "_")
    loops = ((own, framework) for own, framework in FRAMEWORKS.items() if framework.is_a_loop)
    return next((own for own, framework in loops if first in (own, *framework.aliases)), None)


def unreadable(state: Mapping[Any, Any]) -> UnreadableScheduler | None:
    """Return the scheduler that saved a state, if it is one whose curve cannot be known."""
    return next((found for found in UNREADABLE_SCHEDULERS if found.state_key and found.state_key in state), None)


def may_be_state(entries: Mapping[Any, Any]) -> bool:
    return bool(unreadable(entries) or matching(entries))


def matching(state: Mapping[Any, Any]) -> list[Scheduler]:
    """Return the schedulers that save a state with these keys."""
    if found := unreadable(state):
        raise _no_fixed_curve(found)
    marked = (name for name, framework in FRAMEWORKS.items() if any(key in state for key in framework.state_keys or ()))
    return [scheduler for name in marked for scheduler in of_framework(name) if scheduler.saved.matches(state)]


def _no_fixed_curve(scheduler: UnreadableScheduler) -> LrshimError:
    if scheduler.follows_a_metric:
        cause = f"The scheduler is {scheduler.description}, so it has no fixed curve."
        return LrshimError(cause, "Keep running it as it is.")
    return OwnCodeError(
        f"The scheduler is {scheduler.description}, whose curve is not in its state.",
        "Give the live scheduler with until=N, or a CSV table of its learning rates.",
    )
