"""Megatron's OptimizerParamScheduler, as of megatron-core 0.21."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, ClassVar

from lrshim.errors import require
from lrshim.frameworks.megatron import annealing, curves, flags, groups
from lrshim.frameworks.megatron.launcher import Pretrain
from lrshim.schedule.curve import Curve
from lrshim.schedule.values import DECOUPLED, snap, tidy
from lrshim.scheduler import (
    Formula,
    LiveObject,
    Parsed,
    Proposals,
    Scheduler,
    Settings,
    Setup,
)
from lrshim.scheduler.saved import saved_value

if TYPE_CHECKING:
    from lrshim.schedule.outline import Outline
    from lrshim.schedule.state import State

WEIGHT_DECAY = ("start_wd", "end_wd", "wd_incr_steps", "wd_incr_style")
_RESCALE_SCHEDULE, _RESCALE_WARMUP = _RESCALE = ("step_lr_rescale_schedule", "step_lr_rescale_warmup_samples")
#: If init_lr is more than this many times the peak below 0, Megatron's own rounding makes the warm-up inexact.
_LOWEST_INIT_LR = 1000
_WSD = ("wsd_decay_steps", "lr_wsd_decay_style")


class ParamFormula(Formula):
    """OptimizerParamScheduler's learning rate and weight decay, by the number of samples."""

    unit = "sample"
    peak_setting = "max_lr"
    group_keys: ClassVar[tuple[str, ...]] = ("max_lr", "min_lr", "start_wd", "end_wd", "wd_mult", "lr_mult", "lr_scale")
    ignored_arguments: ClassVar[tuple[str, ...]] = (
        "use_checkpoint_opt_param_scheduler",
        "override_opt_param_scheduler",
    )
    signed_settings = ("lr_warmup_steps", "init_lr")
    non_lr_settings = WEIGHT_DECAY
    choices = {  # noqa: RUF012
        "lr_decay_style": curves.DECAY_STYLES,
        "lr_wsd_decay_style": curves.WSD_STYLES,
        "wd_incr_style": curves.WEIGHT_DECAY_STYLES,
    }
    free_form = {"step_lr_rescale_schedule": curves.RESCALE}  # noqa: RUF012

    def lr_curve(self, settings: Settings, group: Settings) -> Curve:
        curve = super().lr_curve(settings, group)
        # A group has `lr_scale` only if the saved learning rates show that this Megatron still applied `lr_mult`.
        return curve.scaled(group["lr_scale"]) if "lr_scale" in group else curve

    def weight_decay_curve(self, settings: Settings, group: Settings) -> Curve | None:
        return None if settings.get("start_wd") is None else curves.weight_decay_curve({**settings, **group})

    def end(self, settings: Settings) -> float | None:
        moves_weight_decay = settings.get("start_wd") != settings.get("end_wd")
        return max(settings["lr_decay_steps"], settings["wd_incr_steps"] if moves_weight_decay else 0)

    def normalise(self, settings: Settings) -> dict[str, Any]:
        # None for one of these means that the value is not known, since the state dict does not hold them.
        unsaved = ("init_lr", *_WSD)
        settings = {name: value for name, value in settings.items() if value is not None or name not in unsaved}
        if _RESCALE_SCHEDULE in settings:
            settings[_RESCALE_SCHEDULE] = curves.rescale_entries(settings[_RESCALE_SCHEDULE]) or None
        return settings

    def check_constraints(self, settings: Settings) -> None:
        max_lr, init_lr, end_wd = settings["max_lr"], settings["init_lr"], settings["end_wd"]
        annealing.check_bounds(max_lr, settings["min_lr"], settings["lr_warmup_steps"], settings["lr_decay_steps"])
        require(init_lr <= max_lr, f"init_lr, {init_lr}, must not exceed max_lr, {max_lr}")
        if settings["lr_decay_style"] == "WSD":
            require(settings["wsd_decay_steps"] is not None, "WSD needs wsd_decay_steps")
        if settings["start_wd"] is not None:
            require(all(settings[name] is not None for name in WEIGHT_DECAY), f"Give all of {', '.join(WEIGHT_DECAY)}")
            require(0 <= settings["start_wd"] <= end_wd, f"start_wd must lie between 0 and end_wd, {end_wd}")
        length = settings[_RESCALE_WARMUP]
        thresholds = [samples for samples, _ in curves.rescale_entries(settings[_RESCALE_SCHEDULE])]
        smallest_gap = min((later - earlier for earlier, later in pairwise(thresholds)), default=0)
        problem = f"{_RESCALE_WARMUP} is {length}; it must fit between the schedule's thresholds"
        require(0 <= length <= smallest_gap, problem)


