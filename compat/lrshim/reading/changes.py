"""Tells an adapter when loading its own format puts the run on another curve."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from lrshim.errors import LrshimError
from lrshim.reading import resolve, saved_lrs
from lrshim.run import metadata
from lrshim.run.config import NO_CONFIG
from lrshim.run.overrides import Overrides
from lrshim.run.saved_run import SavedRun, SchedulerEntry
from lrshim.schedule.state import State
from lrshim.schedule.values import EXACT


def _off_the_curve(now: State, saved: Sequence[float], restored: Sequence[float]) -> str:
    return saved_lrs.mismatch(now, saved, "The scheduler") or saved_lrs.mismatch(now, restored, "The optimizer")


def carried_change(now: State, saved: Sequence[float], restored: Sequence[float]) -> str:
    """Describe a saved learning rate that is not on the carried curve. Return "" if there is none."""
    mismatch = _off_the_curve(now, saved, restored)
    return mismatch and f"{mismatch}. A stock scheduler may have driven the run."


def curve_change(now: State, state: Mapping[str, Any], saved: Sequence[float], restored: Sequence[float]) -> str:
    """Describe how the saved curve differs from the curve that is now followed. Return "" if nothing shows that."""
    if mismatch := _off_the_curve(now, saved, restored):
        return f"{mismatch}. The constructor's settings apply; lrshim.resume would continue the saved curve."
    added = metadata.metadata_of(state)
    if not added:
        return ""
    advice = "The constructor's settings apply; lrshim.resume(scheduler, state) would continue the saved curve."
    if added.custom:
        return f"The state was saved by {added.custom}, whose curve may differ. The constructor's settings apply."
    try:
        entry = SchedulerEntry(metadata.plain_state(state), added)
        before = resolve.resolve(SavedRun("", entry), Overrides(steps_per_epoch=1), NO_CONFIG).state
    except LrshimError:
        return ""
    if not _differ(replace(before, position=now.position), now):
        return ""
    changed = [name for name in before.settings if before.settings[name] != now.settings.get(name)]
    was = ", ".join(f"{name}={before.settings[name]!r}" for name in changed if before.scheduler == now.scheduler)
    saver = f"{before.scheduler} with {was}" if was else before.scheduler
    return f"The curve changes here: the state was saved by {saver}. {advice}"


def _differ(a: State, b: State) -> bool:
    """True if two curves differ. Positions are compared one by one, so that loading a state does not import numpy."""
    reach = max(a.end or 0, b.end or 0, 2 * a.position, 1000) - a.position
    ticks = [a.position + reach * index / 64 for index in range(65)]
    count = max(len(a.groups), len(b.groups))
    pairs = {(a.groups[i % len(a.groups)].rate, b.groups[i % len(b.groups)].rate) for i in range(count)}
    try:
        return any(x != y and any(abs(x.at(t) - y.at(t)) > EXACT * a.peak for t in ticks) for x, y in pairs)
    except OverflowError:
        return True
