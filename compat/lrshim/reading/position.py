"""Works out a source's clock, and the optimizer step at which its scheduler's counter stands."""

from __future__ import annotations

import math

from lrshim.errors import ContradictionError, missing
from lrshim.reading.ledger import GIVEN, Ledger, contradiction
from lrshim.reading.run_facts import RunFacts, count
from lrshim.run.facts import Fact
from lrshim.run.progress import Progress, likely_skips
from lrshim.schedule.clock import NONE_SKIPPED, Clock, Skipped, epoch_clock
from lrshim.schedule.state import State
from lrshim.schedule.values import is_number, is_whole
from lrshim.scheduler import Scheduler


def source_clock(scheduler: Scheduler, run: RunFacts) -> Clock:
    """Return by how much the scheduler's counter moves in each optimizer step."""
    formula = scheduler.formula
    if formula.unit == "epoch":
        return epoch_clock(count("steps_per_epoch", run.steps_per_epoch))
    if formula.unit == "step":
        if not formula.stepped_per_process:
            return Clock("step", 1)
        if run.processes.question:
            raise run.processes.question
        return Clock(
            "step", count("processes", run.processes) or count("accumulated_steps", run.accumulated_steps) or 1
        )
    steady, ramp = Clock("sample", count("batch_size", run.batch_size)), run.batch_ramp.value
    if why := run.batch_ramp.question:
        if why.fact:
            raise why
        raise missing("batch_ramp", str(why), '"START INCREMENT SAMPLES"') from why
    if ramp is None or isinstance(ramp, Clock):
        return ramp or steady
    return scheduler.launcher.ramped(ramp, steady)


def behind_the_data(clock: Clock, counter: float, progress: Progress) -> Clock:
    """Return the clock with its batch ramp shifted: the ramp follows the samples consumed, skipped steps included."""
    return clock.delayed(-max(0, (progress.samples or 0) - counter))


def skipped_steps(state: State, progress: Progress) -> Skipped:
    """Return the optimizer steps that were skipped. Each uses up data and an iteration, and moves no scheduler."""
    updates = (progress.iteration or 0) - state.step
    if state.clock.unit == "sample" and progress.samples is not None:
        samples = round(progress.samples - state.position)
        return Skipped(updates, samples) if min(updates, samples) > 0 else NONE_SKIPPED
    if updates <= 0 or state.clock.unit == "epoch" or not progress.skips_explain(state.step):
        return NONE_SKIPPED
    return Skipped(updates, state.batch_size and updates * state.batch_size)


def step_at(clock: Clock, counter: float, progress: Progress, given: int | None) -> tuple[int, list[str]]:
    """Return the index of the next optimizer step, and any notes on it. `given` is the user's --step."""
    if clock.per_update is None:
        return given or progress.iteration or 0, []
    updates = clock.steps_between(0, counter)
    if clock.unit == "sample":
        return _step_in_samples(clock, counter, updates, progress, given)
    if clock.unit == "step" and clock.size > 1 and is_whole(counter) and not is_whole(updates):
        raise ContradictionError(
            f"The scheduler has taken {counter} scheduler steps, which is no multiple of {clock.size} an optimizer "
            "step.",
            "Check --processes.",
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
            f"{counter} samples are no whole number of batches, so optimizer steps are numbered as if the batch had "
            "never changed. The learning rates do not depend on that; give --step to number them as the run did."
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


def starting_counter(scheduler: Scheduler, clock: Clock | None, step: int | None, settings: Ledger) -> float | None:
    """Return the counter of a run that saved no scheduler state, or None if that depends on a clock that is unknown."""
    if step is not None:
        return clock.advance(0, step) if clock else None
    name, lead = scheduler.formula.start_setting
    start = settings[name].value
    if start is not None and is_number(start) and start + lead >= 0:
        return start + lead  # type: ignore[no-any-return]
    raise missing("step", "No scheduler state says where the run stands", "the number of optimizer steps done")
