"""PixArt's cosine that ends early, on a constant. Its other two schedules are diffusers'."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lrshim.frameworks.torch.lambda_lr import LambdaFormula, lambda_scheduler
from lrshim.frameworks.transformers import factors
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve
from lrshim.scheduler import Proposals, Settings

if TYPE_CHECKING:
    from lrshim.schedule.outline import Outline


def _cosine_to_constant(s: Settings) -> Curve:
    start, end = s["num_warmup_steps"], int(s["num_training_steps"] * s["num_decay"])
    decay = phases.cosine(start, 1, start + max(1, end - start), s["final_lr"], s["num_cycles"])
    return factors.after_warmup(s, decay.through(end), phases.constant(s["final_lr"]))


def _propose(o: Outline) -> Proposals:
    for offer in factors.propose_cosine(o, final_lr=o.ratio(o.bottom), num_decay=1.0):
        yield {**offer, "num_training_steps": round(offer["num_training_steps"])}


_FORMULA = LambdaFormula(
    "pixart.get_cosine_decay_to_constant_with_warmup",
    _cosine_to_constant,
    defaults={"final_lr": 0.0, "num_decay": 0.667, "num_cycles": 0.5},
    **factors.BOUNDED,
)
COSINE_TO_CONSTANT = lambda_scheduler(_FORMULA, _propose, "cosine_decay_to_constant")

SCHEDULERS = (COSINE_TO_CONSTANT,)
