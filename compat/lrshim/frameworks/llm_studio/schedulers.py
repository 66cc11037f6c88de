"""H2O LLM Studio's schedulers, whose floor is a clamp."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lrshim.frameworks.torch.lambda_lr import LambdaFactory
from lrshim.frameworks.transformers import factors
from lrshim.frameworks.transformers.factors import BOUNDED, WARMUP
from lrshim.run.scheduler import Offers

if TYPE_CHECKING:
    from lrshim.schedule.outline import Outline

CLAMP = "min_learning_rate_ratio"


class LlmStudio(LambdaFactory):
    inert = ("num_training_steps", CLAMP)


def _offer_linear(o: Outline) -> Offers:
    yield factors.lengths(o.warmup, o.reaches(0), **{CLAMP: o.ratio(o.floor)})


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
    lambda s: factors.linear(s, clamp=s[CLAMP]),
    _offer_linear,
    defaults={CLAMP: 0.0},
    aliases=("linear",),
    **BOUNDED,
)
COSINE = LlmStudio(
    "llm_studio.get_cosine_schedule_with_warmup",
    lambda s: factors.cosine(s, clamp=s[CLAMP]),
    lambda o: factors.offer_cosine(o, **{CLAMP: o.ratio(o.floor)}),
    defaults={CLAMP: 0.0, "num_cycles": 0.5},
    aliases=("cosine",),
    **BOUNDED,
)
