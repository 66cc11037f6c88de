"""Finds the cool-down of a warmup-stable-decay schedule, and moves it so that it ends at another step."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from lrshim.errors import SettingsError
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve, Phase
from lrshim.schedule.state import State


class _CoolDown(NamedTuple):
    #: The constant learning rate before the cool-down.
    plateau: float
    fall: Phase
    #: The positions at which the cool-down starts and ends. `end` is infinite for a decay that never ends.
    start: float
    end: float


def _find_cooldown(curve: Curve) -> _CoolDown | None:
    """Return the curve's last decay, if a constant phase leads to it and at most a constant follows it."""
    parts = [stretch.phase for stretch in curve.stretches()]
    if len(parts) > 2 and not parts[-1].scale:
        parts.pop()  # the minimum learning rate, held after the decay
    if len(parts) < 2:
        return None
    level, fall = parts[-2:]
    if level.scale or level.gain or not (fall.scale and fall.falls) or fall.gain:
        return None
    return _CoolDown(level.offset, fall, level.until, fall.until)


def is_ahead(curve: Curve, now: float) -> bool:
    """Return True if the curve has a cool-down that starts after position `now`."""
    found = _find_cooldown(curve)
    return bool(found and now < found.start)


def move_cooldown(
    state: State, curve: Curve, since: float, top: float | None, last: float, floor: float | None
) -> Curve:
    """Return a plateau from position `since`, followed by the curve's cool-down, moved to end at position `last`.

    `top` is the plateau's learning rate and `floor` the minimum learning rate. None keeps the curve's own value.
    """
    found = _find_cooldown(curve)
    end = found and (state.position_at(state.horizon) if found.end == math.inf and state.horizon else found.end)
    if not (found and end and found.start < end < math.inf):
        raise SettingsError(
            "The curve has no plateau with a cool-down of known length.",
            "If the run has one, give its launch with --config, and --until if it has no end. Otherwise give --decay "
            "linear, cosine or 1-sqrt.",
        )
    if top is None and since > found.start:
        raise SettingsError(
            f"The cool-down began at step {math.ceil(state.step_at(found.start))}.",
            "Re-plan a checkpoint from before that, or give --rewarm N to climb back to the plateau.",
        )
    start = last - (end - found.start)
    if start < since:
        least = math.ceil(state.step_at(since + end - found.start))
        raise SettingsError(
            "The cool-down would have to start before the plateau is reached.",
            f"Give an end of {least} or more, or --decay linear, cosine or 1-sqrt for a shorter one from here.",
        )
    old_floor = curve.at(end) if found.end == math.inf else curve.phases[-1].offset
    top = found.plateau if top is None else top
    floor = old_floor if floor is None else floor
    fall = found.fall
    if (top, floor) != (found.plateau, old_floor) and found.plateau != old_floor:
        stretch = (top - floor) / (found.plateau - old_floor)
        offset = floor + (fall.offset - old_floor) * stretch
        fall = replace(fall, offset=offset, scale=fall.scale * stretch, clamp=min(fall.clamp, floor))
    (fall,) = Curve((fall,)).moved(end, last).phases
    return Curve.of(phases.constant(top).before(start), fall.before(last), phases.constant(floor))
