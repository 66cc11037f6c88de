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


def _part(s: Settings, name: str) -> Any:
    """The length of the warm-up or of the decay."""
    require(s[name] is not None or s[f"{name}_fraction"] is not None, f"Give {name} or {name}_fraction")
    return round(s["t_max"] * s[f"{name}_fraction"]) if s[name] is None else s[name]


def _after_warmup(s: Settings, *later: Phase, top: float | None = None) -> Curve:
    end = _part(s, "warmup")
    return Curve.of(
        phases.line(0, s["warmup_min_lr"], end, s["initial_lr"] if top is None else top).before(end), *later
    )


def _to_alpha(fall: Callable[..., Phase], s: Settings) -> Curve:
    floor = s["initial_lr"] * s["alpha_f"]
    return _after_warmup(
        s, fall(_part(s, "warmup"), s["initial_lr"], s["t_max"], floor).before(s["t_max"]), phases.constant(floor)
    )


def _half_cosine(s: Settings) -> Curve:
    start, end, floor = _part(s, "warmup"), s["t_max"], s["initial_lr"] * s["alpha_f"]
    fall = phases.cosine(2 * start - end, s["initial_lr"], end, floor).before(end)
    return _after_warmup(s, fall, phases.constant(floor), top=(s["initial_lr"] + floor) / 2)


def _inverse_root(s: Settings) -> Curve:
    floor = s["initial_lr"] * s["alpha_f"]
    return _after_warmup(s, replace(phases.inverse_sqrt(_part(s, "warmup"), s["initial_lr"] - floor), offset=floor))


def _cooled(curve: Curve, s: Settings, top: float | None = None) -> Curve:
    start = s["t_max"] - _part(s, "decay")
    fall = phases.line(start, curve.at(start) if top is None else top, s["t_max"], s["decay_min_lr"])
    return curve.then(start if top is None else max(start, _part(s, "warmup") + 0.5), Curve.of(fall))


def _level(s: Settings) -> Curve:
    return _after_warmup(s, phases.constant(s["initial_lr"]))


def _power(s: Settings) -> Curve:
    return _cooled(_after_warmup(s, Phase(0.0, s["initial_lr"], "power", s["b"], 0, _part(s, "warmup"))), s)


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
    _scheduler("ConstantScheduler", "constant", lambda s: Curve.of(phases.constant(s["initial_lr"]))),
    _scheduler("ConstantWithWarmup", "constant_with_warmup", _level, **_WARMUP),
    _scheduler("CosWithWarmup", "cos_with_warmup", partial(_to_alpha, phases.cosine), alpha_f=0.1, **_WARMUP),
    _scheduler("LinearWithWarmup", "linear_with_warmup", partial(_to_alpha, phases.line), alpha_f=0.1, **_WARMUP),
    _scheduler("HalfCosWithWarmup", "half_cos_with_warmup", _half_cosine, alpha_f=0.1, **_WARMUP),
    _scheduler("InvSqrtWithWarmup", "inv_sqrt_with_warmup", _inverse_root, alpha_f=0.1, **_WARMUP),
    _scheduler("WSD", "wsd", lambda s: _cooled(_level(s), s, s["initial_lr"]), **_WARMUP, **_DECAY),
    _scheduler("PowerLR", "power_lr", _power, b=-0.51, **_WARMUP, **_DECAY),
    _scheduler(
        "CosWithWarmupAndLinearDecay",
        "cos_with_warmup_and_linear_decay",
        lambda s: _cooled(_to_alpha(phases.cosine, s), s),
        alpha_f=0.1,
        **_WARMUP,
        **_DECAY,
    ),
)
