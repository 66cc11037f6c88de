"""Drop-in replacements for H2O LLM Studio's schedulers."""

from __future__ import annotations

from typing import Any, ClassVar

from lrshim._adapter.lambda_lr import LambdaSchedule
from lrshim.frameworks.llm_studio import schedulers as formulas
from lrshim.frameworks.transformers.factors import lengths

__all__ = [
    "Schedulers",
    "constant_schedule_with_warmup",
    "get_cosine_schedule_with_warmup",
    "get_linear_schedule_with_warmup",
]


def constant_schedule_with_warmup(optimizer: Any, num_warmup_steps: int, **kwargs: Any) -> LambdaSchedule:
    """A linear warm-up, then a constant learning rate. The other schedules' arguments are ignored."""
    return LambdaSchedule(optimizer, formulas.CONSTANT, num_warmup_steps=num_warmup_steps)


def get_cosine_schedule_with_warmup(
    optimizer: Any,
    num_warmup_steps: int,
    num_training_steps: int,
    min_learning_rate_ratio: float = 0.0,
    num_cycles: float = 0.5,
    last_epoch: int = -1,
) -> LambdaSchedule:
    """A linear warm-up, then a cosine that heads for 0 and is cut off at `min_learning_rate_ratio` of the peak."""
    settings = lengths(num_warmup_steps, num_training_steps, min_learning_rate_ratio=min_learning_rate_ratio)
    return LambdaSchedule(optimizer, formulas.COSINE, last_epoch, num_cycles=num_cycles, **settings)


def get_linear_schedule_with_warmup(
    optimizer: Any,
    num_warmup_steps: int,
    num_training_steps: int,
    min_learning_rate_ratio: float = 0.0,
    last_epoch: int = -1,
) -> LambdaSchedule:
    """A linear warm-up, then a line that heads for 0 and is cut off at `min_learning_rate_ratio` of the peak."""
    settings = lengths(num_warmup_steps, num_training_steps, min_learning_rate_ratio=min_learning_rate_ratio)
    return LambdaSchedule(optimizer, formulas.LINEAR, last_epoch, **settings)


class Schedulers:
    """Looks up the scheduler factories by the names that LLM Studio's cfg.yaml uses."""

    _schedulers: ClassVar[dict[str, Any]] = {
        "Constant": constant_schedule_with_warmup,
        "Cosine": get_cosine_schedule_with_warmup,
        "Linear": get_linear_schedule_with_warmup,
    }

    @classmethod
    def names(cls) -> list[str]:
        return sorted(cls._schedulers)

    @classmethod
    def get(cls, name: str) -> Any:
        """Return the factory with this name, or None for an unknown name."""
        return cls._schedulers.get(name)
