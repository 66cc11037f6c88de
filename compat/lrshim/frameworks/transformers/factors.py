"""The LambdaLR factors that transformers defined, and that diffusers, LLM Studio, PixArt and verl took over.

A factor is the curve that multiplies each group's base learning rate.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any

from lrshim.errors import missing_settings, require
from lrshim.frameworks.torch.lambda_lr import LambdaState, LambdaTarget
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve, Phase
from lrshim.schedule.values import is_whole, snap, tidy
from lrshim.scheduler import Proposals, Settings, Setup

if TYPE_CHECKING:
    from lrshim.schedule.outline import Outline

WARMUP = ("num_warmup_steps",)
#: The Formula arguments that every factory with a warm-up and a total length shares.
BOUNDED: dict[str, Any] = {"required": (*WARMUP, "num_training_steps"), "end_setting": "num_training_steps"}
#: The same, for a factory that also divides a minimum learning rate by the optimizer's own `lr`.
BOUNDED_WITH_MIN_LR: dict[str, Any] = {**BOUNDED, "default_lr_setting": "lr_init"}
#: With up to this many restarts, each wave is a phase of its own, which is a form that every release of lrshim reads.
_MOST_SEPARATE_WAVES = 100


def after_warmup(settings: Settings, *later: Phase, top: float = 1) -> Curve:
    """Return a linear warm-up from 0 to `top` over `num_warmup_steps`, followed by the phases in `later`."""
    warmup = settings["num_warmup_steps"]
    return Curve.of(phases.line(0, 0, max(1, warmup), top).before(warmup), *later)


def decay_length(settings: Settings) -> float:
    """Return the number of steps from the end of the warm-up to `num_training_steps`, and at least 1."""
    length: float = max(1, settings["num_training_steps"] - settings["num_warmup_steps"])
    return length


def constant(settings: Settings) -> Curve:
    return Curve.of(phases.constant(1))


def constant_with_warmup(settings: Settings) -> Curve:
    return after_warmup(settings, phases.constant(1))


def linear(settings: Settings, clamp: float = 0) -> Curve:
    """Return a warm-up, then a line that heads for 0 at `num_training_steps` and never goes below `clamp`."""
    end = settings["num_training_steps"]
    return after_warmup(settings, phases.line(end - decay_length(settings), 1, end, 0, clamp))


def cosine(settings: Settings, min_factor: float = 0, clamp: float = 0) -> Curve:
    """Return a warm-up, then `num_cycles` periods of a cosine between 1 and `min_factor`, cut off at `clamp`."""
    start = settings["num_warmup_steps"]
    return after_warmup(
        settings, phases.cosine(start, 1, start + decay_length(settings), min_factor, settings["num_cycles"], clamp)
    )


def restarts(settings: Settings) -> Curve:
    """Return a warm-up, then `num_cycles` cosine decays from 1 to 0, and then 0."""
    start, length, cycles = settings["num_warmup_steps"], decay_length(settings), settings["num_cycles"]
    require(cycles >= 0, f"num_cycles is {cycles}; give a number of 0 or more")
    if cycles > _MOST_SEPARATE_WAVES:
        return after_warmup(
            settings, phases.restarting(start, 1, start + length, 0, cycles).before(start + length), phases.constant(0)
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
    return after_warmup(settings, *waves, phases.constant(0))


def polynomial(settings: Settings) -> Curve:
    """Return a warm-up, then a polynomial decay to `lr_end / lr_init`, which is then held."""
    lr_init, lr_end = settings["lr_init"], settings["lr_end"]
    require(lr_init > lr_end, f"lr_end ({lr_end}) must be below the optimizer's lr ({lr_init})")
    min_factor, end = lr_end / lr_init, settings["num_training_steps"]
    decay = phases.polynomial(settings["num_warmup_steps"], 1, end, min_factor, settings["power"])
    return after_warmup(settings, decay.through(end), phases.constant(min_factor))


class RestartsTarget(LambdaTarget):
    """The cosine with hard restarts. Refuses settings with which floating-point rounding would decide a restart."""

    def stock_lr_curve(self, setup: Setup, group: Settings) -> Curve:
        curve = super().stock_lr_curve(setup, group)
        if not is_whole(setup.counter):
            require(setup.settings["num_cycles"] <= _MOST_SEPARATE_WAVES, "Rounding would decide at some restart")
            for stretch in islice(curve.stretches(setup.counter - 1e-5), 1, None):
                steps_ahead = stretch.start - setup.counter
                is_between_steps = abs(steps_ahead - round(steps_ahead)) >= 1e-5
                require(is_between_steps, "Rounding would decide whether the stock function has restarted")
        return curve


def _absolute_min_lr_setting(settings: Settings) -> str:
    """Return the name of the setting that holds an absolute minimum learning rate, or "" if none is set."""
    return next((name for name in ("lr_end", "min_lr") if settings.get(name) is not None), "")


class MinLrState(LambdaState):
    """For a factory that divides its minimum learning rate by `optimizer.defaults["lr"]`, here called `lr_init`."""

    def complete_setup(self, setup: Setup, saved_lrs: Sequence[float]) -> tuple[Setup, float]:
        settings, base_lrs = setup.settings, setup.base_lrs
        min_lr_setting = _absolute_min_lr_setting(settings)
        if settings["lr_init"] is not None or not min_lr_setting:
            return setup, 0
        # Past the warm-up, the saved learning rates confirm or refute that lr_init is the first group's.
        can_be_checked = saved_lrs and setup.counter > settings["num_warmup_steps"]
        if len(set(base_lrs)) > 1 and not can_be_checked and settings[min_lr_setting]:
            cause = (
                f"The groups' base learning rates differ, and {self.formula.name} divides its minimum "
                "learning rate by the optimizer's own lr"
            )
            raise missing_settings(cause, {"lr_init": "the lr that the optimizer was built with"})
        return replace(setup, settings={**settings, "lr_init": base_lrs[0]}), 0


class MinLrTarget(LambdaTarget):
    """For a factory that divides its minimum learning rate by `optimizer.defaults["lr"]`, here called `lr_init`."""

    def extend_to_groups(
        self, settings: Settings, outlines: Sequence[Outline]
    ) -> tuple[Settings, list[dict[str, Any]]]:
        first_peak, settings = outlines[0].peak, dict(settings)
        if "lr_end" in settings:
            settings["lr_end"] = tidy(settings["lr_end"] * (first_peak / settings["lr_init"]))
            settings["lr_init"] = first_peak
        return super().extend_to_groups(settings, outlines)

    def stock_lr_curve(self, setup: Setup, group: Settings) -> Curve:
        settings = setup.settings
        require(settings["num_warmup_steps"] != settings["num_training_steps"], "The stock function divides by zero")
        return self.formula.lr_curve({**settings, "lr_init": setup.base_lrs[0]}, group)

    def constructor_arguments(self, setup: Setup) -> dict[str, Any]:
        return {name: value for name, value in super().constructor_arguments(setup).items() if name != "lr_init"}

    def advice(self, setup: Setup) -> Iterable[str]:
        if name := _absolute_min_lr_setting(setup.settings):
            yield f"Build the optimizer with lr={setup.base_lrs[0]!r}: the scheduler divides {name} by that value."


def lengths(warmup: float | None, end: float | None, **others: Any) -> dict[str, Any]:
    """Return a factory's settings, with the given warm-up and total length."""
    return {"num_warmup_steps": warmup, "num_training_steps": end, **others}


