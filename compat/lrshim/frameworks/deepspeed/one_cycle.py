"""DeepSpeed's OneCycle, which moves beta1 too. A source only."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from lrshim.errors import require
from lrshim.frameworks.deepspeed.warmup import ENGINE, MODULES, DeepSpeedFormula, DeepSpeedState
from lrshim.frameworks.torch.cycles import collapse_if_equal, distribute_to_groups
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve, Phase
from lrshim.schedule.values import plain
from lrshim.scheduler import LiveObject, Scheduler, Settings, Setup

_BOUNDS = ("cycle_min_lr", "cycle_max_lr", "cycle_min_mom", "cycle_max_mom")
_MOST_STAIRS = 10_000


def _lengths(s: Settings) -> tuple[float, float]:
    up, down = s["cycle_first_step_size"], s["cycle_second_step_size"]
    return up, up + (up if down is None else down)


def _cycle(s: Settings, rest: float, turn: float) -> list[Phase]:
    (up, end), first = _lengths(s), s["cycle_first_stair_count"]
    second = first if s["cycle_second_stair_count"] is None else s["cycle_second_stair_count"]

    def stairs(count: int, steps: range, place: Callable[[Phase, int], Phase]) -> list[Phase]:
        return [place(phases.constant(rest + (turn - rest) * step / count), step) for step in steps]

    rise = stairs(first, range(first), lambda level, step: level.before(math.ceil((step + 1) * up / first)))
    fall = stairs(
        second, range(second)[::-1], lambda level, step: level.through(math.floor(end - step * (end - up) / second))
    )
    top = [phases.constant(turn).through(up)] if end > up else []
    return [
        *(rise or [phases.line(0, rest, up, turn).before(up)]),
        *top,
        *(fall or [phases.line(up, turn, end, rest).before(end)]),
    ]


def _rate(s: Settings) -> Curve:
    low, end = s["cycle_min_lr"], _lengths(s)[1]
    after = phases.constant(low)
    if s["decay_step_size"] and s["decay_lr_rate"]:
        halved_in = s["decay_step_size"] / s["decay_lr_rate"]
        after = Phase(0.0, low, "power", -1, end - halved_in, halved_in)
    return Curve.of(*_cycle(s, low, s["cycle_max_lr"]), after)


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
            all(type(n) is int and n <= _MOST_STAIRS for n in counts), f"Give whole stair counts up to {_MOST_STAIRS:,}"
        )

    def end(self, settings: Settings) -> float | None:
        return _lengths(settings)[1]

    def momentum_curve(self, settings: Settings, group: Settings) -> Curve | None:
        s = {**settings, **group}
        # It leaves an optimizer with no betas alone.
        if not s["cycle_momentum"] or ("weight_decay" in group and "beta1" not in group):
            return None
        high, end = s["cycle_max_mom"], _lengths(s)[1]
        after = phases.line(
            end, high, end + s["decay_step_size"], high * (1 + s["decay_mom_rate"] * bool(s["decay_step_size"]))
        )
        return Curve.of(phases.constant(s["cycle_min_mom"]).before(1), *_cycle(s, high, s["cycle_min_mom"]), after)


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
    _rate,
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
