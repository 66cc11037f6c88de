"""Tells how a loop steps its scheduler: for each optimizer step, process or epoch, or by samples."""

from __future__ import annotations

from typing import NamedTuple

from lrshim.errors import ContradictionError, missing
from lrshim.run.facts import ABSENT, Fact
from lrshim.run.overrides import Overrides
from lrshim.run.progress import likely_skips
from lrshim.run.saved_run import SavedRun
from lrshim.scheduler import lookup


class Epochs(NamedTuple):
    """A scheduler that is stepped once an epoch."""

    steps_per_epoch: int
    #: The optimizer steps done.
    step: int


def scheduler_steps_per_step(saved: SavedRun) -> Fact[int]:
    """Return the scheduler's count divided by the optimizer's, if that is a whole number."""
    steps, state = saved.progress.optimizer_steps, saved.scheduler.state
    makers = lookup.matching(state or {})
    if not (steps and state and makers and makers[0].formula.stepped_per_process):
        return ABSENT
    counter = makers[0].saved.parse(state).counter
    if counter < steps or counter % steps:
        return ABSENT
    return Fact(int(counter // steps), f"{counter} scheduler steps for the optimizer's {steps} steps", is_assumed=True)


def _saved_steps(saved: SavedRun) -> tuple[int, str] | None:
    progress = saved.progress
    for name in ("optimizer_steps", "iteration"):
        if count := getattr(progress, name):
            return count, progress.origins.get(name, "the checkpoint")
    return None


def _is_settled(saved: SavedRun) -> bool:
    """True if the unit is known.

    A conversion sets the counter in optimizer steps, whatever the optimizer has counted.
    """
    return saved.has_stock_loop or saved.scheduler.state is None or saved.scheduler.metadata.exported


def is_stepped_by_one(saved: SavedRun, counter: float, step: int | None) -> bool:
    """True if a scheduler that is made to count samples has counted optimizer steps."""
    if saved.scheduler.metadata.by_updates:
        return True
    if _is_settled(saved) or not counter or saved.progress.samples == counter:
        return False
    updates = step or (_saved_steps(saved) or (0, ""))[0]
    if abs(updates - counter) <= min(likely_skips(updates), updates // 4):
        return True
    if counter < updates and step is None:
        cause = (
            f"The scheduler has counted {counter:g}, too few for samples beside the optimizer's {updates} optimizer "
            "steps"
        )
        raise missing(
            "step", cause, "the optimizer steps that this schedule has had. As a target it needs lrshim.resume"
        )
    return False


def assumptions(saved: SavedRun, epochs: Epochs | None, overrides: Overrides) -> list[str]:
    """Return a note on what is assumed of a scheduler that loops step either way, if no optimizer steps are saved."""
    if overrides.step or overrides.steps_per_epoch == 1 or _saved_steps(saved) or _is_settled(saved):
        return []
    if epochs:
        return ["No count of steps is saved, so it is taken to be saved just after its step. If not, give --step."]
    return [
        "No count of optimizer steps is saved, so each scheduler step counts as one. For epochs give --steps-per-epoch "
        "and --step."
    ]


def by_epochs(saved: SavedRun, count: float, steps_per_epoch: int | None, step: int | None) -> Epochs | None:
    """Return None unless the scheduler is stepped once an epoch. `count` is how often the loop has stepped it."""
    if _is_settled(saved) or steps_per_epoch == 1:
        return None
    updates, origin = (step, "--step") if step and steps_per_epoch else _saved_steps(saved) or (None, "")
    epoch = saved.progress.epoch
    # A saved epoch is the number finished, or the index of the last of them.
    counts_epochs = epoch is not None and abs(count - epoch) <= 1
    if updates is None and not (counts_epochs and count):
        return None
    if updates is not None and updates < max(2, 2 * count):
        return None
    evidence = f"{updates} steps, by {origin}" if updates else f"epoch {epoch}"
    cause = f"The scheduler has been stepped {count:g} times, and the run is at {evidence}"
    if steps_per_epoch is None:
        raise missing(
            "steps_per_epoch",
            cause,
            "the optimizer steps between two steps of the scheduler, which is 1 if it was restarted",
        )
    start = int(count) * steps_per_epoch
    # It may have been saved just before the epoch's own step, and the optimizer does not count skipped optimizer steps.
    if updates is None or -likely_skips(start) <= updates - start <= steps_per_epoch:
        return Epochs(steps_per_epoch, max(start, updates or 0))
    raise ContradictionError(
        f"{cause}, which fits neither once per optimizer step nor once in {steps_per_epoch} optimizer steps.",
        "Correct --steps-per-epoch; give it as 1 for a scheduler that is stepped once per optimizer step and was "
        "restarted. If that count is not of its own optimizer's optimizer steps, give those as --step.",
    )
