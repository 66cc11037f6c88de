"""The MAE-style LinearScheduler: a function of the fractional epoch, with no state of its own."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from lrshim.run.scheduler import Offers, Parsed, Scheduler, Settings, Setup, amount, value_of
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve
from lrshim.schedule.values import tidy

if TYPE_CHECKING:
    from lrshim.schedule.outline import Outline

SETTINGS = ("warmup_epochs", "epochs", "lr", "min_lr")


class Epoch(Scheduler):
    unit = "epoch"
    peak_setting = "lr"
    group_keys = ("lr_scale",)
    signed = ("warmup_epochs",)

    def rate(self, settings: Settings, group: Settings) -> Curve:
        return self.shape(settings).scaled(group.get("lr_scale", 1))

    def stock_rate(self, setup: Setup, group: Settings) -> Curve:
        warmup, decay, _ = self.rate(setup.settings, group).phases
        return Curve.of(warmup, replace(decay, clamp=-math.inf))

    def matches(self, state: Settings) -> bool:
        return "warmup_epochs" in state and "epoch" in state

    def parse(self, state: Settings) -> Parsed:
        return Parsed(amount(state["epoch"], "epoch"), {name: value_of(state, name) for name in SETTINGS})

    def normalised(self, settings: Settings) -> dict[str, Any]:
        args = settings.get("args", {})
        given = args if isinstance(args, Mapping) else getattr(args, "__dict__", {})
        return {
            **{k: given[k] for k in SETTINGS if k in given},
            **{k: v for k, v in settings.items() if k != "args"},
        }

    def spread(self, settings: Settings, outlines: Sequence[Outline]) -> tuple[Settings, list[dict[str, Any]]]:
        scales = [tidy(shape.peak / settings["lr"]) if settings["lr"] else 1.0 for shape in outlines]
        return settings, [{"lr_scale": scale} if set(scales) != {1} else {} for scale in scales]

    def arguments(self, setup: Setup) -> dict[str, Any]:
        return {"args": SimpleNamespace(**super().arguments(setup))}

    def state_dict(self, setup: Setup) -> None:
        return None

    def carrier_state(self, setup: Setup, rates: list[float]) -> dict[str, Any]:
        return {**{name: setup.settings[name] for name in SETTINGS}, "epoch": setup.counter}

    def advice(self, setup: Setup) -> Iterable[str]:
        yield f"The stock scheduler has no state. The next update is at epoch {setup.counter!r}."


def _linear(s: Settings) -> Curve:
    warmup, end = s["warmup_epochs"], s["epochs"]
    return Curve.of(
        phases.line(0, 0, warmup, s["lr"]).before(warmup),
        phases.line(warmup, s["lr"], end, s["min_lr"]).through(end),
        phases.constant(s["min_lr"]),
    )


def _offer(o: Outline) -> Offers:
    yield {"warmup_epochs": tidy(o.warmup), "epochs": tidy(o.fall_end), "lr": o.peak, "min_lr": o.bottom}


LINEAR = Epoch(
    "epoch.LinearScheduler",
    _linear,
    _offer,
    required=SETTINGS,
    aliases=("linear",),
    ends_at="epochs",
    divides_by=lambda s: s["epochs"] - s["warmup_epochs"],
)
