"""The bases of the adapters for colossalai.nn.lr_scheduler."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any, ClassVar, cast

from lrshim._adapter.groups import copy_of, one_for_each, set_rates
from lrshim._adapter.torch_style import LRScheduler, TorchAdapter  # type: ignore[attr-defined]
from lrshim.errors import LrshimError, warn
from lrshim.frameworks.colossalai import schedulers as formulas
from lrshim.frameworks.torch.style import sort_milestones
from lrshim.run import metadata
from lrshim.schedule.values import plain
from lrshim.scheduler import Parsed

_INNER_SETTINGS = ("T_max", "eta_min", "total_steps", "end_lr", "power", "gamma")


class OneStage(TorchAdapter):
    """Evaluates the framework's closed form. Where the original works from the last rate, a changed one is followed."""

    #: True if the stock class computes each learning rate from the one that the group holds.
    _is_recursive: ClassVar[bool] = False
    _curve_attributes = frozenset(
        [
            "base_lrs",
            "T_max",
            "eta_min",
            "total_steps",
            "warmup_steps",
            "end_lr",
            "power",
            "milestones",
            "gamma",
            "warmup_epochs",
            "delay_epochs",
        ]
    )

    #: Whether a step is moving it on by one, where a load or a jump puts it on the plain curve.
    _advancing = False

    def _start(self, optimizer: Any, last_epoch: int, **attributes: Any) -> None:
        self.__dict__.update(attributes)
        LRScheduler.__init__(self, optimizer, last_epoch)

    def step(self, epoch: int | None = None) -> None:
        attributes = self.__dict__
        attributes["_advancing"] = epoch is None and (attributes["_step_count"] > 0 or self.last_epoch == -1)
        try:
            self._step(epoch)
        finally:
            attributes["_advancing"] = False

    _step = TorchAdapter.step

    def _recursion_floor(self) -> float | None:
        """None where the original sets the rate afresh."""
        return self.__dict__.get("eta_min", 0.0) if self._is_recursive else None

    def _changeable(self) -> tuple[Any, ...]:
        """What can change without an assignment to this object."""
        return (self.base_lrs, self.__dict__.get("milestones"))

    def _own_rates(self) -> list[Any]:
        changeable, cache = self._changeable(), self._cache
        if cache is None or cache[0] != changeable:
            settings = {**self._scheduler.formula.defaults, **self._settings()}
            curves = [self._scheduler.formula.lr_curve(settings, group) for group in self._group_options()]
            copies = tuple(item.copy() if isinstance(item, (list, dict)) else item for item in changeable)
            cache = self.__dict__["_cache"] = (copies, curves, len(set(curves)) == 1, [None])
        tick, (_, curves, are_alike, last) = self._counter(), cache
        rates = [curves[0].at(tick)] * len(curves) if are_alike else [curve.at(tick) for curve in curves]
        expected, last[0] = last[0], (tick + 1, rates)
        if not (self._advancing and self.__dict__.get("after_scheduler", self)._is_recursive):
            return rates
        held = [group["lr"] for group in self.optimizer.param_groups]
        if expected == (tick, held) or len(held) != len(rates):
            return rates
        if (floor := self._recursion_floor()) is None or self._is_hooked():
            return rates
        before = [curve.at(tick - 1) for curve in curves] if tick else plain(self.base_lrs)
        return [formulas.recursion(*three, floor) for three in zip(plain(held), before, rates, strict=True)]

    def _get_closed_form_lr(self) -> list[Any]:
        return TorchAdapter.get_lr(self)

    def _is_hooked(self) -> bool:
        """The groups then hold the hook's rates, which are no change to follow."""
        return type(self).get_lr is not TorchAdapter.get_lr or "get_lr" in self.__dict__

    def _follows_the_groups(self) -> bool:
        return not (self._carried or self._recursion_floor() is None or self._is_hooked())

    def _native_state(self) -> dict[str, Any]:
        state = super()._native_state()
        if self._follows_the_groups() and not self._in_sequence:
            # A change since the last step counts too.
            state["_last_lr"] = [copy_of(group["lr"]) for group in self._param_groups()]
        return state

    def _go_on_from(self, saved: Parsed) -> None:
        self._move_to(saved.counter)
        if self._follows_the_groups() and saved.rates:
            held = set_rates(self._param_groups(), one_for_each(saved.rates, len(self._param_groups())))
            self.__dict__["_last_lr"] = list(map(copy_of, held))

    def _change(self, state: Mapping[str, Any], saved: Parsed, restored: list[float]) -> str:
        change = super()._change(state, saved, restored)
        if change and self._follows_the_groups():
            return "The saved rate is off the plain curve, and the run goes on from it. lrshim.resume sets another."
        return change

    def _take(self, state: Mapping[str, Any], saved: Parsed) -> None:
        super()._take(state, saved)
        if "milestones" in state:
            self.__dict__["milestones"] = Counter(sort_milestones(state["milestones"]))


