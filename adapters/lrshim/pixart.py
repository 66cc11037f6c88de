"""Drop-in replacements for PixArt's `diffusion.utils.lr_scheduler`."""

from __future__ import annotations

from typing import Any

from lrshim import diffusers
from lrshim._adapter.lambda_lr import LambdaSchedule
from lrshim.errors import require
from lrshim.frameworks.pixart import schedulers as formulas
from lrshim.frameworks.transformers.factors import lengths

__all__ = ["build_lr_scheduler", "get_cosine_decay_to_constant_with_warmup"]


def get_cosine_decay_to_constant_with_warmup(
    optimizer: Any,
    num_warmup_steps: int,
    num_training_steps: int,
    final_lr: float = 0.0,
    num_decay: float = 0.667,
    num_cycles: float = 0.5,
    last_epoch: int = -1,
) -> LambdaSchedule:
    """A cosine over the first `num_decay` of the run, down to the factor `final_lr`, which is then held."""
    settings = lengths(num_warmup_steps, num_training_steps, final_lr=final_lr, num_decay=num_decay)
    return LambdaSchedule(optimizer, formulas.COSINE_TO_CONSTANT, last_epoch, num_cycles=num_cycles, **settings)


def build_lr_scheduler(config: Any, optimizer: Any, train_dataloader: Any, lr_scale_ratio: float) -> LambdaSchedule:
    """Build `config.lr_schedule` from `config.lr_schedule_args`, for `config.num_epochs` passes over the data."""
    # Training scripts read both of these back from the config.
    arguments = config.lr_schedule_args = config.get("lr_schedule_args", None) or {}
    if old_spelling := config.get("lr_warmup_steps", None):
        config["num_warmup_steps"] = old_spelling

    kind = config.lr_schedule
    if kind == "constant":
        return diffusers.get_constant_schedule_with_warmup(optimizer, **arguments)
    if kind not in ("cosine", "cosine_decay_to_constant"):
        raise RuntimeError(f"lr_schedule is {kind!r}. Choose constant, cosine or cosine_decay_to_constant.")
    arguments = {**arguments, "num_training_steps": config.num_epochs * len(train_dataloader)}
    if kind == "cosine":
        return diffusers.get_cosine_schedule_with_warmup(optimizer, **arguments)
    require(
        lr_scale_ratio >= 1,
        f"lr_scale_ratio is {lr_scale_ratio}; a decay to the unscaled learning rate needs 1 or more",
    )
    return get_cosine_decay_to_constant_with_warmup(optimizer, final_lr=1 / lr_scale_ratio, **arguments)
