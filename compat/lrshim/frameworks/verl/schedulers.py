"""The LambdaLR factories of verl's FSDP backend."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lrshim.frameworks.torch.lambda_lr import LambdaFormula, UnreadableLambda, lambda_scheduler
from lrshim.frameworks.transformers import factors
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve
from lrshim.scheduler import Scheduler, Settings


def _cosine(settings: Settings) -> Curve:
    start = settings["num_warmup_steps"]
    rise = phases.line(0, settings["init_lr_ratio"] or 0, max(1, start), 1).before(start)
    fall = phases.cosine(
        start, 1, start + factors.decay_length(settings), settings["min_lr_ratio"] or 0, settings["num_cycles"]
    )
    return Curve.of(rise, fall).moved(0 if settings["zero_indexed_step"] else 1, 0)


def _wsd(settings: Settings) -> Curve:
    warmup, min_factor = settings["num_warmup_steps"], settings["min_lr_ratio"]
    end = max(warmup, settings["num_training_steps"])
    start = warmup + int((end - warmup) * settings["stable_ratio"])
    fall = phases.cosine(start, 1, max(end, start + 1), min_factor, settings["num_cycles"]).before(end)
    return factors.after_warmup(settings, phases.constant(1).before(start), fall, phases.constant(min_factor))


class _Formula(LambdaFormula):
    free_form = {"zero_indexed_step": "true or false"}  # noqa: RUF012


def _scheduler(alias: str, shape: Callable[[Settings], Curve], **options: Any) -> Scheduler:
    return lambda_scheduler(
        _Formula(f"verl.get_{alias}_schedule_with_warmup", shape, **options),
        None,
        alias,
        modules=("verl.",),
        live=UnreadableLambda,
        identified_by_keys=False,
    )


COSINE = _scheduler(
    "cosine",
    _cosine,
    defaults={"min_lr_ratio": None, "num_cycles": 0.5, "init_lr_ratio": None, "zero_indexed_step": True},
    **factors.BOUNDED,
)
CONSTANT = _scheduler("constant", factors.constant_with_warmup, required=factors.WARMUP)
WSD = _scheduler("wsd", _wsd, defaults={"min_lr_ratio": 0.0, "num_cycles": 0.5, "stable_ratio": 0.9}, **factors.BOUNDED)

SCHEDULERS = (COSINE, CONSTANT, WSD)
