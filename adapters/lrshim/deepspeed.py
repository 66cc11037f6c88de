"""Drop-in replacements for the warm-up schedulers in `deepspeed.runtime.lr_schedules`."""

from __future__ import annotations

import sys
from typing import Any

from lrshim._adapter.base import Adapter
from lrshim._adapter.forwarding import from_original
from lrshim._adapter.groups import clone_if_tensor, scale_lrs, set_lrs
from lrshim.errors import require, warn
from lrshim.frameworks.deepspeed import warmup as formulas
from lrshim.schedule.curve import Curve
from lrshim.schedule.values import plain

__all__ = ["WarmupCosineLR", "WarmupDecayLR", "WarmupLR"]
_FORWARDED = """
    LRRangeTest OneCycle add_tuning_arguments parse_arguments override_lr_range_test_params override_1cycle_params
    override_warmupLR_params override_warmupCosineLR_params override_params get_config_from_args get_lr_from_config
    update_lr get_torch_optimizer LR_SCHEDULE LR_RANGE_TEST ONE_CYCLE WARMUP_LR WARMUP_DECAY_LR WARMUP_COSINE_LR
    VALID_LR_SCHEDULES LR_RANGE_TEST_MIN_LR LR_RANGE_TEST_STEP_RATE LR_RANGE_TEST_STEP_SIZE LR_RANGE_TEST_STAIRCASE
    EDGE_VALUE MID_VALUE CYCLE_FIRST_STEP_SIZE CYCLE_FIRST_STAIR_COUNT CYCLE_SECOND_STEP_SIZE
    CYCLE_SECOND_STAIR_COUNT DECAY_STEP_SIZE CYCLE_MIN_LR CYCLE_MAX_LR DECAY_LR_RATE CYCLE_MIN_MOM CYCLE_MAX_MOM
    DECAY_MOM_RATE WARMUP_MIN_LR WARMUP_MAX_LR WARMUP_NUM_STEPS WARMUP_TYPE WARMUP_LOG_RATE WARMUP_LINEAR_RATE
    WARMUP_MIN_RATIO COS_MIN_RATIO TOTAL_NUM_STEPS
""".split()  # noqa: SIM905


class _Warmup(Adapter):
    _curve_attributes = frozenset(
        [
            "min_lrs",
            "max_lrs",
            "delta_lrs",
            "org_lrs",
            "total_num_steps",
            "warmup_num_steps",
            "warmup_type",
            "warmup_min_ratio",
            "cos_min_ratio",
        ]
    )
    _hooks = ("get_lr", "get_lr_ratio", "_get_gamma", "step")
    _last_lr: Any = None

    last_batch_iteration: Any

    def _start(self, optimizer: Any, warmup_num_steps: int, warmup_type: str) -> None:
        self._scheduler.formula.check_constraints({"warmup_num_steps": warmup_num_steps})
        if warmup_type not in formulas.WARMUP_TYPES:
            warn(f"warmup_type {warmup_type!r} is neither log nor linear, so the warm-up is logarithmic.")
        self.optimizer = _unwrap_optimizer(optimizer)
        self.warmup_type = warmup_type if warmup_type in formulas.WARMUP_TYPES else "log"
        self.warmup_num_steps = formulas.warmup_length({"warmup_num_steps": warmup_num_steps})

    def _begin(self, last_batch_iteration: int) -> None:
        self.last_batch_iteration = last_batch_iteration
        if last_batch_iteration == -1:
            self._move_to(0)

    @property
    def inverse_log_warm_up(self) -> float:
        return formulas.inverse_log(self.warmup_num_steps)

    def _build_unit_curve(self) -> Curve:
        """Build, cache and return the curve of a group whose learning rate runs from 0 to 1."""
        unit = {"warmup_min_lr": 0.0, "warmup_max_lr": 1.0, "initial_lr": 1.0}
        curve = self._cache = self._scheduler.formula.shape({**self._settings(), **unit})
        return curve

    def get_lr(self) -> list[Any]:
        raise NotImplementedError

    def get_last_lr(self) -> list[Any]:
        """Return the learning rates that the last step wrote."""
        require(self._last_lr is not None, "There is no learning rate yet; call step() first")
        return self._last_lr  # type: ignore[no-any-return]

    def step(self, last_batch_iteration: float | None = None) -> None:
        """Move on by one optimizer step, or to `last_batch_iteration`."""
        attributes, groups = self.__dict__, self.optimizer.param_groups
        position = self.last_batch_iteration + 1 if last_batch_iteration is None else last_batch_iteration
        attributes["last_batch_iteration"] = position
        attributes["_last_lr"] = (
            self._apply_carried_curve(position + 1) if self._carried else set_lrs(groups, self.get_lr())
        )

    def load_state_dict(self, sd: Any) -> None:
        """Set the position and, unlike the stock class, the groups' learning rates. Carry any other format's curve."""
        super().load_state_dict(sd)

    def _counter(self) -> float:
        return self.last_batch_iteration + 1  # type: ignore[no-any-return]

    def _move_to(self, counter: float) -> None:
        self.step(counter - 1)

    def _native_state(self) -> dict[str, Any]:
        return {"last_batch_iteration": self.last_batch_iteration}


