"""Makes transformers' Trainer follow any source's learning-rate curve, and draw that source's samples."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerCallback

import lrshim
from lrshim._adapter.lambda_lr import LambdaSchedule
from lrshim._adapter.trainer_samples import use_samples
from lrshim.errors import LrshimError, warn
from lrshim.export.target_counter import carry
from lrshim.frameworks.transformers import records
from lrshim.frameworks.transformers.schedulers import CONSTANT
from lrshim.reading.live import unwrapped
from lrshim.run import metadata
from lrshim.schedule.carried import Carried

__all__ = ["CarryCallback", "use_samples"]


class CarryCallback(TrainerCallback):  # type: ignore[misc]
    """Puts Trainer's scheduler on the source's curve when training begins.

    The curve is saved in every checkpoint, with or without an optimizer file. When Trainer resumes from one,
    the run goes on from there and the source may be left out. `facts` are those of `lrshim.read`; with no
    source, they apply to the checkpoint's curve.
    """

    def __init__(self, source: Any = None, **facts: Any) -> None:
        self._source, self._facts = source, facts

    def on_train_begin(self, args: Any, state: Any, control: Any, lr_scheduler: Any = None, **kwargs: Any) -> None:
        scheduler = _make_adapter(unwrapped(lr_scheduler)[0])
        # Trainer loads the scheduler's state only if it finds an optimizer file, but always loads trainer_state.json.
        loaded = scheduler._carried or metadata.carried_in(vars(scheduler))
        record = records.carried(state.stateful_callbacks)
        carried = loaded or metadata.carried_in(record)
        counter = scheduler.last_epoch if loaded else state.global_step - record.get("lead", 0)
        if record.get("followed_to", state.global_step) < state.global_step:
            warn(
                f"From step {record['followed_to']} to {state.global_step}, Trainer ran without CarryCallback and "
                "followed its own arguments. The learning rate now goes back to the carried curve."
            )
        reached = carried.at(counter) if carried else None
        given = self._read_source(reached)
        if not (carried and _has_same_curves(given, carried)):
            _check_position(given, reached, state.global_step)
            carried = carry(given, CONSTANT, scheduler.optimizer.param_groups)
            counter = carried.origin
        vars(scheduler).pop(metadata.KEY, None)
        scheduler._install(carried, counter)
        self._carrier, self._text = scheduler, carried.to_json()
        self.on_step_end(args, state, control)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Record the carried curve in Trainer's state, with the step up to which it has been followed.

        The step is needed because Trainer saves the record again even in a run without this callback.
        """
        state.stateful_callbacks.update(records.of_carrying(self._text, state.global_step, self._carrier.last_epoch))

    def _read_source(self, reached: lrshim.State | None) -> lrshim.State:
        """Return the State to follow: the source's or, with no source, `reached`, which the checkpoint carries."""
        described = self._facts.keys() & {"scheduler", "config"}
        if self._source is None and not (described or reached):
            raise LrshimError("CarryCallback has no source, and the checkpoint carries no curve.", "Pass a source.")
        source = reached if self._source is None and not described else self._source
        return replace(lrshim.read(source, **self._facts), processes=1)


def _check_position(given: lrshim.State, reached: lrshim.State | None, global_step: int) -> None:
    """Raise if the source is at another step than the checkpoint's carried curve. Warn if only Trainer differs."""
    if reached and reached.step != given.step:
        raise LrshimError(
            f"The checkpoint carries a curve at step {reached.step}, and CarryCallback's source is another, at step "
            f"{given.step}.",
            "Leave the source out to go on, or make the new source from this checkpoint.",
        )
    if not reached and global_step not in (0, given.step):
        warn(f"Trainer resumes at step {global_step}, and the schedule at its source's step {given.step}.")


def _has_same_curves(given: lrshim.State, carried: Carried) -> bool:
    wanted, held = ({group.rate for group in state.groups} for state in (given, carried.state))
    return wanted == held and given.clock == carried.state.clock


def _make_adapter(scheduler: Any) -> LambdaSchedule:
    """Turn Trainer's LambdaLR into a LambdaSchedule in place, since Trainer holds the object in several places."""
    if type(scheduler) is LambdaLR:
        scheduler.__class__ = LambdaSchedule
        vars(scheduler)["_scheduler"] = CONSTANT
    if not isinstance(scheduler, LambdaSchedule):
        raise LrshimError(
            f"Trainer's scheduler is a {type(scheduler).__name__}, which cannot carry a curve.",
            "Leave lr_scheduler_type at its default, and remove any `scheduler` from the DeepSpeed config.",
        )
    return scheduler
