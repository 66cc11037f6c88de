"""The base class of the adapters that are subclasses of torch's LRScheduler."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

try:
    from torch.optim.lr_scheduler import LRScheduler
except ImportError as error:
    raise ImportError(f"This adapter is a torch scheduler, so it needs torch ({error}). Install torch.") from error

from lrshim._adapter import wrappers
from lrshim._adapter.base import TRANSIENT, Adapter
from lrshim._adapter.groups import clone_if_tensor, match_group_count, set_lrs
from lrshim.errors import warn
from lrshim.run import metadata
from lrshim.schedule.values import plain
from lrshim.scheduler import Parsed

if TYPE_CHECKING:
    from lrshim.schedule.carried import Carried
    from lrshim.schedule.state import State

#: The adapter's own attributes, which the stock scheduler's state dict does not have.
_UNSAVED = frozenset(
    ("optimizer", "_scheduler", "_carried", "_followed", "_in_sequence", "_knows_its_ticks", "_advancing")
) | {*TRANSIENT, metadata.KEY}


class TorchAdapter(Adapter, LRScheduler):
    """An adapter that is an LRScheduler, and that also works inside torch's and other libraries' wrappers."""

    _hooks = ("get_lr", "step")
    #: True if the adapter is a stage of a SequentialLR. That class loads every stage, and only the current stage may
    #: write the learning rate.
    _in_sequence = False
    #: False from the start of carrying a curve until a call of `step` has shown whether a wrapper is stepping it.
    _knows_its_ticks = True

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "last_epoch" and self._is_being_put_in_sequence(value):
            self.__dict__["_in_sequence"] = True
            if self._carried:
                # SequentialLR starts a stage at 0, so 0 has to stand for the carried curve's current position.
                self.__dict__["_carried"] = replace(self._carried, origin=self._carried.origin - self._counter())
                self._set_counter(0)
                value = -1
        super().__setattr__(name, value)

    def _is_being_put_in_sequence(self, last_epoch: Any) -> bool:
        """Return True if this assignment to `last_epoch` is SequentialLR's constructor undoing the first step."""
        if self._carried and last_epoch == self.last_epoch - 1:
            return bool(wrappers.find_callers(self, "recursive_undo") or wrappers.find_callers(self, "__init__"))
        return bool(last_epoch == -1 and self.__dict__.get("_step_count") == 1)

    def _own_lrs(self) -> list[Any]:
        """Return each group's learning rate at the current position, by the adapter's own settings."""
        raise NotImplementedError

    def get_lr(self) -> list[Any]:
        """Return each group's learning rate at the current position."""
        return self._carried_lrs(self._counter()) if self._carried else self._own_lrs()

    def step(self, epoch: int | None = None) -> None:
        attributes = self.__dict__
        if not self._knows_its_ticks:
            self._detect_wrapper_steps()
        if epoch is not None or attributes["_step_count"] <= 1:
            # Use torch's own `step`, for its warnings about the order of calls.
            LRScheduler.step(self, epoch)
            if self._carried:
                self._write_lrs()
            return
        attributes["_step_count"] += 1
        attributes["last_epoch"] += 1
        self._write_lrs()

    def _update_lr(self, epoch: int | None = None) -> None:
        """Write the learning rates. SequentialLR calls this method to start a later stage."""
        super()._update_lr(epoch)
        if self._carried:
            self._write_lrs()

    def _detect_wrapper_steps(self) -> None:
        """Adjust the carried curve to the number of times that a wrapper steps this scheduler per optimizer step.

        That number changes if the wrapper was added after `lrshim.resume`, or runs on more processes than before.
        """
        from lrshim.reading.live import unwrapped
        from lrshim.schedule.clock import Clock

        if self._step_count:  # not SequentialLR's own first step
            self.__dict__["_knows_its_ticks"] = True
        carried, counter = self._carried, max(0, self._counter())
        wrapper_steps = next(filter(None, (unwrapped(outer)[1] for outer in wrappers.find_callers(self, "step"))), None)
        if not (carried and wrapper_steps) or wrapper_steps == carried.clock.size:
            return
        if carried.state.processes and carried.clock.size % wrapper_steps == 0:
            warn(
                f"{type(self).__name__} carries its curve at {carried.clock.size} scheduler steps per optimizer step, "
                f"and its wrapper takes {wrapper_steps} a step. If each of the wrapper's steps is one optimizer step, "
                "call lrshim.resume(scheduler, scheduler)."
            )
            return
        state = replace(carried.at(counter), processes=None)
        self.__dict__["_carried"] = replace(carried, state=state, clock=Clock("step", wrapper_steps), origin=counter)

    def _carry(self, state: State, counter: float | None = None, steps_are_given: bool = False) -> None:
        """Start following `state`'s curve. A stage of a SequentialLR keeps its counter, which the SequentialLR sets."""
        super()._carry(state, max(0, self._counter()) if self._in_sequence else counter, steps_are_given)

    def _install(self, carried: Carried, counter: float) -> None:
        self.__dict__["_knows_its_ticks"] = False
        if self._in_sequence and self._counter() < 0:
            self.__dict__["_carried"] = carried  # this stage has not begun, so it must not write the groups
        else:
            super()._install(carried, counter)

    def _write_lrs(self) -> None:
        """Write the learning rates at the current position into the groups and into `_last_lr`."""
        attributes, groups = self.__dict__, self.optimizer.param_groups
        if self._carried:
            lrs = self._apply_carried_curve(self._counter())
            if "total_steps" in attributes:
                attributes["_step_count"] = 2  # Accelerate stops stepping once this is past total_steps
        else:
            attributes["_get_lr_called_within_step"] = True
            try:
                lrs = self.get_lr()
            finally:
                attributes["_get_lr_called_within_step"] = False
            if len(lrs) != len(groups):
                raise ValueError(
                    f"The optimizer has {len(groups)} groups, and its scheduler {len(lrs)} learning rates."
                )
        held = set_lrs(groups, lrs)
        attributes["_last_lr"] = held if held is lrs else [clone_if_tensor(lr) for lr in held]

    def _counter(self) -> float:
        return self.last_epoch

    def _set_counter(self, counter: Any) -> None:
        self.__dict__.update(last_epoch=counter, _step_count=int(counter) + 1)

    def _move_to(self, counter: float) -> None:
        self._set_counter(counter)
        if self._carried or not self._in_sequence:
            self._write_lrs()

    def _group_options(self) -> list[dict[str, Any]]:
        return [{"initial_lr": base} for base in plain(self.base_lrs)]

    def _native_state(self) -> dict[str, Any]:
        kept = {key: value for key, value in self.__dict__.items() if key not in _UNSAVED}
        return {key: list(value) if isinstance(value, list) else value for key, value in kept.items()}

    def _load_own_format(self, state: Mapping[str, Any]) -> None:
        owners = [outer for outer in wrappers.find_callers(self, "load_state_dict") if isinstance(outer, LRScheduler)]
        if not (owners or self._in_sequence):
            super()._load_own_format(state)
            return
        # The learning rate depends on all the members, and the scheduler that owns them has already loaded it.
        before, carried, self._carried = self._carried, metadata.carried_in(state), None
        self._load_attributes(state, self._scheduler.saved.parse({**metadata.plain_state(state), "last_epoch": 0}))
        self.__dict__.pop("_cache", None)
        if carried:
            self.__dict__.update(_carried=self._fit_to_groups(carried), _knows_its_ticks=False)
        elif before:
            self._warn_of_dropping(before)
        if carried and carried.origin == self._counter():
            self._write_lrs()  # lrshim.resume was called after the owner's last step
        elif owners and len(lrs := vars(owners[-1]).get("_last_lr", ())) == len(self._param_groups()):
            set_lrs(self._param_groups(), list(map(clone_if_tensor, lrs)))

    def _load_attributes(self, state: Mapping[str, Any], saved: Parsed) -> None:
        bases = match_group_count([clone_if_tensor(base) for base in state["base_lrs"]], len(self._param_groups()))
        nested = ("lr_lambdas", "after_scheduler_type", "after_scheduler_dict")
        self.__dict__.update(
            {key: value for key, value in state.items() if key not in _UNSAVED and key not in nested}, base_lrs=bases
        )