def propose_constant(outline: Outline) -> Proposals:
    return [{}]


def propose_constant_with_warmup(outline: Outline) -> Proposals:
    return [{"num_warmup_steps": outline.rise_end}]


def propose_linear(outline: Outline) -> Proposals:
    return [lengths(outline.warmup, outline.reaches(0))]


def propose_cosine(outline: Outline, **others: Any) -> Proposals:
    yield lengths(outline.warmup, outline.fall_end, **others)
    if outline.fall and outline.fall_start < outline.last != outline.fall_end:
        # The same wave, for a launcher that takes num_training_steps to be the run's length.
        cycles = (outline.last - outline.fall_start) / (outline.fall_end - outline.fall_start) / 2
        yield lengths(outline.warmup, outline.last, num_cycles=tidy(cycles), **others)


def propose_restarts(outline: Outline) -> Proposals:
    """Propose settings for the cosine with hard restarts.

    The first proposal includes the waves that are already over. Its lengths are then the source's own, and so is the
    rounding at each restart.
    """
    end, period = outline.held_from or outline.last, outline.fall_end - outline.fall_start
    starts = [] if outline.first_cycle is None else [outline.first_cycle]
    if outline.cycles > 1:
        starts.append(outline.warmup)
    for start in starts:
        cycles = (end - start) / period
        if abs(round(cycles, 9) - cycles) < 1e-11:
            cycles = round(cycles, 9)
        yield lengths(start, end, num_cycles=snap(cycles))


def propose_polynomial(outline: Outline) -> Proposals:
    if outline.peak > outline.bottom:
        power = outline.power if outline.fall == "power" else 1.0
        yield lengths(outline.warmup, outline.fall_end, lr_end=outline.bottom, power=power, lr_init=outline.peak)
