"""Where a run ends, against where its curve does."""

from __future__ import annotations

import math
from collections.abc import Iterator

from lrshim.errors import LrshimError
from lrshim.reading.saved_rates import Reading
from lrshim.schedule import compare
from lrshim.schedule.outline import outline
from lrshim.schedule.state import State
from lrshim.schedule.values import EXACT
from lrshim.scheduler.launcher import Finding

_REPLAN = "Re-plan the rest with `lrshim replan CHECKPOINT --end N -o OUT`."
_REWARM = "To go on, run `lrshim replan CHECKPOINT --end N --rewarm N -o OUT`, and launch with the printed settings."
_LENGTHS = "Check that the schedule's lengths count this run's updates. " + _REPLAN


def findings(state: State, read: Reading) -> Iterator[Finding]:
    past = [] if state.end is None else list(_past_the_end(state, read))
    yield from past or _spent(state)
    if state.until and state.until > state.step:
        yield from _short_of_the_end(state, state.until)


def _spent(state: State) -> Iterator[Finding]:
    at_its_end = state.end is not None and state.position + state.clock.size > state.end
    if state.until is not None and state.until <= state.step:
        yield Finding("schedule-spent", f"The run is at update {state.step}, and has no more to make.", _REWARM)
    elif at_its_end and max(state.next_rates) <= EXACT * state.peak:
        yield Finding("schedule-spent", f"At update {state.step} the curve has ended, and the rate is 0.", _REWARM)


def _short_of_the_end(state: State, until: int) -> Iterator[Finding]:
    curve, last = state.main.rate, state.tick_at(until - 1)
    rate, later = curve.at(last), curve.at(last + state.clock.size)
    first_top = outline(curve, 0, state.clock.size, last).rise_end
    if later > rate and state.tick_at(until) < first_top:
        cause = (
            f"The run ends at update {until}, inside its warm-up of {math.ceil(state.update_at(first_top))}: the rate "
            f"gets to {rate:.6g} and never to its peak of {curve.at(first_top):.6g}."
        )
        yield Finding("ends-in-warmup", cause, _LENGTHS)
    elif (
        state.end is not None and until <= 0.6 * (end := state.update_at(state.end)) and 3 * curve.at(state.end) < rate
    ):
        cause = (
            f"The run ends at update {until}, {until / end:.0%} of the way to its curve's end at {math.ceil(end)}. "
            f"The rate falls only to {rate:.6g}, and not to {curve.at(state.end):.6g}."
        )
        yield Finding("stops-short", cause, _LENGTHS)


def _past_the_end(state: State, read: Reading) -> Iterator[Finding]:
    assert state.end is not None
    end, until, size = state.update_at(state.end), state.until, state.clock.size
    resting = not any(group.rate.moves_after(state.end + size) for group in state.groups)
    at_zero = not any(group.rate.at(state.end + size) for group in state.groups)
    several = state.clock.unit == "step" and size > 1
    early = end <= (0.9 if at_zero else 0.6) * until if until else several and state.step >= end
    if early and resting and any(group.rate.at(state.end + size) < group.rate.peak for group in state.groups):
        of_run = f", at {end / until:.0%} of the run's {until}" if until else ""
        why = (
            f" The scheduler ticks {size} times an update, so its lengths needed multiplying by {size}."
            if several
            else ""
        )
        cause = (
            f"The curve ends at update {math.ceil(end)}{of_run}, and the rate stays at "
            f"{state.lr(max(state.step, math.ceil(end) + 1)):g}.{why}"
        )
        yield Finding("ends-early", cause, _REPLAN)
    stop = max(until or 0, state.step + (until is None or until < state.step))
    climb = compare.climb(state)
    if stop > end + 1 and not resting and climb is not None and (climb < stop or state.step > end):
        yield Finding(
            "climbs",
            f"The curve ends at update {math.ceil(end)} and climbs again, as at update {climb}.",
            _REPLAN,
        )
    if read.setup and (target := read.setup.scheduler.target) and not read.by_epochs and stop > state.step:
        try:
            lowest = min(target.stock_state(read.setup).at(stop - 1).next_rates)
        except LrshimError:
            return
        if lowest < 0:
            cause = f"The stock scheduler goes negative past its end, to {lowest:g} at update {stop - 1}."
            yield Finding(
                "negative",
                cause,
                f"Import it from lrshim.{state.framework}, which holds the last level. {_REPLAN}",
            )
