"""bmtrain.lr_scheduler: five classes that save the same four keys."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from lrshim.errors import require
from lrshim.run.scheduler import Offers, Parsed, Scheduler, Settings, Setup, amount, value_of
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve, Phase

if TYPE_CHECKING:
    from lrshim.schedule.outline import Outline

SAVED_SETTINGS = ("start_lr", "warmup_iter", "end_iter")


@dataclass(frozen=True, eq=False, kw_only=True)
class Bmtrain(Scheduler):
    needs_a_warmup: bool = False
    #: What the stock constructor must be given besides the settings.
    also_built_with: Settings = field(default_factory=dict)

    peak_setting = "start_lr"
    start_setting = ("num_iter", 0)
    signed = ("warmup_iter", "end_iter")
    modules = ("bmtrain.",)

    def matches(self, state: Settings) -> bool:
        return bool(state.keys() & {"num_iter", "end_iter"}) and not state.keys() & {"_start_lr", "decay_style"}

    def parse(self, state: Settings) -> Parsed:
        settings = {name: value_of(state, name) for name in SAVED_SETTINGS}
        return Parsed(amount(value_of(state, "num_iter"), "num_iter"), settings)

    def stock_rate(self, setup: Setup, group: Settings) -> Curve:
        warmed_up = setup.settings["warmup_iter"] > 0
        require(warmed_up or not self.needs_a_warmup, f"Stock {self.name} crashes without a warm-up")
        return self.rate(setup.settings, group)

    def arguments(self, setup: Setup) -> dict[str, Any]:
        return {**super().arguments(setup), **self.also_built_with}

    def state_dict(self, setup: Setup) -> dict[str, Any]:
        return {**{name: setup.settings[name] for name in SAVED_SETTINGS}, "num_iter": setup.counter}

    def advice(self, setup: Setup) -> Iterable[str]:
        yield f"Build {self.name} itself: bmtrain's state does not say which class it is for."


def _after_warmup(s: Settings, peak: float, *decay: Phase) -> Curve:
    warmup = phases.line(0, 0, s["warmup_iter"], peak).before(s["warmup_iter"])
    return Curve.of(warmup.called("warmup"), *(phase.called("decay") for phase in decay))


def _no_decay(s: Settings) -> Curve:
    return _after_warmup(s, s["start_lr"], phases.constant(s["start_lr"]))


def _linear(s: Settings) -> Curve:
    return _after_warmup(s, s["start_lr"], phases.line(s["warmup_iter"], s["start_lr"], s["end_iter"], 0))


def _cosine(s: Settings) -> Curve:
    start = s["warmup_iter"]
    end = start + max(1, s["end_iter"] - start)
    return _after_warmup(s, s["start_lr"], phases.cosine(start, s["start_lr"], end, 0))


def _noam(s: Settings) -> Curve:
    start = max(1, s["warmup_iter"])
    peak = s["start_lr"] / math.sqrt(start)
    return _after_warmup(s, peak, phases.constant(s["start_lr"]).before(1), phases.inverse_sqrt(start, peak))


def _exponential(s: Settings) -> Curve:
    return _after_warmup(s, s["start_lr"], phases.exponential(s["warmup_iter"], s["start_lr"], s["gamma"]))


def _offer(peak: float, warmup: float, end: float, **others: float) -> Offers:
    return [{"start_lr": peak, "warmup_iter": warmup, "end_iter": end, **others}]


def _offer_noam(o: Outline) -> Offers:
    return _offer(o.peak * math.sqrt(max(1, o.warmup)), max(1, o.warmup), o.last)


def _offer_exponential(o: Outline) -> Offers:
    return _offer(o.peak, o.warmup, o.last, gamma=float(f"{0.5 ** (1 / o.half_life):.16g}"))


_COMMON: dict[str, Any] = {"required": SAVED_SETTINGS, "ends_at": "end_iter"}

NO_DECAY = Bmtrain("bmtrain.NoDecay", _no_decay, lambda o: _offer(o.peak, o.rise_end, o.last), **_COMMON)
LINEAR = Bmtrain(
    "bmtrain.Linear",
    _linear,
    lambda o: _offer(o.peak, o.warmup, o.reaches(0)),
    divides_by=lambda s: s["end_iter"] - s["warmup_iter"],
    **_COMMON,
)
COSINE = Bmtrain("bmtrain.Cosine", _cosine, lambda o: _offer(o.peak, o.warmup, o.fall_end), **_COMMON)
NOAM = Bmtrain("bmtrain.Noam", _noam, _offer_noam, needs_a_warmup=True, **_COMMON)
EXPONENTIAL = Bmtrain(
    "bmtrain.Exponential",
    _exponential,
    _offer_exponential,
    defaults={"gamma": 0.95},
    unsaved=("gamma",),
    needs_a_warmup=True,
    also_built_with={"num_iter": 0},  # it requires that, and crashes if it is past the warm-up
    **_COMMON,
)
