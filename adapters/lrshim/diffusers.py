"""Drop-in replacements for `diffusers.optimization`. They need torch alone."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from typing import Any

from lrshim._adapter.lambda_lr import LambdaSchedule, default_lr, factory_named, select_arguments
from lrshim.frameworks.diffusers import schedulers as formulas
from lrshim.frameworks.transformers.factors import lengths

__all__ = [
    "TYPE_TO_SCHEDULER_FUNCTION",
    "SchedulerType",
    "get_constant_schedule",
    "get_constant_schedule_with_warmup",
    "get_cosine_schedule_with_warmup",
    "get_cosine_with_hard_restarts_schedule_with_warmup",
    "get_linear_schedule_with_warmup",
    "get_piecewise_constant_schedule",
    "get_polynomial_decay_schedule_with_warmup",
    "get_scheduler",
]


class SchedulerType(Enum):
    LINEAR = "linear"
    COSINE = "cosine"
    COSINE_WITH_RESTARTS = "cosine_with_restarts"
    POLYNOMIAL = "polynomial"
    CONSTANT = "constant"
    CONSTANT_WITH_WARMUP = "constant_with_warmup"
    PIECEWISE_CONSTANT = "piecewise_constant"


def get_constant_schedule(optimizer: Any, last_epoch: int = -1) -> LambdaSchedule:
    """A constant learning rate: each group keeps the one that it has."""
    return LambdaSchedule(optimizer, formulas.CONSTANT, last_epoch)


def get_constant_schedule_with_warmup(optimizer: Any, num_warmup_steps: int, last_epoch: int = -1) -> LambdaSchedule:
    """A linear warm-up, then a constant learning rate."""
    return LambdaSchedule(optimizer, formulas.CONSTANT_WITH_WARMUP, last_epoch, num_warmup_steps=num_warmup_steps)


def get_piecewise_constant_schedule(optimizer: Any, step_rules: str, last_epoch: int = -1) -> LambdaSchedule:
    """A learning rate that is constant between the steps in `step_rules`.

    "1:10,0.1:20,0.01" gives the full learning rate before step 10, a tenth of it before step 20, and then a hundredth.
    """
    return LambdaSchedule(optimizer, formulas.PIECEWISE_CONSTANT, last_epoch, step_rules=step_rules)


def get_linear_schedule_with_warmup(
    optimizer: Any,
    num_warmup_steps: int,
    num_training_steps: int,
    last_epoch: int = -1,
    f_min: float = 0.0,
    f_max: float = 1.0,
) -> LambdaSchedule:
    """A linear warm-up to the factor `f_max`, then a line down to `f_min`."""
    settings = lengths(num_warmup_steps, num_training_steps, f_min=f_min, f_max=f_max)
    return LambdaSchedule(optimizer, formulas.LINEAR, last_epoch, **settings)


def get_cosine_schedule_with_warmup(
    optimizer: Any,
    num_warmup_steps: int,
    num_training_steps: int,
    num_cycles: float = 0.5,
    last_epoch: int = -1,
) -> LambdaSchedule:
    """A linear warm-up, then `num_cycles` periods of a cosine, which goes on past the end."""
    settings = lengths(num_warmup_steps, num_training_steps, num_cycles=num_cycles)
    return LambdaSchedule(optimizer, formulas.COSINE, last_epoch, **settings)


def get_cosine_with_hard_restarts_schedule_with_warmup(
    optimizer: Any, num_warmup_steps: int, num_training_steps: int, num_cycles: int = 1, last_epoch: int = -1
) -> LambdaSchedule:
    """A linear warm-up, then `num_cycles` cosine decays, each from the peak to 0."""
    settings = lengths(num_warmup_steps, num_training_steps, num_cycles=num_cycles)
    return LambdaSchedule(optimizer, formulas.RESTARTS, last_epoch, **settings)


def get_polynomial_decay_schedule_with_warmup(
    optimizer: Any,
    num_warmup_steps: int,
    num_training_steps: int,
    lr_end: float = 1e-7,
    power: float = 1.0,
    last_epoch: int = -1,
) -> LambdaSchedule:
    """A linear warm-up, then a polynomial that takes the optimizer's own `lr` to `lr_end`."""
    settings = lengths(num_warmup_steps, num_training_steps, lr_end=lr_end, power=power)
    return LambdaSchedule(optimizer, formulas.POLYNOMIAL, last_epoch, lr_init=default_lr(optimizer), **settings)


TYPE_TO_SCHEDULER_FUNCTION: dict[SchedulerType, Callable[..., LambdaSchedule]] = {
    kind: globals()[factory_named(kind.value, formulas.SCHEDULERS).class_name] for kind in SchedulerType
}


def get_scheduler(
    name: Any,
    optimizer: Any,
    step_rules: str | None = None,
    num_warmup_steps: int | None = None,
    num_training_steps: int | None = None,
    num_cycles: int = 1,
    power: float = 1.0,
    last_epoch: int = -1,
) -> LambdaSchedule:
    """Build a schedule from its name, as a string or a SchedulerType."""
    factory = factory_named(getattr(name, "value", name), formulas.SCHEDULERS)
    given = lengths(num_warmup_steps, num_training_steps, step_rules=step_rules, power=power)
    if factory is formulas.RESTARTS:  # the plain cosine keeps its own default
        given["num_cycles"] = num_cycles
    build = TYPE_TO_SCHEDULER_FUNCTION[SchedulerType(factory.aliases[0])]
    return build(optimizer, last_epoch=last_epoch, **select_arguments(factory, given))
