"""torch's schedulers that rise and fall: OneCycleLR and CyclicLR, which also move the momentum, and warm restarts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from lrshim.errors import ContradictionError, OwnCodeError, missing_settings, require
from lrshim.frameworks.torch.style import (
    LRSchedulerState,
    TorchFormula,
    TorchTarget,
    parse_progress,
    progress_keys,
    torch_scheduler,
)
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve, Phase
from lrshim.schedule.values import LARGEST, is_number, is_whole, snap, tidy
from lrshim.scheduler import LiveObject, Parsed, Proposals, Settings, Setup
from lrshim.scheduler.formula import collapse_if_equal
from lrshim.scheduler.saved import require_number, require_numbers, saved_value
from lrshim.scheduler.target import propose_nothing

if TYPE_CHECKING:
    from lrshim.schedule.outline import Outline

_BOOLEAN = "true or false"
_PER_GROUP = "a number, or a list with one for each group"
_MOMENTA = ("base_momentum", "max_momentum")
_ANNEAL_STRATEGIES: dict[str, Callable[..., Phase]] = {"cos": phases.cosine, "linear": phases.line}


def distribute_to_groups(setup: Setup, names: Iterable[str]) -> list[dict[str, Any]]:
    """Return the setup's groups, each with its own value of the named settings, which are numbers or lists.

    A value that a group already has is kept.
    """
    lists = {}
    for name in names:
        setting = setup.settings[name]
        values = list(setting) if isinstance(setting, (list, tuple)) else [setting]
        if values != [None] or not all(name in group for group in setup.groups):
            lists[name] = values
    count = max([len(setup.groups), *map(len, lists.values())])
    for name, values in lists.items():
        valid = len(values) in (1, count) and all(is_number(value) and value >= 0 for value in values)
        require(valid, f"{name} is {setup.settings[name]!r:.60}; give {_PER_GROUP}")
    return [
        {
            **{name: values[index % len(values)] for name, values in lists.items()},
            **setup.groups[index % len(setup.groups)],
        }
        for index in range(count)
    ]


# OneCycleLR


def _phase_ends(settings: Settings) -> list[float]:
    """Return the last step of each of OneCycleLR's two or three phases."""
    top = float(settings["pct_start"] * settings["total_steps"]) - 1
    last = settings["total_steps"] - 1
    return [top, 2 * top, last] if settings["three_phase"] else [top, last]


def _one_cycle(settings: Settings, first: float, turn: float, final: float) -> Curve:
    """Return a curve from `first` to `turn`, back to `first` if there are three phases, and then to `final`."""
    levels = (first, turn, first, final) if settings["three_phase"] else (first, turn, final)
    corners = zip([0, *map(snap, _phase_ends(settings))], levels, strict=True)
    anneal = _ANNEAL_STRATEGIES[settings["anneal_strategy"]]
    legs = (anneal(start, before, end, after).through(end) for (start, before), (end, after) in pairwise(corners))
    return Curve.of(*legs, phases.constant(final))


def _one_cycle_lr(settings: Settings) -> Curve:
    return _one_cycle(settings, settings["initial_lr"], settings["max_lr"], settings["min_lr"])


class OneCycleFormula(TorchFormula):
    """OneCycleLR's learning rate and momentum, whose bounds it keeps in the optimizer's groups."""

    peak_setting = "max_lr"
    group_keys = ("initial_lr", "max_lr", "min_lr", *_MOMENTA)
    ignored_arguments = ("verbose", "epochs", "steps_per_epoch")
    choices = {"anneal_strategy": tuple(_ANNEAL_STRATEGIES)}  # noqa: RUF012
    free_form = {  # noqa: RUF012
        **dict.fromkeys(("three_phase", "cycle_momentum"), _BOOLEAN),
        **dict.fromkeys(("max_lr", *_MOMENTA), _PER_GROUP),
    }

    def __init__(self, name: str) -> None:
        defaults = {
            "max_lr": None,
            "pct_start": 0.3,
            "anneal_strategy": "cos",
            "three_phase": False,
            "div_factor": 25.0,
            "final_div_factor": 1e4,
            "cycle_momentum": True,
            "base_momentum": 0.85,
            "max_momentum": 0.95,
        }
        super().__init__(name, _one_cycle_lr, required=("total_steps",), defaults=defaults, end_setting="total_steps")

    def momentum_curve(self, settings: Settings, group: Settings) -> Curve | None:
        if not settings["cycle_momentum"]:
            return None
        return _one_cycle(settings, group["max_momentum"], group["base_momentum"], group["max_momentum"])


