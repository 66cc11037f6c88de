"""DeepSpeed's OneCycle, which also moves Adam's beta1. lrshim reads it, but does not export to it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lrshim.errors import require
from lrshim.frameworks.deepspeed.warmup import ENGINE, MODULES, DeepSpeedFormula, DeepSpeedState
from lrshim.frameworks.torch.cycles import distribute_to_groups
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve, Phase
from lrshim.schedule.values import plain
from lrshim.scheduler import LiveObject, Scheduler, Settings, Setup
from lrshim.scheduler.formula import collapse_if_equal

_BOUNDS = ("cycle_min_lr", "cycle_max_lr", "cycle_min_mom", "cycle_max_mom")
_MOST_STAIRS = 10_000


def _turn_and_end(settings: Settings) -> tuple[float, float]:
    """Return the step at which the cycle turns, and the step at which it ends."""
    up, down = settings["cycle_first_step_size"], settings["cycle_second_step_size"]
    return up, up + (up if down is None else down)


def _cycle(settings: Settings, start_value: float, turn_value: float) -> list[Phase]:
    """Return the phases that go from `start_value` to `turn_value` and back, each way as a line or in stairs."""
    turn, end = _turn_and_end(settings)
    stairs_out, stairs_back = settings["cycle_first_stair_count"], settings["cycle_second_stair_count"]
    if stairs_back is None:
        stairs_back = stairs_out

    def stair(index: int, count: int) -> Phase:
        return phases.constant(start_value + (turn_value - start_value) * index / count)

    out = [stair(index, stairs_out).before(math.ceil((index + 1) * turn / stairs_out)) for index in range(stairs_out)]
    back = [
        stair(index, stairs_back).through(math.floor(end - index * (end - turn) / stairs_back))
        for index in reversed(range(stairs_back))
    ]
    at_the_turn = [phases.constant(turn_value).through(turn)] if end > turn else []
    return [
        *(out or [phases.line(0, start_value, turn, turn_value).before(turn)]),
        *at_the_turn,
        *(back or [phases.line(turn, turn_value, end, start_value).before(end)]),
    ]


def _lr_curve(settings: Settings) -> Curve:
    low, end = settings["cycle_min_lr"], _turn_and_end(settings)[1]
    after = phases.constant(low)
    if settings["decay_step_size"] and settings["decay_lr_rate"]:
        halved_in = settings["decay_step_size"] / settings["decay_lr_rate"]
        after = Phase(0.0, low, "power", -1, end - halved_in, halved_in)
    return Curve.of(*_cycle(settings, low, settings["cycle_max_lr"]), after)


class _Formula(DeepSpeedFormula):
    peak_setting = "cycle_max_lr"
    group_keys = _BOUNDS
    free_form = {  # noqa: RUF012
        "cycle_momentum": "true or false",
        **dict.fromkeys(_BOUNDS, "a number, or a list with one for each group"),
    }

    def check_constraints(self, settings: Settings) -> None:
        counts = [settings[f"cycle_{which}_stair_count"] or 0 for which in ("first", "second")]
        require(settings["cycle_first_step_size"] > 0, "cycle_first_step_size must be positive")
        require(
            all(type(count) is int and count <= _MOST_STAIRS for count in counts),
            f"Give whole stair counts up to {_MOST_STAIRS:,}",
        )

    def end(self, settings: Settings) -> float | None:
        return _turn_and_end(settings)[1]

    def momentum_curve(self, settings: Settings, group: Settings) -> Curve | None:
        settings = {**settings, **group}
        # OneCycle does not set the momentum of an optimizer that has no betas.
        if not settings["cycle_momentum"] or ("weight_decay" in group and "beta1" not in group):
            return None
        low, high, end = settings["cycle_min_mom"], settings["cycle_max_mom"], _turn_and_end(settings)[1]
        interval = settings["decay_step_size"]
        growth = settings["decay_mom_rate"] if interval else 0
        after = phases.line(end, high, end + interval, high * (1 + growth))
        return Curve.of(phases.constant(low).before(1), *_cycle(settings, high, low), after)


class _State(DeepSpeedState):
    def needed_settings(self, settings: Settings, counter: float, parsed: object) -> Sequence[str]:
        return self.formula.required

    def complete_setup(self, setup: Setup, saved_lrs: Sequence[float]) -> tuple[Setup, float]:
        return replace(setup, groups=distribute_to_groups(setup, _BOUNDS)), 0


class _Live(LiveObject):
    def read_settings(self, live: Any) -> dict[str, Any]:
        settings = self.read_attributes(live)
        if hasattr(live, "first_step_size"):
            settings["cycle_first_stair_count"] = live.first_stair_count
            settings["cycle_second_stair_count"] = live.second_stair_count
        up = round(live.total_size * live.step_ratio, 6)
        settings["cycle_first_step_size"] = up
        settings["cycle_second_step_size"] = live.total_size - up
        settings["cycle_min_lr"] = collapse_if_equal(plain(live.min_lrs))
        settings["cycle_max_lr"] = collapse_if_equal(plain(live.max_lrs))
        if live.cycle_momentum:
            settings["cycle_min_mom"] = collapse_if_equal([betas[0] for betas in live.min_moms])
            settings["cycle_max_mom"] = collapse_if_equal([betas[0] for betas in live.max_moms])
        return settings


_FORMULA = _Formula(
    "deepspeed.OneCycle",
    _lr_curve,
    required=_BOUNDS[:2],
    defaults={
        "cycle_first_step_size": 2000,
        "cycle_second_step_size": None,
        "decay_step_size": 0,
        "decay_lr_rate": 0.0,
        "cycle_first_stair_count": 0,
        "cycle_second_stair_count": None,
        "cycle_momentum": True,
        "cycle_min_mom": 0.8,
        "cycle_max_mom": 0.9,
        "decay_mom_rate": 0.0,
    },
)
ONE_CYCLE = Scheduler(_FORMULA, _State(_FORMULA), _Live(_FORMULA, MODULES), launcher=ENGINE)
