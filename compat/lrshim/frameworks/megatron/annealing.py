"""Megatron's AnnealingLR, whose first generation counts iterations and whose second counts samples."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from lrshim.errors import require
from lrshim.frameworks.megatron import curves
from lrshim.frameworks.megatron.launcher import BySamples
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve, Phase
from lrshim.scheduler import (
    Formula,
    LiveObject,
    Parsed,
    Proposals,
    SavedState,
    Scheduler,
    Settings,
    Setup,
    Target,
)
from lrshim.scheduler.saved import require_number, saved_value

if TYPE_CHECKING:
    from lrshim.schedule.outline import Outline

#: The first generation's exponential decay multiplies the learning rate by exp(-0.693), which is not quite a half.
_NEARLY_HALF = math.exp(-0.693)
#: The number of half-lives that this factor amounts to.
HALF_LIVES = -math.log2(_NEARLY_HALF)
V2_STYLES = ("constant", "linear", "cosine")


#: The constructor's two flags that choose between its own settings and the checkpoint's.
POLICY_FLAGS = ("use_checkpoint_lr_scheduler", "override_lr_scheduler")


class MegatronState(SavedState):
    """The state dict of any generation of Megatron's scheduler, which holds the settings as well as the counter.

    Each generation also reads the keys of the generations before it.
    """

    #: For each setting, the keys that it has been saved under, oldest first. The first that a state dict has is read,
    #: and the last is written.
    keys: ClassVar[Mapping[str, tuple[str, ...]]]
    counter_keys: ClassVar[tuple[str, ...]] = ("num_iters", "num_steps")

    def parse(self, state: Settings) -> Parsed:
        settings = {name: saved_value(state, *keys) for name, keys in self.keys.items()}
        return Parsed(require_number(saved_value(state, *self.counter_keys), self.counter_keys[-1]), settings)

    def build(self, settings: Settings, counter: float) -> dict[str, Any]:
        """Return the state dict that the stock scheduler saves with these settings and this counter."""
        return {**self.settings_by_key(settings), self.counter_keys[-1]: counter}

    def settings_by_key(self, settings: Settings) -> dict[str, Any]:
        """Return the settings that the stock scheduler saves, under the keys that it writes."""
        return {keys[-1]: settings[name] for name, keys in self.keys.items()}


class MegatronTarget(Target):
    """Writes the state dict of any generation of Megatron's scheduler."""

    saved: MegatronState

    def state_dict(self, setup: Setup) -> dict[str, Any]:
        return self.saved.build(setup.settings, setup.counter)


class V1Formula(Formula):
    """The first AnnealingLR, which counts iterations."""

    peak_setting = "start_lr"
    start_setting = ("last_iter", 0)
    ignored_arguments = POLICY_FLAGS
    signed_settings = ("warmup_iter",)
    free_form = {"decay_style": "linear, cosine, exponential, or any other name for a constant"}  # noqa: RUF012

    def __init__(self, name: str, shape: Callable[[Settings], Curve], **more_defaults: Any) -> None:
        required = ("start_lr", "warmup_iter", "total_iters", "decay_style")
        defaults = {"min_lr": 0.0, **more_defaults}
        super().__init__(name, shape, required=required, defaults=defaults, end_setting="total_iters")

    def check_constraints(self, settings: Settings) -> None:
        require(settings["total_iters"] > 0, f"total_iters is {settings['total_iters']}; it must be positive")


class V1State(MegatronState):
    counter_keys = ("num_iters",)
    keys = {  # noqa: RUF012
        **{name: (name,) for name in ("start_lr", "warmup_iter", "decay_style", "min_lr")},
        "total_iters": ("end_iter",),
    }

    def matches(self, state: Settings) -> bool:
        return "num_iters" in state or state.keys() >= {"decay_style", "end_iter"}


class LiveV1(LiveObject):
    """Reads a live AnnealingLR of the first generation, or of a fork that kept its attributes."""

    def __init__(self, formula: V1Formula, telltale: str) -> None:
        super().__init__(formula, class_name="AnnealingLR")
        #: An attribute that only the wanted class has, among the several that are named AnnealingLR.
        self.telltale = telltale

    def read_settings(self, live: Any) -> dict[str, Any] | None:
        if not hasattr(live, self.telltale):
            return None
        return {**self.read_attributes(live), "total_iters": live.end_iter}


