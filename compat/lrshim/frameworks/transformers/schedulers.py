"""transformers.optimization, and the TrainingArguments that choose from it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from lrshim.errors import missing_settings, require
from lrshim.frameworks.torch.lambda_lr import LambdaFactory
from lrshim.frameworks.transformers import factors
from lrshim.frameworks.transformers.arguments import TrainerLauncher
from lrshim.frameworks.transformers.factors import BOUNDED, WARMUP, RelativeFloor
from lrshim.run.scheduler import Offers, Parsed, Settings
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve
from lrshim.schedule.values import snap

if TYPE_CHECKING:
    from lrshim.schedule.outline import Outline

_WSD_SHAPES = ("linear", "cosine", "1-sqrt")


class Transformers(LambdaFactory):
    """Its first alias is its `lr_scheduler_type`."""

    modules = ("transformers.",)
    launcher = TrainerLauncher()
    inert = ("num_training_steps", "num_warmup_steps")
    choices = {"warmup_type": _WSD_SHAPES, "decay_type": _WSD_SHAPES}  # noqa: RUF012

    def normalised(self, settings: Settings) -> dict[str, Any]:
        nested = settings.get("scheduler_specific_kwargs") or {}
        require(isinstance(nested, Mapping), "scheduler_specific_kwargs must be a dict")
        return {**{k: v for k, v in settings.items() if k != "scheduler_specific_kwargs"}, **nested}


class TransformersWithFloor(RelativeFloor, Transformers):
    def needed(self, settings: Settings, counter: float, saved: Parsed | None) -> Iterable[str]:
        floorless = "min_lr" in self.defaults and settings.get("min_lr") is None
        return (*self.required, *(("min_lr_rate",) if floorless else ()))


class TransformersWithRestarts(factors.Restarting, Transformers):
    pass


class Wsd(Transformers):
    def needed(self, settings: Settings, counter: float, saved: Parsed | None) -> Iterable[str]:
        if settings.keys() >= set(self.required) and not settings.keys() & {
            "num_stable_steps",
            "num_training_steps",
        }:
            cause = f"{self.name} needs the length of its stable part, or num_training_steps"
            raise missing_settings(cause, {"num_stable_steps": "a number"})
        return self.required

    def end(self, settings: Settings) -> float | None:
        return snap(settings["num_warmup_steps"] + _stable_steps(settings) + settings["num_decay_steps"])


def _inverse_sqrt(s: Settings) -> Curve:
    warmup = s["num_warmup_steps"]
    timescale = (warmup or 10_000) if s["timescale"] is None else s["timescale"]
    require(timescale > 0, f"timescale is {timescale}; give a positive number, or None for the warm-up's length")
    return factors.after_warmup(s, phases.inverse_sqrt(warmup, 1, pole=warmup - timescale))


def _floor(s: Settings) -> Any:
    require((s["min_lr"] is None) != (s["min_lr_rate"] is None), "Give exactly one of min_lr and min_lr_rate")
    return s["min_lr_rate"] if s["min_lr"] is None else s["min_lr"] / s["lr_init"]


def _cosine_one_step_early(s: Settings) -> Curve:
    warmup, first = s["num_warmup_steps"], s["warmup_lr_rate"]
    rise = phases.line(-1, 0, max(1, warmup) - 1, 1) if first is None else phases.line(0, first, max(1, warmup - 1), 1)
    decay = phases.cosine(warmup - 1, 1, warmup - 1 + factors.decay_length(s), _floor(s), s["num_cycles"])
    return Curve.of(rise.before(warmup), decay)


def _stable_steps(s: Settings) -> Any:
    if s["num_stable_steps"] is not None:
        return s["num_stable_steps"]
    require(s["num_training_steps"] is not None, "Give num_training_steps or num_stable_steps")
    return s["num_training_steps"] - s["num_warmup_steps"] - s["num_decay_steps"]


def _wsd(s: Settings) -> Curve:
    for name in ("warmup_type", "decay_type"):
        require(s[name] in _WSD_SHAPES, f"{name} is {s[name]!r}; give one of {', '.join(_WSD_SHAPES)}")
    warmup, floor = s["num_warmup_steps"], s["min_lr_ratio"]
    top, start = max(1, warmup), warmup + _stable_steps(s)
    end = start + max(1, s["num_decay_steps"])
    rises = {
        "linear": phases.line(0, floor, top, 1),
        "cosine": phases.cosine(0, floor, top, 1),
        "1-sqrt": phases.root(top, 1, 0, floor),
    }
    falls = {
        "linear": phases.line(start, 1, end, floor),
        "cosine": phases.cosine(start, 1, end, floor, s["num_cycles"]),
        "1-sqrt": phases.root(start, 1, end, floor),
    }
    return Curve.of(
        rises[s["warmup_type"]].before(warmup),
        phases.constant(1).before(start),
        falls[s["decay_type"]].before(start + s["num_decay_steps"]),
        phases.constant(floor),
    )


def _offer_inverse_sqrt(o: Outline) -> Offers:
    timescale = snap(o.warmup - o.pole)
    if timescale > 0:
        yield {"num_warmup_steps": o.warmup, **({} if timescale == o.warmup else {"timescale": timescale})}


def _offer_cosine_one_step_early(o: Outline) -> Offers:
    first = {"warmup_lr_rate": o.ratio(o.rise_from)} if o.rise else {}
    for offer in factors.offer_cosine(o, min_lr_rate=o.ratio(o.bottom), **first):
        warmup, end = offer["num_warmup_steps"] + 1, offer["num_training_steps"] + 1
        yield {**offer, **factors.lengths(warmup, end)}


def _offer_wsd(o: Outline) -> Offers:
    # A finished warm-up is left out, since Trainer would truncate a fractional one.
    warmup = o.rise_end
    for fall in [o.fall] if o.fall in _WSD_SHAPES else _WSD_SHAPES:
        yield {
            "num_warmup_steps": warmup,
            "num_stable_steps": snap(o.fall_start - warmup) if o.fall else o.far,
            "num_decay_steps": snap(o.fall_end - o.fall_start),
            **({"warmup_type": o.rise} if o.rise in _WSD_SHAPES[1:] else {}),
            "decay_type": fall,
            "min_lr_ratio": o.ratio(o.bottom if o.fall else o.rise_from),
        }


_FLOORED = {"num_cycles": 0.5, "min_lr": None, "min_lr_rate": None, "lr_init": None}
_COSINE_LAMBDA = "_get_cosine_schedule_with_warmup_lr_lambda"

CONSTANT = Transformers(
    "transformers.get_constant_schedule",
    factors.constant,
    factors.offer_constant,
    aliases=("constant",),
    partial_of="_get_constant_lambda",
)
CONSTANT_WITH_WARMUP = Transformers(
    "transformers.get_constant_schedule_with_warmup",
    factors.constant_with_warmup,
    factors.offer_constant_with_warmup,
    required=WARMUP,
    aliases=("constant_with_warmup",),
    partial_of="_get_constant_schedule_with_warmup_lr_lambda",
)
LINEAR = Transformers(
    "transformers.get_linear_schedule_with_warmup",
    factors.linear,
    factors.offer_linear,
    aliases=("linear",),
    partial_of="_get_linear_schedule_with_warmup_lr_lambda",
    **BOUNDED,
)
COSINE = Transformers(
    "transformers.get_cosine_schedule_with_warmup",
    factors.cosine,
    factors.offer_cosine,
    defaults={"num_cycles": 0.5},
    aliases=("cosine",),
    partial_of=_COSINE_LAMBDA,
    **BOUNDED,
)
INVERSE_SQRT = Transformers(
    "transformers.get_inverse_sqrt_schedule",
    _inverse_sqrt,
    _offer_inverse_sqrt,
    required=WARMUP,
    defaults={"timescale": None},
    aliases=("inverse_sqrt",),
    partial_of="_get_inverse_sqrt_schedule_lr_lambda",
)
COSINE_WITH_MIN_LR = TransformersWithFloor(
    "transformers.get_cosine_with_min_lr_schedule_with_warmup",
    lambda s: factors.cosine(s, floor=_floor(s)),
    lambda o: factors.offer_cosine(o, min_lr_rate=o.ratio(o.bottom)),
    defaults=_FLOORED,
    aliases=("cosine_with_min_lr",),
    partial_of=_COSINE_LAMBDA,
    **BOUNDED,
)
POLYNOMIAL = TransformersWithFloor(
    "transformers.get_polynomial_decay_schedule_with_warmup",
    factors.polynomial,
    factors.offer_polynomial,
    defaults={"lr_end": 1e-7, "power": 1.0, "lr_init": None},
    aliases=("polynomial",),
    partial_of="_get_polynomial_decay_schedule_with_warmup_lr_lambda",
    **BOUNDED,
)
RESTARTS = TransformersWithRestarts(
    "transformers.get_cosine_with_hard_restarts_schedule_with_warmup",
    factors.restarts,
    factors.offer_restarts,
    defaults={"num_cycles": 1},
    aliases=("cosine_with_restarts",),
    partial_of="_get_cosine_with_hard_restarts_schedule_with_warmup_lr_lambda",
    **BOUNDED,
)
WSD = Wsd(
    "transformers.get_wsd_schedule",
    _wsd,
    _offer_wsd,
    required=(*WARMUP, "num_decay_steps"),
    defaults={
        "num_training_steps": None,
        "num_stable_steps": None,
        "warmup_type": "linear",
        "decay_type": "cosine",
        "min_lr_ratio": 0,
        "num_cycles": 0.5,
    },
    aliases=("warmup_stable_decay", "wsd"),
    partial_of="_get_wsd_scheduler_lambda",
)
COSINE_WARMUP_WITH_MIN_LR = TransformersWithFloor(
    "transformers.get_cosine_with_min_lr_schedule_with_warmup_lr_rate",
    _cosine_one_step_early,
    _offer_cosine_one_step_early,
    defaults={**_FLOORED, "warmup_lr_rate": None},
    aliases=("cosine_warmup_with_min_lr",),
    partial_of="_get_cosine_with_min_lr_schedule_with_warmup_lr_rate_lambda",
    **BOUNDED,
)

SCHEDULERS = (
    CONSTANT,
    CONSTANT_WITH_WARMUP,
    LINEAR,
    COSINE,
    INVERSE_SQRT,
    COSINE_WITH_MIN_LR,
    POLYNOMIAL,
    RESTARTS,
    WSD,
    COSINE_WARMUP_WITH_MIN_LR,
)
