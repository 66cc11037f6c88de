"""torch's own schedulers that have one closed form."""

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

#: LinearLR refuses to start from 0, and no float tells this from it beside the peak.
_NEARLY_0 = 1e-18


def multi_step(s: Settings) -> Curve:
    steps = [step for step in sort_milestones(s["milestones"]) if step >= 0]
    levels = list(accumulate(steps, lambda level, _: level * s["gamma"], initial=s["initial_lr"]))
    earlier = (phases.constant(level).before(step) for level, step in zip(levels, steps, strict=False))
    return Curve.of(*earlier, phases.constant(levels[-1]))


def _constant(s: Settings) -> Curve:
    base = s["initial_lr"]
    return Curve.of(phases.constant(base * s["factor"]).before(s["total_iters"]), phases.constant(base))


def _linear(s: Settings) -> Curve:
    ramp = phases.line(0, s["start_factor"], s["total_iters"], s["end_factor"]).before(s["total_iters"])
    return Curve.of(ramp, phases.constant(s["end_factor"])).scaled(s["initial_lr"])


def cosine(s: Settings) -> Curve:
    return Curve.of(phases.cosine(0, s["initial_lr"], s["T_max"], s["eta_min"]))


def _exponential(s: Settings) -> Curve:
    return Curve.of(phases.exponential(0, s["initial_lr"], s["gamma"]))


def _polynomial(s: Settings) -> Curve:
    decay = phases.polynomial(0, s["initial_lr"], s["total_iters"], 0, s["power"])
    return Curve.of(decay.before(s["total_iters"]), phases.constant(0 if s["power"] else s["initial_lr"]))


def _step(s: Settings) -> Curve:
    require(s["step_size"] > 0, "step_size must be positive")
    return Curve.of(phases.stairs(s["initial_lr"], s["gamma"], s["step_size"]))


def rising(o: Outline) -> dict[str, Any]:
    return {"start_factor": min(1.0, max(_NEARLY_0, o.ratio(o.rise_from))), "total_iters": max(1, round(o.rise_end))}


def _propose_linear(o: Outline) -> Proposals:
    if o.fall:
        yield {"start_factor": 1.0, "end_factor": o.ratio(o.bottom), "total_iters": max(1, round(o.fall_end))}
    elif o.rise:
        yield rising(o)


def _propose_polynomial(o: Outline) -> Proposals:
    return [{"total_iters": max(1, round(o.fall_end)), "power": o.power}] if o.fall == "power" else []


def _propose_exponential(o: Outline) -> Proposals:
    return [{"gamma": float(f"{0.5 ** (1 / o.half_life):.16g}")}] if o.fall else []


def _propose_multi_step(o: Outline) -> Proposals:
    return [{"milestones": [round(t) for t, _ in o.levels], "gamma": tidy(o.levels[0][1] / o.peak)}] if o.levels else []


def _propose_step(o: Outline) -> Proposals:
    if len(o.levels) > 1:
        yield {"step_size": round(o.levels[1][0] - o.levels[0][0]), "gamma": tidy(o.levels[0][1] / o.peak)}


CONSTANT = torch_scheduler(
    TorchFormula("torch.ConstantLR", _constant, defaults={"factor": 1 / 3, "total_iters": 5}),
    lambda o: [] if o.fall else [{"factor": 1.0, "total_iters": 1}],
)
LINEAR = torch_scheduler(
    TorchFormula("torch.LinearLR", _linear, defaults={"start_factor": 1 / 3, "end_factor": 1.0, "total_iters": 5}),
    _propose_linear,
)
COSINE = torch_scheduler(
    TorchFormula(
        "torch.CosineAnnealingLR", cosine, required=("T_max",), defaults={"eta_min": 0.0}, end_setting="T_max"
    ),
    lambda o: [{"T_max": o.fall_end, "eta_min": o.bottom}],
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

JUMPING = (STEP, MULTI_STEP)
PLAIN = (CONSTANT, LINEAR, COSINE, EXPONENTIAL, POLYNOMIAL, *JUMPING)
