"""diffusers.optimization."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from lrshim.errors import SettingsError
from lrshim.frameworks.torch.lambda_lr import LambdaFactory
from lrshim.frameworks.transformers import factors
from lrshim.frameworks.transformers.factors import BOUNDED, WARMUP, RelativeFloor
from lrshim.run.framework import Framework
from lrshim.run.scheduler import Offers, Settings, whole
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve

if TYPE_CHECKING:
    from lrshim.schedule.outline import Outline

_RULES = 'FACTOR:UNTIL_STEP pairs and a last factor, such as "1:10,0.1:20,0.01"'


class Diffusers(LambdaFactory):
    modules = ("diffusers.",)
    inert = ("num_training_steps", "num_warmup_steps")
    free_form = {"step_rules": _RULES}  # noqa: RUF012

    def from_closure(self, variables: dict[str, Any]) -> dict[str, Any]:
        if "rules_dict" not in variables:
            return variables
        rules = [f"{factor!r}:{step}" for step, factor in variables["rules_dict"].items()]
        return {"step_rules": ",".join([*rules, repr(variables["last_lr_multiple"])])}


class DiffusersWithFloor(RelativeFloor, Diffusers):
    pass


class DiffusersWithRestarts(factors.Restarting, Diffusers):
    pass


def _linear(s: Settings) -> Curve:
    end = s["num_training_steps"]
    decay = phases.line(end - factors.decay_length(s), s["f_max"], end, s["f_min"]).before(end)
    return factors.after_warmup(s, decay, phases.constant(s["f_min"]), top=s["f_max"])


def _piecewise(s: Settings) -> Curve:
    try:
        *rules, last = str(s["step_rules"]).split(",")
        levels = {int(step): float(factor) for factor, step in (rule.split(":") for rule in rules)}
        earlier = (phases.constant(levels[step]).before(step) for step in sorted(levels))
        return Curve.of(*earlier, phases.constant(float(last)))
    except ValueError:
        raise SettingsError(f"step_rules is {s['step_rules']!r:.60}. Give {_RULES}.") from None


def _offer_linear(o: Outline) -> Offers:
    yield from factors.offer_linear(o)
    if o.bottom:
        yield factors.lengths(o.warmup, o.fall_end, f_min=o.ratio(o.bottom))


def _offer_piecewise(o: Outline) -> Offers:
    if o.levels:
        ratios = [1.0, *(o.ratio(value) for _, value in o.levels)]
        rules = [f"{ratio!r}:{whole(tick)}" for ratio, (tick, _) in zip(ratios, o.levels, strict=False)]
        yield {"step_rules": ",".join([*rules, repr(ratios[-1])])}


CONSTANT = Diffusers("diffusers.get_constant_schedule", factors.constant, factors.offer_constant, aliases=("constant",))
CONSTANT_WITH_WARMUP = Diffusers(
    "diffusers.get_constant_schedule_with_warmup",
    factors.constant_with_warmup,
    factors.offer_constant_with_warmup,
    required=WARMUP,
    aliases=("constant_with_warmup",),
)
LINEAR = Diffusers(
    "diffusers.get_linear_schedule_with_warmup",
    _linear,
    _offer_linear,
    defaults={"f_min": 0.0, "f_max": 1.0},
    aliases=("linear",),
    **BOUNDED,
)
COSINE = Diffusers(
    "diffusers.get_cosine_schedule_with_warmup",
    factors.cosine,
    factors.offer_cosine,
    defaults={"num_cycles": 0.5},
    aliases=("cosine",),
    **BOUNDED,
)
POLYNOMIAL = DiffusersWithFloor(
    "diffusers.get_polynomial_decay_schedule_with_warmup",
    factors.polynomial,
    factors.offer_polynomial,
    defaults={"lr_end": 1e-7, "power": 1.0, "lr_init": None},
    aliases=("polynomial",),
    **BOUNDED,
)
RESTARTS = DiffusersWithRestarts(
    "diffusers.get_cosine_with_hard_restarts_schedule_with_warmup",
    factors.restarts,
    factors.offer_restarts,
    defaults={"num_cycles": 1},
    aliases=("cosine_with_restarts",),
    **BOUNDED,
)
PIECEWISE_CONSTANT = Diffusers(
    "diffusers.get_piecewise_constant_schedule",
    _piecewise,
    _offer_piecewise,
    required=("step_rules",),
    aliases=("piecewise_constant",),
)

SCHEDULERS = (CONSTANT, CONSTANT_WITH_WARMUP, LINEAR, COSINE, POLYNOMIAL, RESTARTS, PIECEWISE_CONSTANT)
FRAMEWORK = Framework(SCHEDULERS)
