"""DeepSpeed's warm-up schedulers, and the `scheduler` section of its JSON config.

DeepSpeed saves the number of optimizer steps minus one. The counter here is the number of optimizer steps, so each
curve is one step later than in DeepSpeed's own formula.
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
from lrshim.scheduler.formula import collapse_if_equal
from lrshim.scheduler.saved import require_number

if TYPE_CHECKING:
    from lrshim.schedule.outline import Outline

WARMUP_TYPES = ("log", "linear")
_BOUNDS = ("warmup_min_lr", "warmup_max_lr")
_PER_GROUP = "a learning rate, or a list with one for each group"


class _EngineLauncher(Launcher):
    """DeepSpeed's engine, which builds the scheduler from the `scheduler` section of its JSON config."""

    has_one_lr = first_lr_is_saved = checks_at_start = True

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
        base_lrs = collapse_if_equal(setup.base_lrs)
        yield f"The optimizer's lr must be {base_lrs!r}, in the config or in your script: it is WarmupCosineLR's peak."


class _BoundedFormula(DeepSpeedFormula):
    """WarmupLR and WarmupDecayLR, whose bounds are absolute learning rates: one for all groups, or a list."""

    peak_setting = "warmup_max_lr"
    group_keys = _BOUNDS
    free_form = dict.fromkeys(_BOUNDS, _PER_GROUP)

    def end(self, settings: Settings) -> float | None:
        end = super().end(settings)
        return end and end + 1


class _BoundedState(DeepSpeedState):
    def complete_setup(self, setup: Setup, saved_lrs: Sequence[float]) -> tuple[Setup, float]:
        settings = dict(setup.settings)
        if settings["warmup_max_lr"] is None:
            if not all("initial_lr" in group for group in setup.groups):
                raise missing(
                    "lr", "With no warmup_max_lr, the peak is the optimizer's initial learning rate", _PER_GROUP
                )
            settings["warmup_max_lr"] = collapse_if_equal([group["initial_lr"] for group in setup.groups])
        lists = {
            name: settings[name] if isinstance(settings[name], (list, tuple)) else [settings[name]] for name in _BOUNDS
        }
        count = max(len(setup.groups), *map(len, lists.values()))
        for name, values in lists.items():
            valid = len(values) in (1, count) and all(is_number(value) and value >= 0 for value in values)
            require(valid, f"{name} is {settings[name]!r:.60}; give {_PER_GROUP}")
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
        bounds = {name: collapse_if_equal([group[name] for group in groups]) for name in _BOUNDS}
        return {**self.read_attributes(live), **bounds}

    def read_groups(self, live: Any) -> list[dict[str, Any]]:
        # DeepSpeed steps by delta_lrs, so max_lrs is right only if nobody has changed one list without the other.
        min_lrs, max_lrs, delta_lrs = plain([live.min_lrs, live.max_lrs, live.delta_lrs])
        if delta_lrs_of(min_lrs, max_lrs) != delta_lrs:
            max_lrs = interpolate_lrs(min_lrs, delta_lrs, 1)
        return [dict(zip(_BOUNDS, pair, strict=True)) for pair in zip(min_lrs, max_lrs, strict=True)]


class _BoundedTarget(_DeepSpeedTarget):
    def extend_to_groups(
        self, settings: Settings, outlines: Sequence[Outline]
    ) -> tuple[Settings, list[dict[str, Any]]]:
        groups = [_bounds_for(outline, decays=bool(self.formula.end_setting)) for outline in outlines]
        return {**settings, **{name: collapse_if_equal([group[name] for group in groups]) for name in _BOUNDS}}, groups


def delta_lrs_of(min_lrs: Sequence[Any], max_lrs: Sequence[Any]) -> list[Any]:
    """Return DeepSpeed's `delta_lrs`: for each group, the distance from its minimum learning rate to its maximum."""
    return [max_lr - min_lr for min_lr, max_lr in zip(min_lrs, max_lrs, strict=True)]