class OneCycleState(LRSchedulerState):
    def matches(self, state: Settings) -> bool:
        return "_schedule_phases" in state

    def parse(self, state: Settings) -> Parsed:
        legs = state["_schedule_phases"]
        total = require_number(saved_value(state, "total_steps"), "total_steps", 1)
        is_intact = isinstance(legs, list) and len(legs) in (2, 3) and isinstance(legs[0], dict)
        require(is_intact, "The saved phases of OneCycleLR are damaged")
        settings = {
            "total_steps": total,
            "pct_start": tidy((require_number(legs[0].get("end_step"), "end_step", -1) + 1) / total),
            "three_phase": len(legs) == 3,
            "cycle_momentum": saved_value(state, "cycle_momentum"),
        }
        if "_anneal_func_type" in state:  # torch before 2.3 saved the function itself
            settings["anneal_strategy"] = state["_anneal_func_type"]
        return replace(parse_progress(state), settings=settings)

    def needed_settings(self, settings: Settings, counter: float, parsed: Parsed | None) -> Iterable[str]:
        return ("total_steps", "anneal_strategy") if parsed else ("total_steps", "max_lr")

    def complete_setup(self, setup: Setup, saved_lrs: Sequence[float]) -> tuple[Setup, float]:
        settings = dict(setup.settings)
        if settings["max_lr"] is None and not all("max_lr" in group and "min_lr" in group for group in setup.groups):
            cause = "OneCycleLR keeps its bounds in the optimizer's groups, which the source lacks"
            wanted = {"max_lr": f"{_PER_GROUP}; also set any other argument that is not at its default"}
            raise missing_settings(cause, wanted)
        groups = distribute_to_groups(setup, ("max_lr", *_MOMENTA))
        for group in groups:
            if "min_lr" not in group:
                if group.get("initial_lr") in (None, group["max_lr"]):
                    group["initial_lr"] = group["max_lr"] / settings["div_factor"]
                group["min_lr"] = group["initial_lr"] / settings["final_div_factor"]
        settings |= {name: collapse_if_equal([group[name] for group in groups]) for name in ("max_lr", *_MOMENTA)}
        first = groups[0]
        if first["min_lr"]:
            settings["div_factor"] = tidy(first["max_lr"] / first["initial_lr"])
            settings["final_div_factor"] = tidy(first["initial_lr"] / first["min_lr"])
        return replace(setup, settings=settings, groups=groups), 0


class LiveOneCycle(LiveObject):
    def read_settings(self, live: Any) -> dict[str, Any]:
        return {}  # the state dict and the optimizer's groups hold everything


class _OneCycleTarget(TorchTarget):
    def state_dict(self, setup: Setup) -> dict[str, Any]:
        settings = setup.settings
        # torch saves each phase as the names of the group's keys that hold its bounds.
        fields = ("start_lr", "end_lr", "start_momentum", "end_momentum")
        bounds = [("initial_lr", "max_lr", "max_momentum", "base_momentum")]
        if settings["three_phase"]:
            bounds.append(("max_lr", "initial_lr", "base_momentum", "max_momentum"))
            bounds.append(("initial_lr", "min_lr", "max_momentum", "max_momentum"))
        else:
            bounds.append(("max_lr", "min_lr", "base_momentum", "max_momentum"))
        return {
            "total_steps": settings["total_steps"],
            "cycle_momentum": settings["cycle_momentum"],
            "_anneal_func_type": settings["anneal_strategy"],
            "_schedule_phases": [
                {"end_step": end, **dict(zip(fields, keys, strict=True))}
                for end, keys in zip(_phase_ends(settings), bounds, strict=True)
            ],
            **progress_keys([group["initial_lr"] for group in setup.groups], setup.counter, setup.rates),
        }


