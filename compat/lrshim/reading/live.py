"""Reads a scheduler object in a running program."""

from __future__ import annotations

from itertools import islice
from typing import Any

from lrshim import registry
from lrshim.errors import FormatError
from lrshim.formats.scalars import as_count
from lrshim.reading.identify import not_convertible
from lrshim.run import metadata
from lrshim.run.config import TrainingConfig
from lrshim.run.facts import fact_if
from lrshim.run.groups import options_of
from lrshim.run.progress import Progress
from lrshim.run.saved_run import LiveSettings, SavedRun, SchedulerEntry
from lrshim.schedule.values import FrozenMap, plain
from lrshim.scheduler import lookup


def unwrapped(live: Any) -> tuple[Any, int | None]:
    """Return the scheduler inside a wrapper or a step driver, and how often a wrapper's `step` steps it."""
    inner = getattr(live, "__dict__", {}).get("scheduler")
    if inner is None:
        return live, None
    return inner, registry.load(registry.STEPS_OF_WRAPPER)(live)


def surroundings(outer: Any) -> SavedRun:
    """Return a live scheduler's state and its optimizer's groups, whichever scheduler it is."""
    live, processes = unwrapped(outer)
    optimizer = getattr(live, "optimizer", None) or getattr(outer, "optim", None)
    state = metadata.plain_state(live.state_dict()) if hasattr(live, "state_dict") else None
    groups = tuple(FrozenMap(options_of(group)) for group in getattr(optimizer, "param_groups", []))
    return SavedRun(
        label=type(live).__name__,
        scheduler=SchedulerEntry(state, metadata.metadata_of(state), "the live scheduler", groups),
        progress=Progress().with_counters("the optimizer's step", optimizer_steps=_steps(optimizer)),
        config=TrainingConfig(processes=fact_if(processes, "its wrapper")),
        lr_trails=state is None,
    )


def read(outer: Any) -> SavedRun:
    live, saved = unwrapped(outer)[0], surroundings(outer)
    kind, state = type(live), saved.scheduler.state
    if saved.scheduler.metadata:
        return saved
    possible = lookup.schedulers() if state is None else lookup.matching(state)
    candidates = {}
    for scheduler in sorted(possible, key=lambda scheduler: not scheduler.live.modules):
        settings = scheduler.live.read_settings(live) if scheduler.live.is_stock_class(kind) else None
        if settings is not None:
            candidates[scheduler.name] = LiveSettings(plain(settings), tuple(plain(scheduler.live.read_groups(live))))
    if candidates:
        return saved._replace(live=candidates)
    if state is None and not (hasattr(live, "lr_schedule") or hasattr(live, "step")):
        raise FormatError(f"{kind.__name__} is not a source.", "Pass a path, a state dict, a scheduler or a State.")
    function = live.lr_lambdas[0] if kind.__name__ == "LambdaLR" else None
    raise not_convertible(_name_of(getattr(function, "func", function) or kind))


def _steps(optimizer: Any) -> int | None:
    states = getattr(optimizer, "state", None)
    some = islice(states.values(), 8) if isinstance(states, dict) else ()
    return (
        max((as_count(plain(state.get("step"))) or 0 for state in some if isinstance(state, dict)), default=0) or None
    )


def _name_of(code: Any) -> str:
    named = code if hasattr(code, "__qualname__") else type(code)
    return f"{named.__module__}.{named.__qualname__}"