def interpolate_lrs(min_lrs: Sequence[Any], delta_lrs: Sequence[Any], fraction: float) -> list[Any]:
    """Return each group's learning rate at `fraction` of the way from its minimum to its maximum."""
    if min_lrs.count(min_lrs[0]) == delta_lrs.count(delta_lrs[0]) == len(min_lrs):  # all groups are alike
        return [min_lrs[0] + delta_lrs[0] * fraction] * len(min_lrs)
    return [min_lr + delta * fraction for min_lr, delta in zip(min_lrs, delta_lrs, strict=False)]


def inverse_log(length: float) -> float:
    """Return 1 / ln(length), which DeepSpeed's schedulers keep as `inverse_log_warm_up`."""
    return phases.logarithm(0, length, 1).scale


def warmup_length(settings: Settings) -> Any:
    """Return the number of warm-up steps, which DeepSpeed raises to at least 2."""
    return max(2, settings["warmup_num_steps"])


def _with_warmup(settings: Settings, before_first_step: float, low: float, high: float, *later: Phase) -> Curve:
    """Return a curve that is `before_first_step` at step 0, warms up from `low` to `high`, and then follows `later`."""
    length = warmup_length(settings)
    linear = settings["warmup_type"] == "linear"
    rise = phases.line(1, low, length + 1, high) if linear else phases.logarithm(low, length, high)
    return Curve.of(phases.constant(before_first_step).before(1), rise.before(length + 1), *later)


def _warmup(settings: Settings) -> Curve:
    low, high = settings["warmup_min_lr"], settings["warmup_max_lr"]
    return _with_warmup(settings, low, low, high, phases.constant(high))


def _warmup_decay(settings: Settings) -> Curve:
    low, high, end = settings["warmup_min_lr"], settings["warmup_max_lr"], settings["total_num_steps"] + 1
    decay = phases.line(end - max(1, settings["total_num_steps"] - warmup_length(settings)), high, end, low)
    return _with_warmup(settings, low, low, high, decay.before(end), phases.constant(low))


def _warmup_cosine(settings: Settings) -> Curve:
    start = warmup_length(settings)
    end = start + max(1, settings["total_num_steps"] - start)
    decay = phases.cosine(start, 1, end, settings["cos_min_ratio"]).before(end)
    factor = _with_warmup(
        settings, 0, settings["warmup_min_ratio"], 1, decay, phases.constant(settings["cos_min_ratio"])
    )
    return factor.scaled(settings["initial_lr"])


def _lr_at_first_step(outline: Outline) -> float:
    """Return the outline's learning rate at step 1, which is where DeepSpeed's warm-up starts."""
    if outline.rise != "linear":
        return outline.rise_from if outline.rise else 0.0
    value = outline.rise_from + (outline.peak - outline.rise_from) / outline.rise_end
    return value if value > 1e-14 * outline.peak else 0.0


def _bounds_for(outline: Outline, decays: bool) -> dict[str, Any]:
    """Return one group's two bounds. The minimum is both where the warm-up starts and where any decay ends."""
    if decays:
        min_lr = outline.bottom
    elif outline.rise:
        min_lr = _lr_at_first_step(outline)
    else:
        min_lr = outline.peak
    return {"warmup_min_lr": min_lr, "warmup_max_lr": outline.peak}


def _warmup_settings(outline: Outline, length: float) -> dict[str, Any]:
    kind = "linear" if outline.rise and outline.rise != "log" else "log"
    return {"warmup_num_steps": max(2, round(length)), "warmup_type": kind}


def _propose_warmup(outline: Outline) -> Proposals:
    yield _warmup_settings(outline, outline.rise_end - 1)


def _propose_warmup_decay(outline: Outline) -> Proposals:
    yield {"total_num_steps": outline.fall_end - 1, **_warmup_settings(outline, outline.warmup - 1)}


def _propose_warmup_cosine(outline: Outline) -> Proposals:
    ratios = {
        "warmup_min_ratio": outline.ratio(_lr_at_first_step(outline)),
        "cos_min_ratio": outline.ratio(outline.bottom),
    }
    yield {"total_num_steps": outline.fall_end, **_warmup_settings(outline, outline.warmup), **ratios}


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
