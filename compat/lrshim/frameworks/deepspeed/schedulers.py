"""DeepSpeed's warm-up schedulers, and the `scheduler` section of its JSON.

DeepSpeed saves the number of updates minus one. The ticks here are updates, so each curve is one tick late.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from lrshim.errors import missing, require
from lrshim.run.launcher import Launcher
from lrshim.run.scheduler import Offers, Parsed, Scheduler, Settings, Setup, amount, whole
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve, Phase
from lrshim.schedule.values import is_number, plain

if TYPE_CHECKING:
    from lrshim.schedule.outline import Outline

WARMUP_TYPES = ("log", "linear")
_BOUNDS = ("warmup_min_lr", "warmup_max_lr")
_RATES = "a rate, or a list with one for each group"


class _Engine(Launcher):
    has_one_rate = first_rate_is_saved = checks_at_start = True

    def launch(self, setup: Setup) -> dict[str, Any]:
        return {"scheduler": {"type": setup.scheduler.class_name, "params": setup.scheduler.arguments(setup)}}

    def optimizer(self, settings: Settings) -> dict[str, Any]:
        return {"optimizer": {"params": super().optimizer(settings)}} if settings else {}


class DeepSpeed(Scheduler):
    launcher = _Engine()
    start_setting = ("last_batch_iteration", 1)
    group_keys: ClassVar[tuple[str, ...]] = ("initial_lr",)
    choices = {"warmup_type": WARMUP_TYPES}  # noqa: RUF012
    modules = ("deepspeed.",)

    def check(self, settings: Settings) -> None:
        steps = settings["warmup_num_steps"]
        require(isinstance(steps, int) and steps > 0, f"warmup_num_steps is {steps!r}; give a positive int")

    def matches(self, state: Settings) -> bool:
        return "last_batch_iteration" in state

    def parse(self, state: Settings) -> Parsed:
        return Parsed(amount(state["last_batch_iteration"], "last_batch_iteration", -1) + 1)

    def needed(self, settings: Settings, counter: float, saved: Parsed | None) -> Iterable[str]:
        # Every argument has a default, but silence about all of them does not mean that they were used.
        return self.required if settings else (*self.required, "warmup_num_steps", *self.unsaved)

    def groups_of(self, live: Any) -> list[dict[str, Any]]:
        return [{"initial_lr": base} for base in live.org_lrs]

    def arguments(self, setup: Setup) -> dict[str, Any]:
        # All of them, since the defaults have changed between releases.
        return {name: plain(setup.settings[name]) for name in self.parameters}

    def param_groups(self, setup: Setup) -> list[dict[str, Any]]:
        return [{"lr": rate} for rate in setup.rates]

    def state_dict(self, setup: Setup) -> dict[str, Any]:
        return {"last_batch_iteration": setup.counter - 1}


class Cosine(DeepSpeed):
    def advice(self, setup: Setup) -> Iterable[str]:
        bases = _one_or_all(self.base_lrs(setup))
        yield f"WarmupCosineLR's peak is each group's own lr, so build them with {bases!r}."


class BetweenBounds(DeepSpeed):
    """WarmupLR and WarmupDecayLR, which take absolute rates: one for all groups, or a list."""

    peak_setting = "warmup_max_lr"
    group_keys = _BOUNDS
    free_form = dict.fromkeys(_BOUNDS, _RATES)

    def end(self, settings: Settings) -> float | None:
        end = super().end(settings)
        return end and end + 1

    def complete(self, setup: Setup, rates: Sequence[float]) -> tuple[Setup, float]:
        settings = dict(setup.settings)
        if settings["warmup_max_lr"] is None:
            if not all("initial_lr" in group for group in setup.groups):
                raise missing("lr", "With no warmup_max_lr, the peak is the optimizer's first rate", _RATES)
            settings["warmup_max_lr"] = _one_or_all([group["initial_lr"] for group in setup.groups])
        lists = {name: v if isinstance(v := settings[name], (list, tuple)) else [v] for name in _BOUNDS}
        count = max(len(setup.groups), *map(len, lists.values()))
        for name, values in lists.items():
            valid = len(values) in (1, count) and all(is_number(v) and v >= 0 for v in values)
            require(valid, f"{name} is {settings[name]!r:.60}; give {_RATES}")
        groups = [
            {**setup.groups[index % len(setup.groups)], **{n: v[index % len(v)] for n, v in lists.items()}}
            for index in range(count)
        ]
        return replace(setup, settings=settings, groups=groups), 0

    def settings_of(self, live: Any) -> dict[str, Any]:
        bounds = {name: _one_or_all([group[name] for group in self.groups_of(live)]) for name in _BOUNDS}
        return {**(super().settings_of(live) or {}), **bounds}

    def groups_of(self, live: Any) -> list[dict[str, Any]]:
        # Steps use delta_lrs, so max_lrs counts only where nobody has changed one without the other.
        lows, highs, spans = plain([live.min_lrs, live.max_lrs, live.delta_lrs])
        highs = highs if heights(lows, highs) == spans else between(lows, spans, 1)
        return [dict(zip(_BOUNDS, pair, strict=True)) for pair in zip(lows, highs, strict=True)]

    def spread(self, settings: Settings, outlines: Sequence[Outline]) -> tuple[Settings, list[dict[str, Any]]]:
        groups = [_bounds(shape, decays=bool(self.ends_at)) for shape in outlines]
        return {**settings, **{name: _one_or_all([g[name] for g in groups]) for name in _BOUNDS}}, groups


def _one_or_all(values: Sequence[Any]) -> Any:
    return values[0] if all(value == values[0] for value in values) else list(values)


def heights(lows: Sequence[Any], highs: Sequence[Any]) -> list[Any]:
    return [high - low for low, high in zip(lows, highs, strict=True)]


def between(lows: Sequence[Any], spans: Sequence[Any], share: float) -> list[Any]:
    """Each group's rate, where the curve from 0 to 1 has the value `share`."""
    if lows.count(lows[0]) == spans.count(spans[0]) == len(lows):
        return [lows[0] + spans[0] * share] * len(lows)
    return [low + span * share for low, span in zip(lows, spans, strict=False)]


