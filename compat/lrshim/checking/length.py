"""Compares the step at which a run ends with the step at which its curve ends."""

from __future__ import annotations

import math
from collections.abc import Iterator

from lrshim.errors import LrshimError, Problem
from lrshim.reading.saved_lrs import Reading
from lrshim.schedule import compare
from lrshim.schedule.outline import outline
from lrshim.schedule.state import State
from lrshim.schedule.values import EXACT
from lrshim.scheduler import Setup

_REPLAN = "Re-plan the rest with `lrshim replan CHECKPOINT --end N -o OUT`."
_REWARM = "To go on, run `lrshim replan CHECKPOINT --end N --rewarm M -o OUT`, and launch with the printed settings."
_LENGTHS = "Check that the schedule's lengths count this run's optimizer steps. " + _REPLAN


def findings(state: State, read: Reading) -> Iterator[Problem]:
    past = [] if state.end is None else list(_past_the_end(state, read))
    yield from past or _spent(state)
    if state.until and state.until > state.step:
        yield from _short_of_the_end(state, state.until)


def _spent(state: State) -> Iterator[Problem]:
    at_its_end = state.end is not None and state.position + state.clock.size > state.end
    if state.until is not None and state.until <= state.step:
        yield Problem("schedule-spent", f"The run is at step {state.step}, and has no more to make.", _REWARM)
    elif at_its_end and max(state.next_rates) <= EXACT * state.peak:
        yield Problem(
            "schedule-spent", f"At step {state.step} the curve has ended, and the learning rate is 0.", _REWARM
        )


def _short_of_the_end(state: State, until: int) -> Iterator[Problem]:
    curve, last = state.main.rate, state.position_at(until - 1)
    rate, later = curve.at(last), curve.at(last + state.clock.size)
    first_top = outline(curve, 0, state.clock.size, last).rise_end
    if later > rate and state.position_at(until) < first_top:
        cause = (
            f"The run ends at step {until}, inside its warm-up of {math.ceil(state.step_at(first_top))}: the learning "
            f"rate gets to {rate:.6g} and never to its peak of {curve.at(first_top):.6g}."
        )
        yield Problem("ends-in-warmup", cause, _LENGTHS)
    elif state.end is not None and until <= 0.6 * (end := state.step_at(state.end)) and 3 * curve.at(state.end) < rate:
        cause = (
            f"The run ends at step {until}, {until / end:.0%} of the way to its curve's end at {math.ceil(end)}. "
            f"The learning rate falls only to {rate:.6g}, and not to {curve.at(state.end):.6g}."
        )
        yield Problem("stops-short", cause, _LENGTHS)


def _past_the_end(state: State, read: Reading) -> Iterator[Problem]:
    assert state.end is not None
    end, until = state.step_at(state.end), state.until
    # The step at which the run stops. If that is unknown or is past already, the next step is examined.
    stop = state.step + 1 if until is None or until < state.step else until
    if not any(group.rate.moves_after(state.end + state.clock.size) for group in state.groups):
        yield from _ends_early(state, state.end)
    elif stop > end + 1 and (climb := compare.climb(state)) is not None and (climb < stop or state.step > end):
        cause = f"The curve ends at step {math.ceil(end)} and climbs again, as at step {climb}."
        yield Problem("climbs", cause, _REPLAN)
    if read.setup and not read.by_epochs and stop > state.step:
        yield from _goes_negative(read.setup, stop - 1)


def _ends_early(state: State, counter_at_the_end: float) -> Iterator[Problem]:
    """For a curve that stays level after its end."""
    end, until, size = state.step_at(counter_at_the_end), state.until, state.clock.size
    final = [group.rate.at(counter_at_the_end + size) for group in state.groups]
    is_stepped_often = state.clock.unit == "step" and size > 1
    is_early = end <= (0.6 if any(final) else 0.9) * until if until else is_stepped_often and state.step >= end
    if not (is_early and any(lr < group.rate.peak for lr, group in zip(final, state.groups, strict=True))):
        return
    of_run = f", at {end / until:.0%} of the run's {until}" if until else ""
    level = state.lr(max(state.step, math.ceil(end) + 1))
    cause = f"The curve ends at step {math.ceil(end)}{of_run}, and the learning rate stays at {level:g}."
    if is_stepped_often:
        cause += (
            f" The scheduler is stepped {size} times per optimizer step, so its lengths needed multiplying by {size}."
        )
    yield Problem("ends-early", cause, _REPLAN)


def _goes_negative(setup: Setup, last_step: int) -> Iterator[Problem]:
    if not setup.scheduler.target:
        return
    try:
        lowest = min(setup.scheduler.target.stock_state(setup).at(last_step).next_rates)
    except LrshimError:
        return
    if lowest < 0:
        cause = f"The stock scheduler goes negative past its end, to {lowest:g} at step {last_step}."
        fix = f"Import it from lrshim.{setup.scheduler.framework}, which holds the last level. {_REPLAN}"
        yield Problem("negative", cause, fix)
