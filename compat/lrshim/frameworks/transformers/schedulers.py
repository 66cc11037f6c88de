"""transformers.optimization, and the TrainingArguments that choose from it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from lrshim.errors import missing_settings, require
from lrshim.frameworks.torch.lambda_lr import LambdaFormula, LambdaState, lambda_scheduler
from lrshim.frameworks.transformers import factors
from lrshim.frameworks.transformers.arguments import TrainerLauncher
from lrshim.frameworks.transformers.factors import BOUNDED, BOUNDED_WITH_MIN_LR, WARMUP
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve
from lrshim.schedule.values import snap
from lrshim.scheduler import Parsed, Proposals, Settings

if TYPE_CHECKING:
    from lrshim.schedule.outline import Outline

_WSD_SHAPES = ("linear", "cosine", "1-sqrt")


class _Formula(LambdaFormula):
    ignored_arguments = ("num_training_steps", "num_warmup_steps")
    choices = {"warmup_type": _WSD_SHAPES, "decay_type": _WSD_SHAPES}  # noqa: RUF012

    def normalise(self, settings: Settings) -> dict[str, Any]:
        nested = settings.get("scheduler_specific_kwargs") or {}
        require(isinstance(nested, Mapping), "scheduler_specific_kwargs must be a dict")
        return {**{name: value for name, value in settings.items() if name != "scheduler_specific_kwargs"}, **nested}


class _CosineWithMinLrState(factors.MinLrState):
    def needed_settings(self, settings: Settings, counter: float, parsed: Parsed | None) -> Iterable[str]:
        required = self.formula.required
        return (*required, "min_lr_rate") if settings.get("min_lr") is None else required


class _WsdFormula(_Formula):
    def end(self, settings: Settings) -> float | None:
        return snap(settings["num_warmup_steps"] + _stable_steps(settings) + settings["num_decay_steps"])


class _WsdState(LambdaState):
    def needed_settings(self, settings: Settings, counter: float, parsed: Parsed | None) -> Iterable[str]:
        has_a_length = "num_stable_steps" in settings or "num_training_steps" in settings
        if settings.keys() >= set(self.formula.required) and not has_a_length:
            cause = f"{self.formula.name} needs the length of its stable part, or num_training_steps"
            raise missing_settings(cause, {"num_stable_steps": "a number"})
        return self.formula.required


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


def _propose_inverse_sqrt(o: Outline) -> Proposals:
    timescale = snap(o.warmup - o.pole)
    if timescale > 0:
        yield {"num_warmup_steps": o.warmup, **({} if timescale == o.warmup else {"timescale": timescale})}


def _propose_cosine_one_step_early(o: Outline) -> Proposals:
    first = {"warmup_lr_rate": o.ratio(o.rise_from)} if o.rise else {}
    for offer in factors.propose_cosine(o, min_lr_rate=o.ratio(o.bottom), **first):
        warmup, end = offer["num_warmup_steps"] + 1, offer["num_training_steps"] + 1
        yield {**offer, **factors.lengths(warmup, end)}


def _propose_wsd(o: Outline) -> Proposals:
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

#: Each scheduler's first alias is its `lr_scheduler_type`.
_scheduler = partial(lambda_scheduler, modules=("transformers.",), launcher=TrainerLauncher())

CONSTANT = _scheduler(
    _Formula("transformers.get_constant_schedule", factors.constant),
    factors.propose_constant,
    "constant",
    partial_of="_get_constant_lambda",
)
CONSTANT_WITH_WARMUP = _scheduler(
    _Formula("transformers.get_constant_schedule_with_warmup", factors.constant_with_warmup, required=WARMUP),
    factors.propose_constant_with_warmup,
    "constant_with_warmup",
    partial_of="_get_constant_schedule_with_warmup_lr_lambda",
)
LINEAR = _scheduler(
    _Formula("transformers.get_linear_schedule_with_warmup", factors.linear, **BOUNDED),
    factors.propose_linear,
    "linear",
    partial_of="_get_linear_schedule_with_warmup_lr_lambda",
)
COSINE = _scheduler(
    _Formula("transformers.get_cosine_schedule_with_warmup", factors.cosine, defaults={"num_cycles": 0.5}, **BOUNDED),
    factors.propose_cosine,
    "cosine",
    partial_of=_COSINE_LAMBDA,
)
INVERSE_SQRT = _scheduler(
    _Formula("transformers.get_inverse_sqrt_schedule", _inverse_sqrt, required=WARMUP, defaults={"timescale": None}),
    _propose_inverse_sqrt,
    "inverse_sqrt",
    partial_of="_get_inverse_sqrt_schedule_lr_lambda",
)
COSINE_WITH_MIN_LR = _scheduler(
    _Formula(
        "transformers.get_cosine_with_min_lr_schedule_with_warmup",
        lambda s: factors.cosine(s, floor=_floor(s)),
        defaults=_FLOORED,
        **BOUNDED_WITH_MIN_LR,
    ),
    lambda o: factors.propose_cosine(o, min_lr_rate=o.ratio(o.bottom)),
    "cosine_with_min_lr",
    partial_of=_COSINE_LAMBDA,
    saved=_CosineWithMinLrState,
    target=factors.MinLrTarget,
)
POLYNOMIAL = _scheduler(
    _Formula(
        "transformers.get_polynomial_decay_schedule_with_warmup",
        factors.polynomial,
        defaults={"lr_end": 1e-7, "power": 1.0, "lr_init": None},
        **BOUNDED_WITH_MIN_LR,
    ),
    factors.propose_polynomial,
    "polynomial",
    partial_of="_get_polynomial_decay_schedule_with_warmup_lr_lambda",
    saved=factors.MinLrState,
    target=factors.MinLrTarget,
)
RESTARTS = _scheduler(
    _Formula(
        "transformers.get_cosine_with_hard_restarts_schedule_with_warmup",
        factors.restarts,
        defaults={"num_cycles": 1},
        **BOUNDED,
    ),
    factors.propose_restarts,
    "cosine_with_restarts",
    partial_of="_get_cosine_with_hard_restarts_schedule_with_warmup_lr_lambda",
    target=factors.RestartsTarget,
)
WSD = _scheduler(
    _WsdFormula(
        "transformers.get_wsd_schedule",
        _wsd,
        required=(*WARMUP, "num_decay_steps"),
        defaults={
            "num_training_steps": None,
            "num_stable_steps": None,
            "warmup_type": "linear",
            "decay_type": "cosine",
            "min_lr_ratio": 0,
            "num_cycles": 0.5,
        },
    ),
    _propose_wsd,
    "warmup_stable_decay",
    "wsd",
    partial_of="_get_wsd_scheduler_lambda",
    saved=_WsdState,
)
COSINE_WARMUP_WITH_MIN_LR = _scheduler(
    _Formula(
        "transformers.get_cosine_with_min_lr_schedule_with_warmup_lr_rate",
        _cosine_one_step_early,
        defaults={**_FLOORED, "warmup_lr_rate": None},
        **BOUNDED_WITH_MIN_LR,
    ),
    _propose_cosine_one_step_early,
    "cosine_warmup_with_min_lr",
    partial_of="_get_cosine_with_min_lr_schedule_with_warmup_lr_rate_lambda",
    saved=_CosineWithMinLrState,
    target=factors.MinLrTarget,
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
