"""H2O LLM Studio's schedulers, whose decay heads for 0 and is cut off at the minimum learning rate."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lrshim.frameworks.torch.lambda_lr import LambdaFormula, lambda_scheduler
from lrshim.frameworks.transformers import factors
from lrshim.frameworks.transformers.factors import BOUNDED, WARMUP
from lrshim.scheduler import Proposals

if TYPE_CHECKING:
    from lrshim.schedule.outline import Outline

CLAMP = "min_learning_rate_ratio"


class _Formula(LambdaFormula):
    ignored_arguments = ("num_training_steps", CLAMP)


def _propose_linear(outline: Outline) -> Proposals:
    yield factors.lengths(outline.warmup, outline.reaches(0), **{CLAMP: outline.ratio(outline.floor)})


CONSTANT = lambda_scheduler(
    _Formula("llm_studio.constant_schedule_with_warmup", factors.constant_with_warmup, required=WARMUP),
    factors.propose_constant_with_warmup,
    "constant",
    partial_of="_get_constant_schedule_with_warmup_lr_lambda",
)
LINEAR = lambda_scheduler(
    _Formula(
        "llm_studio.get_linear_schedule_with_warmup",
        lambda settings: factors.linear(settings, clamp=settings[CLAMP]),
        defaults={CLAMP: 0.0},
        **BOUNDED,
    ),
    _propose_linear,
    "linear",
)
COSINE = lambda_scheduler(
    _Formula(
        "llm_studio.get_cosine_schedule_with_warmup",
        lambda settings: factors.cosine(settings, clamp=settings[CLAMP]),
        defaults={CLAMP: 0.0, "num_cycles": 0.5},
        **BOUNDED,
    ),
    lambda outline: factors.propose_cosine(outline, **{CLAMP: outline.ratio(outline.floor)}),
    "cosine",
)

SCHEDULERS = (CONSTANT, LINEAR, COSINE)
