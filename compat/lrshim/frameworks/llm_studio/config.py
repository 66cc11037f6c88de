"""Reads LLM Studio's cfg.yaml."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from lrshim.errors import missing
from lrshim.frameworks.llm_studio.schedulers import CLAMP
from lrshim.run.arguments import Arguments, Recipes
from lrshim.run.launch_kind import LaunchKind
from lrshim.schedule.values import snap

if TYPE_CHECKING:
    pass


def _recipes(args: Arguments) -> Recipes:
    def steps(epochs: str) -> float:
        if args.told.get("steps_per_epoch") is None:
            raise missing("steps_per_epoch", "LLM Studio's config counts epochs", "the dataloader's length")
        return snap(args.need(f"training.{epochs}") * args.told["steps_per_epoch"])

    def bases() -> Any:
        base = args.number("training.learning_rate")
        if not args.get("training.differential_learning_rate_layers"):
            return base
        # Its groups: with and without weight decay, first the ordinary layers and then the differential ones.
        return [base, base, *[args.number("training.differential_learning_rate")] * 2]

    return {
        "scheduler": lambda: "llm_studio" + (f".{name}" if (name := args.text("training.schedule")) else ""),
        "lr": bases,
        # It steps the scheduler on every batch, whether or not the optimizer steps.
        "ticks_per_update": lambda: args.count("training.grad_accumulation", 1),
        "settings.num_warmup_steps": lambda: steps("warmup_epochs"),
        "settings.num_training_steps": lambda: steps("epochs"),
        f"settings.{CLAMP}": lambda: args.number(f"training.{CLAMP}", 0.0),
    }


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
    _recipes,
    tuple(f"training.{name}" for name in _KEYS),
)
