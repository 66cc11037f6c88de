"""Re-plans a schedule: gives it a new ending from the step that the run has reached."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from lrshim.errors import SettingsError, missing
from lrshim.schedule import cooldown, phases
from lrshim.schedule.curve import Curve, Phase
from lrshim.schedule.outline import outline
from lrshim.schedule.peaks import highest
from lrshim.schedule.state import State
from lrshim.schedule.values import EXACT, Aside, FrozenMap, is_number, is_whole

_DECAYS: dict[str, Callable[..., Phase]] = {
    "linear": phases.line,
    "cosine": phases.cosine,
    "1-sqrt": phases.root,
    "minus_sqrt": phases.root,
}
DECAYS = (*_DECAYS, "wsd")


def apply_new_plan(
    state: State,
    end: int | None,
    decay: str | None,
    floor: float | None,
    rewarm: int | None,
    peak: float | None,
) -> State:
    """Return the State with a new ending, as `lrshim.replan` describes.

    `floor` and `peak` apply to the group with the highest learning rate. The other groups keep their proportion to it.
    """
    end = state.horizon if end is None else end
    if end is None:
        raise missing("end", "The schedule has no end ahead of it", "the step at which the decay ends")
    rewarm = rewarm or 0
    _check_arguments(state, end, decay, floor, rewarm, peak)
    now, last = state.position, state.at(int(end)).position
    climbed = state.at(state.step + int(rewarm)).position

    def replan_curve(curve: Curve) -> Curve:
        own_peak = state.peak_of(curve)
        share = own_peak / state.peak if state.peak else 1.0
        start, top = now, curve.at(now)
        bottom = None if floor is None else floor * share
        whole, lead_in = outline(curve, 0, state.clock.size, last), []
        if rewarm:
            start, top = climbed, own_peak if peak is None else peak * share
            lead_in = [phases.line(now, curve.at(now), start, top).before(start)]
        elif whole.rise and now < whole.rise_end < last:
            start, top = whole.rise_end, curve.at(whole.rise_end)
        if decay == "wsd" and own_peak:
            ending = cooldown.move_cooldown(state, curve, start, top if rewarm else None, last, bottom)
        else:
            if bottom is None:
                bottom = whole.floor if whole.fall or whole.levels else 0.0
            fall = _DECAYS.get(decay or whole.fall or "", phases.line)(start, top, last, bottom).before(last)
            ending = Curve.of(fall, phases.constant(bottom))
        _check_floor(ending.phases[-1].offset, top)
        return curve.then(now if rewarm else start, Curve((*lead_in, *ending.phases)))

    curves = {curve: replan_curve(curve) for curve in {group.rate for group in state.groups}}
    groups = tuple(replace(group, rate=curves[group.rate]) for group in state.groups)
    new = replace(state, groups=groups, end=last, until=int(end), settings=FrozenMap(), known_until=None)
    if all(highest(curve, state.clock, now, last) <= EXACT * state.peak for curve in curves.values()):
        raise SettingsError(
            f"The learning rate is 0 at step {state.step}, and would stay 0 up to step {end}.",
            "Give --rewarm N (in Python, rewarm=N) to climb back to the peak over N steps first.",
        )
    notes: list[str] = [Aside(f"Re-planned at step {state.step}, to reach the minimum learning rate at step {end}.")]
    if not rewarm and not any(curve.moves_after(now) for curve in curves.values()):
        notes.append("The learning rate is at its minimum already, and stays there. --rewarm climbs back first.")
    elif decay is None and not rewarm and cooldown.is_ahead(state.main.rate, now):
        notes.append("The decay starts now. To keep the plateau and move its cool-down, give --decay wsd.")
    return new.with_notes(*notes)


def _check_floor(bottom: float, top: float) -> None:
    if bottom > top and not math.isclose(bottom, top):
        raise SettingsError(
            f"The minimum learning rate {bottom:g} is above the learning rate that the decay starts from, {top:g}.",
            "Give a lower --floor, or climb first with --rewarm (in Python, floor=... and rewarm=...).",
        )


def _check_arguments(
    state: State, end: int, decay: str | None, floor: float | None, rewarm: int, peak: float | None
) -> None:
    for name, value in (("end", end), ("floor", floor), ("rewarm", rewarm), ("peak", peak)):
        counts = name in ("end", "rewarm")
        if value is not None and not (is_number(value) and value >= 0 and (is_whole(value) or not counts)):
            raise SettingsError(
                f"{name} is {value!r}.", f"Give a {('whole number' if counts else 'number')} of 0 or more."
            )
    if decay is not None and decay not in DECAYS:
        raise SettingsError(f"decay is {decay!r}.", f"Give one of {', '.join(DECAYS)}.")
    if end <= state.step + rewarm:
        raise SettingsError(
            f"end is {end}, but the decay cannot start before step {state.step + rewarm}.",
            "Count end from the start of the run.",
        )
    if peak is not None and not rewarm:
        raise SettingsError(
            "A new peak would make the learning rate jump.",
            "Give --rewarm too (in Python, rewarm=...): the number of steps to climb in.",
        )
