"""Reads LLM Studio's cfg.yaml."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from lrshim.errors import missing
from lrshim.frameworks.llm_studio.schedulers import CLAMP
from lrshim.launch.arguments import Arguments
from lrshim.launch.kinds import LaunchKind
from lrshim.run.config import TrainingConfig
from lrshim.schedule.values import snap

if TYPE_CHECKING:
    pass


def _read(args: Arguments) -> TrainingConfig:
    def steps(epochs: str) -> float:
        if args.overrides.steps_per_epoch is None:
            raise missing("steps_per_epoch", "LLM Studio's config counts epochs", "the dataloader's length")
        return snap(args.need(f"training.{epochs}") * args.overrides.steps_per_epoch)

    def bases() -> Any:
        base = args.number("training.learning_rate")
        if not args.get("training.differential_learning_rate_layers"):
            return base
        # Its groups: with and without weight decay, first the ordinary layers and then the differential ones.
        return [base, base, *[args.number("training.differential_learning_rate")] * 2]

    def scheduler() -> str:
        name = args.text("training.schedule")
        return f"llm_studio.{name}" if name else "llm_studio"

    return TrainingConfig(
        scheduler=args.fact(scheduler),
        lr=args.fact(bases),
        # LLM Studio steps the scheduler on every batch, whether or not the optimizer steps.
        accumulated_steps=args.fact(args.count, "training.grad_accumulation", 1),
        scheduler_args={
            "num_warmup_steps": args.fact(steps, "warmup_epochs"),
            "num_training_steps": args.fact(steps, "epochs"),
            CLAMP: args.fact(args.number, f"training.{CLAMP}", 0.0),
        },
    )


_KEYS = (
    "schedule",
    "warmup_epochs",
    "learning_rate",
    "differential_learning_rate",
    "differential_learning_rate_layers",
    CLAMP,
)
LAUNCH = LaunchKind(
    "LLM Studio",
    lambda args: args.has("training.schedule", "training.warmup_epochs"),
    _read,
    tuple(f"training.{name}" for name in _KEYS),
)
