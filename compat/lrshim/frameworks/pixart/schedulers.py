"""PixArt's cosine that ends early and then holds its last value. PixArt's other two schedules are diffusers'."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lrshim.frameworks.torch.lambda_lr import LambdaFormula, lambda_scheduler
from lrshim.frameworks.transformers import factors
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve
from lrshim.scheduler import Proposals, Settings

if TYPE_CHECKING:
    from lrshim.schedule.outline import Outline


def _cosine_to_constant(settings: Settings) -> Curve:
    start, end = settings["num_warmup_steps"], int(settings["num_training_steps"] * settings["num_decay"])
    decay = phases.cosine(start, 1, start + max(1, end - start), settings["final_lr"], settings["num_cycles"])
    return factors.after_warmup(settings, decay.through(end), phases.constant(settings["final_lr"]))


def _propose(outline: Outline) -> Proposals:
    for offer in factors.propose_cosine(outline, final_lr=outline.ratio(outline.bottom), num_decay=1.0):
        yield {**offer, "num_training_steps": round(offer["num_training_steps"])}


_FORMULA = LambdaFormula(
    "pixart.get_cosine_decay_to_constant_with_warmup",
    _cosine_to_constant,
    defaults={"final_lr": 0.0, "num_decay": 0.667, "num_cycles": 0.5},
    **factors.BOUNDED,
)
COSINE_TO_CONSTANT = lambda_scheduler(_FORMULA, _propose, "cosine_decay_to_constant")

SCHEDULERS = (COSINE_TO_CONSTANT,)
