"""The base classes of the adapters for colossalai.nn.lr_scheduler."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any, ClassVar, cast

from lrshim._adapter.groups import clone_if_tensor, match_group_count, set_lrs
from lrshim._adapter.torch_style import LRScheduler, TorchAdapter  # type: ignore[attr-defined]
from lrshim.errors import LrshimError, warn
from lrshim.frameworks.colossalai import schedulers as formulas
from lrshim.frameworks.torch.style import sort_milestones
from lrshim.run import metadata
from lrshim.schedule.values import plain
from lrshim.scheduler import Parsed

_INNER_SETTINGS = ("T_max", "eta_min", "total_steps", "end_lr", "power", "gamma")


class OneStage(TorchAdapter):
    """The base of ColossalAI's adapters. It computes each learning rate from the closed form of the curve.

    Some stock classes compute each learning rate from the one that the group holds. Their adapters also follow a change
    that other code makes to a group's learning rate.
    """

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

    #: True while `step` moves the scheduler on by one. A load or a jump instead puts it on the plain curve.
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

    def _recursion_min_lr(self) -> float | None:
        """Return the minimum learning rate if the stock class would now work from the group's `lr`, or else None."""
        return self.__dict__.get("eta_min", 0.0) if self._is_recursive else None

    def _mutable_settings(self) -> tuple[Any, ...]:
        """Return the settings that can change without an assignment to this object, such as a list edited in place."""
        return (self.base_lrs, self.__dict__.get("milestones"))

    def _own_lrs(self) -> list[Any]:
        mutable, cache = self._mutable_settings(), self._cache
        if cache is None or cache[0] != mutable:
            cache = self._build_cache(mutable)
        _, curves, are_alike, last_result = cache
        counter = self._counter()
        lrs = [curves[0].at(counter)] * len(curves) if are_alike else [curve.at(counter) for curve in curves]
        expected, last_result[0] = last_result[0], (counter + 1, lrs)
        if not (self._advancing and self.__dict__.get("after_scheduler", self)._is_recursive):
            return lrs
        held = [group["lr"] for group in self.optimizer.param_groups]
        if expected == (counter, held) or len(held) != len(lrs):
            return lrs
        # Something else has changed the groups' learning rates since the last step, and the stock class would follow.
        if (min_lr := self._recursion_min_lr()) is None or self._has_custom_get_lr():
            return lrs
        previous = [curve.at(counter - 1) for curve in curves] if counter else plain(self.base_lrs)
        return [
            formulas.next_recursive_lr(held_lr, before, after, min_lr)
            for held_lr, before, after in zip(plain(held), previous, lrs, strict=True)
        ]

    def _build_cache(self, mutable: tuple[Any, ...]) -> tuple[Any, ...]:
        """Build each group's curve, store the result in `_cache`, and return it.

        The result holds copies of the mutable settings, the curves, whether the curves are all equal, and a list of
        one item, in which each step leaves the next counter and the learning rates that it computed.
        """
        formula = self._scheduler.formula
        settings = {**formula.defaults, **self._settings()}
        curves = [formula.lr_curve(settings, group) for group in self._group_options()]
        copies = tuple(item.copy() if isinstance(item, (list, dict)) else item for item in mutable)
        cache = self.__dict__["_cache"] = (copies, curves, len(set(curves)) == 1, [None])
        return cache

    def _get_closed_form_lr(self) -> list[Any]:
        return TorchAdapter.get_lr(self)

    def _has_custom_get_lr(self) -> bool:
        """Return True if the user has replaced `get_lr`.

        The groups then hold that method's learning rates, which must not be taken for a change by other code.
        """
        return type(self).get_lr is not TorchAdapter.get_lr or "get_lr" in self.__dict__

    def _continues_from_group_lrs(self) -> bool:
        """Return True if the next step will compute each learning rate from the one that the group holds."""
        return not (self._carried or self._recursion_min_lr() is None or self._has_custom_get_lr())

    def _native_state(self) -> dict[str, Any]:
        state = super()._native_state()
        if self._continues_from_group_lrs() and not self._in_sequence:
            # Save what the groups hold, in case something has changed a learning rate since the last step.
            state["_last_lr"] = [clone_if_tensor(group["lr"]) for group in self._param_groups()]
        return state

    def _continue_from(self, saved: Parsed) -> None:
        self._move_to(saved.counter)
        if self._continues_from_group_lrs() and saved.rates:
            held = set_lrs(self._param_groups(), match_group_count(saved.rates, len(self._param_groups())))
            self.__dict__["_last_lr"] = list(map(clone_if_tensor, held))

    def _describe_curve_change(self, state: Mapping[str, Any], saved: Parsed, restored: list[float]) -> str:
        change = super()._describe_curve_change(state, saved, restored)
        if change and self._continues_from_group_lrs():
            return (
                "The saved learning rate is off the plain curve, and the run goes on from it. "
                "To follow another curve, call lrshim.resume."
            )
        return change

    def _load_attributes(self, state: Mapping[str, Any], saved: Parsed) -> None:
        super()._load_attributes(state, saved)
        if "milestones" in state:
            self.__dict__["milestones"] = Counter(sort_milestones(state["milestones"]))


