"""Describes a learning-rate curve in words, counted in optimizer steps, and sketches it."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterator
from itertools import islice

from lrshim.cli import chart, terminal
from lrshim.errors import GrowthError
from lrshim.schedule.curve import LATER_KERNELS, Curve, Phase
from lrshim.schedule.state import State
from lrshim.schedule.values import EXACT

_MOST_PARTS, _SAMPLES, _COLUMNS = 8, 240, 72
_SHAPES = {"cos": "along a cosine", "exp": "exponentially", "log": "logarithmically"}
_SHAPES |= {"product": "as a product of curves", "table": "by a table"}
_POWERS = {1: "linearly", 0.5: "along a square root", -0.5: "as an inverse square root"}


def show(state: State) -> None:
    try:
        _describe(state)
    except GrowthError as error:
        terminal.notes([str(error)])


def last_shown(state: State) -> int:
    """Return the last optimizer step to show: the run's end if that is known, or else some way ahead."""
    return state.horizon or (state.step if state.until else max(2 * state.step, 1000))


def _describe(state: State) -> None:
    rates = state.next_rates
    group = rates.index(max(rates))
    curve, first = state.groups[group].rate, max(state.first_known, state.history_from)
    last = max(last_shown(state), first + 1)
    if state.known_until is not None:
        last = max(first + 1, min(last, math.floor(state.step_at(state.known_until)) + 1))
    parts = list(islice(_parts(state, curve, first, last), _MOST_PARTS + 1))
    lines = {f"{start} to {stop}": _in_words(state, start, stop, phase) for start, stop, phase in parts[:_MOST_PARTS]}
    if len(parts) > _MOST_PARTS:
        lines[f"{parts[-1][0]} to {last}"] = "and so on"
    whose = (
        "The learning rate" if len({each.rate for each in state.groups}) == 1 else f"The learning rate of group {group}"
    )
    terminal.say()
    terminal.say(f"{whose}, by step{'' if state.horizon or state.until else ' (the run has no known end)'}:")
    for span, words in lines.items():
        terminal.say(words, f"  {span:<{max(map(len, lines))}}  ")
    terminal.say()
    updates = _spread(first, last)
    drawn = chart.Series("", updates, [curve.at(state.position_at(k)) for k in updates])
    terminal.echo("\n".join(chart.sketch(drawn, min(max(state.step, first), last), min(_COLUMNS, terminal.width()))))


def _parts(state: State, curve: Curve, first: int, last: int) -> Iterator[tuple[int, int, Phase]]:
    """Yield the first step, the last step and the phase of each span in which the learning rate does one thing."""
    start = first
    for stretch in curve.stretches(state.position_at(first)):
        phase = stretch.phase
        stop = last if phase.until > state.position_at(last) else _first_with(state, start, last, phase.until)
        rests = start + bisect_left(range(start, stop), True, key=lambda k: phase.rests_from(state.position_at(k)))
        if start < rests:
            yield start, rests, phase
        if rests < stop:
            yield rests, stop, phase
        start = stop


def _first_with(state: State, first: int, last: int, tick: float) -> int:
    return first + bisect_left(range(first, last), tick, key=state.position_at)


def _in_words(state: State, start: int, stop: int, phase: Phase) -> str:
    value = phase.evaluator()
    jumps = phase.kernel in ("stairs", *LATER_KERNELS)
    # A smooth phase is said to end on the value that it has reached when the next takes over.
    ticks = [min(state.position_at(k), phase.until) for k in _spread(start, stop - jumps)]
    rates = [value(tick) for tick in ticks]
    low, high = min(rates), max(rates)
    if high - low <= EXACT * high:
        return f"stays at {high:.4g}"
    period = f"{state.step_at(ticks[0] + abs(phase.span)) - start:.6g}"
    if phase.kernel == "saw":
        return f"falls along a cosine from {value(phase.origin):.4g}, again every {float(period) / phase.param:.6g}"
    if phase.kernel == "triangle":
        return f"cycles between {phase.offset:.4g} and {phase.offset + phase.scale:.4g}, once every {period}"
    shape = _POWERS.get(phase.param, f"as a power of {phase.param:g}") if phase.kernel == "power" else ""
    shape = f"in a step every {period}" if phase.kernel == "stairs" else _SHAPES.get(phase.kernel, shape)
    if rates not in (sorted(rates), sorted(rates, reverse=True)):
        return f"goes up and down {shape}, between about {low:.3g} and {high:.3g}"
    first, final = (0 if rate <= EXACT * high else rate for rate in (rates[0], rates[-1]))
    return f"{'rises' if final > first else 'falls'} {shape} from {first:.4g} to {final:.4g}"


def _spread(first: int, last: int) -> list[int]:
    return sorted({first + (last - first) * index // _SAMPLES for index in range(_SAMPLES + 1)})
