"""A snapshot of a scheduler object in a running program."""

from __future__ import annotations

from dataclasses import replace
from itertools import islice
from typing import Any

from lrshim.errors import FormatError
from lrshim.formats.scalars import as_count
from lrshim.reading.identify import not_convertible
from lrshim.run import registry, stamp
from lrshim.run.facts import Fact
from lrshim.run.groups import options_of
from lrshim.run.progress import Progress
from lrshim.run.snapshot import Live, Slot, Snapshot
from lrshim.schedule.values import FrozenMap, plain


def unwrapped(live: Any) -> tuple[Any, int | None]:
    """The scheduler inside a wrapper or a step driver, and how often a wrapper steps it."""
    inner = getattr(live, "__dict__", {}).get("scheduler")
    if inner is None:
        return live, None
    return inner, next(filter(None, (entry.ticks_of_wrapper(live) for entry in registry.frameworks())), None)


def surroundings(outer: Any) -> Snapshot:
    """Its state and its optimizer, whatever scheduler it is."""
    live, processes = unwrapped(outer)
    optimizer = getattr(live, "optimizer", None) or getattr(outer, "optim", None)
    state = stamp.plain_state(live.state_dict()) if hasattr(live, "state_dict") else None
    groups = tuple(FrozenMap(options_of(group)) for group in getattr(optimizer, "param_groups", []))
    return Snapshot(
        label=type(live).__name__,
        slot=Slot(state, stamp.stamp_of(state), "the live scheduler", groups),
        progress=Progress().counting("the optimizer's step", optimizer_steps=_steps(optimizer)),
        launch={"processes": Fact(processes, "its wrapper")} if processes else {},
        rates_trail=state is None,
    )


def snapshot_of(outer: Any) -> Snapshot:
    live, snapshot = unwrapped(outer)[0], surroundings(outer)
    kind, state = type(live), snapshot.slot.state
    if snapshot.slot.stamp:
        return snapshot
    possible = registry.schedulers() if state is None else registry.matching(state)
    candidates = {}
    for scheduler in sorted(possible, key=lambda scheduler: not scheduler.live.modules):
        settings = scheduler.live.read_settings(live) if scheduler.live.is_stock_class(kind) else None
        if settings is not None:
            candidates[scheduler.name] = Live(plain(settings), tuple(plain(scheduler.live.read_groups(live))))
    if candidates:
        return replace(snapshot, live=candidates)
    if state is None and not (hasattr(live, "lr_schedule") or hasattr(live, "step")):
        raise FormatError(f"{kind.__name__} is not a source. Pass a path, a state dict, a scheduler or a State.")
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
