"""Drop-in replacements for Megatron's `OptimizerParamScheduler` and its second `AnnealingLR`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lrshim._adapter.annealing import PolicyAdapter, SecondAnnealing
from lrshim._adapter.groups import Group, set_value
from lrshim._adapter.megatron_groups import (
    ParamGroupOverride,
    combine_param_group_overrides,
    get_canonical_lr_for_logging,
    get_indexer_lr_for_logging,
    param_group_override_to_tuple,
)
from lrshim.errors import warn
from lrshim.frameworks.megatron import annealing, curves, history
from lrshim.frameworks.megatron.param_scheduler import PARAM_SCHEDULER
from lrshim.schedule.curve import Curve
from lrshim.schedule.values import plain
from lrshim.scheduler import Parsed

__all__ = [
    "AnnealingLR",
    "OptimizerParamScheduler",
    "ParamGroupOverride",
    "combine_param_group_overrides",
    "get_canonical_lr_for_logging",
    "get_indexer_lr_for_logging",
    "param_group_override_to_tuple",
    "parse_step_lr_rescale_schedule",
]

_BOUNDS = ("max_lr", "min_lr")
_UNSET: Any = object()
_IGNORES_LR_MULT = (
    "A group has an lr_mult, which is ignored, as by megatron-core from 0.16. It is applied only where an earlier "
    "megatron.core has been imported. To get its effect, multiply that group's max_lr and min_lr by it."
)


def parse_step_lr_rescale_schedule(schedule: str | None) -> tuple[tuple[int, float], ...]:
    """Return the (samples, multiplier) pairs in a text such as "0:0.5,1000:1.0", or () for None."""
    return curves.rescale_entries(schedule)


class AnnealingLR(SecondAnnealing):
    """Megatron-LM 2's scheduler, which counts samples."""

    _scheduler = annealing.V2

    def step(self, increment: float) -> None:
        """Move on by `increment` samples."""
        self._advance(increment)


