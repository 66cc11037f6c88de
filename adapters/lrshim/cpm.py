"""Drop-in replacements for the schedulers in CPM's training scripts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lrshim._adapter.groups import clone_if_tensor, match_group_count, scale_lrs, set_lrs
from lrshim.bmtrain import WarmupLRScheduler
from lrshim.errors import require, warn
from lrshim.frameworks.cpm import schedulers as formulas
from lrshim.schedule.curve import Curve
from lrshim.schedule.values import plain
from lrshim.scheduler import Parsed

__all__ = ["Cosine", "WarmupStableDrop", "WarmupStableExp"]


class _PerGroup(WarmupLRScheduler):
    """The base of CPM's schedulers. Each group's peak is its learning rate at the time the scheduler is built."""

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
        bases = [clone_if_tensor(group["lr"]) for group in optimizer.param_groups]
        self.__dict__.update(settings, optimizer=optimizer, start_lr=bases, _start_lr=start_lr, resume_step=num_iter)
        if num_iter > 0 and bases and max(plain(bases)) < start_lr * (1 - 1e-6):
            warn(
                f"No group's learning rate is start_lr ({start_lr}), and CPM takes the groups' learning rates as their "
                "peaks. If the optimizer was restored first, the learning rate decays twice: build the scheduler "
                "before loading the optimizer."
            )
        self._move_to(num_iter)

    def _build_factors(self) -> tuple[Curve, dict[str, Curve]]:
        """Build, cache and return the curve of factors, and the same curve's parts by the name of their phase."""
        curve = self._scheduler.formula.shape(self._settings())
        cache = self._cache = (curve, {phase.name: curve.part(phase.name) for phase in curve.phases})
        return cache

    def _evaluate_phase(self, name: str, num_iter: float, base_lr: Any) -> Any:
        return base_lr * (self._cache or self._build_factors())[1][name].at(num_iter)

    def _call_hook(self, name: str, position: float, base_lr: Any) -> Any:
        """Return the learning rate from the hook, which a user may have replaced, for the phase called `name`."""
        raise NotImplementedError

    def get_lr(self, base_lr: Any) -> Any:  # type: ignore[override]
        """Return the learning rate at the current position, for a group with this peak."""
        position = self.num_iter
        require(position >= 0, "num_iter must be 0 or more")
        if self._carried:
            return self._carried_lrs(position)[0] * base_lr / (self.start_lr[0] or 1)
        return self._call_hook((self._cache or self._build_factors())[0].phase_at(position).name, position, base_lr)

    def step(self, num_iter: float | None = None) -> None:
        attributes = self.__dict__
        position = attributes["num_iter"] = self.num_iter + 1 if num_iter is None else num_iter
        if self._carried:
            attributes["_current_lr"] = self._apply_carried_curve(position)[0]
        elif position < 0 or type(self) not in _STOCK or not attributes.keys().isdisjoint(self._hooks):
            attributes["_current_lr"] = self.get_lr(attributes["_start_lr"])
            set_lrs(self.optimizer.param_groups, [self.get_lr(base) for base in self.start_lr])
        else:
            factor = (self._cache or self._build_factors())[0].at(position)
            attributes["_current_lr"] = attributes["_start_lr"] * factor
            set_lrs(self.optimizer.param_groups, scale_lrs(self.start_lr, factor))

    def _group_options(self) -> list[dict[str, Any]]:
        return [{"initial_lr": base} for base in plain(self.start_lr)]

    def _native_state(self) -> dict[str, Any]:
        state = {
            name: getattr(self, name)
            for name in ("_start_lr", *formulas.saved_lengths(self._scheduler.formula), "num_iter")
        }
        return {**state, "start_lr": list(self.start_lr)}

    def _load_attributes(self, state: Mapping[str, Any], saved: Parsed) -> None:
        bases = match_group_count([group["initial_lr"] for group in saved.groups], len(self._param_groups()))
        self.__dict__.update(saved.settings, _start_lr=saved.settings["start_lr"], start_lr=bases)


class Cosine(_PerGroup):
    """A warm-up, then a cosine down to a tenth of the peak.

    Past the end, `lr_end_restart` says whether the learning rate stays there (0), follows the cosine on (1) or restarts
    from the peak (2).
    """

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
        return self._evaluate_phase("warmup", num_iter, base_lr)

    def get_lr_decay(self, num_iter: float, base_lr: Any) -> Any:  # type: ignore[override]
        return self._evaluate_phase("decay", num_iter, base_lr)

    def _call_hook(self, name: str, position: float, base_lr: Any) -> Any:
        if name == "window":
            return self._evaluate_phase(name, position, base_lr)
        return (self.get_lr_warmup if name == "warmup" else self.get_lr_decay)(position, base_lr)


class _StableThenDrop(_PerGroup):
    def get_lr_warmup(self, num_iter: float, base_lr: Any, warmup_iter: float) -> Any:  # type: ignore[override]
        return base_lr * formulas.warmup_phase(warmup_iter).evaluator()(num_iter)

    def get_lr_stable(self, num_iter: float, base_lr: Any) -> Any:
        return self._evaluate_phase("stable", num_iter, base_lr)

    def get_lr_drop(self, num_iter: float, base_lr: Any) -> Any:
        return self._evaluate_phase("drop", num_iter, base_lr)

    def _call_hook(self, name: str, position: float, base_lr: Any) -> Any:
        if name == "window":
            return self.get_lr_warmup(position - self.resume_step, base_lr, self.resume_no_optimze)
        if name == "warmup":
            return self.get_lr_warmup(position, base_lr, self.warmup_iter)
        return (self.get_lr_stable if name == "stable" else self.get_lr_drop)(position, base_lr)


class WarmupStableDrop(_StableThenDrop):
    """A warm-up, a constant learning rate, then a line down to a tenth of it over the last `drop_iter` steps."""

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
    """A warm-up, a constant until `drop_begin`, then a decay by the factor `drop_rate` every `drop_iter` steps."""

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
