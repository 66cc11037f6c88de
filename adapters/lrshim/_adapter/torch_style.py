"""The base of the adapters that are torch schedulers."""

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
from lrshim._adapter.groups import copy_of, one_for_each, set_rates
from lrshim.errors import warn
from lrshim.run import metadata
from lrshim.schedule.values import plain
from lrshim.scheduler import Parsed

if TYPE_CHECKING:
    from lrshim.schedule.carried import Carried
    from lrshim.schedule.state import State

_UNSAVED = frozenset(
    ("optimizer", "_scheduler", "_carried", "_followed", "_in_sequence", "_knows_its_ticks", "_advancing")
) | {*TRANSIENT, metadata.KEY}


class TorchAdapter(Adapter, LRScheduler):
    _hooks = ("get_lr", "step")
    #: Whether a SequentialLR owns it. That loads every stage, and only one of them may write the rate.
    _in_sequence = False
    #: Whether a step has shown what steps it, since it took up a carried curve.
    _knows_its_ticks = True

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "last_epoch" and self._is_being_put_in_sequence(value):
            self.__dict__["_in_sequence"] = True
            if self._carried:
                # A stage is started at 0, which has to be where the carried curve stands.
                self.__dict__["_carried"] = replace(self._carried, origin=self._carried.origin - self._counter())
                self._set_counter(0)
                value = -1
        super().__setattr__(name, value)

    def _is_being_put_in_sequence(self, last_epoch: Any) -> bool:
        if self._carried and last_epoch == self.last_epoch - 1:
            return bool(wrappers.calling(self, "recursive_undo") or wrappers.calling(self, "__init__"))
        return bool(last_epoch == -1 and self.__dict__.get("_step_count") == 1)

    def _own_rates(self) -> list[Any]:
        raise NotImplementedError

    def get_lr(self) -> list[Any]:
        """The rates at the current position."""
        return self._carried_rates(self._counter()) if self._carried else self._own_rates()

    def step(self, epoch: int | None = None) -> None:
        attributes = self.__dict__
        if not self._knows_its_ticks:
            self._count_ticks()
        if epoch is not None or attributes["_step_count"] <= 1:
            # torch's own path, for its warnings about the order of calls.
            LRScheduler.step(self, epoch)
            if self._carried:
                self._write()
            return
        attributes["_step_count"] += 1
        attributes["last_epoch"] += 1
        self._write()

    def _update_lr(self, epoch: int | None = None) -> None:
        """How SequentialLR starts a later stage."""
        super()._update_lr(epoch)
        if self._carried:
            self._write()

    def _count_ticks(self) -> None:
        """A wrapper that came after `lrshim.resume`, or one on more processes than before, steps it more often."""
        from lrshim.reading.live import unwrapped
        from lrshim.schedule.clock import Clock

        if self._step_count:  # not SequentialLR's own first step
            self.__dict__["_knows_its_ticks"] = True
        carried, counter = self._carried, max(0, self._counter())
        ticks = next(filter(None, (unwrapped(outer)[1] for outer in wrappers.calling(self, "step"))), None)
        if not (carried and ticks) or ticks == carried.clock.size:
            return
        if carried.state.processes and carried.clock.size % ticks == 0:
            warn(
                f"{type(self).__name__} carries its curve at {carried.clock.size} ticks an update, and its wrapper "
                f"takes {ticks} a step. If that is an update, call lrshim.resume(scheduler, scheduler)."
            )
            return
        state = replace(carried.at(counter), processes=None)
        self.__dict__["_carried"] = replace(carried, state=state, clock=Clock("step", ticks), origin=counter)

    def _carry(self, state: State, counter: float | None = None, ticks_are_told: bool = False) -> None:
        """A SequentialLR counts for its stages, so theirs stays where it is."""
        super()._carry(state, max(0, self._counter()) if self._in_sequence else counter, ticks_are_told)

    def _install(self, carried: Carried, counter: float) -> None:
        self.__dict__["_knows_its_ticks"] = False
        if self._in_sequence and self._counter() < 0:
            self.__dict__["_carried"] = carried  # its stage has not begun
        else:
            super()._install(carried, counter)

    def _write(self) -> None:
        attributes, groups = self.__dict__, self.optimizer.param_groups
        if self._carried:
            rates = self._follow(self._counter())
            if "total_steps" in attributes:
                attributes["_step_count"] = 2  # Accelerate stops stepping once this is past total_steps
        else:
            attributes["_get_lr_called_within_step"] = True
            try:
                rates = self.get_lr()
            finally:
                attributes["_get_lr_called_within_step"] = False
            if len(rates) != len(groups):
                raise ValueError(f"The optimizer has {len(groups)} groups, and its scheduler {len(rates)} rates.")
        held = set_rates(groups, rates)
        attributes["_last_lr"] = held if held is rates else [copy_of(rate) for rate in held]

    def _counter(self) -> float:
        return self.last_epoch

    def _set_counter(self, counter: Any) -> None:
        self.__dict__.update(last_epoch=counter, _step_count=int(counter) + 1)

    def _move_to(self, counter: float) -> None:
        self._set_counter(counter)
        if self._carried or not self._in_sequence:
            self._write()

    def _group_options(self) -> list[dict[str, Any]]:
        return [{"initial_lr": base} for base in plain(self.base_lrs)]

    def _native_state(self) -> dict[str, Any]:
        kept = {key: value for key, value in self.__dict__.items() if key not in _UNSAVED}
        return {key: list(value) if isinstance(value, list) else value for key, value in kept.items()}

    def _load_own(self, state: Mapping[str, Any]) -> None:
        owners = [outer for outer in wrappers.calling(self, "load_state_dict") if isinstance(outer, LRScheduler)]
        if not (owners or self._in_sequence):
            super()._load_own(state)
            return
        # The rate is the work of all the stages, and their owner has loaded it already.
        before, carried, self._carried = self._carried, metadata.carried_in(state), None
        self._take(state, self._scheduler.saved.parse({**metadata.plain_state(state), "last_epoch": 0}))
        self.__dict__.pop("_cache", None)
        if carried:
            self.__dict__.update(_carried=self._for_these_groups(carried), _knows_its_ticks=False)
        elif before:
            self._warn_of_dropping(before)
        if carried and carried.origin == self._counter():
            self._write()  # resumed since the owner's last step
        elif owners and len(rates := vars(owners[-1]).get("_last_lr", ())) == len(self._param_groups()):
            set_rates(self._param_groups(), list(map(copy_of, rates)))

    def _take(self, state: Mapping[str, Any], saved: Parsed) -> None:
        bases = one_for_each([copy_of(base) for base in state["base_lrs"]], len(self._param_groups()))
        nested = ("lr_lambdas", "after_scheduler_type", "after_scheduler_dict")
        self.__dict__.update({k: v for k, v in state.items() if k not in _UNSAVED and k not in nested}, base_lrs=bases)