class ParamState(annealing.MegatronState):
    """OptimizerParamScheduler's state dict, which lacks `init_lr` and the length and style of a WSD decay."""

    keys = {  # noqa: RUF012
        "max_lr": ("start_lr", "max_lr"),
        "min_lr": ("min_lr",),
        "lr_warmup_steps": ("warmup_iter", "warmup_steps", "lr_warmup_steps"),
        "lr_decay_steps": ("end_iter", "decay_steps", "lr_decay_steps"),
        "lr_decay_style": ("decay_style", "lr_decay_style"),
    }

    def matches(self, state: Settings) -> bool:
        return ("lr_decay_steps" in state or "lr_decay_style" in state) and "num_tokens" not in state

    def parse(self, state: Settings) -> Parsed:
        parsed = super().parse(state)
        settings = parsed.settings | {name: state[name] for name in _RESCALE if name in state}
        if "start_wd" in state:
            settings |= {name: saved_value(state, name) for name in WEIGHT_DECAY}
        return replace(parsed, settings=self.formula.normalise(settings))

    def settings_by_key(self, settings: Settings) -> dict[str, Any]:
        saved = super().settings_by_key(settings)
        for names in (WEIGHT_DECAY, _RESCALE):
            if settings.get(names[0]) not in (None, ()):
                saved |= {name: settings[name] for name in names}
        return self.formula.normalise(saved)

    def needed_settings(self, settings: Settings, counter: float, parsed: Parsed | None) -> Iterable[str]:
        yield from self.keys
        if settings.keys() >= self.keys.keys():
            if counter < settings["lr_warmup_steps"]:
                yield "init_lr"
            if settings["lr_decay_style"] == "WSD" and counter <= settings["lr_decay_steps"]:
                yield from _WSD
        if settings.get("start_wd") != settings.get("end_wd"):
            yield from WEIGHT_DECAY

    def complete_setup(self, setup: Setup, saved_lrs: Sequence[float]) -> tuple[Setup, float]:
        settings, known_from = dict(setup.settings), 0.0
        if settings.get("init_lr") is None:
            settings["init_lr"], known_from = 0.0, max(0, settings["lr_warmup_steps"])
        if settings["init_lr"] < 0:  # the run joined this warm-up partway, so it did not follow the earlier part
            known_from = min(setup.counter, settings["lr_warmup_steps"])
        if settings["lr_decay_style"] == "WSD" and any(settings[name] is None for name in _WSD):
            settings.update(wsd_decay_steps=0, lr_wsd_decay_style="linear")
            known_from = math.floor(settings["lr_decay_steps"]) + 1
        if settings["start_wd"] is not None and settings["start_wd"] == settings["end_wd"]:
            settings["wd_incr_steps"] = settings["wd_incr_steps"] or settings["lr_decay_steps"]
            settings["wd_incr_style"] = settings["wd_incr_style"] or "constant"
        return _apply_lr_mult_if_shown(replace(setup, settings=settings), saved_lrs), known_from


def _apply_lr_mult_if_shown(setup: Setup, saved_lrs: Sequence[float]) -> Setup:
    """Return the setup with each group scaled by its `lr_mult`, if the saved learning rates show that Megatron did."""
    scaled = replace(setup, groups=[{**group, "lr_scale": group.get("lr_mult", 1)} for group in setup.groups])
    if setup.rates == scaled.rates or len(saved_lrs) != len(setup.groups):
        return setup
    agree = all(math.isclose(saved, lr, rel_tol=1e-6) for saved, lr in zip(saved_lrs, scaled.rates, strict=True))
    return scaled if agree else setup


