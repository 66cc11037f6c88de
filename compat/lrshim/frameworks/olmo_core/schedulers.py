"""OLMo-core's schedulers, which count steps or tokens and save no state."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from lrshim.errors import require
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve, Phase
from lrshim.scheduler import Formula, LiveObject, SavedState, Scheduler, Settings


def _length_of(settings: Settings, name: str) -> Any:
    """Return the length of the "warmup" or the "decay", which is given as a number or as a fraction of `t_max`."""
    require(settings[name] is not None or settings[f"{name}_fraction"] is not None, f"Give {name} or {name}_fraction")
    return round(settings["t_max"] * settings[f"{name}_fraction"]) if settings[name] is None else settings[name]


def _with_warmup(settings: Settings, *later: Phase, top: float | None = None) -> Curve:
    end = _length_of(settings, "warmup")
    return Curve.of(
        phases.line(0, settings["warmup_min_lr"], end, settings["initial_lr"] if top is None else top).before(end),
        *later,
    )


def _decay_to_alpha(fall: Callable[..., Phase], settings: Settings) -> Curve:
    """Return a warm-up, then a decay of the shape `fall` to the fraction `alpha_f` of the peak, which is then held."""
    min_lr = settings["initial_lr"] * settings["alpha_f"]
    return _with_warmup(
        settings,
        fall(_length_of(settings, "warmup"), settings["initial_lr"], settings["t_max"], min_lr).before(
            settings["t_max"]
        ),
        phases.constant(min_lr),
    )


def _half_cosine(settings: Settings) -> Curve:
    start, end, min_lr = _length_of(settings, "warmup"), settings["t_max"], settings["initial_lr"] * settings["alpha_f"]
    fall = phases.cosine(2 * start - end, settings["initial_lr"], end, min_lr).before(end)
    return _with_warmup(settings, fall, phases.constant(min_lr), top=(settings["initial_lr"] + min_lr) / 2)


def _inverse_root(settings: Settings) -> Curve:
    min_lr = settings["initial_lr"] * settings["alpha_f"]
    return _with_warmup(
        settings,
        replace(phases.inverse_sqrt(_length_of(settings, "warmup"), settings["initial_lr"] - min_lr), offset=min_lr),
    )


def _with_linear_decay(curve: Curve, settings: Settings, top: float | None = None) -> Curve:
    """Return `curve` with its last `decay` steps replaced by a line to `decay_min_lr`.

    The line starts from the curve's own value. If `top` is given, it starts from `top` and yields to the warm-up.
    """
    start = settings["t_max"] - _length_of(settings, "decay")
    fall = phases.line(start, curve.at(start) if top is None else top, settings["t_max"], settings["decay_min_lr"])
    return curve.then(start if top is None else max(start, _length_of(settings, "warmup") + 0.5), Curve.of(fall))


def _constant_with_warmup(settings: Settings) -> Curve:
    return _with_warmup(settings, phases.constant(settings["initial_lr"]))


def _power(settings: Settings) -> Curve:
    return _with_linear_decay(
        _with_warmup(
            settings, Phase(0.0, settings["initial_lr"], "power", settings["b"], 0, _length_of(settings, "warmup"))
        ),
        settings,
    )


class _Formula(Formula):
    """OLMo-core evaluates optimizer step k at k + 1, or at the tokens seen up to and including that step's batch."""

    group_keys = ("initial_lr",)
    signed_settings = ("b", "tokens_ahead")

    def lr_curve(self, settings: Settings, group: Settings) -> Curve:
        per_step = settings["tokens_per_batch"] or 1
        return super().lr_curve(settings, group).moved(settings["tokens_ahead"] + per_step, 0, 1 / per_step)

    def end(self, settings: Settings) -> float | None:
        end: float = (settings["t_max"] - settings["tokens_ahead"]) / (settings["tokens_per_batch"] or 1)
        return end


def _scheduler(class_name: str, alias: str, shape: Callable[[Settings], Curve], **defaults: Any) -> Scheduler:
    defaults |= {"tokens_per_batch": None, "tokens_ahead": 0}
    formula = _Formula(f"olmo_core.{class_name}", shape, required=("t_max",), defaults=defaults)
    live = LiveObject(formula, ("olmo_core.",))
    return Scheduler(formula, SavedState(formula), live, aliases=(alias,))


_WARMUP: dict[str, Any] = {"warmup": None, "warmup_fraction": None, "warmup_min_lr": 0.0}
_DECAY: dict[str, Any] = {"decay": None, "decay_fraction": 0.1, "decay_min_lr": 0.0}
SCHEDULERS = (
    _scheduler("ConstantScheduler", "constant", lambda settings: Curve.of(phases.constant(settings["initial_lr"]))),
    _scheduler("ConstantWithWarmup", "constant_with_warmup", _constant_with_warmup, **_WARMUP),
    _scheduler("CosWithWarmup", "cos_with_warmup", partial(_decay_to_alpha, phases.cosine), alpha_f=0.1, **_WARMUP),
    _scheduler("LinearWithWarmup", "linear_with_warmup", partial(_decay_to_alpha, phases.line), alpha_f=0.1, **_WARMUP),
    _scheduler("HalfCosWithWarmup", "half_cos_with_warmup", _half_cosine, alpha_f=0.1, **_WARMUP),
    _scheduler("InvSqrtWithWarmup", "inv_sqrt_with_warmup", _inverse_root, alpha_f=0.1, **_WARMUP),
    _scheduler(
        "WSD",
        "wsd",
        lambda settings: _with_linear_decay(_constant_with_warmup(settings), settings, settings["initial_lr"]),
        **_WARMUP,
        **_DECAY,
    ),
    _scheduler("PowerLR", "power_lr", _power, b=-0.51, **_WARMUP, **_DECAY),
    _scheduler(
        "CosWithWarmupAndLinearDecay",
        "cos_with_warmup_and_linear_decay",
        lambda settings: _with_linear_decay(_decay_to_alpha(phases.cosine, settings), settings),
        alpha_f=0.1,
        **_WARMUP,
        **_DECAY,
    ),
)
