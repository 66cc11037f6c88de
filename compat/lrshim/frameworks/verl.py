"""verl's FSDP schedules, and its config. Its Megatron backend steps Megatron's class by 1, which needs nothing here."""

from __future__ import annotations

from functools import partial
from typing import Any

from lrshim.errors import MissingFactError
from lrshim.frameworks.torch.lambda_lr import LambdaFactory
from lrshim.frameworks.transformers import factors
from lrshim.run.arguments import Arguments, Recipes
from lrshim.run.framework import Framework
from lrshim.run.launch_kind import LaunchKind
from lrshim.run.scheduler import Settings
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve

_ACTOR = "actor_rollout_ref.actor.optim"


def _cosine(s: Settings) -> Curve:
    start = s["num_warmup_steps"]
    rise = phases.line(0, s["init_lr_ratio"] or 0, max(1, start), 1).before(start)
    fall = phases.cosine(start, 1, start + factors.decay_length(s), s["min_lr_ratio"] or 0, s["num_cycles"])
    return Curve.of(rise, fall).moved(0 if s["zero_indexed_step"] else 1, 0)


class _Factory(LambdaFactory):
    modules = ("verl.",)
    free_form = {"zero_indexed_step": "true or false"}  # noqa: RUF012

    def settings_of(self, live: Any) -> None:
        """Its closure has other variables than its arguments, so a live one is sampled."""


COSINE = _Factory(
    "verl.get_cosine_schedule_with_warmup",
    _cosine,
    required=("num_warmup_steps", "num_training_steps"),
    defaults={"min_lr_ratio": None, "num_cycles": 0.5, "init_lr_ratio": None, "zero_indexed_step": True},
    aliases=("cosine",),
    ends_at="num_training_steps",
    told_by_keys=False,
)
CONSTANT = _Factory(
    "verl.get_constant_schedule_with_warmup",
    lambda s: factors.after_warmup(s, phases.constant(1)),
    required=("num_warmup_steps",),
    aliases=("constant",),
    told_by_keys=False,
)


def _recipes(args: Arguments) -> Recipes:
    own = args.section(_ACTOR if args.has(_ACTOR) else "optim")
    if own.has("lr_decay_style"):
        return {"settings.init_lr": partial(own.number, "lr_warmup_init", 0.0)}

    def total() -> Any:
        stated = (args.count("trainer.total_training_steps"), own.count("total_training_steps"))
        if count := next(
            (count for count in stated if count and count > 0), args.told.get("settings.num_training_steps")
        ):
            return count
        raise MissingFactError("trainer.total_training_steps is not set, so the length comes from the data")

    def warmup() -> Any:
        steps, ratio = own.count("lr_warmup_steps", -1), own.number("lr_warmup_steps_ratio", 0.0)
        return steps if steps > 0 else ratio and int(ratio * total())

    return {
        "scheduler": lambda: f"verl.{own.text('warmup_style') or own.text('lr_scheduler_type', 'constant')}",
        "settings.num_warmup_steps": warmup,
        "settings.num_training_steps": total,
        **{f"settings.{name}": partial(own.get, name) for name in ("min_lr_ratio", "num_cycles", "zero_indexed_step")},
        "lr": partial(own.number, "lr"),
    }


LAUNCH = LaunchKind(
    "verl",
    lambda args: args.has(_ACTOR) or (args.has("optim.lr_warmup_steps_ratio") and args.has("trainer")),
    _recipes,
    ("actor_rollout_ref.*", "critic.*", "reward_model.*", "optim.*", "trainer.*", "global_profiler.*"),
)
FRAMEWORK = Framework((COSINE, CONSTANT), (LAUNCH,))
