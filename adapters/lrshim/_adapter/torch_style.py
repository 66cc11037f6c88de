"""The base of the adapters that are torch schedulers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

try:
    from torch.optim.lr_scheduler import LRScheduler
except ImportError as error:
    raise ImportError(f"This adapter is a torch scheduler, so it needs torch ({error}). Install torch.") from error

from lrshim._adapter.base import Adapter
from lrshim._adapter.groups import copy_of, one_for_each, set_rates
from lrshim.run import stamp
from lrshim.run.scheduler import Parsed
from lrshim.schedule.values import plain

_UNSAVED = frozenset(("optimizer", "_scheduler", "_cache", "_carried", "_followed", "_in_sequence", stamp.KEY))


class TorchAdapter(Adapter, LRScheduler):
    _hooks = ("get_lr", "step")
    #: Whether a SequentialLR owns it. That loads every stage, and only one of them may write the rate.
    _in_sequence = False

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "last_epoch" and value == -1 and self.__dict__.get("_step_count") == 1:
            self.__dict__["_in_sequence"] = True
        super().__setattr__(name, value)

    def _own_rates(self) -> list[Any]:
        raise NotImplementedError

    def get_lr(self) -> list[Any]:
        """The rates at the current position."""
        return self._carried_rates(self._counter()) if self._carried else self._own_rates()

    def step(self, epoch: int | None = None) -> None:
        attributes = self.__dict__
        if epoch is not None or attributes["_step_count"] <= 1:
            # torch's own path, for its warnings about the order of calls.
            LRScheduler.step(self, epoch)
            if self._carried:
                self._write()
            return
        attributes["_step_count"] += 1
        attributes["last_epoch"] += 1
        self._write()

    def _write(self) -> None:
        attributes, groups = self.__dict__, self.optimizer.param_groups
        if self._carried:
            rates = self._follow(self._counter())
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
        if self._in_sequence:
            self._take(state, self._scheduler.parse({**stamp.plain_state(state), "last_epoch": 0}))
            self.__dict__.pop("_cache", None)
        else:
            super()._load_own(state)

    def _take(self, state: Mapping[str, Any], saved: Parsed) -> None:
        bases = one_for_each([copy_of(base) for base in state["base_lrs"]], len(self._param_groups()))
        nested = ("lr_lambdas", "after_scheduler_type", "after_scheduler_dict")
        self.__dict__.update({k: v for k, v in state.items() if k not in _UNSAVED and k not in nested}, base_lrs=bases)