class TwoStage(OneStage):
    """As in the original, `last_epoch` stops when the lead-in is `finished`, and `after_scheduler` counts on."""

    #: Each group's multiple of the plain cosine, as a loaded state's rate showed it.
    _gains: tuple[float, ...] = ()

    after_scheduler: OneStage
    finished: bool

    @property
    def _formula(self) -> formulas.TwoStageFormula:
        return cast("formulas.TwoStageFormula", self._scheduler.formula)

    def _start_both(self, inner: type[OneStage], optimizer: Any, last_epoch: int, **settings: Any) -> None:
        settings = {**self._scheduler.formula.defaults, **settings}
        self._scheduler.formula.check_constraints(settings)
        lead_in, later = self._formula.split_stages(settings)
        later = {"total_steps": settings["total_steps"], **later}
        after = inner(optimizer, **later)
        self._start(optimizer, last_epoch, **lead_in, after_scheduler=after, finished=False)

    def _lead_in(self) -> int:
        return self.__dict__.get("warmup_epochs", 0) + self.__dict__.get("delay_epochs", 0)  # type: ignore[no-any-return]

    def _counter(self) -> float:
        return self.last_epoch + self.after_scheduler.last_epoch if self.finished else self.last_epoch

    def _set_counter(self, counter: Any) -> None:
        lead_in = self._lead_in()
        super()._set_counter(min(counter, lead_in))
        self.after_scheduler._set_counter(max(0, counter - lead_in))
        self.__dict__["finished"] = counter >= lead_in

    def _recursion_floor(self) -> float | None:
        # With both a warm-up and a flat part, the original hands over from the base rate.
        hands_over = self._counter() == self._lead_in() and len(self._formula.lead_in_keys) == 1
        follows = self._counter() > self._lead_in() or (hands_over and self._lead_in())
        return self.after_scheduler._recursion_floor() if follows else None

    def _step(self, epoch: int | None = None) -> None:
        if not self._knows_its_ticks:
            self._count_ticks()
        if epoch is None and self.finished:
            inner = self.after_scheduler.__dict__
            inner["last_epoch"] += 1
            inner["_step_count"] += 1
            self._write()
            inner["_last_lr"] = self._last_lr
        else:
            self._move_to(self._counter() + 1 if epoch is None else epoch)

    def _move_to(self, counter: float) -> None:
        self._set_counter(counter)
        self._write()
        if self.finished:
            self.after_scheduler.__dict__.update(_last_lr=self._last_lr, base_lrs=self.base_lrs)

    def _changeable(self) -> tuple[Any, ...]:
        inner = self.after_scheduler.__dict__
        return (self.base_lrs, inner.get("milestones"), *map(inner.get, _INNER_SETTINGS))

    def _group_options(self) -> list[dict[str, Any]]:
        groups = super()._group_options()
        return (
            [{**g, "gain": self._gains[i % len(self._gains)]} for i, g in enumerate(groups)] if self._gains else groups
        )

    def _parts(self) -> list[Any]:
        return [self.after_scheduler]

    def _users_own(self) -> str | None:
        inner = self.after_scheduler
        if not isinstance(inner, OneStage):
            raise LrshimError(f"after_scheduler is a {type(inner).__name__}. Use one from lrshim.colossalai.")
        return super()._users_own() or inner._users_own()

    def _native_state(self) -> dict[str, Any]:
        state = {k: v for k, v in super()._native_state().items() if k not in ("after_scheduler", "_gains")}
        inner = self.after_scheduler
        return {
            **state,
            "after_scheduler_type": type(inner).__name__,
            "after_scheduler_dict": inner._native_state(),
        }

    def _take(self, state: Mapping[str, Any], saved: Parsed) -> None:
        super()._take(state, saved)
        self.after_scheduler._take({**state["after_scheduler_dict"], "base_lrs": plain(self.base_lrs)}, saved)
        # A carried curve's rate says nothing about this one's.
        self._gains = () if metadata.KEY in state else tuple(g["gain"] for g in saved.groups if "gain" in g)
        if self._gains and not self._formula.has_stock_gains(saved):
            warn(f"{type(self).__name__}: {saved.notes[0]}")
