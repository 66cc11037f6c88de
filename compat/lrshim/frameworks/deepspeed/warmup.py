"""DeepSpeed's warm-up schedulers, and the `scheduler` section of its JSON.

DeepSpeed saves the number of updates minus one. The ticks here are updates, so each curve is one tick late.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from lrshim.errors import missing, require
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve, Phase
from lrshim.schedule.values import is_number, plain
from lrshim.scheduler import (
    Formula,
    Launcher,
    LiveObject,
    Parsed,
    Proposals,
    SavedState,
    Scheduler,
    Settings,
    Setup,
    Target,
)
from lrshim.scheduler.saved import require_number

if TYPE_CHECKING:
    from lrshim.schedule.outline import Outline

WARMUP_TYPES = ("log", "linear")
_BOUNDS = ("warmup_min_lr", "warmup_max_lr")
_RATES = "a rate, or a list with one for each group"


class _EngineLauncher(Launcher):
    """DeepSpeed's engine, which builds the scheduler from the `scheduler` section of its JSON config."""

    has_one_rate = first_rate_is_saved = checks_at_start = True

    def launch(self, setup: Setup) -> dict[str, Any]:
        return {"scheduler": {"type": setup.scheduler.class_name, "params": _all_settings(setup)}}

    def optimizer(self, settings: Settings) -> dict[str, Any]:
        return {"optimizer": {"params": super().optimizer(settings)}} if settings else {}


def _all_settings(setup: Setup) -> dict[str, Any]:
    """Return every setting, even one at its default, because the defaults have changed between releases."""
    return {name: plain(setup.settings[name]) for name in setup.scheduler.formula.setting_names}


ENGINE = _EngineLauncher()
MODULES = ("deepspeed.",)


class DeepSpeedFormula(Formula):
    start_setting = ("last_batch_iteration", 1)
    group_keys: ClassVar[tuple[str, ...]] = ("initial_lr",)
    choices = {"warmup_type": WARMUP_TYPES}  # noqa: RUF012

    def check_constraints(self, settings: Settings) -> None:
        steps = settings["warmup_num_steps"]
        require(isinstance(steps, int) and steps > 0, f"warmup_num_steps is {steps!r}; give a positive int")


class DeepSpeedState(SavedState):
    """The state dict of every DeepSpeed scheduler, whose only key is `last_batch_iteration`."""

    def matches(self, state: Settings) -> bool:
        return "last_batch_iteration" in state

    def parse(self, state: Settings) -> Parsed:
        return Parsed(require_number(state["last_batch_iteration"], "last_batch_iteration", -1) + 1)

    def needed_settings(self, settings: Settings, counter: float, parsed: Parsed | None) -> Iterable[str]:
        # Every argument has a default, but if no setting is known at all, that does not show that the run used them.
        required = self.formula.required
        return required if settings else (*required, "warmup_num_steps", *self.unsaved)


class _DeepSpeedTarget(Target):
    def constructor_arguments(self, setup: Setup) -> dict[str, Any]:
        return _all_settings(setup)

    def param_groups(self, setup: Setup) -> list[dict[str, Any]]:
        return [{"lr": lr} for lr in setup.rates]

    def state_dict(self, setup: Setup) -> dict[str, Any]:
        return {"last_batch_iteration": setup.counter - 1}


class _LiveCosine(LiveObject):
    def read_groups(self, live: Any) -> list[dict[str, Any]]:
        return [{"initial_lr": base_lr} for base_lr in live.org_lrs]


class _CosineTarget(_DeepSpeedTarget):
    def advice(self, setup: Setup) -> Iterable[str]:
        yield f"WarmupCosineLR's peak is each group's own lr, so build them with {_one_or_all(setup.base_lrs)!r}."


class _BoundedFormula(DeepSpeedFormula):
    """WarmupLR and WarmupDecayLR, whose bounds are absolute learning rates: one for all groups, or a list."""

    peak_setting = "warmup_max_lr"
    group_keys = _BOUNDS
    free_form = dict.fromkeys(_BOUNDS, _RATES)

    def end(self, settings: Settings) -> float | None:
        end = super().end(settings)
        return end and end + 1


