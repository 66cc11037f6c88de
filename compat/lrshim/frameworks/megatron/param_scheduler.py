"""OptimizerParamScheduler, as of megatron-core 0.21."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, ClassVar

from lrshim.errors import require
from lrshim.frameworks.megatron import annealing, curves, flags, groups
from lrshim.frameworks.megatron.launcher import Pretrain
from lrshim.run.launcher import Launcher
from lrshim.run.scheduler import Offers, Parsed, Settings, Setup, value_of
from lrshim.schedule.curve import Curve
from lrshim.schedule.values import DECOUPLED, snap, tidy

if TYPE_CHECKING:
    from lrshim.schedule.outline import Outline
    from lrshim.schedule.state import State

WEIGHT_DECAY = ("start_wd", "end_wd", "wd_incr_steps", "wd_incr_style")
RESCALE = ("step_lr_rescale_schedule", "step_lr_rescale_warmup_samples")
#: From an init_lr further below 0, in peaks, Megatron's own rounding is too coarse for an exact warm-up.
_STEEPEST = 1000
_WSD = ("wsd_decay_steps", "lr_wsd_decay_style")


class ParamScheduler(annealing.SavesItsSettings):
    unit = "sample"
    peak_setting = "max_lr"
    group_keys = ("max_lr", "min_lr", "start_wd", "end_wd", "wd_mult", "lr_mult", "lr_scale")
    inert = ("use_checkpoint_opt_param_scheduler", "override_opt_param_scheduler")
    signed = ("lr_warmup_steps", "init_lr")
    beside_the_rate = WEIGHT_DECAY
    modules: ClassVar[tuple[str, ...]] = ("megatron.",)
    launcher: ClassVar[Launcher] = Pretrain()
    choices = {  # noqa: RUF012
        "lr_decay_style": curves.DECAY_STYLES,
        "lr_wsd_decay_style": curves.WSD_STYLES,
        "wd_incr_style": curves.WEIGHT_DECAY_STYLES,
    }
    free_form = {"step_lr_rescale_schedule": curves.RESCALE}  # noqa: RUF012
    keys = {  # noqa: RUF012
        "max_lr": ("start_lr", "max_lr"),
        "min_lr": ("min_lr",),
        "lr_warmup_steps": ("warmup_iter", "warmup_steps", "lr_warmup_steps"),
        "lr_decay_steps": ("end_iter", "decay_steps", "lr_decay_steps"),
        "lr_decay_style": ("decay_style", "lr_decay_style"),
    }

    def rate(self, settings: Settings, group: Settings) -> Curve:
        """`lr_scale` is set only where the saved rates show that this Megatron still applied `lr_mult`."""
        curve = super().rate(settings, group)
        return curve.scaled(group["lr_scale"]) if "lr_scale" in group else curve

    def weight_decay(self, settings: Settings, group: Settings) -> Curve | None:
        return None if settings.get("start_wd") is None else curves.weight_decay({**settings, **group})

    def end(self, settings: Settings) -> float | None:
        moving = settings.get("start_wd") != settings.get("end_wd")
        return max(settings["lr_decay_steps"], settings["wd_incr_steps"] if moving else 0)

    def check(self, settings: Settings) -> None:
        s = settings
        annealing.check_bounds(s["max_lr"], s["min_lr"], s["lr_warmup_steps"], s["lr_decay_steps"])
        require(s["init_lr"] <= s["max_lr"], f"init_lr, {s['init_lr']}, must not exceed max_lr, {s['max_lr']}")
        require(s["lr_decay_style"] != "WSD" or s["wsd_decay_steps"] is not None, "WSD needs wsd_decay_steps")
        if s["start_wd"] is not None:
            require(all(s[name] is not None for name in WEIGHT_DECAY), f"Give all of {', '.join(WEIGHT_DECAY)}")
            require(0 <= s["start_wd"] <= s["end_wd"], f"start_wd must lie between 0 and end_wd, {s['end_wd']}")
        length = s["step_lr_rescale_warmup_samples"]
        gaps = [b[0] - a[0] for a, b in pairwise(curves.rescale_entries(s["step_lr_rescale_schedule"]))]
        problem = f"step_lr_rescale_warmup_samples is {length}; it must fit between the schedule's thresholds"
        require(0 <= length <= min(gaps, default=0), problem)

    def matches(self, state: Settings) -> bool:
        return ("lr_decay_steps" in state or "lr_decay_style" in state) and "num_tokens" not in state

    def parse(self, state: Settings) -> Parsed:
        saved = super().parse(state)
        optional = {name: state[name] for name in RESCALE if name in state}
        if "start_wd" in state:
            optional.update({name: value_of(state, name) for name in WEIGHT_DECAY})
        return replace(saved, settings=self.normalised({**saved.settings, **optional}))

    def normalised(self, settings: Settings) -> dict[str, Any]:
        settings = {k: v for k, v in settings.items() if v is not None or k not in ("init_lr", *_WSD)}
        if RESCALE[0] not in settings:
            return settings
        return {**settings, RESCALE[0]: curves.rescale_entries(settings[RESCALE[0]]) or None}

    def settings_of(self, live: Any) -> dict[str, Any] | None:
        return self.normalised(super().settings_of(live) or {})

    def needed(self, settings: Settings, counter: float, saved: Parsed | None) -> Iterable[str]:
        yield from self.keys
        if settings.keys() >= self.keys.keys():
            if counter < settings["lr_warmup_steps"]:
                yield "init_lr"
            if settings["lr_decay_style"] == "WSD" and counter <= settings["lr_decay_steps"]:
                yield from _WSD
        if settings.get("start_wd") != settings.get("end_wd"):
            yield from WEIGHT_DECAY

    def complete(self, setup: Setup, rates: Sequence[float]) -> tuple[Setup, float]:
        s, known_from = dict(setup.settings), 0.0
        if s.get("init_lr") is None:
            s["init_lr"], known_from = 0.0, max(0, s["lr_warmup_steps"])
        if s["init_lr"] < 0:  # the run joined this warm-up on its way
            known_from = min(setup.counter, s["lr_warmup_steps"])
        if s["lr_decay_style"] == "WSD" and any(s[name] is None for name in _WSD):
            s.update(wsd_decay_steps=0, lr_wsd_decay_style="linear")
            known_from = math.floor(s["lr_decay_steps"]) + 1
        if s["start_wd"] is not None and s["start_wd"] == s["end_wd"]:
            s.update(
                wd_incr_steps=s["wd_incr_steps"] or s["lr_decay_steps"], wd_incr_style=s["wd_incr_style"] or "constant"
            )
        setup = replace(setup, settings=s)
        scaled = replace(setup, groups=[{**g, "lr_scale": g.get("lr_mult", 1)} for g in setup.groups])
        applied = setup.rates != scaled.rates and len(rates) == len(setup.groups)
        applied = applied and all(math.isclose(a, b, rel_tol=1e-6) for a, b in zip(rates, scaled.rates, strict=True))
        return scaled if applied else setup, known_from

    def spread(self, settings: Settings, outlines: Sequence[Outline]) -> tuple[Settings, list[dict[str, Any]]]:
        return settings, [{"max_lr": shape.peak, "min_lr": _floor(shape, settings)} for shape in outlines]

    def stock_rate(self, setup: Setup, group: Settings) -> Curve:
        curve = super().rate(setup.settings, group)
        require(setup.settings["init_lr"] >= 0 or curve.phases[0].formula()(setup.counter) >= 0, "It goes negative")
        return curve

    def adopted(self, setup: Setup, source: State) -> Setup:
        setup = groups.adopted(setup, source)
        # The source's own length is kept, so that the flags pass the equality check on its checkpoint too.
        length = (not setup.fresh and setup.settings["wd_incr_steps"]) or flags.train_samples(setup)
        scheduled = source.groups[0].weight_decay
        held = [group.options.get("weight_decay") for group in source.groups]
        if scheduled:
            settings = _weight_decay_settings(scheduled, setup.counter, length)
            extras = [_own_weight_decay(group.options, group.weight_decay, settings, setup) for group in source.groups]
        elif None not in held:
            top = max(map(float, held))  # type: ignore[arg-type]
            settings = dict(zip(WEIGHT_DECAY, (top, top, length, "constant"), strict=True))
            extras = [{"wd_mult": tidy(value / top)} if len(set(held)) > 1 else {} for value in held]  # type: ignore[operator]
        else:
            settings, extras = dict.fromkeys(WEIGHT_DECAY), [{} for _ in held]
        if length and setup.settings["start_wd"] == settings["start_wd"] == settings["end_wd"] is not None:
            settings["wd_incr_style"] = setup.settings["wd_incr_style"]
        decayed = [{**group, **extra} for group, extra in zip(setup.groups, extras, strict=True)]
        return replace(setup, settings={**setup.settings, **settings}, groups=decayed)

    def arguments(self, setup: Setup) -> dict[str, Any]:
        arguments = super().arguments(setup)
        if "start_wd" not in arguments:
            arguments.update(zip(WEIGHT_DECAY, (0.0, 0.0, flags.train_samples(setup), "constant"), strict=True))
        if RESCALE[0] in arguments:
            arguments[RESCALE[0]] = flags.rescale_text(arguments[RESCALE[0]])
        return arguments

    def param_groups(self, setup: Setup) -> list[dict[str, Any]]:
        ours = ("lr_scale", "lr_mult", DECOUPLED, groups.FLAGGED)
        updates = [{k: v for k, v in group.items() if k not in ours} for group in super().param_groups(setup)]
        for group in updates:
            curve = self.weight_decay(setup.settings, group)
            if curve and "wd_mult" in group:
                group["weight_decay"] = curve.at(setup.counter) * group["wd_mult"]
        return updates

    def onto_group(self, setup: Setup, update: Settings, group: Settings) -> dict[str, Any]:
        # Which groups decay is the target's business, and Megatron matches groups by it when it loads.
        changes = {key: value for key, value in update.items() if key not in ("wd_mult", "weight_decay")}
        if curve := self.weight_decay(setup.settings, {**group, **changes}):
            changes["weight_decay"] = curve.at(setup.counter) * group.get("wd_mult", 1.0)
        return changes

    def saved_form(self, settings: Settings) -> dict[str, Any]:
        optional = [names for names in (WEIGHT_DECAY, RESCALE) if settings.get(names[0]) not in (None, ())]
        saved = {
            **super().saved_form(settings),
            **{name: settings[name] for names in optional for name in names},
        }
        return self.normalised(saved)

    def cautions(self, setup: Setup) -> Iterable[str]:
        if setup.settings["start_wd"] is None:
            yield (
                "The source has no weight decay, so the state and the flags leave it out. Megatron overwrites it "
                "on every step: keep your own --weight-decay, or replace the 0.0 of start_wd and end_wd."
            )


def _floor(o: Outline, settings: Settings) -> float:
    if settings["lr_decay_style"] == "constant":
        return 0.0
    if settings["lr_decay_style"] == "inverse-square-root":
        return o.floor
    if settings.get("lr_wsd_decay_style") == "exponential" and o.fall == "exponential":
        # Megatron's exponential is one half-life long, and ends on the floor.
        middle = (o.peak + o.asymptote) / 2
        return o.floor if math.isclose(middle, o.floor, abs_tol=1e-14 * o.peak) else tidy(middle)
    return o.bottom


def _weight_decay_settings(curve: Curve, now: float, length: float) -> dict[str, Any]:
    if not curve.moves_after(now) or curve.phase_at(now).until <= 0:
        return dict(zip(WEIGHT_DECAY, (curve.at(now), curve.at(now), length, "constant"), strict=True))
    rise = curve.phase_at(now)
    end = rise.until if rise.until < math.inf else length
    values = (
        tidy(rise.evaluator()(0)),
        tidy(rise.evaluator()(end)),
        end,
        "cosine" if rise.kernel == "cos" else "linear",
    )
    return dict(zip(WEIGHT_DECAY, values, strict=True))


def _own_weight_decay(options: Settings, curve: Curve | None, shared: Settings, setup: Setup) -> dict[str, Any]:
    own = _weight_decay_settings(curve, setup.counter, shared["wd_incr_steps"]) if curve else shared
    extras = {name: own[name] for name in WEIGHT_DECAY[:2] if own[name] != shared[name]}
    return {**extras, **({"wd_mult": options["wd_mult"]} if "wd_mult" in options else {})}


def _offer(o: Outline) -> Offers:
    offers = list(_offer_from_zero(o))
    yield from offers
    if -_STEEPEST * o.peak <= o.rise_from < 0 and o.rise == "linear":
        # A warm-up that begins later than sample 0, so that the counter can stay with the data.
        yield from ({**offer, "init_lr": o.rise_from} for offer in offers)


def _offer_from_zero(o: Outline) -> Offers:
    def settings(style: str, warmup: float, end: float, **others: Any) -> dict[str, Any]:
        chosen = {"lr_warmup_steps": warmup, "lr_decay_steps": end, "lr_decay_style": style, **others}
        return {"init_lr": max(0.0, o.rise_from), "max_lr": o.peak, "min_lr": _floor(o, chosen), **chosen}

    if o.bottom >= o.peak:
        yield settings("constant", o.rise_end, o.fall_end)
        return
    if o.fall == "inverse-sqrt":
        yield settings("inverse-square-root", o.warmup, o.held_from or o.far)
    for style in ("linear", "cosine"):
        yield settings(style, o.warmup, o.fall_end)
    for style in curves.WSD_STYLES:
        length = o.half_life if style == o.fall == "exponential" else snap(o.fall_end - o.fall_start)
        end = snap(o.fall_start + length)
        yield settings("WSD", o.rise_end, end, wsd_decay_steps=length, lr_wsd_decay_style=style)


PARAM_SCHEDULER = ParamScheduler(
    "megatron.OptimizerParamScheduler",
    curves.rate,
    _offer,
    required=("init_lr", *ParamScheduler.keys),
    defaults={**dict.fromkeys((*WEIGHT_DECAY, *_WSD, RESCALE[0])), RESCALE[1]: 0},
    divides_by=lambda s: s["wd_incr_steps"] if s["wd_incr_style"] in ("linear", "cosine") else 1,
)
