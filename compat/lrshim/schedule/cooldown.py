"""A plateau's cool-down, and moving it to another end."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from lrshim.errors import SettingsError
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve, Phase
from lrshim.schedule.state import State


class _CoolDown(NamedTuple):
    plateau: float
    fall: Phase
    #: The ticks at which it starts and ends. The last is infinite for a fall that never ends.
    start: float
    end: float


def _of(curve: Curve) -> _CoolDown | None:
    """The curve's last fall, if a level stretch leads to it and at most a floor follows."""
    parts = [stretch.phase for stretch in curve.stretches()]
    parts = parts[:-1] if len(parts) > 2 and not parts[-1].scale else parts
    level, fall = [*pairwise(parts)][-1] if len(parts) > 1 else (parts[0], parts[0])
    if level.scale or level.gain or not (fall.scale and fall.falls) or fall.gain:
        return None
    return _CoolDown(level.offset, fall, level.until, fall.until)


def is_ahead(curve: Curve, now: float) -> bool:
    found = _of(curve)
    return bool(found and now < found.start)


def moved(state: State, curve: Curve, since: float, top: float | None, last: float, floor: float | None) -> Curve:
    """A plateau from `since`, at its old height unless `top` gives another, and the cool-down that ends at `last`."""
    found = _of(curve)
    end = found and (state.tick_at(state.horizon) if found.end == math.inf and state.horizon else found.end)
    if not (found and end and found.start < end < math.inf):
        raise SettingsError(
            "The curve has no plateau with a cool-down of known length. If the run has one, give its launch with "
            "--config, and --until if it has no end. Otherwise give --decay linear, cosine or 1-sqrt."
        )
    if top is None and since > found.start:
        raise SettingsError(
            f"The cool-down began at update {math.ceil(state.update_at(found.start))}. Re-plan a checkpoint from "
            "before that, or give --rewarm N to climb back to the plateau."
        )
    start = last - (end - found.start)
    if start < since:
        least = math.ceil(state.update_at(since + end - found.start))
        raise SettingsError(
            f"The cool-down would have to start before the plateau is reached. Give an end of {least} or more, or "
            "--decay linear, cosine or 1-sqrt for a shorter one from here."
        )
    old_floor = curve.at(end) if found.end == math.inf else curve.phases[-1].offset
    top, floor = found.plateau if top is None else top, old_floor if floor is None else floor
    fall = found.fall
    if (top, floor) != (found.plateau, old_floor) and found.plateau != old_floor:
        stretch = (top - floor) / (found.plateau - old_floor)
        offset = floor + (fall.offset - old_floor) * stretch
        fall = replace(fall, offset=offset, scale=fall.scale * stretch, clamp=min(fall.clamp, floor))
    (fall,) = Curve((fall,)).moved(end, last).phases
    return Curve.of(phases.constant(top).before(start), fall.before(last), phases.constant(floor))
