"""The LambdaLR factories in transformers.optimization."""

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


def _inverse_sqrt(settings: Settings) -> Curve:
    warmup = settings["num_warmup_steps"]
    timescale = (warmup or 10_000) if settings["timescale"] is None else settings["timescale"]
    require(timescale > 0, f"timescale is {timescale}; give a positive number, or None for the warm-up's length")
    return factors.after_warmup(settings, phases.inverse_sqrt(warmup, 1, pole=warmup - timescale))


def _min_factor(settings: Settings) -> Any:
    """Return the minimum learning rate as a fraction of the peak, from `min_lr_rate` or from `min_lr`."""
    require(
        (settings["min_lr"] is None) != (settings["min_lr_rate"] is None), "Give exactly one of min_lr and min_lr_rate"
    )
    return settings["min_lr_rate"] if settings["min_lr"] is None else settings["min_lr"] / settings["lr_init"]


def _cosine_one_step_early(settings: Settings) -> Curve:
    """Return the factor of `cosine_warmup_with_min_lr`, which runs one step ahead of `cosine_with_min_lr`."""
    warmup, first = settings["num_warmup_steps"], settings["warmup_lr_rate"]
    rise = phases.line(-1, 0, max(1, warmup) - 1, 1) if first is None else phases.line(0, first, max(1, warmup - 1), 1)
    decay = phases.cosine(
        warmup - 1, 1, warmup - 1 + factors.decay_length(settings), _min_factor(settings), settings["num_cycles"]
    )
    return Curve.of(rise.before(warmup), decay)


def _stable_steps(settings: Settings) -> Any:
    if settings["num_stable_steps"] is not None:
        return settings["num_stable_steps"]
    require(settings["num_training_steps"] is not None, "Give num_training_steps or num_stable_steps")
    return settings["num_training_steps"] - settings["num_warmup_steps"] - settings["num_decay_steps"]


def _wsd(settings: Settings) -> Curve:
    for name in ("warmup_type", "decay_type"):
        require(settings[name] in _WSD_SHAPES, f"{name} is {settings[name]!r}; give one of {', '.join(_WSD_SHAPES)}")
    warmup, min_factor = settings["num_warmup_steps"], settings["min_lr_ratio"]
    top, start = max(1, warmup), warmup + _stable_steps(settings)
    end = start + max(1, settings["num_decay_steps"])
    rises = {
        "linear": phases.line(0, min_factor, top, 1),
        "cosine": phases.cosine(0, min_factor, top, 1),
        "1-sqrt": phases.root(top, 1, 0, min_factor),
    }
    falls = {
        "linear": phases.line(start, 1, end, min_factor),
        "cosine": phases.cosine(start, 1, end, min_factor, settings["num_cycles"]),
        "1-sqrt": phases.root(start, 1, end, min_factor),
    }
    return Curve.of(
        rises[settings["warmup_type"]].before(warmup),
        phases.constant(1).before(start),
        falls[settings["decay_type"]].before(start + settings["num_decay_steps"]),
        phases.constant(min_factor),
    )


def _propose_inverse_sqrt(outline: Outline) -> Proposals:
    timescale = snap(outline.warmup - outline.pole)
    if timescale > 0:
        yield {"num_warmup_steps": outline.warmup, **({} if timescale == outline.warmup else {"timescale": timescale})}


def _propose_cosine_one_step_early(outline: Outline) -> Proposals:
    first = {"warmup_lr_rate": outline.ratio(outline.rise_from)} if outline.rise else {}
    for offer in factors.propose_cosine(outline, min_lr_rate=outline.ratio(outline.bottom), **first):
        warmup, end = offer["num_warmup_steps"] + 1, offer["num_training_steps"] + 1
        yield {**offer, **factors.lengths(warmup, end)}


def _propose_wsd(outline: Outline) -> Proposals:
    # A finished warm-up is left out, since Trainer would truncate a fractional one.
    warmup = outline.rise_end
    for fall in [outline.fall] if outline.fall in _WSD_SHAPES else _WSD_SHAPES:
        yield {
            "num_warmup_steps": warmup,
            "num_stable_steps": snap(outline.fall_start - warmup) if outline.fall else outline.far,
            "num_decay_steps": snap(outline.fall_end - outline.fall_start),
            **({"warmup_type": outline.rise} if outline.rise in _WSD_SHAPES[1:] else {}),
            "decay_type": fall,
            "min_lr_ratio": outline.ratio(outline.bottom if outline.fall else outline.rise_from),
        }


_MIN_LR_DEFAULTS = {"num_cycles": 0.5, "min_lr": None, "min_lr_rate": None, "lr_init": None}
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
        lambda settings: factors.cosine(settings, min_factor=_min_factor(settings)),
        defaults=_MIN_LR_DEFAULTS,
        **BOUNDED_WITH_MIN_LR,
    ),
    lambda outline: factors.propose_cosine(outline, min_lr_rate=outline.ratio(outline.bottom)),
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
        defaults={**_MIN_LR_DEFAULTS, "warmup_lr_rate": None},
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
