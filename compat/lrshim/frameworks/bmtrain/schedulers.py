"""bmtrain.lr_scheduler: five classes that save the same four keys."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from lrshim.errors import require
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve, Phase
from lrshim.scheduler import Formula, LiveObject, Parsed, Proposals, SavedState, Scheduler, Settings, Setup, Target
from lrshim.scheduler.saved import require_number, saved_value

if TYPE_CHECKING:
    from lrshim.schedule.outline import Outline

SAVED_SETTINGS = ("start_lr", "warmup_iter", "end_iter")


class _Formula(Formula):
    peak_setting = "start_lr"
    start_setting = ("num_iter", 0)
    signed_settings = ("warmup_iter", "end_iter")


class _State(SavedState):
    def matches(self, state: Settings) -> bool:
        return bool(state.keys() & {"num_iter", "end_iter"}) and not state.keys() & {"_start_lr", "decay_style"}

    def parse(self, state: Settings) -> Parsed:
        settings = {name: saved_value(state, name) for name in SAVED_SETTINGS}
        return Parsed(require_number(saved_value(state, "num_iter"), "num_iter"), settings)


class _Target(Target):
    def state_dict(self, setup: Setup) -> dict[str, Any]:
        return {**{name: setup.settings[name] for name in SAVED_SETTINGS}, "num_iter": setup.counter}

    def advice(self, setup: Setup) -> Iterable[str]:
        yield f"Build {self.formula.name} itself: bmtrain's state does not say which class saved it."


class _TargetWithWarmup(_Target):
    """A stock class that crashes unless `warmup_iter` is positive."""

    def stock_lr_curve(self, setup: Setup, group: Settings) -> Curve:
        require(setup.settings["warmup_iter"] > 0, f"Stock {self.formula.name} crashes without a warm-up")
        return super().stock_lr_curve(setup, group)


class _ExponentialTarget(_TargetWithWarmup):
    def constructor_arguments(self, setup: Setup) -> dict[str, Any]:
        # The stock constructor requires num_iter, and crashes if that is past the warm-up.
        return {**super().constructor_arguments(setup), "num_iter": 0}


def _with_warmup(settings: Settings, peak: float, *decay: Phase) -> Curve:
    """Return a linear warm-up to `peak` and then `decay`, with the phases named for the adapter's two hooks."""
    warmup = phases.line(0, 0, settings["warmup_iter"], peak).before(settings["warmup_iter"])
    return Curve.of(warmup.called("warmup"), *(phase.called("decay") for phase in decay))


def _no_decay(settings: Settings) -> Curve:
    return _with_warmup(settings, settings["start_lr"], phases.constant(settings["start_lr"]))


def _linear(settings: Settings) -> Curve:
    return _with_warmup(
        settings,
        settings["start_lr"],
        phases.line(settings["warmup_iter"], settings["start_lr"], settings["end_iter"], 0),
    )


def _cosine(settings: Settings) -> Curve:
    start = settings["warmup_iter"]
    end = start + max(1, settings["end_iter"] - start)
    return _with_warmup(settings, settings["start_lr"], phases.cosine(start, settings["start_lr"], end, 0))


def _noam(settings: Settings) -> Curve:
    start = max(1, settings["warmup_iter"])
    peak = settings["start_lr"] / math.sqrt(start)
    return _with_warmup(
        settings, peak, phases.constant(settings["start_lr"]).before(1), phases.inverse_sqrt(start, peak)
    )


def _exponential(settings: Settings) -> Curve:
    return _with_warmup(
        settings,
        settings["start_lr"],
        phases.exponential(settings["warmup_iter"], settings["start_lr"], settings["gamma"]),
    )


def _proposal(peak: float, warmup: float, end: float, **others: float) -> Proposals:
    return [{"start_lr": peak, "warmup_iter": warmup, "end_iter": end, **others}]


def _propose_noam(outline: Outline) -> Proposals:
    return _proposal(outline.peak * math.sqrt(max(1, outline.warmup)), max(1, outline.warmup), outline.last)


def _propose_exponential(outline: Outline) -> Proposals:
    return _proposal(outline.peak, outline.warmup, outline.last, gamma=float(f"{0.5 ** (1 / outline.half_life):.16g}"))


def _scheduler(
    class_name: str,
    shape: Callable[[Settings], Curve],
    propose: Callable[[Outline], Proposals],
    target: type[_Target] = _Target,
    divisor: Callable[[Settings], float] | None = None,
    **unsaved_defaults: Any,
) -> Scheduler:
    formula = _Formula(
        f"bmtrain.{class_name}", shape, required=SAVED_SETTINGS, defaults=unsaved_defaults, end_setting="end_iter"
    )
    saved = _State(formula, unsaved=tuple(unsaved_defaults))
    return Scheduler(formula, saved, LiveObject(formula, ("bmtrain.",)), target(saved, propose, divisor=divisor))


NO_DECAY = _scheduler("NoDecay", _no_decay, lambda outline: _proposal(outline.peak, outline.rise_end, outline.last))
LINEAR = _scheduler(
    "Linear",
    _linear,
    lambda outline: _proposal(outline.peak, outline.warmup, outline.reaches(0)),
    divisor=lambda settings: settings["end_iter"] - settings["warmup_iter"],
)
COSINE = _scheduler("Cosine", _cosine, lambda outline: _proposal(outline.peak, outline.warmup, outline.fall_end))
NOAM = _scheduler("Noam", _noam, _propose_noam, _TargetWithWarmup)
EXPONENTIAL = _scheduler("Exponential", _exponential, _propose_exponential, _ExponentialTarget, gamma=0.95)

SCHEDULERS = (NO_DECAY, LINEAR, COSINE, NOAM, EXPONENTIAL)
