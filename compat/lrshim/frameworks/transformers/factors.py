"""The factors that transformers defined, and that diffusers, LLM Studio and PixArt took over."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any

from lrshim.errors import missing_settings, require
from lrshim.frameworks.torch.lambda_lr import LambdaFactory
from lrshim.run.scheduler import Offers, Parsed, Settings, Setup
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve, Phase
from lrshim.schedule.values import is_whole, snap, tidy

if TYPE_CHECKING:
    from lrshim.schedule.outline import Outline

WARMUP = ("num_warmup_steps",)
#: What each factory with a warm-up and a length has in common.
BOUNDED: dict[str, Any] = {"required": (*WARMUP, "num_training_steps"), "ends_at": "num_training_steps"}
#: Up to here each wave is a phase of its own, which every release of lrshim reads.
_MOST_LISTED = 100


def after_warmup(s: Settings, *later: Phase, top: float = 1) -> Curve:
    warmup = s["num_warmup_steps"]
    return Curve.of(phases.line(0, 0, max(1, warmup), top).before(warmup), *later)


def decay_length(s: Settings) -> float:
    length: float = max(1, s["num_training_steps"] - s["num_warmup_steps"])
    return length


def constant(s: Settings) -> Curve:
    return Curve.of(phases.constant(1))


def constant_with_warmup(s: Settings) -> Curve:
    return after_warmup(s, phases.constant(1))


def linear(s: Settings, clamp: float = 0) -> Curve:
    end = s["num_training_steps"]
    return after_warmup(s, phases.line(end - decay_length(s), 1, end, 0, clamp))


def cosine(s: Settings, floor: float = 0, clamp: float = 0) -> Curve:
    start = s["num_warmup_steps"]
    return after_warmup(s, phases.cosine(start, 1, start + decay_length(s), floor, s["num_cycles"], clamp))


def restarts(s: Settings) -> Curve:
    start, length, cycles = s["num_warmup_steps"], decay_length(s), s["num_cycles"]
    require(cycles >= 0, f"num_cycles is {cycles}; give a number of 0 or more")
    if cycles > _MOST_LISTED:
        return after_warmup(
            s, phases.restarting(start, 1, start + length, 0, cycles).before(start + length), phases.constant(0)
        )
    waves = [] if cycles else [phases.constant(1).before(start + length)]
    for index in range(math.ceil(cycles)):
        begin, end = start + index * length / cycles, start + (index + 1) * length / cycles
        restart = end
        if abs(end - round(end)) < 1e-6:
            # Rounding decides whether the stock function has restarted by this very step.
            on_time = cycles * ((round(end) - start) / length) >= index + 1
            restart = round(end) if on_time else round(end) + 1e-6
        waves.append(phases.cosine(begin, 1, end, 0).before(min(restart, start + length)))
    return after_warmup(s, *waves, phases.constant(0))


def polynomial(s: Settings) -> Curve:
    lr_init, lr_end = s["lr_init"], s["lr_end"]
    require(lr_init > lr_end, f"lr_end ({lr_end}) must be below the optimizer's lr ({lr_init})")
    floor, end = lr_end / lr_init, s["num_training_steps"]
    decay = phases.polynomial(s["num_warmup_steps"], 1, end, floor, s["power"])
    return after_warmup(s, decay.through(end), phases.constant(floor))


class Restarting(LambdaFactory):
    def stock_rate(self, setup: Setup, group: Settings) -> Curve:
        curve = self.rate(setup.settings, group)
        if not is_whole(setup.counter):
            require(setup.settings["num_cycles"] <= _MOST_LISTED, "Rounding would decide at some restart")
            ahead = (stretch.start - setup.counter for stretch in curve.stretches(setup.counter - 1e-5))
            on_a_step = [ticks for ticks in islice(ahead, 1, None) if abs(ticks - round(ticks)) < 1e-5]
            require(not on_a_step, "Rounding would decide whether the stock function has restarted")
        return curve


class RelativeFloor(LambdaFactory):
    """A factory that divides an absolute floor by `optimizer.defaults["lr"]`, here called lr_init."""

    default_lr_setting = "lr_init"

    def _floor_setting(self, settings: Settings) -> str:
        return next((name for name in ("lr_end", "min_lr") if settings.get(name) is not None), "")

    def needed(self, settings: Settings, counter: float, saved: Parsed | None) -> Iterable[str]:
        return self.required

    def complete(self, setup: Setup, rates: Sequence[float]) -> tuple[Setup, float]:
        s, bases = setup.settings, self.base_lrs(setup)
        if s["lr_init"] is not None or not self._floor_setting(s):
            return setup, 0
        # Past the warm-up, the saved rates confirm or refute that it is the first group's.
        confirmed = rates and setup.counter > s["num_warmup_steps"]
        if len(set(bases)) > 1 and not confirmed and s[self._floor_setting(s)]:
            cause = f"The groups' base rates differ, and {self.name} scales its floor by the optimizer's own lr"
            raise missing_settings(cause, {"lr_init": "the lr that the optimizer was built with"})
        return replace(setup, settings={**s, "lr_init": bases[0]}), 0

    def spread(self, settings: Settings, outlines: Sequence[Outline]) -> tuple[Settings, list[dict[str, Any]]]:
        first, settings = outlines[0].peak, dict(settings)
        if "lr_end" in settings:
            settings["lr_end"] = tidy(settings["lr_end"] * (first / settings["lr_init"]))
            settings["lr_init"] = first
        return super().spread(settings, outlines)

    def stock_rate(self, setup: Setup, group: Settings) -> Curve:
        s = setup.settings
        require(s["num_warmup_steps"] != s["num_training_steps"], "The stock function divides by zero")
        return self.rate({**s, "lr_init": self.base_lrs(setup)[0]}, group)

    def arguments(self, setup: Setup) -> dict[str, Any]:
        return {name: value for name, value in super().arguments(setup).items() if name != "lr_init"}

    def advice(self, setup: Setup) -> Iterable[str]:
        yield from super().advice(setup)
        if floor := self._floor_setting(setup.settings):
            yield f"Build the optimizer with lr={self.base_lrs(setup)[0]!r}: {floor} is measured against it."


def lengths(warmup: float | None, end: float | None, **others: Any) -> dict[str, Any]:
    return {"num_warmup_steps": warmup, "num_training_steps": end, **others}


def offer_constant(o: Outline) -> Offers:
    return [{}]


def offer_constant_with_warmup(o: Outline) -> Offers:
    return [{"num_warmup_steps": o.rise_end}]


def offer_linear(o: Outline) -> Offers:
    return [lengths(o.warmup, o.reaches(0))]


def offer_cosine(o: Outline, **others: Any) -> Offers:
    yield lengths(o.warmup, o.fall_end, **others)
    if o.fall and o.fall_start < o.last != o.fall_end:
        # The same wave, for a launcher that takes num_training_steps to be the run's length.
        cycles = (o.last - o.fall_start) / (o.fall_end - o.fall_start) / 2
        yield lengths(o.warmup, o.last, num_cycles=tidy(cycles), **others)


def offer_restarts(o: Outline) -> Offers:
    """With the waves that are over, the lengths are the source's own, and so is the rounding at each restart."""
    end, period = o.held_from or o.last, o.fall_end - o.fall_start
    for start in [*([] if o.first_cycle is None else [o.first_cycle]), *([o.warmup] if o.cycles > 1 else [])]:
        cycles = (end - start) / period
        yield lengths(
            start, end, num_cycles=snap(round(cycles, 9) if abs(round(cycles, 9) - cycles) < 1e-11 else cycles)
        )


def offer_polynomial(o: Outline) -> Offers:
    if o.peak > o.bottom:
        power = o.power if o.fall == "power" else 1.0
        yield lengths(o.warmup, o.fall_end, lr_end=o.bottom, power=power, lr_init=o.peak)