class _ParamTarget(annealing.MegatronTarget):
    def extend_to_groups(
        self, settings: Settings, outlines: Sequence[Outline]
    ) -> tuple[Settings, list[dict[str, Any]]]:
        return settings, [{"max_lr": outline.peak, "min_lr": _min_lr_for(outline, settings)} for outline in outlines]

    def stock_lr_curve(self, setup: Setup, group: Settings) -> Curve:
        curve = Formula.lr_curve(self.formula, setup.settings, group)  # without `lr_scale`, as current releases are
        is_negative = setup.settings["init_lr"] < 0 and curve.phases[0].formula()(setup.counter) < 0
        require(not is_negative, "The warm-up's learning rate is negative at this point")
        return curve

    def adopt_from_source(self, setup: Setup, source: State) -> Setup:
        setup = groups.adopt_bounds(setup, source)
        # The source's own length is kept, so that the flags pass the equality check on the source's checkpoint too.
        length = (not setup.fresh and setup.settings["wd_incr_steps"]) or flags.train_samples(setup)
        settings, per_group = _weight_decay_of_source(source, setup, length)
        if length and setup.settings["start_wd"] == settings["start_wd"] == settings["end_wd"] is not None:
            settings["wd_incr_style"] = setup.settings["wd_incr_style"]
        with_weight_decay = [{**group, **own} for group, own in zip(setup.groups, per_group, strict=True)]
        return replace(setup, settings={**setup.settings, **settings}, groups=with_weight_decay)

    def constructor_arguments(self, setup: Setup) -> dict[str, Any]:
        arguments = super().constructor_arguments(setup)
        if "start_wd" not in arguments:
            arguments |= _constant_weight_decay(0.0, flags.train_samples(setup))
        if _RESCALE_SCHEDULE in arguments:
            arguments[_RESCALE_SCHEDULE] = flags.rescale_text(arguments[_RESCALE_SCHEDULE])
        return arguments

    def param_groups(self, setup: Setup) -> list[dict[str, Any]]:
        left_out = ("lr_scale", "lr_mult", DECOUPLED, groups.FLAGGED)
        param_groups = [
            {key: value for key, value in group.items() if key not in left_out} for group in super().param_groups(setup)
        ]
        for group in param_groups:
            curve = self.formula.weight_decay_curve(setup.settings, group)
            if curve and "wd_mult" in group:
                group["weight_decay"] = curve.at(setup.counter) * group["wd_mult"]
        return param_groups

    def group_changes(self, setup: Setup, values: Settings, group: Settings) -> dict[str, Any]:
        # The target checkpoint keeps its own wd_mult, because Megatron matches groups by that key when it loads.
        changes = {key: value for key, value in values.items() if key not in ("wd_mult", "weight_decay")}
        if curve := self.formula.weight_decay_curve(setup.settings, {**group, **changes}):
            changes["weight_decay"] = curve.at(setup.counter) * group.get("wd_mult", 1.0)
        return changes

    def cautions(self, setup: Setup) -> Iterable[str]:
        if setup.settings["start_wd"] is None:
            yield (
                "The source has no weight decay, so the state and the flags leave it out. Megatron overwrites the "
                "weight decay on every step: keep your own --weight-decay, or replace the 0.0 of start_wd and end_wd."
            )


def _constant_weight_decay(value: float, length: float) -> dict[str, Any]:
    return {"start_wd": value, "end_wd": value, "wd_incr_steps": length, "wd_incr_style": "constant"}


def _weight_decay_of_source(source: State, setup: Setup, length: float) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Return the scheduler's settings and each group's own values that reproduce the source's weight decay."""
    if curve := source.groups[0].weight_decay:
        settings = _weight_decay_settings(curve, setup.counter, length)
        per_group = [_group_weight_decay(group.options, group.weight_decay, settings, setup) for group in source.groups]
        return settings, per_group
    values: list[Any] = [group.options.get("weight_decay") for group in source.groups]
    if None in values:
        return dict.fromkeys(WEIGHT_DECAY), [{} for _ in values]
    largest, differ = max(map(float, values)), len(set(values)) > 1
    per_group = [{"wd_mult": tidy(value / largest)} if differ else {} for value in values]
    return _constant_weight_decay(largest, length), per_group


