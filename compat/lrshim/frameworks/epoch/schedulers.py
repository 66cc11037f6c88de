"""The MAE-style LinearScheduler: a function of the fractional epoch, with no state of its own."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from lrshim.schedule import phases
from lrshim.schedule.curve import Curve
from lrshim.schedule.values import tidy
from lrshim.scheduler import Formula, LiveObject, Parsed, Proposals, SavedState, Scheduler, Settings, Setup, Target
from lrshim.scheduler.saved import require_number, saved_value

if TYPE_CHECKING:
    from lrshim.schedule.outline import Outline

SETTINGS = ("warmup_epochs", "epochs", "lr", "min_lr")


class _Formula(Formula):
    unit = "epoch"
    peak_setting = "lr"
    group_keys = ("lr_scale",)
    signed_settings = ("warmup_epochs",)

    def lr_curve(self, settings: Settings, group: Settings) -> Curve:
        return self.shape(settings).scaled(group.get("lr_scale", 1))

    def normalise(self, settings: Settings) -> dict[str, Any]:
        args = settings.get("args", {})
        in_args = args if isinstance(args, Mapping) else getattr(args, "__dict__", {})
        return {
            **{name: in_args[name] for name in SETTINGS if name in in_args},
            **{name: value for name, value in settings.items() if name != "args"},
        }


class _State(SavedState):
    """The state dict of lrshim's adapter. The stock scheduler saves none."""

    def matches(self, state: Settings) -> bool:
        return "warmup_epochs" in state and "epoch" in state

    def parse(self, state: Settings) -> Parsed:
        return Parsed(require_number(state["epoch"], "epoch"), {name: saved_value(state, name) for name in SETTINGS})


class _Target(Target):
    def stock_lr_curve(self, setup: Setup, group: Settings) -> Curve:
        warmup, decay, _ = super().stock_lr_curve(setup, group).phases
        return Curve.of(warmup, replace(decay, clamp=-math.inf))

    def extend_to_groups(
        self, settings: Settings, outlines: Sequence[Outline]
    ) -> tuple[Settings, list[dict[str, Any]]]:
        scales = [tidy(outline.peak / settings["lr"]) if settings["lr"] else 1.0 for outline in outlines]
        return settings, [{"lr_scale": scale} if set(scales) != {1} else {} for scale in scales]

    def constructor_arguments(self, setup: Setup) -> dict[str, Any]:
        return {"args": SimpleNamespace(**super().constructor_arguments(setup))}

    def state_dict(self, setup: Setup) -> None:
        return None

    def adapter_state_dict(self, setup: Setup, lrs: list[float]) -> dict[str, Any]:
        return {**{name: setup.settings[name] for name in SETTINGS}, "epoch": setup.counter}

    def advice(self, setup: Setup) -> Iterable[str]:
        yield f"The stock scheduler has no state. The next optimizer step is at epoch {setup.counter!r}."


def _linear(settings: Settings) -> Curve:
    warmup, end = settings["warmup_epochs"], settings["epochs"]
    return Curve.of(
        phases.line(0, 0, warmup, settings["lr"]).before(warmup),
        phases.line(warmup, settings["lr"], end, settings["min_lr"]).through(end),
        phases.constant(settings["min_lr"]),
    )


def _propose(outline: Outline) -> Proposals:
    yield {
        "warmup_epochs": tidy(outline.warmup),
        "epochs": tidy(outline.fall_end),
        "lr": outline.peak,
        "min_lr": outline.bottom,
    }


_FORMULA = _Formula("epoch.LinearScheduler", _linear, required=SETTINGS, end_setting="epochs")
_STATE = _State(_FORMULA)
_TARGET = _Target(_STATE, _propose, divisor=lambda settings: settings["epochs"] - settings["warmup_epochs"])
LINEAR = Scheduler(_FORMULA, _STATE, LiveObject(_FORMULA), _TARGET, aliases=("linear",))

SCHEDULERS = (LINEAR,)
