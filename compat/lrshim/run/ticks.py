"""What one tick of a scheduler is. The same class is stepped by update, process, epoch or sample in different loops."""

from __future__ import annotations

from typing import NamedTuple

from lrshim.errors import ContradictionError, missing
from lrshim.run import registry
from lrshim.run.facts import Fact
from lrshim.run.given import Given
from lrshim.run.progress import likely_skips
from lrshim.run.snapshot import Snapshot


class Epochs(NamedTuple):
    """A scheduler that is stepped once an epoch."""

    steps_per_epoch: int
    #: The updates done.
    step: int


def per_update(snapshot: Snapshot) -> Fact | None:
    """The scheduler's count over the optimizer's, where that is whole."""
    steps, state = snapshot.progress.optimizer_steps, snapshot.slot.state
    makers = registry.matching(state or {})
    if not (steps and state and makers and makers[0].formula.stepped_per_process):
        return None
    counter = makers[0].saved.parse(state).counter
    if counter < steps or counter % steps:
        return None
    return Fact(int(counter // steps), f"{counter} ticks for the optimizer's {steps} steps", assumed=True)


def _updates(snapshot: Snapshot) -> tuple[int, str] | None:
    progress = snapshot.progress
    for name in ("optimizer_steps", "iteration"):
        if count := getattr(progress, name):
            return count, progress.origins.get(name, "the checkpoint")
    return None


def _is_settled(snapshot: Snapshot) -> bool:
    """An export set its counter by updates, whatever the optimizer beside it has counted."""
    return snapshot.own_loop or snapshot.slot.state is None or "exported" in snapshot.slot.stamp.get("facts", {})


def is_stepped_by_one(snapshot: Snapshot, counter: float, step: int | None) -> bool:
    """Whether a scheduler that is made to count samples has counted updates."""
    if "by_updates" in snapshot.slot.stamp.get("facts", {}):
        return True
    if _is_settled(snapshot) or not counter or snapshot.progress.samples == counter:
        return False
    updates = step or (_updates(snapshot) or (0, ""))[0]
    if abs(updates - counter) <= min(likely_skips(updates), updates // 4):
        return True
    if counter < updates and step is None:
        cause = f"The scheduler has counted {counter:g}, too few for samples beside the optimizer's {updates} updates"
        raise missing("step", cause, "the updates that this schedule has had. As a target it needs lrshim.resume")
    return False


def assumptions(snapshot: Snapshot, epochs: Epochs | None, given: Given) -> list[str]:
    """For a scheduler that loops step either way: what is taken for granted where no updates were counted."""
    if given.step or given.steps_per_epoch == 1 or _updates(snapshot) or _is_settled(snapshot):
        return []
    if epochs:
        return ["No count of updates is saved, so it is taken to be saved just after its step. If not, give --step."]
    return ["No count of updates is saved, so a tick is taken as one. For epochs give --steps-per-epoch and --step."]


def by_epochs(snapshot: Snapshot, count: float, steps_per_epoch: int | None, step: int | None) -> Epochs | None:
    """`count` is how often the loop has stepped the scheduler. None if that was once an update."""
    if _is_settled(snapshot) or steps_per_epoch == 1:
        return None
    updates, origin = (step, "--step") if step and steps_per_epoch else _updates(snapshot) or (None, "")
    epoch = snapshot.progress.epoch
    # A saved epoch is the number finished, or the index of the last of them.
    counts_epochs = epoch is not None and abs(count - epoch) <= 1
    if updates is None and not (counts_epochs and count):
        return None
    if updates is not None and updates < max(2, 2 * count):
        return None
    evidence = f"{updates} updates, by {origin}" if updates else f"epoch {epoch}"
    cause = f"The scheduler has been stepped {count:g} times, and the run is at {evidence}"
    if steps_per_epoch is None:
        raise missing("steps_per_epoch", cause, "the updates between two of its steps, which is 1 if it was restarted")
    start = int(count) * steps_per_epoch
    # It may have been saved just before the epoch's own step, and the optimizer does not count skipped updates.
    if updates is None or -likely_skips(start) <= updates - start <= steps_per_epoch:
        return Epochs(steps_per_epoch, max(start, updates or 0))
    raise ContradictionError(
        f"{cause}, which fits neither once an update nor once in {steps_per_epoch} updates. Correct "
        "--steps-per-epoch; give it as 1 for a scheduler that is stepped once an update and was restarted. "
        "If that count is not of its own optimizer's updates, give those as --step."
    )
