"""A new ending for a schedule, from where it stands."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from lrshim.errors import SettingsError, missing
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve, Phase
from lrshim.schedule.outline import Outline, outline
from lrshim.schedule.state import State
from lrshim.schedule.values import FrozenMap, is_number, is_whole

_DECAYS: dict[str, Callable[..., Phase]] = {
    "linear": phases.line,
    "cosine": phases.cosine,
    "1-sqrt": phases.root,
    "minus_sqrt": phases.root,
}
DECAYS = tuple(_DECAYS)


def replanned(
    state: State,
    end: int | None,
    decay: str | None,
    floor: float | None,
    rewarm: int | None,
    peak: float | None,
) -> State:
    """See `lrshim.replan`. Rates are given for the highest group; the others keep their proportion."""
    end = state.horizon if end is None else end
    if end is None:
        raise missing("end", "The schedule has no end ahead of it", "the update that reaches the floor")
    rewarm = rewarm or 0
    _check(state, end, decay, floor, rewarm, peak)
    now, last = state.position, state.at(int(end)).position
    groups = []
    for group in state.groups:
        curve, share = group.rate, group.rate.peak / state.peak if state.peak else 1.0
        whole = outline(curve, 0, state.clock.size, last)
        lead_in: list[Phase] = []
        start, top = now, curve.at(now)
        if rewarm:
            start = state.at(state.step + int(rewarm)).position
            lead_in = [phases.line(now, top, start, curve.peak if peak is None else peak * share).before(start)]
            top = lead_in[0].formula()(start)
        elif whole.rise and now < whole.rise_end < last:
            start, top = whole.rise_end, curve.at(whole.rise_end)
        own_floor = whole.floor if whole.fall or whole.levels else 0.0
        bottom = own_floor if floor is None else floor * share
        if bottom > top and not math.isclose(bottom, top):
            raise SettingsError(
                f"The floor {bottom:g} is above the rate that the decay starts from, {top:g}. "
                "Give a lower floor, or climb first with rewarm."
            )
        fall = _DECAYS[decay or _own_decay(whole)](start, top, last, bottom).before(last)
        ending = Curve.of(*lead_in, fall, phases.constant(bottom))
        groups.append(replace(group, rate=curve.then(now if rewarm else start, ending)))
    new = replace(state, groups=tuple(groups), end=last, until=int(end), settings=FrozenMap())
    return new.noting(f"Re-planned at update {state.step}, to reach the floor at update {end}.")


def _own_decay(shape: Outline) -> str:
    return shape.fall if shape.fall in _DECAYS else "linear"


def _check(state: State, end: int, decay: str | None, floor: float | None, rewarm: int, peak: float | None) -> None:
    for name, value in (("end", end), ("floor", floor), ("rewarm", rewarm), ("peak", peak)):
        counts = name in ("end", "rewarm")
        if value is not None and not (is_number(value) and value >= 0 and (is_whole(value) or not counts)):
            raise SettingsError(f"{name} is {value!r}. Give a {'whole number' if counts else 'number'} of 0 or more.")
    if decay is not None and decay not in _DECAYS:
        raise SettingsError(f"decay is {decay!r}. Give one of {', '.join(DECAYS)}.")
    if end <= state.step + rewarm:
        raise SettingsError(
            f"end is {end}, but the decay cannot start before update {state.step + rewarm}. "
            "Count end from the start of the run."
        )
    if peak is not None and not rewarm:
        raise SettingsError("A new peak would make the rate jump. Give rewarm too: the updates to reach it in.")
