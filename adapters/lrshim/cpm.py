"""Drop-in replacements for the schedulers in CPM's training scripts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lrshim._adapter.groups import copy_of, one_for_each, scaled, set_rates
from lrshim.bmtrain import WarmupLRScheduler
from lrshim.errors import require, warn
from lrshim.frameworks.cpm import schedulers as formulas
from lrshim.schedule.curve import Curve
from lrshim.schedule.values import plain
from lrshim.scheduler import Parsed

__all__ = ["Cosine", "WarmupStableDrop", "WarmupStableExp"]


class _PerGroup(WarmupLRScheduler):
    """Each group's peak is the rate that it has when the scheduler is built."""

    _curve_attributes = frozenset(
        [
            "start_lr",
            "warmup_iter",
            "end_iter",
            "lr_end_restart",
            "resume_step",
            "resume_no_optimze",
            "drop_iter",
            "drop_begin",
            "drop_rate",
        ]
    )
    _hooks = (*WarmupLRScheduler._hooks, "get_lr_stable", "get_lr_drop")  # type: ignore[assignment]

    resume_step: float
    resume_no_optimze: float

    def _start(self, optimizer: Any, start_lr: float, num_iter: float, **settings: Any) -> None:
        bases = [copy_of(group["lr"]) for group in optimizer.param_groups]
        self.__dict__.update(settings, optimizer=optimizer, start_lr=bases, _start_lr=start_lr, resume_step=num_iter)
        if num_iter > 0 and bases and max(plain(bases)) < start_lr * (1 - 1e-6):
            warn(
                f"No group's rate is start_lr ({start_lr}), and CPM takes the groups' rates as their peaks. If the "
                "optimizer was restored first, the rate decays twice: build the scheduler before loading it."
            )
        self._move_to(num_iter)

    def _factors(self) -> tuple[Curve, dict[str, Curve]]:
        curve = self._scheduler.formula.shape(self._settings())
        cache = self._cache = (curve, {phase.name: curve.part(phase.name) for phase in curve.phases})
        return cache

    def _part(self, name: str, num_iter: float, base_lr: Any) -> Any:
        return base_lr * (self._cache or self._factors())[1][name].at(num_iter)

    def _through_hook(self, name: str, position: float, base_lr: Any) -> Any:
        raise NotImplementedError

    def get_lr(self, base_lr: Any) -> Any:  # type: ignore[override]
        """The rate at the current position, for a group with this peak."""
        position = self.num_iter
        require(position >= 0, "num_iter must be 0 or more")
        if self._carried:
            return self._carried_rates(position)[0] * base_lr / (self.start_lr[0] or 1)
        return self._through_hook((self._cache or self._factors())[0].phase_at(position).name, position, base_lr)

    def step(self, num_iter: float | None = None) -> None:
        attributes = self.__dict__
        position = attributes["num_iter"] = self.num_iter + 1 if num_iter is None else num_iter
        if self._carried:
            attributes["_current_lr"] = self._follow(position)[0]
        elif position < 0 or type(self) not in _STOCK or not attributes.keys().isdisjoint(self._hooks):
            attributes["_current_lr"] = self.get_lr(attributes["_start_lr"])
            set_rates(self.optimizer.param_groups, [self.get_lr(base) for base in self.start_lr])
        else:
            factor = (self._cache or self._factors())[0].at(position)
            attributes["_current_lr"] = attributes["_start_lr"] * factor
            set_rates(self.optimizer.param_groups, scaled(self.start_lr, factor))

    def _group_options(self) -> list[dict[str, Any]]:
        return [{"initial_lr": base} for base in plain(self.start_lr)]

    def _native_state(self) -> dict[str, Any]:
        state = {
            name: getattr(self, name)
            for name in ("_start_lr", *formulas.saved_lengths(self._scheduler.formula), "num_iter")
        }
        return {**state, "start_lr": list(self.start_lr)}

    def _take(self, state: Mapping[str, Any], saved: Parsed) -> None:
        bases = one_for_each([group["initial_lr"] for group in saved.groups], len(self._param_groups()))
        self.__dict__.update(saved.settings, _start_lr=saved.settings["start_lr"], start_lr=bases)


