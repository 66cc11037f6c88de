"""H2O LLM Studio's schedulers, whose floor is a clamp, and its cfg.yaml."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from lrshim.errors import missing
from lrshim.frameworks.torch.lambda_lr import LambdaFactory
from lrshim.frameworks.transformers import factors
from lrshim.frameworks.transformers.factors import BOUNDED, WARMUP
from lrshim.run.arguments import Arguments, Recipes
from lrshim.run.framework import Framework
from lrshim.run.launch_kind import LaunchKind
from lrshim.run.scheduler import Offers
from lrshim.schedule.values import snap

if TYPE_CHECKING:
    from lrshim.schedule.outline import Outline

_CLAMP = "min_learning_rate_ratio"


class LlmStudio(LambdaFactory):
    inert = ("num_training_steps", _CLAMP)


def _offer_linear(o: Outline) -> Offers:
    yield factors.lengths(o.warmup, o.reaches(0), **{_CLAMP: o.ratio(o.floor)})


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
        f"settings.{_CLAMP}": lambda: args.number(f"training.{_CLAMP}", 0.0),
    }


CONSTANT = LlmStudio(
    "llm_studio.constant_schedule_with_warmup",
    factors.constant_with_warmup,
    factors.offer_constant_with_warmup,
    required=WARMUP,
    aliases=("constant",),
    partial_of="_get_constant_schedule_with_warmup_lr_lambda",
)
LINEAR = LlmStudio(
    "llm_studio.get_linear_schedule_with_warmup",
    lambda s: factors.linear(s, clamp=s[_CLAMP]),
    _offer_linear,
    defaults={_CLAMP: 0.0},
    aliases=("linear",),
    **BOUNDED,
)
COSINE = LlmStudio(
    "llm_studio.get_cosine_schedule_with_warmup",
    lambda s: factors.cosine(s, clamp=s[_CLAMP]),
    lambda o: factors.offer_cosine(o, **{_CLAMP: o.ratio(o.floor)}),
    defaults={_CLAMP: 0.0, "num_cycles": 0.5},
    aliases=("cosine",),
    **BOUNDED,
)

_KEYS = (
    "schedule",
    "warmup_epochs",
    "learning_rate",
    "differential_learning_rate",
    "differential_learning_rate_layers",
    _CLAMP,
)
_LAUNCH = LaunchKind(
    "LLM Studio",
    lambda args: args.has("training.schedule", "training.warmup_epochs"),
    _recipes,
    tuple(f"training.{name}" for name in _KEYS),
)
FRAMEWORK = Framework((CONSTANT, LINEAR, COSINE), (_LAUNCH,), aliases=("llmstudio", "h2o"))