class WarmupLR(_Warmup):
    """Rises from `warmup_min_lr` to `warmup_max_lr` and stays there. Either can be a list, one for each group."""

    _scheduler = formulas.WARMUP

    def __init__(
        self,
        optimizer: Any,
        warmup_min_lr: Any = 0.0,
        warmup_max_lr: Any = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self._start(optimizer, warmup_num_steps, warmup_type)
        current = [clone_if_tensor(group["lr"]) for group in self.optimizer.param_groups]
        self.min_lrs = _expand_to_groups(warmup_min_lr, len(current), "warmup_min_lr")
        self.max_lrs = _expand_to_groups(
            current if warmup_max_lr is None else warmup_max_lr, len(current), "warmup_max_lr"
        )
        self.delta_lrs = formulas.delta_lrs_of(self.min_lrs, self.max_lrs)
        self._begin(last_batch_iteration)

    def _get_gamma(self) -> float:
        return (self._cache or self._build_unit_curve()).at(self.last_batch_iteration + 1)

    def get_lr(self) -> list[Any]:
        """Return each group's learning rate at the current position."""
        if self._carried:
            return self._carried_lrs(self._counter())
        gamma = self._get_gamma() if self.last_batch_iteration >= 0 else 0.0
        return formulas.interpolate_lrs(self.min_lrs, self.delta_lrs, gamma)


class WarmupDecayLR(WarmupLR):
    """`WarmupLR`, then a line back down to `warmup_min_lr` at `total_num_steps`."""

    _scheduler = formulas.WARMUP_DECAY

    def __init__(
        self,
        optimizer: Any,
        total_num_steps: int,
        warmup_min_lr: Any = 0.0,
        warmup_max_lr: Any = 0.001,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.total_num_steps = total_num_steps
        WarmupLR.__init__(
            self, optimizer, warmup_min_lr, warmup_max_lr, warmup_num_steps, warmup_type, last_batch_iteration
        )


class WarmupCosineLR(_Warmup):
    """A warm-up to each group's own learning rate, then a cosine down to `cos_min_ratio` of it."""

    _scheduler = formulas.WARMUP_COSINE

    def __init__(
        self,
        optimizer: Any,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: int = 1000,
        cos_min_ratio: float = 0.0001,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self._start(optimizer, warmup_num_steps, warmup_type)
        self.total_num_steps = total_num_steps
        self.warmup_min_ratio, self.cos_min_ratio = warmup_min_ratio, cos_min_ratio
        self.org_lrs = [clone_if_tensor(group["lr"]) for group in self.optimizer.param_groups]
        self._begin(last_batch_iteration)

    def get_lr_ratio(self) -> float:
        """Return the fraction of each group's own learning rate that applies at the current position."""
        return (self._cache or self._build_unit_curve()).at(self.last_batch_iteration + 1)

    def get_lr(self) -> list[Any]:
        """Return each group's learning rate at the current position."""
        if self._carried:
            return self._carried_lrs(self._counter())
        ratio = self.get_lr_ratio() if self.last_batch_iteration >= 0 else 0.0
        return scale_lrs(self.org_lrs, ratio)


def _unwrap_optimizer(optimizer: Any) -> Any:
    """Return the torch optimizer inside one of DeepSpeed's wrappers, or `optimizer` itself if it wraps none."""
    torch = sys.modules.get("torch")
    for candidate in (optimizer, getattr(optimizer, "optimizer", None)):
        if torch and isinstance(candidate, torch.optim.Optimizer):
            return candidate
    if not hasattr(optimizer, "param_groups"):
        raise TypeError(f"{type(optimizer).__name__} has no param_groups. Pass an optimizer.")
    return optimizer


def _expand_to_groups(value: Any, count: int, name: str) -> list[Any]:
    values = list(value) if isinstance(value, (list, tuple)) else [value] * count
    require(len(values) == count, f"{name} has {len(values)} learning rates for {count} groups: {plain(values)}")
    return values


def __getattr__(name: str) -> Any:
    return from_original(name, _FORWARDED, "deepspeed.runtime.lr_schedules", __name__)
