"""Drop-in replacements for the schedules in `transformers.optimization`. They need torch alone."""

from __future__ import annotations

from typing import Any

from lrshim._adapter.forwarding import from_original
from lrshim._adapter.lambda_lr import LambdaSchedule, default_lr, factory_named, select_arguments
from lrshim.errors import warn
from lrshim.frameworks.transformers import schedulers as formulas
from lrshim.frameworks.transformers.factors import lengths

__all__ = [
    "get_constant_schedule",
    "get_constant_schedule_with_warmup",
    "get_cosine_schedule_with_warmup",
    "get_cosine_with_hard_restarts_schedule_with_warmup",
    "get_cosine_with_min_lr_schedule_with_warmup",
    "get_cosine_with_min_lr_schedule_with_warmup_lr_rate",
    "get_greedy_schedule",
    "get_inverse_sqrt_schedule",
    "get_linear_schedule_with_warmup",
    "get_polynomial_decay_schedule_with_warmup",
    "get_reduce_on_plateau_schedule",
    "get_scheduler",
    "get_wsd_schedule",
]
_FORWARDED = (
    *("SchedulerType", "TYPE_TO_SCHEDULER_FUNCTION", "LambdaLR", "ReduceLROnPlateau", "GreedyLR", "StreamingAverage"),
    *("Adafactor", "AdafactorSchedule", "get_adafactor_schedule", "AdamW"),
)


def get_constant_schedule(optimizer: Any, last_epoch: int = -1) -> LambdaSchedule:
    """A constant learning rate: each group keeps the one that it has."""
    return LambdaSchedule(optimizer, formulas.CONSTANT, last_epoch)


def get_constant_schedule_with_warmup(optimizer: Any, num_warmup_steps: int, last_epoch: int = -1) -> LambdaSchedule:
    """A linear warm-up, then a constant learning rate."""
    return LambdaSchedule(optimizer, formulas.CONSTANT_WITH_WARMUP, last_epoch, num_warmup_steps=num_warmup_steps)


def get_linear_schedule_with_warmup(
    optimizer: Any, num_warmup_steps: int, num_training_steps: int, last_epoch: int = -1
) -> LambdaSchedule:
    """A linear warm-up, then a line that reaches 0 at `num_training_steps`."""
    return LambdaSchedule(optimizer, formulas.LINEAR, last_epoch, **lengths(num_warmup_steps, num_training_steps))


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


def get_inverse_sqrt_schedule(
    optimizer: Any, num_warmup_steps: int, timescale: int | None = None, last_epoch: int = -1
) -> LambdaSchedule:
    """A linear warm-up, then an inverse square root."""
    return LambdaSchedule(
        optimizer, formulas.INVERSE_SQRT, last_epoch, num_warmup_steps=num_warmup_steps, timescale=timescale
    )


def get_cosine_with_min_lr_schedule_with_warmup(
    optimizer: Any,
    num_warmup_steps: int,
    num_training_steps: int,
    num_cycles: float = 0.5,
    last_epoch: int = -1,
    min_lr: float | None = None,
    min_lr_rate: float | None = None,
) -> LambdaSchedule:
    """A linear warm-up, then a cosine down to `min_lr`, or to the fraction `min_lr_rate`."""
    settings = lengths(num_warmup_steps, num_training_steps, num_cycles=num_cycles)
    return LambdaSchedule(
        optimizer,
        formulas.COSINE_WITH_MIN_LR,
        last_epoch,
        **settings,
        **_min_lr_settings(optimizer, min_lr, min_lr_rate),
    )