class _BoundedState(DeepSpeedState):
    def complete_setup(self, setup: Setup, saved_lrs: Sequence[float]) -> tuple[Setup, float]:
        settings = dict(setup.settings)
        if settings["warmup_max_lr"] is None:
            if not all("initial_lr" in group for group in setup.groups):
                raise missing("lr", "With no warmup_max_lr, the peak is the optimizer's first rate", _RATES)
            settings["warmup_max_lr"] = _one_or_all([group["initial_lr"] for group in setup.groups])
        lists = {
            name: settings[name] if isinstance(settings[name], (list, tuple)) else [settings[name]] for name in _BOUNDS
        }
        count = max(len(setup.groups), *map(len, lists.values()))
        for name, values in lists.items():
            valid = len(values) in (1, count) and all(is_number(value) and value >= 0 for value in values)
            require(valid, f"{name} is {settings[name]!r:.60}; give {_RATES}")
        groups = [
            {
                **setup.groups[index % len(setup.groups)],
                **{name: values[index % len(values)] for name, values in lists.items()},
            }
            for index in range(count)
        ]
        return replace(setup, settings=settings, groups=groups), 0


class _LiveBounded(LiveObject):
    def read_settings(self, live: Any) -> dict[str, Any]:
        groups = self.read_groups(live)
        bounds = {name: _one_or_all([group[name] for group in groups]) for name in _BOUNDS}
        return {**self.read_attributes(live), **bounds}

    def read_groups(self, live: Any) -> list[dict[str, Any]]:
        # DeepSpeed steps by delta_lrs, so max_lrs is right only if nobody has changed one list without the other.
        min_lrs, max_lrs, delta_lrs = plain([live.min_lrs, live.max_lrs, live.delta_lrs])
        if heights(min_lrs, max_lrs) != delta_lrs:
            max_lrs = between(min_lrs, delta_lrs, 1)
        return [dict(zip(_BOUNDS, pair, strict=True)) for pair in zip(min_lrs, max_lrs, strict=True)]


class _BoundedTarget(_DeepSpeedTarget):
    def extend_to_groups(
        self, settings: Settings, outlines: Sequence[Outline]
    ) -> tuple[Settings, list[dict[str, Any]]]:
        groups = [_bounds(outline, decays=bool(self.formula.end_setting)) for outline in outlines]
        return {**settings, **{name: _one_or_all([group[name] for group in groups]) for name in _BOUNDS}}, groups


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
    return {"warmup_num_steps": max(2, round(length)), "warmup_type": kind}


def _propose_warmup(o: Outline) -> Proposals:
    yield _warmup_settings(o, o.rise_end - 1)


def _propose_warmup_decay(o: Outline) -> Proposals:
    yield {"total_num_steps": o.fall_end - 1, **_warmup_settings(o, o.warmup - 1)}


def _propose_warmup_cosine(o: Outline) -> Proposals:
    ratios = {"warmup_min_ratio": o.ratio(_rise_at_first_tick(o)), "cos_min_ratio": o.ratio(o.bottom)}
    yield {"total_num_steps": o.fall_end, **_warmup_settings(o, o.warmup), **ratios}


def _bounded_scheduler(formula: _BoundedFormula, propose: Callable[[Outline], Proposals]) -> Scheduler:
    saved = _BoundedState(formula, unsaved=("warmup_max_lr",))
    return Scheduler(formula, saved, _LiveBounded(formula, MODULES), _BoundedTarget(saved, propose), ENGINE)


def _cosine_scheduler(formula: DeepSpeedFormula) -> Scheduler:
    saved = DeepSpeedState(formula)
    return Scheduler(
        formula, saved, _LiveCosine(formula, MODULES), _CosineTarget(saved, _propose_warmup_cosine), ENGINE
    )


_WARMUP = {"warmup_num_steps": 1000, "warmup_type": "log"}
_TOTAL: dict[str, Any] = {"required": ("total_num_steps",), "end_setting": "total_num_steps"}

WARMUP = _bounded_scheduler(
    _BoundedFormula("deepspeed.WarmupLR", _warmup, defaults={"warmup_min_lr": 0.0, "warmup_max_lr": None, **_WARMUP}),
    _propose_warmup,
)
WARMUP_DECAY = _bounded_scheduler(
    _BoundedFormula(
        "deepspeed.WarmupDecayLR",
        _warmup_decay,
        defaults={"warmup_min_lr": 0.0, "warmup_max_lr": 0.001, **_WARMUP},
        **_TOTAL,
    ),
    _propose_warmup_decay,
)
WARMUP_COSINE = _cosine_scheduler(
    DeepSpeedFormula(
        "deepspeed.WarmupCosineLR",
        _warmup_cosine,
        defaults={"warmup_min_ratio": 0.0, "cos_min_ratio": 0.0001, **_WARMUP},
        **_TOTAL,
    )
)
