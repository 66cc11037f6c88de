"""The LambdaLR factories of verl's FSDP backend."""

from __future__ import annotations

from typing import Any

from lrshim.frameworks.torch import resuming
from lrshim.frameworks.torch.lambda_lr import LambdaFactory
from lrshim.frameworks.transformers import factors
from lrshim.run.scheduler import Settings
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve


def _cosine(s: Settings) -> Curve:
    start = s["num_warmup_steps"]
    rise = phases.line(0, s["init_lr_ratio"] or 0, max(1, start), 1).before(start)
    fall = phases.cosine(start, 1, start + factors.decay_length(s), s["min_lr_ratio"] or 0, s["num_cycles"])
    return Curve.of(rise, fall).moved(0 if s["zero_indexed_step"] else 1, 0)


def _wsd(s: Settings) -> Curve:
    warmup, floor = s["num_warmup_steps"], s["min_lr_ratio"]
    end = max(warmup, s["num_training_steps"])
    start = warmup + int((end - warmup) * s["stable_ratio"])
    fall = phases.cosine(start, 1, max(end, start + 1), floor, s["num_cycles"]).before(end)
    return factors.after_warmup(s, phases.constant(1).before(start), fall, phases.constant(floor))


class _Factory(LambdaFactory):
    launcher = resuming.PartialLoader()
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
WSD = _Factory(
    "verl.get_wsd_schedule_with_warmup",
    _wsd,
    required=("num_warmup_steps", "num_training_steps"),
    defaults={"min_lr_ratio": 0.0, "num_cycles": 0.5, "stable_ratio": 0.9},
    aliases=("wsd",),
    ends_at="num_training_steps",
    told_by_keys=False,
)