def _min_lr_for(outline: Outline, settings: Settings) -> float:
    """Return the `min_lr` with which the decay style in `settings` comes nearest to the outline."""
    if settings["lr_decay_style"] == "constant":
        return 0.0
    if settings["lr_decay_style"] == "inverse-square-root":
        return outline.floor
    if settings.get("lr_wsd_decay_style") == "exponential" and outline.fall == "exponential":
        # Megatron's exponential is one half-life long, and ends on min_lr.
        middle = (outline.peak + outline.asymptote) / 2
        return outline.floor if math.isclose(middle, outline.floor, abs_tol=1e-14 * outline.peak) else tidy(middle)
    return outline.bottom


def _weight_decay_settings(curve: Curve, counter: float, length: float) -> dict[str, Any]:
    """Return the four weight-decay settings that come nearest to `curve` from `counter` on."""
    rise = curve.phase_at(counter)
    if not curve.moves_after(counter) or rise.until <= 0:
        return _constant_weight_decay(curve.at(counter), length)
    end = rise.until if rise.until < math.inf else length
    return {
        "start_wd": tidy(rise.evaluator()(0)),
        "end_wd": tidy(rise.evaluator()(end)),
        "wd_incr_steps": end,
        "wd_incr_style": "cosine" if rise.kernel == "cos" else "linear",
    }


def _group_weight_decay(options: Settings, curve: Curve | None, shared: Settings, setup: Setup) -> dict[str, Any]:
    """Return a group's `wd_mult`, and its `start_wd` and `end_wd` if they differ from the `shared` settings."""
    own = _weight_decay_settings(curve, setup.counter, shared["wd_incr_steps"]) if curve else shared
    extras = {name: own[name] for name in ("start_wd", "end_wd") if own[name] != shared[name]}
    if "wd_mult" in options:
        extras["wd_mult"] = options["wd_mult"]
    return extras


def _propose(outline: Outline) -> Proposals:
    proposals = list(_propose_from_zero(outline))
    yield from proposals
    if -_LOWEST_INIT_LR * outline.peak <= outline.rise_from < 0 and outline.rise == "linear":
        # A negative init_lr starts the warm-up later than sample 0, so the counter can equal the samples consumed.
        yield from ({**proposed, "init_lr": outline.rise_from} for proposed in proposals)


def _propose_from_zero(outline: Outline) -> Proposals:
    """Propose settings whose warm-up starts at sample 0, in each decay style that could fit the outline."""

    def proposal(style: str, warmup: float, end: float, **others: Any) -> dict[str, Any]:
        chosen = {"lr_warmup_steps": warmup, "lr_decay_steps": end, "lr_decay_style": style, **others}
        return {
            "init_lr": max(0.0, outline.rise_from),
            "max_lr": outline.peak,
            "min_lr": _min_lr_for(outline, chosen),
            **chosen,
        }

    if outline.bottom >= outline.peak:
        yield proposal("constant", outline.rise_end, outline.fall_end)
        return
    if outline.fall == "inverse-sqrt":
        yield proposal("inverse-square-root", outline.warmup, outline.held_from or outline.far)
    for style in ("linear", "cosine"):
        yield proposal(style, outline.warmup, outline.fall_end)
    for style in curves.WSD_STYLES:
        length = (
            outline.half_life if style == outline.fall == "exponential" else snap(outline.fall_end - outline.fall_start)
        )
        end = snap(outline.fall_start + length)
        yield proposal("WSD", outline.rise_end, end, wsd_decay_steps=length, lr_wsd_decay_style=style)


def _weight_decay_divisor(settings: Settings) -> Any:
    return settings["wd_incr_steps"] if settings["wd_incr_style"] in ("linear", "cosine") else 1


_FORMULA = ParamFormula(
    "megatron.OptimizerParamScheduler",
    curves.lr_curve,
    required=("init_lr", *ParamState.keys),
    defaults={**dict.fromkeys((*WEIGHT_DECAY, *_WSD, _RESCALE_SCHEDULE)), _RESCALE_WARMUP: 0},
)
_STATE = ParamState(_FORMULA)
_TARGET = _ParamTarget(_STATE, _propose, divisor=_weight_decay_divisor)
PARAM_SCHEDULER = Scheduler(_FORMULA, _STATE, LiveObject(_FORMULA, ("megatron.",)), _TARGET, Pretrain())
