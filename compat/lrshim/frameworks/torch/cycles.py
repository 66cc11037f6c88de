"""torch's policies that rise and fall. Two of them move the momentum too."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from lrshim.errors import ContradictionError, missing_settings, require
from lrshim.frameworks.torch.style import Torch, progress
from lrshim.run import registry
from lrshim.run.scheduler import Parsed, Settings, Setup, amount, amounts, value_of
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve, Phase
from lrshim.schedule.values import LARGEST, is_number, is_whole, snap, tidy

_FLAG, _EACH = "true or false", "a number, or a list with one for each group"
_MOMENTA = ("base_momentum", "max_momentum")
_ANNEALING: dict[str, Callable[..., Phase]] = {"cos": phases.cosine, "linear": phases.line}


def per_group(setup: Setup, names: Iterable[str]) -> list[dict[str, Any]]:
    """The groups, each with its own value of some settings. What a group has already stays."""
    lists = {name: v if isinstance(v := setup.settings[name], (list, tuple)) else [v] for name in names}
    held = {name for name in lists if all(name in group for group in setup.groups)}
    lists = {name: values for name, values in lists.items() if list(values) != [None] or name not in held}
    count = max([len(setup.groups), *map(len, lists.values())])
    for name, values in lists.items():
        valid = len(values) in (1, count) and all(is_number(value) and value >= 0 for value in values)
        require(valid, f"{name} is {setup.settings[name]!r:.60}; give {_EACH}")
    return [
        {
            **{name: values[index % len(values)] for name, values in lists.items()},
            **setup.groups[index % len(setup.groups)],
        }
        for index in range(count)
    ]


def one_or_all(values: Sequence[Any]) -> Any:
    return values[0] if all(value == values[0] for value in values) else list(values)


def _saved(state: Settings, settings: dict[str, Any]) -> Parsed:
    bases = amounts(value_of(state, "base_lrs"), "base_lrs")
    rates = amounts(state["_last_lr"], "_last_lr", -LARGEST) if "_last_lr" in state else []
    counter = amount(value_of(state, "last_epoch"), "last_epoch")
    return Parsed(counter, settings, [{"initial_lr": base} for base in bases], rates)


def _cycle_ends(s: Settings) -> list[float]:
    top = float(s["pct_start"] * s["total_steps"]) - 1
    return [top, *([2 * top] if s["three_phase"] else []), s["total_steps"] - 1]


def _through(s: Settings, *levels: float) -> Curve:
    """From the first level to the second, with three phases back to the first, and then to the third."""
    levels = (*levels[:2], *levels[: bool(s["three_phase"])], levels[2])
    ends = [0, *map(snap, _cycle_ends(s))]
    legs = zip(ends, levels, ends[1:], levels[1:], strict=False)
    return Curve.of(
        *(_ANNEALING[s["anneal_strategy"]](*leg).through(leg[2]) for leg in legs), phases.constant(levels[-1])
    )


class OneCycle(Torch):
    peak_setting = "max_lr"
    group_keys = ("initial_lr", "max_lr", "min_lr", *_MOMENTA)
    inert = ("verbose", "epochs", "steps_per_epoch")
    choices = {"anneal_strategy": tuple(_ANNEALING)}  # noqa: RUF012
    free_form = {  # noqa: RUF012
        **dict.fromkeys(("three_phase", "cycle_momentum"), _FLAG),
        **dict.fromkeys(("max_lr", *_MOMENTA), _EACH),
    }

    def momentum(self, settings: Settings, group: Settings) -> Curve | None:
        if not settings["cycle_momentum"]:
            return None
        return _through(settings, group["max_momentum"], group["base_momentum"], group["max_momentum"])

    def matches(self, state: Settings) -> bool:
        return "_schedule_phases" in state

    def parse(self, state: Settings) -> Parsed:
        legs, total = state["_schedule_phases"], amount(value_of(state, "total_steps"), "total_steps", 1)
        require(
            isinstance(legs, list) and len(legs) in (2, 3) and isinstance(legs[0], dict), "The saved phases are damaged"
        )
        settings = {
            "total_steps": total,
            "pct_start": tidy((amount(legs[0].get("end_step"), "end_step", -1) + 1) / total),
            "three_phase": len(legs) == 3,
            "cycle_momentum": value_of(state, "cycle_momentum"),
        }
        if "_anneal_func_type" in state:  # before torch 2.3 it saved the function
            settings["anneal_strategy"] = state["_anneal_func_type"]
        return _saved(state, settings)

    def needed(self, settings: Settings, counter: float, saved: Parsed | None) -> Iterable[str]:
        return ("total_steps", "anneal_strategy") if saved else ("total_steps", "max_lr")

    def settings_of(self, live: Any) -> dict[str, Any]:
        return {}

    def complete(self, setup: Setup, rates: Sequence[float]) -> tuple[Setup, float]:
        s = setup.settings
        if s["max_lr"] is None and not all("max_lr" in group and "min_lr" in group for group in setup.groups):
            cause = "OneCycleLR keeps its bounds in the optimizer's groups, which the source lacks"
            raise missing_settings(
                cause, {"max_lr": f"{_EACH}; with it, set any other argument that is not at its default"}
            )
        groups = per_group(setup, ("max_lr", *_MOMENTA))
        for group in groups:
            if "min_lr" not in group:
                is_described = group.get("initial_lr") in (None, group["max_lr"])
                group["initial_lr"] = group["max_lr"] / s["div_factor"] if is_described else group["initial_lr"]
                group["min_lr"] = group["initial_lr"] / s["final_div_factor"]
        own = {name: one_or_all([group[name] for group in groups]) for name in ("max_lr", *_MOMENTA)}
        first = groups[0]
        if first["min_lr"]:
            own |= {
                "div_factor": tidy(first["max_lr"] / first["initial_lr"]),
                "final_div_factor": tidy(first["initial_lr"] / first["min_lr"]),
            }
        return replace(setup, settings={**s, **own}, groups=groups), 0

    def state_dict(self, setup: Setup) -> dict[str, Any]:
        s = setup.settings
        keys = [
            ("initial_lr", "max_lr", *_MOMENTA[::-1]),
            *[("max_lr", "initial_lr", *_MOMENTA)] * bool(s["three_phase"]),
        ]
        keys.append(
            ("initial_lr", "min_lr", _MOMENTA[1], _MOMENTA[1]) if s["three_phase"] else ("max_lr", "min_lr", *_MOMENTA)
        )
        names = ("start_lr", "end_lr", "start_momentum", "end_momentum")
        legs = [
            {"end_step": end, **dict(zip(names, own, strict=True))}
            for end, own in zip(_cycle_ends(s), keys, strict=True)
        ]
        own = {
            "total_steps": s["total_steps"],
            "cycle_momentum": s["cycle_momentum"],
            "_anneal_func_type": s["anneal_strategy"],
        }
        bases = [group["initial_lr"] for group in setup.groups]
        return {**own, "_schedule_phases": legs, **progress(bases, setup.counter, setup.rates)}


def _wave(s: Settings, rest: float, height: float) -> Curve:
    down = s["step_size_up"] if s["step_size_down"] is None else s["step_size_down"]
    length = s["step_size_up"] + down
    require(s["step_size_up"] > 0, "step_size_up must be positive")
    wave = phases.triangles(length, s["step_size_up"] / length)
    envelope = {"triangular2": phases.stairs(1, 0.5, length), "exp_range": phases.exponential(0, 1, s["gamma"])}
    return Curve.of(
        replace(phases.product([wave, envelope.get(s["mode"], phases.constant(1))]), offset=rest, scale=height)
    )


class Cyclic(Torch):
    peak_setting = "max_lr"
    group_keys = ("base_lr", "max_lr", *_MOMENTA)
    inert = ("verbose", "scale_mode")
    choices = {"mode": ("triangular", "triangular2", "exp_range")}  # noqa: RUF012
    free_form = {"cycle_momentum": _FLAG, **dict.fromkeys(group_keys, _EACH)}  # noqa: RUF012
    _lists: ClassVar = {
        "base_lr": "base_lrs",
        "max_lr": "max_lrs",
        "base_momentum": "base_momentums",
        "max_momentum": "max_momentums",
    }

    def momentum(self, settings: Settings, group: Settings) -> Curve | None:
        top, bottom = group.get("max_momentum", 0), group.get("base_momentum", 0)
        return _wave(settings, top, bottom - top) if settings["cycle_momentum"] else None

    def matches(self, state: Settings) -> bool:
        return "step_ratio" in state and "max_lrs" in state

    def parse(self, state: Settings) -> Parsed:
        mode, length = value_of(state, "mode"), amount(value_of(state, "total_size"), "total_size")
        if state.get("_scale_fn_custom") or (state.get("scale_mode") == "iterations") != (mode == "exp_range"):
            raise registry.no_fixed_curve("CyclicLR with a scale_fn of the run's own")
        up = snap(length * amount(state["step_ratio"], "step_ratio"))
        settings = {name: one_or_all(amounts(state[key], key)) for name, key in self._lists.items() if key in state}
        settings |= {"step_size_up": up, "step_size_down": length - up, "mode": mode}
        return _saved(state, {**settings, **{name: value_of(state, name) for name in ("gamma", "cycle_momentum")}})

    def settings_of(self, live: Any) -> dict[str, Any] | None:
        return None if live._scale_fn_custom else {}

    def complete(self, setup: Setup, rates: Sequence[float]) -> tuple[Setup, float]:
        return replace(setup, groups=per_group(setup, self.group_keys)), 0

    def base_lrs(self, setup: Setup) -> list[float]:
        return [group["base_lr"] for group in setup.groups]

    def param_groups(self, setup: Setup) -> list[dict[str, Any]]:
        return [{"initial_lr": base, "lr": rate} for base, rate in zip(self.base_lrs(setup), setup.rates, strict=True)]

    def state_dict(self, setup: Setup) -> dict[str, Any]:
        s = setup.settings
        length = float(s["step_size_up"] + (s["step_size_up"] if s["step_size_down"] is None else s["step_size_down"]))
        own = {
            key: [group[name] for group in setup.groups]
            for name, key in self._lists.items()
            if s["cycle_momentum"] or "lr" in name
        }
        own |= {name: s[name] for name in ("mode", "gamma", "cycle_momentum")}
        wave = {"total_size": length, "step_ratio": s["step_size_up"] / length, "_scale_fn_custom": None}
        scale = {"scale_mode": "iterations" if s["mode"] == "exp_range" else "cycle"}
        return {**own, **wave, **scale, **progress(self.base_lrs(setup), setup.counter, setup.rates)}


def _restarts(s: Settings) -> Curve:
    high, low, length = s["initial_lr"], s["eta_min"], s["T_0"]
    require(
        length > 0 and s["T_mult"] >= 1 and is_whole(s["T_mult"]),
        "T_0 must be positive, and T_mult a whole number from 1",
    )
    if s["T_mult"] == 1:
        return Curve.of(phases.restarting(0, high, length, low))
    waves: list[Phase] = []
    start = 0
    while start + length < LARGEST / 2**20 or not waves:
        waves.append(phases.cosine(start, high, start + length, low).before(start + length))
        start, length = start + length, length * s["T_mult"]
    return Curve.of(*waves)


class WarmRestarts(Torch):
    def matches(self, state: Settings) -> bool:
        return state.keys() >= {"T_0", "T_cur", "T_mult"}

    def parse(self, state: Settings) -> Parsed:
        if not is_whole(amount(state["T_cur"], "T_cur")):
            raise ContradictionError(
                "It is stepped by fractions of an epoch, which its state does not describe. "
                "Give a CSV table of its rates."
            )
        return super().parse(state)

    def state_dict(self, setup: Setup) -> dict[str, Any]:
        wave = self.rate(setup.settings, setup.groups[0]).phase_at(setup.counter)
        return {**super().state_dict(setup), "T_i": wave.span, "T_cur": (setup.counter - wave.origin) % wave.span}


def only_its_own(outline: object) -> list[dict[str, Any]]:
    """As offers, it makes a scheduler a target for its own settings alone."""
    return []


ONE_CYCLE = OneCycle(
    "torch.OneCycleLR",
    lambda s: _through(s, s["initial_lr"], s["max_lr"], s["min_lr"]),
    only_its_own,
    required=("total_steps",),
    defaults={
        "max_lr": None,
        "pct_start": 0.3,
        "anneal_strategy": "cos",
        "three_phase": False,
        "div_factor": 25.0,
        "final_div_factor": 1e4,
        "cycle_momentum": True,
        "base_momentum": 0.85,
        "max_momentum": 0.95,
    },
    ends_at="total_steps",
)
CYCLIC = Cyclic(
    "torch.CyclicLR",
    lambda s: _wave(s, s["base_lr"], s["max_lr"] - s["base_lr"]),
    only_its_own,
    required=("base_lr", "max_lr"),
    defaults={
        "step_size_up": 2000,
        "step_size_down": None,
        "mode": "triangular",
        "gamma": 1.0,
        "cycle_momentum": True,
        "base_momentum": 0.8,
        "max_momentum": 0.9,
    },
)
WARM_RESTARTS = WarmRestarts(
    "torch.CosineAnnealingWarmRestarts",
    _restarts,
    lambda o: [{"T_0": round(o.fall_end - o.fall_start), "eta_min": o.bottom}] if o.cycles > 1 else [],
    required=("T_0",),
    defaults={"T_mult": 1, "eta_min": 0.0},
)
