"""The LambdaLR factories in diffusers.optimization."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from lrshim.errors import SettingsError
from lrshim.frameworks.torch.lambda_lr import LambdaFormula, LiveLambda, lambda_scheduler
from lrshim.frameworks.transformers import factors
from lrshim.frameworks.transformers.factors import BOUNDED, BOUNDED_WITH_MIN_LR, WARMUP
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve
from lrshim.scheduler import Proposals, Settings

if TYPE_CHECKING:
    from lrshim.schedule.outline import Outline

_RULES = 'FACTOR:UNTIL_STEP pairs and a last factor, such as "1:10,0.1:20,0.01"'


class _Formula(LambdaFormula):
    ignored_arguments = ("num_training_steps", "num_warmup_steps")
    free_form = {"step_rules": _RULES}  # noqa: RUF012


class _Live(LiveLambda):
    def settings_from_closure(self, variables: dict[str, Any]) -> dict[str, Any]:
        if "rules_dict" not in variables:
            return variables
        rules = [f"{factor!r}:{step}" for step, factor in variables["rules_dict"].items()]
        return {"step_rules": ",".join([*rules, repr(variables["last_lr_multiple"])])}


def _linear(settings: Settings) -> Curve:
    end = settings["num_training_steps"]
    decay = phases.line(end - factors.decay_length(settings), settings["f_max"], end, settings["f_min"]).before(end)
    return factors.after_warmup(settings, decay, phases.constant(settings["f_min"]), top=settings["f_max"])


def _piecewise(settings: Settings) -> Curve:
    try:
        *rules, last = str(settings["step_rules"]).split(",")
        levels = {int(step): float(factor) for factor, step in (rule.split(":") for rule in rules)}
        earlier = (phases.constant(levels[step]).before(step) for step in sorted(levels))
        return Curve.of(*earlier, phases.constant(float(last)))
    except ValueError:
        raise SettingsError(f"step_rules is {settings['step_rules']!r:.60}.", f"Give {_RULES}.") from None


def _propose_linear(outline: Outline) -> Proposals:
    yield from factors.propose_linear(outline)
    if outline.bottom:
        yield factors.lengths(outline.warmup, outline.fall_end, f_min=outline.ratio(outline.bottom))


def _propose_piecewise(outline: Outline) -> Proposals:
    if outline.levels:
        ratios = [1.0, *(outline.ratio(value) for _, value in outline.levels)]
        rules = [f"{ratio!r}:{round(step)}" for ratio, (step, _) in zip(ratios, outline.levels, strict=False)]
        yield {"step_rules": ",".join([*rules, repr(ratios[-1])])}


_scheduler = partial(lambda_scheduler, modules=("diffusers.",), live=_Live)

CONSTANT = _scheduler(
    _Formula("diffusers.get_constant_schedule", factors.constant), factors.propose_constant, "constant"
)
CONSTANT_WITH_WARMUP = _scheduler(
    _Formula("diffusers.get_constant_schedule_with_warmup", factors.constant_with_warmup, required=WARMUP),
    factors.propose_constant_with_warmup,
    "constant_with_warmup",
)
LINEAR = _scheduler(
    _Formula("diffusers.get_linear_schedule_with_warmup", _linear, defaults={"f_min": 0.0, "f_max": 1.0}, **BOUNDED),
    _propose_linear,
    "linear",
)
COSINE = _scheduler(
    _Formula("diffusers.get_cosine_schedule_with_warmup", factors.cosine, defaults={"num_cycles": 0.5}, **BOUNDED),
    factors.propose_cosine,
    "cosine",
)
POLYNOMIAL = _scheduler(
    _Formula(
        "diffusers.get_polynomial_decay_schedule_with_warmup",
        factors.polynomial,
        defaults={"lr_end": 1e-7, "power": 1.0, "lr_init": None},
        **BOUNDED_WITH_MIN_LR,
    ),
    factors.propose_polynomial,
    "polynomial",
    saved=factors.MinLrState,
    target=factors.MinLrTarget,
)
RESTARTS = _scheduler(
    _Formula(
        "diffusers.get_cosine_with_hard_restarts_schedule_with_warmup",
        factors.restarts,
        defaults={"num_cycles": 1},
        **BOUNDED,
    ),
    factors.propose_restarts,
    "cosine_with_restarts",
    target=factors.RestartsTarget,
)
PIECEWISE_CONSTANT = _scheduler(
    _Formula("diffusers.get_piecewise_constant_schedule", _piecewise, required=("step_rules",)),
    _propose_piecewise,
    "piecewise_constant",
)

SCHEDULERS = (CONSTANT, CONSTANT_WITH_WARMUP, LINEAR, COSINE, POLYNOMIAL, RESTARTS, PIECEWISE_CONSTANT)