class V2State(MegatronState):
    keys = {  # noqa: RUF012
        "max_lr": ("start_lr", "max_lr"),
        "min_lr": ("min_lr",),
        "warmup_steps": ("warmup_iter", "warmup_steps"),
        "decay_steps": ("end_iter", "decay_steps"),
        "decay_style": ("decay_style",),
    }

    def matches(self, state: Settings) -> bool:
        is_another_schedulers = state.keys() & {"last_epoch", "num_iters", "end_iter", "num_tokens"}
        return ("decay_steps" in state or "decay_style" in state) and not is_another_schedulers


class V2Formula(Formula):
    """The second AnnealingLR, which counts samples."""

    unit = "sample"
    peak_setting = "max_lr"
    ignored_arguments = POLICY_FLAGS
    signed_settings = ("warmup_steps",)
    choices = {"decay_style": V2_STYLES}  # noqa: RUF012

    def __init__(self, name: str) -> None:
        super().__init__(name, v2_lr_curve, required=tuple(V2State.keys), end_setting="decay_steps")

    def check_constraints(self, settings: Settings) -> None:
        check_bounds(settings["max_lr"], settings["min_lr"], settings["warmup_steps"], settings["decay_steps"])


class LiveV2(LiveObject):
    """Reads a live AnnealingLR of the second generation, or a copy of that class."""

    def __init__(self, formula: V2Formula, default_increment: int | None = None) -> None:
        super().__init__(formula)
        #: The default argument of `step`. Nothing else tells a copy that counts optimizer steps from the original.
        self.default_increment = default_increment

    def is_stock_class(self, kind: type) -> bool:
        defaults = getattr(getattr(kind, "step", None), "__defaults__", None) or (None,)
        return super().is_stock_class(kind) and defaults[0] == self.default_increment


def check_bounds(peak: float, min_lr: float, warmup: float, end: float) -> None:
    """Raise SettingsError unless `min_lr` is between 0 and the peak, and the warm-up ends before the decay does."""
    require(0 <= min_lr <= peak, f"min_lr is {min_lr}; it must lie between 0 and max_lr, {peak}")
    require(end > 0, f"The decay ends at {end}; its length must be positive")
    require(warmup < end, f"The warm-up, {warmup}, must be shorter than the decay's end, {end}")


def iteration_decay(settings: Settings, start: float, end: float, cosine_min_lr: float = 0) -> Phase:
    """Return the decay of the first AnnealingLR or of GPT-NeoX's, from `start` to `end` and cut off at `min_lr`."""
    peak, min_lr, style = settings["start_lr"], settings["min_lr"], settings["decay_style"]
    if style == "linear":
        return phases.line(start, peak, end, 0, clamp=min_lr)
    if style == "cosine":
        return phases.cosine(start, peak, end, cosine_min_lr, clamp=min_lr)
    return phases.exponential(start, peak, _NEARLY_HALF if style == "exponential" else 1, end - start, clamp=min_lr)


def v1_lr_curve(settings: Settings) -> Curve:
    """Return the first AnnealingLR's curve, which stops moving at iteration `total_iters - warmup_iter`."""
    warmup, total = settings["warmup_iter"], settings["total_iters"]
    frozen_at = total - warmup
    moving = [phases.line(0, 0, warmup, settings["start_lr"]).through(warmup)] if warmup > 0 else []
    moving.append(iteration_decay(settings, warmup, warmup + total))
    parts = []
    for phase in moving:
        held = phases.constant(phase.evaluator()(frozen_at)).through(phase.until)
        parts += [phase.through(min(phase.until, frozen_at)), held]
    return Curve.of(*parts)


def v2_lr_curve(settings: Settings) -> Curve:
    style = settings["decay_style"]
    require(style in V2_STYLES, f"decay_style is {style!r:.60}; give one of {', '.join(V2_STYLES)}")
    return curves.lr_curve(curves.with_current_names(settings))


def propose_v2(outline: Outline) -> Proposals:
    for style in V2_STYLES[1:] if outline.bottom < outline.peak else V2_STYLES[:1]:
        min_lr = 0.0 if style == "constant" else outline.bottom
        yield {
            "max_lr": outline.peak,
            "min_lr": min_lr,
            "warmup_steps": outline.warmup,
            "decay_steps": outline.fall_end,
            "decay_style": style,
        }


_V1 = V1Formula("megatron.AnnealingLR_v1", v1_lr_curve)
V1 = Scheduler(_V1, V1State(_V1), LiveV1(_V1, "num_iters"), aliases=("AnnealingLR", "v1"))

_V2 = V2Formula("megatron.AnnealingLR")
_V2_STATE = V2State(_V2)
_V2_TARGET = MegatronTarget(_V2_STATE, propose_v2, superseded=True)
V2 = Scheduler(_V2, _V2_STATE, LiveV2(_V2), _V2_TARGET, BySamples(), aliases=("AnnealingLR_v2", "v2"))
