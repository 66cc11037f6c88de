"""A source's clock, and the update that its counter stands at."""

from __future__ import annotations

import math
from typing import Any

from lrshim.errors import ContradictionError, MissingFactError, missing, require
from lrshim.reading.ledger import GIVEN, Ledger, contradiction
from lrshim.run.facts import Fact
from lrshim.run.progress import Progress, likely_skips
from lrshim.schedule.clock import NO_LEAD, Clock, Lead, epoch_clock
from lrshim.schedule.state import State
from lrshim.schedule.values import is_number, is_whole
from lrshim.scheduler import Scheduler


def count(run: Ledger, name: str) -> Any:
    """A positive whole number from the ledger, or None."""
    value = run.get(name)
    valid = value is None or (is_number(value) and is_whole(value) and value > 0)
    require(valid, f"{name} in {run.origins().get(name)} is {value!r:.40}; it must be a positive whole number")
    return value and int(value)


def source_clock(scheduler: Scheduler, run: Ledger) -> Clock:
    if scheduler.formula.unit == "epoch":
        return epoch_clock(count(run, "steps_per_epoch"))
    if scheduler.formula.unit == "step":
        if scheduler.formula.stepped_per_process and "processes" in run.unresolved():
            raise run.unresolved()["processes"]
        return Clock(
            "step",
            (count(run, "processes") or count(run, "ticks_per_update") or 1)
            if scheduler.formula.stepped_per_process
            else 1,
        )
    clock, ramp = Clock("sample", count(run, "batch_size")), run.get("batch_ramp")
    if "batch_ramp" in run.unresolved():
        why = run.unresolved()["batch_ramp"]
        raise why if why.fact else missing("batch_ramp", str(why), '"START INCREMENT SAMPLES"')
    if ramp is None or isinstance(ramp, Clock):
        return ramp or clock
    return scheduler.launcher.ramped(ramp, clock)


def behind_the_data(clock: Clock, counter: float, progress: Progress) -> Clock:
    """A ramp follows the samples consumed, which skipped updates put ahead of the scheduler's count."""
    return clock.delayed(-max(0, (progress.samples or 0) - counter))


def lead_of(state: State, progress: Progress) -> Lead:
    """A skipped update uses up data and one of the run's iterations, and does not move the scheduler."""
    updates = (progress.iteration or 0) - state.step
    if state.clock.unit == "sample" and progress.samples is not None:
        samples = round(progress.samples - state.position)
        return Lead(updates, samples) if min(updates, samples) > 0 else NO_LEAD
    if updates <= 0 or state.clock.unit == "epoch" or not progress.skips_explain(state.step):
        return NO_LEAD
    return Lead(updates, state.batch_size and updates * state.batch_size)


def step_at(clock: Clock, counter: float, progress: Progress, run: Ledger) -> tuple[int, list[str]]:
    """The next update's index, and any notes on it."""
    given = run.get("step")
    if clock.per_update is None:
        return given or progress.iteration or 0, []
    updates = clock.updates_between(0, counter)
    if clock.unit == "sample":
        return _step_in_samples(clock, counter, updates, progress, given)
    if clock.unit == "step" and clock.size > 1 and is_whole(counter) and not is_whole(updates):
        raise ContradictionError(
            f"The scheduler has taken {counter} ticks, which is no multiple of {clock.size} an update. "
            "Check --processes."
        )
    step = max(0, math.floor(updates) + progress.offset)
    if given is not None and given != step:
        raise contradiction("step", Fact(given, GIVEN), Fact(step, "the scheduler"))
    return step, []


def _step_in_samples(
    clock: Clock, counter: float, updates: float, progress: Progress, given: int | None
) -> tuple[int, list[str]]:
    iteration = progress.iteration
    if iteration is None:
        if given is not None or is_whole(updates):
            return int(updates) if given is None else given, []
        note = (
            f"{counter} samples are no whole number of batches, so updates are numbered as if the batch had never "
            "changed. The rates do not depend on that; give --step to number them as the run did."
        )
        return math.floor(updates), [note]
    if progress.samples is not None:
        skipped = max(0, round((progress.samples - counter) / clock.legs(counter)[0].size))
        step = max(0, iteration - skipped)
    else:
        step = int(updates) if is_whole(updates) and 0 <= iteration - updates <= likely_skips(iteration) else iteration
    if given not in (None, step, iteration):
        raise contradiction("step", Fact(given, GIVEN), Fact(iteration, "the checkpoint"))
    return step, []


def starting_counter(scheduler: Scheduler, clock: Clock, run: Ledger, settings: Ledger) -> float:
    """The counter of a run that saved no state."""
    if run.knows("step"):
        return clock.advance(0, run.get("step"))
    name, lead = scheduler.formula.start_setting
    start = settings.get(name)
    if is_number(start) and start + lead >= 0:
        return start + lead  # type: ignore[no-any-return]
    raise no_step()


def no_step() -> MissingFactError:
    return missing("step", "No scheduler state says where the run stands", "the number of updates done")