class Cosine(_PerGroup):
    """A cosine down to a tenth of the peak. `lr_end_restart` then holds it (0), goes on (1) or restarts (2)."""

    _scheduler = formulas.COSINE

    def __init__(
        self,
        optimizer: Any,
        start_lr: float,
        warmup_iter: float,
        end_iter: float,
        num_iter: float = 0,
        lr_end_restart: int = 0,
        resume_no_optimze: float = 0,
    ) -> None:
        lengths = {"warmup_iter": warmup_iter, "end_iter": end_iter, "resume_no_optimze": resume_no_optimze}
        self._start(optimizer, start_lr, num_iter, lr_end_restart=lr_end_restart, **lengths)

    def get_lr_warmup(self, num_iter: float, base_lr: Any) -> Any:  # type: ignore[override]
        return self._part("warmup", num_iter, base_lr)

    def get_lr_decay(self, num_iter: float, base_lr: Any) -> Any:  # type: ignore[override]
        return self._part("decay", num_iter, base_lr)

    def _through_hook(self, name: str, position: float, base_lr: Any) -> Any:
        if name == "window":
            return self._part(name, position, base_lr)
        return (self.get_lr_warmup if name == "warmup" else self.get_lr_decay)(position, base_lr)


class _StableThenDrop(_PerGroup):
    def get_lr_warmup(self, num_iter: float, base_lr: Any, warmup_iter: float) -> Any:  # type: ignore[override]
        return base_lr * formulas.warmup(warmup_iter).evaluator()(num_iter)

    def get_lr_stable(self, num_iter: float, base_lr: Any) -> Any:
        return self._part("stable", num_iter, base_lr)

    def get_lr_drop(self, num_iter: float, base_lr: Any) -> Any:
        return self._part("drop", num_iter, base_lr)

    def _through_hook(self, name: str, position: float, base_lr: Any) -> Any:
        if name == "window":
            return self.get_lr_warmup(position - self.resume_step, base_lr, self.resume_no_optimze)
        if name == "warmup":
            return self.get_lr_warmup(position, base_lr, self.warmup_iter)
        return (self.get_lr_stable if name == "stable" else self.get_lr_drop)(position, base_lr)


class WarmupStableDrop(_StableThenDrop):
    """A level rate, then a line down to a tenth of it over the last `drop_iter` updates."""

    _scheduler = formulas.STABLE_DROP

    def __init__(
        self,
        optimizer: Any,
        start_lr: float,
        warmup_iter: float,
        end_iter: float,
        drop_iter: float = 0,
        num_iter: float = 0,
        resume_no_optimze: float = 0,
    ) -> None:
        lengths = {"warmup_iter": warmup_iter, "end_iter": end_iter, "drop_iter": drop_iter}
        self._start(optimizer, start_lr, num_iter, resume_no_optimze=resume_no_optimze, **lengths)


class WarmupStableExp(_StableThenDrop):
    """A level rate until `drop_begin`, then one that every `drop_iter` updates multiply by `drop_rate`."""

    _scheduler = formulas.STABLE_EXP

    def __init__(
        self,
        optimizer: Any,
        start_lr: float,
        warmup_iter: float,
        drop_begin: float = -1,
        drop_rate: float = 0.5,
        drop_iter: float = 0,
        num_iter: float = 0,
        resume_no_optimze: float = 0,
    ) -> None:
        drop = {"drop_begin": drop_begin, "drop_rate": drop_rate, "drop_iter": drop_iter}
        self._start(
            optimizer,
            start_lr,
            num_iter,
            warmup_iter=warmup_iter,
            resume_no_optimze=resume_no_optimze,
            **drop,
        )


_STOCK = (Cosine, WarmupStableDrop, WarmupStableExp)
