"""Drop-in replacements for `bmtrain.lr_scheduler`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lrshim._adapter.base import Adapter
from lrshim._adapter.groups import set_lr
from lrshim.errors import require
from lrshim.frameworks.bmtrain import schedulers as formulas
from lrshim.schedule.curve import Curve
from lrshim.scheduler import Parsed, Scheduler

__all__ = ["Cosine", "Exponential", "Linear", "NoDecay", "Noam", "WarmupLRScheduler"]


class WarmupLRScheduler(Adapter):
    """The base class of bmtrain's schedulers. A subclass supplies `get_lr_warmup` and `get_lr_decay`."""

    _scheduler: Scheduler = formulas.NO_DECAY
    _curve_attributes = frozenset((*formulas.SAVED_SETTINGS, "gamma"))
    _hooks = ("get_lr", "get_lr_warmup", "get_lr_decay", "step")

    def __init__(
        self, optimizer: Any, start_lr: float, warmup_iter: float, end_iter: float, num_iter: float = 0
    ) -> None:
        self.optimizer, self.num_iter = optimizer, num_iter
        self.start_lr: Any = start_lr
        self.warmup_iter, self.end_iter = warmup_iter, end_iter
        self._current_lr: Any = None
        self._move_to(num_iter)

    def get_lr_warmup(self, num_iter: float) -> Any:
        """Return the learning rate at a step of the warm-up."""

    def get_lr_decay(self, num_iter: float) -> Any:
        """Return the learning rate at a step after the warm-up."""

    def get_lr(self) -> Any:
        """Return the learning rate at the current position."""
        position = self.num_iter
        if self._carried:
            return self._carried_lrs(position)[0]
        if position >= self.warmup_iter and position >= 0:
            return self.get_lr_decay(position)
        require(position >= 0, "num_iter must be 0 or more")
        return self.get_lr_warmup(position)

    @property
    def current_lr(self) -> Any:
        return self._current_lr

    def step(self, num_iter: float | None = None) -> None:
        """Move on by one optimizer step, or to `num_iter`."""
        attributes = self.__dict__
        position = attributes["num_iter"] = self.num_iter + 1 if num_iter is None else num_iter
        if self._carried:
            attributes["_current_lr"] = self._apply_carried_curve(position)[0]
        else:
            lr = attributes["_current_lr"] = self.get_lr()
            set_lr(self, lr)

    def _counter(self) -> float:
        return self.num_iter

    def _move_to(self, counter: float) -> None:
        self.step(counter)

    def _custom_code_name(self) -> str | None:
        return "a bare WarmupLRScheduler" if type(self) is WarmupLRScheduler else super()._custom_code_name()

    def _native_state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*formulas.SAVED_SETTINGS, "num_iter")}

    def _load_attributes(self, state: Mapping[str, Any], saved: Parsed) -> None:
        self.__dict__.update(saved.settings)


class _Stock(WarmupLRScheduler):
    """The base of the five stock schedulers, whose two hooks evaluate the two parts of the formula's curve."""

    def _build_hook_curves(self) -> tuple[Curve, Curve]:
        curve = self._scheduler.formula.shape(self._settings())
        halves = self._cache = (curve.part("warmup"), curve.part("decay"))
        return halves

    def get_lr_warmup(self, num_iter: float) -> float:
        return (self._cache or self._build_hook_curves())[0].at(num_iter)

    def get_lr_decay(self, num_iter: float) -> float:
        return (self._cache or self._build_hook_curves())[1].at(num_iter)


class NoDecay(_Stock):
    """A linear warm-up, then a constant `start_lr`."""

    _scheduler = formulas.NO_DECAY


class Noam(_Stock):
    """A linear warm-up, then start_lr / sqrt(n). Its peak is start_lr / sqrt(warmup_iter)."""

    _scheduler = formulas.NOAM


class Linear(_Stock):
    """A linear warm-up, then a line that reaches 0 at `end_iter`."""

    _scheduler = formulas.LINEAR


class Cosine(_Stock):
    """A linear warm-up, then a cosine that reaches 0 at `end_iter` and climbs again."""

    _scheduler = formulas.COSINE


class Exponential(_Stock):
    """A linear warm-up, then a learning rate that each step multiplies by `gamma`."""

    _scheduler = formulas.EXPONENTIAL

    def __init__(
        self,
        optimizer: Any,
        start_lr: float,
        warmup_iter: float,
        end_iter: float,
        num_iter: float,
        gamma: float = 0.95,
    ) -> None:
        self.gamma = gamma
        super().__init__(optimizer, start_lr, warmup_iter, end_iter, num_iter)
