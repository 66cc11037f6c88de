"""AnnealingLR: the first generation counts iterations, and the second samples."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from lrshim.errors import require
from lrshim.frameworks.megatron import curves
from lrshim.frameworks.megatron.launcher import BySamples
from lrshim.run.launcher import Launcher
from lrshim.run.scheduler import Offers, Parsed, Scheduler, Settings, Setup, amount, value_of
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve, Phase

if TYPE_CHECKING:
    from lrshim.schedule.outline import Outline

#: The first generation halves its rate by exp(-0.693), which is not quite a half.
_NEARLY_HALF = math.exp(-0.693)
HALF_LIVES = -math.log2(_NEARLY_HALF)
V2_STYLES = ("constant", "linear", "cosine")


class SavesItsSettings(Scheduler):
    """A member of the family. Each reads the keys of those before it."""

    #: Each saved setting's keys, oldest first, as the loader prefers them. The last is written.
    keys: ClassVar[Mapping[str, tuple[str, ...]]]
    counter_keys: ClassVar[tuple[str, ...]] = ("num_iters", "num_steps")
    inert: ClassVar[tuple[str, ...]] = ("use_checkpoint_lr_scheduler", "override_lr_scheduler")

    def parse(self, state: Settings) -> Parsed:
        settings = {name: value_of(state, *keys) for name, keys in self.keys.items()}
        return Parsed(amount(value_of(state, *self.counter_keys), self.counter_keys[-1]), settings)

    def saved_form(self, settings: Settings) -> dict[str, Any]:
        return {keys[-1]: settings[name] for name, keys in self.keys.items()}

    def state_dict(self, setup: Setup) -> dict[str, Any]:
        return {**self.saved_form(setup.settings), "num_steps": setup.counter}


class AnnealingV1(SavesItsSettings):
    peak_setting = "start_lr"
    start_setting = ("last_iter", 0)
    signed = ("warmup_iter",)
    free_form = {"decay_style": "linear, cosine, exponential, or any other name for a constant"}  # noqa: RUF012
    counter_keys = ("num_iters",)
    keys = {  # noqa: RUF012
        **{name: (name,) for name in ("start_lr", "warmup_iter", "decay_style", "min_lr")},
        "total_iters": ("end_iter",),
    }

    def check(self, settings: Settings) -> None:
        require(settings["total_iters"] > 0, f"total_iters is {settings['total_iters']}; it must be positive")

    def matches(self, state: Settings) -> bool:
        return "num_iters" in state or state.keys() >= {"decay_style", "end_iter"}

    def is_class(self, kind: type) -> bool:
        return kind.__name__ == "AnnealingLR"

    def attributes_of(self, live: Any) -> dict[str, Any]:
        return {**(super().settings_of(live) or {}), "total_iters": live.end_iter}

    def settings_of(self, live: Any) -> dict[str, Any] | None:
        return self.attributes_of(live) if hasattr(live, "num_iters") else None


class AnnealingV2(SavesItsSettings):
    unit = "sample"
    launcher: ClassVar[Launcher] = BySamples()
    peak_setting = "max_lr"
    signed = ("warmup_steps",)
    choices = {"decay_style": V2_STYLES}  # noqa: RUF012
    keys = {  # noqa: RUF012
        "max_lr": ("start_lr", "max_lr"),
        "min_lr": ("min_lr",),
        "warmup_steps": ("warmup_iter", "warmup_steps"),
        "decay_steps": ("end_iter", "decay_steps"),
        "decay_style": ("decay_style",),
    }
    #: All that tells a live copy that counts updates from one that counts samples.
    default_increment: ClassVar[int | None] = None

    def check(self, settings: Settings) -> None:
        check_bounds(settings["max_lr"], settings["min_lr"], settings["warmup_steps"], settings["decay_steps"])

    def matches(self, state: Settings) -> bool:
        return ("decay_steps" in state or "decay_style" in state) and not state.keys() & {
            "last_epoch",
            "num_iters",
            "end_iter",
            "num_tokens",
        }

    def is_class(self, kind: type) -> bool:
        defaults = getattr(getattr(kind, "step", None), "__defaults__", None) or (None,)
        return kind.__name__ == "AnnealingLR" and defaults[0] == self.default_increment


def check_bounds(peak: float, floor: float, warmup: float, end: float) -> None:
    require(0 <= floor <= peak, f"min_lr is {floor}; it must lie between 0 and max_lr, {peak}")
    require(end > 0, f"The decay ends at {end}; that must be positive")
    require(warmup < end, f"The warm-up, {warmup}, must be shorter than the decay's end, {end}")


def iteration_decay(s: Settings, start: float, end: float, cosine_floor: float = 0) -> Phase:
    """The decays of the first generation and of GPT-NeoX, clamped at the floor."""
    peak, floor, style = s["start_lr"], s["min_lr"], s["decay_style"]
    if style == "linear":
        return phases.line(start, peak, end, 0, clamp=floor)
    if style == "cosine":
        return phases.cosine(start, peak, end, cosine_floor, clamp=floor)
    return phases.exponential(start, peak, _NEARLY_HALF if style == "exponential" else 1, end - start, clamp=floor)


def v1_rate(s: Settings) -> Curve:
    warmup, total = s["warmup_iter"], s["total_iters"]
    frozen_at = total - warmup
    moving = [phases.line(0, 0, warmup, s["start_lr"]).through(warmup)] if warmup > 0 else []
    moving.append(iteration_decay(s, warmup, warmup + total))
    parts = []
    for phase in moving:
        held = phases.constant(phase.evaluator()(frozen_at)).through(phase.until)
        parts += [phase.through(min(phase.until, frozen_at)), held]
    return Curve.of(*parts)


def v2_rate(s: Settings) -> Curve:
    style = s["decay_style"]
    require(style in V2_STYLES, f"decay_style is {style!r:.60}; give one of {', '.join(V2_STYLES)}")
    return curves.rate(curves.modern(s))


def offer_v2(o: Outline) -> Offers:
    for style in V2_STYLES[1:] if o.bottom < o.peak else V2_STYLES[:1]:
        floor = 0.0 if style == "constant" else o.bottom
        yield {
            "max_lr": o.peak,
            "min_lr": floor,
            "warmup_steps": o.warmup,
            "decay_steps": o.fall_end,
            "decay_style": style,
        }


V1_FIELDS: dict[str, Any] = {
    "required": ("start_lr", "warmup_iter", "total_iters", "decay_style"),
    "defaults": {"min_lr": 0.0},
    "ends_at": "total_iters",
}
V2_FIELDS: dict[str, Any] = {
    "shape": v2_rate,
    "offers": offer_v2,
    "required": tuple(AnnealingV2.keys),
    "ends_at": "decay_steps",
}

V1 = AnnealingV1("megatron.AnnealingLR_v1", v1_rate, aliases=("AnnealingLR", "v1"), **V1_FIELDS)
V2 = AnnealingV2("megatron.AnnealingLR", aliases=("AnnealingLR_v2", "v2"), superseded=True, **V2_FIELDS)