def get_cosine_with_min_lr_schedule_with_warmup_lr_rate(
    optimizer: Any,
    num_warmup_steps: int,
    num_training_steps: int,
    num_cycles: float = 0.5,
    last_epoch: int = -1,
    min_lr: float | None = None,
    min_lr_rate: float | None = None,
    warmup_lr_rate: float | None = None,
) -> LambdaSchedule:
    """The same curve as `get_cosine_with_min_lr_schedule_with_warmup`, but one step earlier.

    Its warm-up starts from the fraction `warmup_lr_rate` of the peak, if that is given.
    """
    settings = lengths(num_warmup_steps, num_training_steps, num_cycles=num_cycles, warmup_lr_rate=warmup_lr_rate)
    settings.update(_min_lr_settings(optimizer, min_lr, min_lr_rate))
    return LambdaSchedule(optimizer, formulas.COSINE_WARMUP_WITH_MIN_LR, last_epoch, **settings)


def get_wsd_schedule(
    optimizer: Any,
    num_warmup_steps: int,
    num_decay_steps: int,
    num_training_steps: int | None = None,
    num_stable_steps: int | None = None,
    warmup_type: str = "linear",
    decay_type: str = "cosine",
    min_lr_ratio: float = 0,
    num_cycles: float = 0.5,
    last_epoch: int = -1,
) -> LambdaSchedule:
    """A warm-up from the fraction `min_lr_ratio` of the peak, a stable part, and a decay back to that fraction."""
    if num_training_steps is not None and num_stable_steps is not None:
        warn("num_stable_steps sets the stable part's length, so num_training_steps is not used.")
    settings = {
        "num_decay_steps": num_decay_steps,
        "num_stable_steps": num_stable_steps,
        "num_cycles": num_cycles,
    }
    shapes = {"warmup_type": warmup_type, "decay_type": decay_type, "min_lr_ratio": min_lr_ratio}
    return LambdaSchedule(
        optimizer,
        formulas.WSD,
        last_epoch,
        **lengths(num_warmup_steps, num_training_steps, **settings, **shapes),
    )


def get_reduce_on_plateau_schedule(optimizer: Any, **kwargs: Any) -> Any:
    """Return transformers' own ReduceLROnPlateau, which follows a metric and so has no curve for lrshim to replace."""
    return _from_transformers("get_reduce_on_plateau_schedule")(optimizer, **kwargs)


def get_greedy_schedule(optimizer: Any, **kwargs: Any) -> Any:
    """Return transformers' own GreedyLR, which follows a metric and so has no curve for lrshim to replace."""
    return _from_transformers("get_greedy_schedule")(optimizer, **kwargs)


def get_scheduler(
    name: Any,
    optimizer: Any,
    num_warmup_steps: int | None = None,
    num_training_steps: int | None = None,
    scheduler_specific_kwargs: dict[str, Any] | None = None,
) -> Any:
    """Build a schedule from its `lr_scheduler_type`, as a string or a SchedulerType."""
    kind = getattr(name, "value", name)
    if kind in ("reduce_lr_on_plateau", "greedy") or type(optimizer).__name__ == "LayerWiseDummyOptimizer":
        return _from_transformers("get_scheduler")(
            name, optimizer, num_warmup_steps, num_training_steps, scheduler_specific_kwargs
        )
    factory = factory_named(kind, formulas.SCHEDULERS)
    given = lengths(num_warmup_steps, num_training_steps)
    extra = {} if factory in (formulas.CONSTANT, formulas.CONSTANT_WITH_WARMUP) else scheduler_specific_kwargs or {}
    return globals()[factory.class_name](optimizer, **select_arguments(factory, given), **extra)


def _min_lr_settings(optimizer: Any, min_lr: float | None, min_lr_rate: float | None) -> dict[str, Any]:
    return {
        "min_lr": min_lr,
        "min_lr_rate": min_lr_rate,
        "lr_init": None if min_lr is None else default_lr(optimizer),
    }


def _from_transformers(name: str) -> Any:
    return from_original(name, (name,), "transformers.optimization", __name__)


def __getattr__(name: str) -> Any:
    value = from_original(name, _FORWARDED, "transformers.optimization", __name__)
    if name == "TYPE_TO_SCHEDULER_FUNCTION":
        return {kind: globals().get(factory.__name__, factory) for kind, factory in value.items()}
    return value