ONE_CYCLE = torch_scheduler(
    OneCycleFormula("torch.OneCycleLR"), propose_nothing, OneCycleState, LiveOneCycle, _OneCycleTarget
)

# CyclicLR

#: For each of CyclicLR's per-group settings, the key of the list that its state dict keeps the values in.
_CYCLIC_LISTS = {
    "base_lr": "base_lrs",
    "max_lr": "max_lrs",
    "base_momentum": "base_momentums",
    "max_momentum": "max_momentums",
}


def _cycle_length(settings: Settings) -> Any:
    up, down = settings["step_size_up"], settings["step_size_down"]
    return up + (up if down is None else down)


def _triangle_wave(settings: Settings, start: float, height: float) -> Curve:
    """Return CyclicLR's wave from `start` to `start + height` and back, shrinking as the `mode` setting says."""
    length = _cycle_length(settings)
    require(settings["step_size_up"] > 0, "step_size_up must be positive")
    wave = phases.triangles(length, settings["step_size_up"] / length)
    envelopes = {"triangular2": phases.stairs(1, 0.5, length), "exp_range": phases.exponential(0, 1, settings["gamma"])}
    shrinking = phases.product([wave, envelopes.get(settings["mode"], phases.constant(1))])
    return Curve.of(replace(shrinking, offset=start, scale=height))


def _cyclic_lr(settings: Settings) -> Curve:
    return _triangle_wave(settings, settings["base_lr"], settings["max_lr"] - settings["base_lr"])


class _CyclicFormula(TorchFormula):
    peak_setting = "max_lr"
    group_keys = tuple(_CYCLIC_LISTS)
    ignored_arguments = ("verbose", "scale_mode")
    choices = {"mode": ("triangular", "triangular2", "exp_range")}  # noqa: RUF012
    free_form = {"cycle_momentum": _BOOLEAN, **dict.fromkeys(group_keys, _PER_GROUP)}  # noqa: RUF012

    def momentum_curve(self, settings: Settings, group: Settings) -> Curve | None:
        top, bottom = group.get("max_momentum", 0), group.get("base_momentum", 0)
        return _triangle_wave(settings, top, bottom - top) if settings["cycle_momentum"] else None

    def base_lrs(self, settings: Settings, groups: Sequence[Settings]) -> list[float]:
        return [group["base_lr"] for group in groups]


class _CyclicState(LRSchedulerState):
    def matches(self, state: Settings) -> bool:
        return "step_ratio" in state and "max_lrs" in state

    def parse(self, state: Settings) -> Parsed:
        mode, length = saved_value(state, "mode"), require_number(saved_value(state, "total_size"), "total_size")
        if state.get("_scale_fn_custom") or (state.get("scale_mode") == "iterations") != (mode == "exp_range"):
            raise OwnCodeError(
                "The scheduler is CyclicLR with a scale_fn of the run's own, whose curve is not in its state.",
                "Give the live scheduler with until=N, or a CSV table of its learning rates.",
            )
        up = snap(length * require_number(state["step_ratio"], "step_ratio"))
        settings = {
            name: collapse_if_equal(require_numbers(state[key], key))
            for name, key in _CYCLIC_LISTS.items()
            if key in state
        }
        settings |= {"step_size_up": up, "step_size_down": length - up, "mode": mode}
        settings |= {name: saved_value(state, name) for name in ("gamma", "cycle_momentum")}
        return replace(parse_progress(state), settings=settings)

    def complete_setup(self, setup: Setup, saved_lrs: Sequence[float]) -> tuple[Setup, float]:
        return replace(setup, groups=distribute_to_groups(setup, _CYCLIC_LISTS)), 0


