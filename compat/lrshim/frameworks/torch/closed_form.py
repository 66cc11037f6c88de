"""torch's schedulers whose learning rate is one closed-form function of the step."""

from __future__ import annotations

from itertools import accumulate
from typing import TYPE_CHECKING, Any

from lrshim.errors import require
from lrshim.frameworks.torch.style import TorchFormula, sort_milestones, torch_scheduler
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve
from lrshim.schedule.values import tidy
from lrshim.scheduler import Proposals, Settings

if TYPE_CHECKING:
    from lrshim.schedule.outline import Outline

#: LinearLR refuses a start_factor of 0. This factor is so small that, beside the peak, a float cannot tell it from 0.
_NEARLY_0 = 1e-18


def multi_step(settings: Settings) -> Curve:
    """Return MultiStepLR's curve: `initial_lr`, multiplied by `gamma` at each of the `milestones`."""
    steps = [step for step in sort_milestones(settings["milestones"]) if step >= 0]
    levels = list(accumulate(steps, lambda level, _: level * settings["gamma"], initial=settings["initial_lr"]))
    earlier = (phases.constant(level).before(step) for level, step in zip(levels, steps, strict=False))
    return Curve.of(*earlier, phases.constant(levels[-1]))


def _constant(settings: Settings) -> Curve:
    base = settings["initial_lr"]
    return Curve.of(phases.constant(base * settings["factor"]).before(settings["total_iters"]), phases.constant(base))


def _linear(settings: Settings) -> Curve:
    ramp = phases.line(0, settings["start_factor"], settings["total_iters"], settings["end_factor"]).before(
        settings["total_iters"]
    )
    return Curve.of(ramp, phases.constant(settings["end_factor"])).scaled(settings["initial_lr"])


def cosine(settings: Settings) -> Curve:
    """Return CosineAnnealingLR's curve: from `initial_lr` to `eta_min` at step `T_max`, and then up again."""
    return Curve.of(phases.cosine(0, settings["initial_lr"], settings["T_max"], settings["eta_min"]))


def _exponential(settings: Settings) -> Curve:
    return Curve.of(phases.exponential(0, settings["initial_lr"], settings["gamma"]))


def _polynomial(settings: Settings) -> Curve:
    decay = phases.polynomial(0, settings["initial_lr"], settings["total_iters"], 0, settings["power"])
    return Curve.of(
        decay.before(settings["total_iters"]), phases.constant(0 if settings["power"] else settings["initial_lr"])
    )


def _step(settings: Settings) -> Curve:
    require(settings["step_size"] > 0, "step_size must be positive")
    return Curve.of(phases.stairs(settings["initial_lr"], settings["gamma"], settings["step_size"]))


def warmup_settings(outline: Outline) -> dict[str, Any]:
    """Return the settings with which LinearLR comes nearest to the outline's warm-up."""
    return {
        "start_factor": min(1.0, max(_NEARLY_0, outline.ratio(outline.rise_from))),
        "total_iters": max(1, round(outline.rise_end)),
    }


def _propose_linear(outline: Outline) -> Proposals:
    if outline.fall:
        yield {
            "start_factor": 1.0,
            "end_factor": outline.ratio(outline.bottom),
            "total_iters": max(1, round(outline.fall_end)),
        }
    elif outline.rise:
        yield warmup_settings(outline)


def _propose_polynomial(outline: Outline) -> Proposals:
    if outline.fall == "power":
        yield {"total_iters": max(1, round(outline.fall_end)), "power": outline.power}


def _propose_exponential(outline: Outline) -> Proposals:
    if outline.fall:
        yield {"gamma": float(f"{0.5 ** (1 / outline.half_life):.16g}")}


def _propose_multi_step(outline: Outline) -> Proposals:
    if outline.levels:
        yield {
            "milestones": [round(step) for step, _ in outline.levels],
            "gamma": tidy(outline.levels[0][1] / outline.peak),
        }


def _propose_step(outline: Outline) -> Proposals:
    if len(outline.levels) > 1:
        yield {
            "step_size": round(outline.levels[1][0] - outline.levels[0][0]),
            "gamma": tidy(outline.levels[0][1] / outline.peak),
        }


CONSTANT = torch_scheduler(
    TorchFormula("torch.ConstantLR", _constant, defaults={"factor": 1 / 3, "total_iters": 5}),
    lambda outline: [] if outline.fall else [{"factor": 1.0, "total_iters": 1}],
)
LINEAR = torch_scheduler(
    TorchFormula("torch.LinearLR", _linear, defaults={"start_factor": 1 / 3, "end_factor": 1.0, "total_iters": 5}),
    _propose_linear,
)
COSINE = torch_scheduler(
    TorchFormula(
        "torch.CosineAnnealingLR", cosine, required=("T_max",), defaults={"eta_min": 0.0}, end_setting="T_max"
    ),
    lambda outline: [{"T_max": outline.fall_end, "eta_min": outline.bottom}],
)
EXPONENTIAL = torch_scheduler(
    TorchFormula("torch.ExponentialLR", _exponential, required=("gamma",)), _propose_exponential
)
POLYNOMIAL = torch_scheduler(
    TorchFormula(
        "torch.PolynomialLR", _polynomial, defaults={"total_iters": 5, "power": 1.0}, end_setting="total_iters"
    ),
    _propose_polynomial,
)
STEP = torch_scheduler(
    TorchFormula("torch.StepLR", _step, required=("step_size",), defaults={"gamma": 0.1}), _propose_step
)
MULTI_STEP = torch_scheduler(
    TorchFormula("torch.MultiStepLR", multi_step, required=("milestones",), defaults={"gamma": 0.1}),
    _propose_multi_step,
)

#: The schedulers whose learning rate falls in jumps, and all the schedulers of this module.
JUMPING = (STEP, MULTI_STEP)
PLAIN = (CONSTANT, LINEAR, COSINE, EXPONENTIAL, POLYNOMIAL, *JUMPING)