class OptimizerParamScheduler(PolicyAdapter):
    """Sets each group's learning rate and weight decay from the number of samples seen."""

    _scheduler = PARAM_SCHEDULER
    _curve_attributes = frozenset(PARAM_SCHEDULER.formula.setting_names)
    _hooks = ("get_lr", "get_wd", "get_lr_rescale", "step")
    _policy_flags = ("use_checkpoint_opt_param_scheduler", "override_opt_param_scheduler")
    _sets_weight_decay = True
    #: Each group's `max_lr` and `min_lr` as launched, before a load of the optimizer's state replaced them.
    _launched: tuple[Group, ...] = ()
    _applies_lr_mult = False

    max_lr: float
    min_lr: float
    start_wd: float
    end_wd: float
    step_lr_rescale_schedule: Any = ()
    step_lr_rescale_warmup_samples: int = 0

    def __init__(
        self,
        optimizer: Any,
        init_lr: float,
        max_lr: float,
        min_lr: float,
        lr_warmup_steps: float,
        lr_decay_steps: float,
        lr_decay_style: str,
        start_wd: float,
        end_wd: float,
        wd_incr_steps: float,
        wd_incr_style: str,
        use_checkpoint_opt_param_scheduler: bool | None = True,
        override_opt_param_scheduler: bool | None = False,
        wsd_decay_steps: float | None = None,
        lr_wsd_decay_style: str | None = None,
        step_lr_rescale_schedule: str | None = None,
        step_lr_rescale_warmup_samples: int = 0,
    ) -> None:
        self._start(
            optimizer,
            use_checkpoint_opt_param_scheduler,
            override_opt_param_scheduler,
            init_lr=init_lr,
            max_lr=float(max_lr),
            min_lr=min_lr,
            lr_warmup_steps=lr_warmup_steps,
            lr_decay_steps=lr_decay_steps,
            lr_decay_style=lr_decay_style,
            start_wd=start_wd,
            end_wd=end_wd,
            wd_incr_steps=wd_incr_steps,
            wd_incr_style=wd_incr_style,
            wsd_decay_steps=wsd_decay_steps,
            lr_wsd_decay_style=lr_wsd_decay_style,
            step_lr_rescale_schedule=curves.rescale_entries(step_lr_rescale_schedule),
            step_lr_rescale_warmup_samples=step_lr_rescale_warmup_samples,
        )
        self._launched = tuple({key: group[key] for key in _BOUNDS if key in group} for group in optimizer.param_groups)
        if any(group.get("lr_mult", 1) != 1 for group in optimizer.param_groups):
            self._applies_lr_mult = history.running_release_applies_lr_mult()
            if not self._applies_lr_mult:
                warn(_IGNORES_LR_MULT)
        self._move_to(0)

    def get_lr(self, param_group: Mapping[str, Any]) -> float:
        """Return a group's current learning rate. The group's own `max_lr` and `min_lr` override the scheduler's."""
        if self._carried:
            return self._carried_lrs(self.num_steps)[self._index_of(param_group)]
        curve = self._curve("lr", param_group.get("max_lr", self.max_lr), param_group.get("min_lr", self.min_lr))
        return curve.at(self.num_steps) * (self.get_lr_rescale() if self.step_lr_rescale_schedule else 1)

    def get_lr_rescale(self) -> float:
        """Return the rescale schedule's multiplier at the current position."""
        return self._curve("rescale", 0, 0).at(self.num_steps)

    def get_wd(self, param_group: Mapping[str, Any] | None = None) -> float:
        """Return the weight decay at the current position, before it is multiplied by the group's `wd_mult`."""
        group = param_group or {}
        if self._carried and (carried := self._carried.state.groups[self._index_of(group)].weight_decay):
            return carried.at(self._carried.tick(self.num_steps))
        return self._curve("wd", group.get("start_wd", self.start_wd), group.get("end_wd", self.end_wd)).at(
            self.num_steps
        )

    def step(self, increment: float) -> None:
        """Move on by `increment` samples."""
        attributes = self.__dict__
        attributes["num_steps"] = self.num_steps + increment
        groups = self.optimizer.param_groups
        kind = type(self)
        hooked = (
            kind.get_lr is not _GET_LR or kind.get_wd is not _GET_WD or "get_lr" in attributes or "get_wd" in attributes
        )
        if hooked or self._carried or self._applies_lr_mult:
            self._step_through_hooks(groups)
            return
        # Neighbouring groups nearly always have the same bounds, and then share one evaluation.
        cached, position = (self._cache or {}).get, attributes["num_steps"]
        own_max_lr, own_min_lr, own_start_wd, own_end_wd = self.max_lr, self.min_lr, self.start_wd, self.end_wd
        rescale = self.get_lr_rescale() if self.step_lr_rescale_schedule else 1
        max_lr = min_lr = start_wd = end_wd = lr = decay = _UNSET
        for group in groups:
            get = group.get
            if get("max_lr", own_max_lr) != max_lr or get("min_lr", own_min_lr) != min_lr:
                max_lr, min_lr = get("max_lr", own_max_lr), get("min_lr", own_min_lr)
                lr = (cached(("lr", max_lr, min_lr)) or self._curve("lr", max_lr, min_lr)).at(position) * rescale
            if get("start_wd", own_start_wd) != start_wd or get("end_wd", own_end_wd) != end_wd:
                start_wd, end_wd = get("start_wd", own_start_wd), get("end_wd", own_end_wd)
                decay = (cached(("wd", start_wd, end_wd)) or self._curve("wd", start_wd, end_wd)).at(position)
            if type(get("lr")) is float:
                group["lr"] = lr
            else:
                set_value(group, "lr", lr)
            group["weight_decay"] = decay * get("wd_mult", 1.0)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load a state dict and set the position, which the stock class adds to. Carry any other format's curve."""
        super().load_state_dict(state_dict)

    def _step_through_hooks(self, groups: list[Group]) -> None:
        """Write each group by calling `get_lr` and `get_wd`, which a user may have replaced."""
        for group in groups:
            if not self._carried:
                set_value(group, "lr", self.get_lr(group) * (group.get("lr_mult", 1) if self._applies_lr_mult else 1))
            group["weight_decay"] = self.get_wd(group) * group.get("wd_mult", 1.0)
        if self._carried:
            self._apply_carried_curve(self.num_steps)

    def _index_of(self, group: Mapping[str, Any]) -> int:
        """Return the index of the carried group that a parameter group follows."""
        assert self._carried
        indexes = (index for index, other in enumerate(self.optimizer.param_groups) if other is group)
        return 0 if self._carried.state.shares_one_curve else next(indexes, 0)

    def _curve(self, kind: str, first: float, second: float) -> Curve:
        """Return the cached curve of the kind "lr", "wd" or "rescale", building it if needed.

        `first` and `second` are a group's `max_lr` and `min_lr` for "lr", and its `start_wd` and `end_wd` for "wd".
        """
        cache = self._cache
        if cache is None:
            cache = self._cache = {}
        curve: Curve | None = cache.get((kind, first, second))
        if curve is None:
            if len(cache) > 4 * len(self.optimizer.param_groups) + 8:
                cache.clear()  # the user's code is changing the groups' bounds on every step
            settings = {**self._scheduler.formula.defaults, **self._settings()}
            if kind == "lr":
                bounds = {"max_lr": first, "min_lr": second, "step_lr_rescale_schedule": None}
                curve = self._build_with_styles(curves.lr_curve, {**settings, **bounds})
            elif kind == "wd":
                curve = self._build_with_styles(
                    curves.weight_decay_curve, {**settings, "start_wd": first, "end_wd": second}
                )
            else:
                curve = curves.rescale_curve(settings)
            cache[kind, first, second] = curve
        return curve

    def _group_options(self) -> list[dict[str, Any]]:
        own = {key: getattr(self, key) for key in (*_BOUNDS, "start_wd", "end_wd")}
        groups = []
        for group in self.optimizer.param_groups:
            options = {key: plain(group[key]) for key in own if group.get(key, own[key]) != own[key]}
            if self._applies_lr_mult:
                options["lr_scale"] = plain(group.get("lr_mult", 1))
            groups.append(options)
        return groups if any(groups) else []

    def _load_attributes(self, state: Mapping[str, Any], saved: Parsed) -> None:
        super()._load_attributes(state, saved)
        if not self._keeps_own_curve():
            return
        # A group's max_lr and min_lr take precedence over the scheduler's, so the override flag has to reset them too.
        for index, group in enumerate(self.optimizer.param_groups):
            group.update(self._launched[index] if index < len(self._launched) else {})
            if all(group.get(key, saved.settings[key]) == saved.settings[key] for key in _BOUNDS):
                group.update({key: getattr(self, key) for key in _BOUNDS if key in group})


_GET_LR, _GET_WD = OptimizerParamScheduler.get_lr, OptimizerParamScheduler.get_wd
