"""A drop-in replacement for GPT-NeoX's `megatron.learning_rates.AnnealingLR`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lrshim._adapter.annealing import PolicyAdapter
from lrshim._adapter.groups import set_lr, set_value
from lrshim.frameworks.neox import schedulers as formulas
from lrshim.schedule.values import plain

__all__ = ["AnnealingLR"]


class AnnealingLR(PolicyAdapter):
    """A warm-up and a linear, cosine or exponential decay, counted in iterations."""

    _scheduler = formulas.ANNEALING
    _curve_attributes = frozenset(("start_lr", "warmup_iter", "end_iter", "decay_style", "min_lr", "use_mup"))
    _attribute_names = {"total_iters": "end_iter"}  # noqa: RUF012

    num_iters: float
    use_mup: bool

    def __init__(
        self,
        optimizer: Any,
        start_lr: float,
        warmup_iter: float,
        total_iters: float,
        decay_style: str,
        last_iter: float,
        min_lr: float = 0.0,
        use_checkpoint_lr_scheduler: bool = True,
        override_lr_scheduler: bool = False,
        use_mup: bool = False,
    ) -> None:
        shape = {"warmup_iter": warmup_iter, "total_iters": total_iters, "decay_style": decay_style}
        flags = (use_checkpoint_lr_scheduler, override_lr_scheduler)
        self._start(optimizer, *flags, start_lr=start_lr, min_lr=min_lr, use_mup=use_mup, **shape)
        self._move_to(last_iter)

    def get_lr(self) -> float:
        """Return the learning rate at the current position, before any `width_mult`."""
        if self._carried:
            return self._carried_lrs(self.num_iters)[0]
        return (self._cache or self._build_curve()).at(self.num_iters)

    def step(self, step_num: float | None = None) -> None:
        """Move on by one iteration, or to `step_num`."""
        position = self.__dict__["num_iters"] = self.num_iters + 1 if step_num is None else step_num
        if self._carried:
            self._apply_carried_curve(position)
        elif self.use_mup:
            lr = self.get_lr()
            for group in self.optimizer.param_groups:
                set_value(group, "lr", lr * formulas.width_scale(group))
        else:
            set_lr(self, self.get_lr())

    def _counter(self) -> float:
        return self.num_iters

    def _move_to(self, counter: float) -> None:
        self.step(counter)

    def _accepts_state(self, state: Mapping[str, Any]) -> bool:
        return self._scheduler.saved.matches(state)

    def _group_options(self) -> list[dict[str, Any]]:
        groups = self.optimizer.param_groups if self.use_mup else []
        return [{"width_mult": plain(group.get("width_mult", 1))} for group in groups]