class TwoStage(OneStage):
    """The base of ColossalAI's adapters that have a lead-in (a warm-up, a constant stretch or both) and a decay.

    As in the stock classes, `last_epoch` stops once the lead-in is `finished`, and `after_scheduler` counts on.
    """

    #: The multiple of the plain cosine that each group is on, as the learning rates in a loaded state dict showed.
    _gains: tuple[float, ...] = ()

    after_scheduler: OneStage
    finished: bool

    @property
    def _formula(self) -> formulas.TwoStageFormula:
        return cast("formulas.TwoStageFormula", self._scheduler.formula)

    def _start_two_stages(self, inner: type[OneStage], optimizer: Any, last_epoch: int, **settings: Any) -> None:
        settings = {**self._scheduler.formula.defaults, **settings}
        self._scheduler.formula.check_constraints(settings)
        lead_in, later = self._formula.split_stages(settings)
        later = {"total_steps": settings["total_steps"], **later}
        after = inner(optimizer, **later)
        self._start(optimizer, last_epoch, **lead_in, after_scheduler=after, finished=False)

    def _lead_in_length(self) -> int:
        return self.__dict__.get("warmup_epochs", 0) + self.__dict__.get("delay_epochs", 0)  # type: ignore[no-any-return]

    def _counter(self) -> float:
        return self.last_epoch + self.after_scheduler.last_epoch if self.finished else self.last_epoch

    def _set_counter(self, counter: Any) -> None:
        lead_in = self._lead_in_length()
        super()._set_counter(min(counter, lead_in))
        self.after_scheduler._set_counter(max(0, counter - lead_in))
        self.__dict__["finished"] = counter >= lead_in

    def _recursion_min_lr(self) -> float | None:
        # With both a warm-up and a flat part, the stock class starts its decay from the base learning rate.
        hands_over = self._counter() == self._lead_in_length() and len(self._formula.lead_in_keys) == 1
        follows = self._counter() > self._lead_in_length() or (hands_over and self._lead_in_length())
        return self.after_scheduler._recursion_min_lr() if follows else None

    def _step(self, epoch: int | None = None) -> None:
        if not self._knows_its_ticks:
            self._detect_wrapper_steps()
        if epoch is None and self.finished:
            inner = self.after_scheduler.__dict__
            inner["last_epoch"] += 1
            inner["_step_count"] += 1
            self._write_lrs()
            inner["_last_lr"] = self._last_lr
        else:
            self._move_to(self._counter() + 1 if epoch is None else epoch)

    def _move_to(self, counter: float) -> None:
        self._set_counter(counter)
        self._write_lrs()
        if self.finished:
            self.after_scheduler.__dict__.update(_last_lr=self._last_lr, base_lrs=self.base_lrs)

    def _mutable_settings(self) -> tuple[Any, ...]:
        inner = self.after_scheduler.__dict__
        return (self.base_lrs, inner.get("milestones"), *map(inner.get, _INNER_SETTINGS))

    def _group_options(self) -> list[dict[str, Any]]:
        groups = super()._group_options()
        return (
            [{**group, "gain": self._gains[index % len(self._gains)]} for index, group in enumerate(groups)]
            if self._gains
            else groups
        )

    def _nested_schedulers(self) -> list[Any]:
        return [self.after_scheduler]

    def _custom_code_name(self) -> str | None:
        inner = self.after_scheduler
        if not isinstance(inner, OneStage):
            raise LrshimError(f"after_scheduler is a {type(inner).__name__}.", "Use one from lrshim.colossalai.")
        return super()._custom_code_name() or inner._custom_code_name()

    def _native_state(self) -> dict[str, Any]:
        state = {
            key: value for key, value in super()._native_state().items() if key not in ("after_scheduler", "_gains")
        }
        inner = self.after_scheduler
        return {
            **state,
            "after_scheduler_type": type(inner).__name__,
            "after_scheduler_dict": inner._native_state(),
        }

    def _load_attributes(self, state: Mapping[str, Any], saved: Parsed) -> None:
        super()._load_attributes(state, saved)
        self.after_scheduler._load_attributes(
            {**state["after_scheduler_dict"], "base_lrs": plain(self.base_lrs)}, saved
        )
        # A learning rate saved on a carried curve says nothing about the adapter's own cosine.
        self._gains = () if metadata.KEY in state else tuple(group["gain"] for group in saved.groups if "gain" in group)
        if self._gains and not self._formula.has_stock_gains(saved):
            warn(f"{type(self).__name__}: {saved.notes[0]}")