class _LiveCyclic(LiveObject):
    def read_settings(self, live: Any) -> dict[str, Any] | None:
        return None if live._scale_fn_custom else {}


class _CyclicTarget(TorchTarget):
    def param_groups(self, setup: Setup) -> list[dict[str, Any]]:
        return [{"initial_lr": base_lr, "lr": lr} for base_lr, lr in zip(setup.base_lrs, setup.rates, strict=True)]

    def state_dict(self, setup: Setup) -> dict[str, Any]:
        settings, length = setup.settings, float(_cycle_length(setup.settings))
        per_group = tuple(_CYCLIC_LISTS) if settings["cycle_momentum"] else ("base_lr", "max_lr")
        return {
            **{_CYCLIC_LISTS[name]: [group[name] for group in setup.groups] for name in per_group},
            **{name: settings[name] for name in ("mode", "gamma", "cycle_momentum")},
            "total_size": length,
            "step_ratio": settings["step_size_up"] / length,
            "_scale_fn_custom": None,
            "scale_mode": "iterations" if settings["mode"] == "exp_range" else "cycle",
            **progress_keys(setup.base_lrs, setup.counter, setup.rates),
        }


_CYCLIC_DEFAULTS = {
    "step_size_up": 2000,
    "step_size_down": None,
    "mode": "triangular",
    "gamma": 1.0,
    "cycle_momentum": True,
    "base_momentum": 0.8,
    "max_momentum": 0.9,
}
CYCLIC = torch_scheduler(
    _CyclicFormula("torch.CyclicLR", _cyclic_lr, required=("base_lr", "max_lr"), defaults=_CYCLIC_DEFAULTS),
    propose_nothing,
    _CyclicState,
    _LiveCyclic,
    _CyclicTarget,
)

# CosineAnnealingWarmRestarts


def _warm_restarts(settings: Settings) -> Curve:
    peak, min_lr, length, growth = settings["initial_lr"], settings["eta_min"], settings["T_0"], settings["T_mult"]
    require(length > 0 and growth >= 1 and is_whole(growth), "T_0 must be positive, and T_mult a whole number from 1")
    if growth == 1:
        return Curve.of(phases.restarting(0, peak, length, min_lr))
    waves: list[Phase] = []
    start = 0
    while start + length < LARGEST / 2**20 or not waves:
        waves.append(phases.cosine(start, peak, start + length, min_lr).before(start + length))
        start, length = start + length, length * growth
    return Curve.of(*waves)


def _propose_warm_restarts(outline: Outline) -> Proposals:
    if outline.cycles > 1:
        yield {"T_0": round(outline.fall_end - outline.fall_start), "eta_min": outline.bottom}


class _WarmRestartsState(LRSchedulerState):
    def matches(self, state: Settings) -> bool:
        return state.keys() >= {"T_0", "T_cur", "T_mult"}

    def parse(self, state: Settings) -> Parsed:
        if not is_whole(require_number(state["T_cur"], "T_cur")):
            raise ContradictionError(
                "The scheduler is stepped by fractions of an epoch, which its state does not describe.",
                "Give a CSV table of its learning rates.",
            )
        return super().parse(state)


class _WarmRestartsTarget(TorchTarget):
    def state_dict(self, setup: Setup) -> dict[str, Any]:
        wave = self.formula.lr_curve(setup.settings, setup.groups[0]).phase_at(setup.counter)
        return {**super().state_dict(setup), "T_i": wave.span, "T_cur": (setup.counter - wave.origin) % wave.span}


WARM_RESTARTS = torch_scheduler(
    TorchFormula(
        "torch.CosineAnnealingWarmRestarts", _warm_restarts, required=("T_0",), defaults={"T_mult": 1, "eta_min": 0.0}
    ),
    _propose_warm_restarts,
    saved=_WarmRestartsState,
    target=_WarmRestartsTarget,
)