def log_slope(length: float) -> float:
    return phases.logarithm(0, length, 1).scale


def warmup_length(s: Settings) -> Any:
    return max(2, s["warmup_num_steps"])


def _after_warmup(s: Settings, unstarted: float, low: float, high: float, *later: Phase) -> Curve:
    length = warmup_length(s)
    linear = s["warmup_type"] == "linear"
    rise = phases.line(1, low, length + 1, high) if linear else phases.logarithm(low, length, high)
    return Curve.of(phases.constant(unstarted).before(1), rise.before(length + 1), *later)


def _warmup(s: Settings) -> Curve:
    low, high = s["warmup_min_lr"], s["warmup_max_lr"]
    return _after_warmup(s, low, low, high, phases.constant(high))


def _warmup_decay(s: Settings) -> Curve:
    low, high, end = s["warmup_min_lr"], s["warmup_max_lr"], s["total_num_steps"] + 1
    decay = phases.line(end - max(1, s["total_num_steps"] - warmup_length(s)), high, end, low)
    return _after_warmup(s, low, low, high, decay.before(end), phases.constant(low))


def _warmup_cosine(s: Settings) -> Curve:
    start = warmup_length(s)
    end = start + max(1, s["total_num_steps"] - start)
    decay = phases.cosine(start, 1, end, s["cos_min_ratio"]).before(end)
    factor = _after_warmup(s, 0, s["warmup_min_ratio"], 1, decay, phases.constant(s["cos_min_ratio"]))
    return factor.scaled(s["initial_lr"])


def _rise_at_first_tick(o: Outline) -> float:
    if o.rise != "linear":
        return o.rise_from if o.rise else 0.0
    value = o.rise_from + (o.peak - o.rise_from) / o.rise_end
    return value if value > 1e-14 * o.peak else 0.0


def _bounds(o: Outline, decays: bool) -> dict[str, Any]:
    low = o.bottom if decays else _rise_at_first_tick(o) if o.rise else o.peak
    return {"warmup_min_lr": low, "warmup_max_lr": o.peak}


def _warmup_settings(o: Outline, length: float) -> dict[str, Any]:
    kind = "linear" if o.rise and o.rise != "log" else "log"
    return {"warmup_num_steps": max(2, whole(length)), "warmup_type": kind}


def _offer_warmup(o: Outline) -> Offers:
    yield _warmup_settings(o, o.rise_end - 1)


def _offer_warmup_decay(o: Outline) -> Offers:
    yield {"total_num_steps": o.fall_end - 1, **_warmup_settings(o, o.warmup - 1)}


def _offer_warmup_cosine(o: Outline) -> Offers:
    ratios = {"warmup_min_ratio": o.ratio(_rise_at_first_tick(o)), "cos_min_ratio": o.ratio(o.bottom)}
    yield {"total_num_steps": o.fall_end, **_warmup_settings(o, o.warmup), **ratios}


_WARMUP = {"warmup_num_steps": 1000, "warmup_type": "log"}
_TOTAL: dict[str, Any] = {"required": ("total_num_steps",), "ends_at": "total_num_steps"}

WARMUP = BetweenBounds(
    "deepspeed.WarmupLR",
    _warmup,
    _offer_warmup,
    defaults={"warmup_min_lr": 0.0, "warmup_max_lr": None, **_WARMUP},
    unsaved=("warmup_max_lr",),
)
WARMUP_DECAY = BetweenBounds(
    "deepspeed.WarmupDecayLR",
    _warmup_decay,
    _offer_warmup_decay,
    defaults={"warmup_min_lr": 0.0, "warmup_max_lr": 0.001, **_WARMUP},
    unsaved=("warmup_max_lr",),
    **_TOTAL,
)
WARMUP_COSINE = Cosine(
    "deepspeed.WarmupCosineLR",
    _warmup_cosine,
    _offer_warmup_cosine,
    defaults={"warmup_min_ratio": 0.0, "cos_min_ratio": 0.0001, **_WARMUP},
    **_TOTAL,
)
