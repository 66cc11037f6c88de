"""colossalai.nn.lr_scheduler, and the AnnealingLR of ColossalAI's BERT tutorial."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lrshim.errors import require
from lrshim.frameworks.megatron import annealing
from lrshim.frameworks.torch import closed_form, cycles
from lrshim.frameworks.torch.style import (
    LRSchedulerState,
    LRSchedulerTarget,
    MilestoneFormula,
    parse_progress,
    progress_keys,
)
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve, Phase
from lrshim.schedule.values import is_whole, tidy
from lrshim.scheduler import (
    LiveObject,
    Parsed,
    Proposals,
    Scheduler,
    Settings,
    Setup,
)
from lrshim.scheduler.saved import require_number, saved_value

if TYPE_CHECKING:
    from lrshim.schedule.outline import Outline


_MODULES = ("colossalai.",)
_COSINE_NAME = "colossalai.CosineAnnealingLR"


class _TutorialFormula(annealing.V2Formula):
    """Megatron's second AnnealingLR, which ColossalAI's BERT tutorial steps by 1 in each optimizer step."""

    unit = "step"


class _TutorialTarget(annealing.MegatronTarget):
    def advice(self, setup: Setup) -> Iterable[str]:
        yield (
            "AnnealingLR is in ColossalAI's BERT tutorial and in lrshim.colossalai, and not in the colossalai package. "
            "To use a class of the package, name the class, as in --to colossalai.CosineAnnealingWarmupLR."
        )


# Schedulers with one stage


class _Formula(MilestoneFormula):
    ignored_arguments = ("total_steps",)


class _CosineState(LRSchedulerState):
    @property
    def keys(self) -> Mapping[str, str]:
        return {"total_steps": "T_max", "eta_min": "eta_min"}


class _Live(LiveObject):
    """Reads a one-stage scheduler, whose attributes have the same names as the keys of its state dict."""

    def __init__(self, saved: LRSchedulerState) -> None:
        super().__init__(saved.formula, _MODULES)
        self.attributes = saved.keys

    def read_settings(self, live: Any) -> dict[str, Any]:
        return self.formula.normalise({name: getattr(live, key) for name, key in self.attributes.items()})


class _Target(LRSchedulerTarget):
    allows_fractional_counter = False

    def constructor_arguments(self, setup: Setup) -> dict[str, Any]:
        # Every constructor requires total_steps, even one that does not use it.
        return {"total_steps": round(setup.last or setup.counter), **super().constructor_arguments(setup)}


class _CosineTarget(_Target):
    def stock_lr_curve(self, setup: Setup, group: Settings) -> Curve:
        _require_safe_cosine(setup.settings["total_steps"], setup.last)
        return super().stock_lr_curve(setup, group)


class _LinearWarmupTarget(_Target):
    def stock_lr_curve(self, setup: Setup, group: Settings) -> Curve:
        # Past total_steps, the stock class goes on below 0.
        warmup, decay = super().stock_lr_curve(setup, group).phases
        return Curve.of(warmup, replace(decay, clamp=-math.inf))


# Schedulers with two stages


class TwoStageFormula(_Formula):
    """A lead-in (a warm-up, a constant stretch or both), and then an inner scheduler with a counter of its own."""

    #: `gain` multiplies the height of a group's cosine. The stock class computes each learning rate from the last,
    #: so a saved learning rate can show that the run is on a multiple of the plain cosine.
    group_keys = ("initial_lr", "gain")

    def __init__(self, name: str, inner: Scheduler, required: str, defaults: Settings) -> None:
        end_setting = required if required == "total_steps" else ""
        super().__init__(name, self._build_curve, required=(required,), defaults=defaults, end_setting=end_setting)
        self.inner = inner
        self.has_cosine = inner.name == _COSINE_NAME
        self.has_milestones = required == "milestones"
        keys = {"warmup_steps": "warmup_epochs", "pct_start": "delay_epochs"}
        #: The keys under which the lengths of the warm-up and of the constant stretch are saved, where there are any.
        self.lead_in_keys = tuple(key for setting, key in keys.items() if setting in defaults)

    def check_constraints(self, settings: Settings) -> None:
        share = settings.get("pct_start", 0)
        require(0 <= share <= 1, f"pct_start is {share}; give a fraction from 0 to 1")
        require(settings.get("warmup_steps", 0) >= 0, "warmup_steps must be 0 or more")
        require(not self.has_milestones or settings["milestones"], "milestones must list at least one step")

    def split_stages(self, settings: Settings) -> tuple[dict[str, int], dict[str, Any]]:
        """Return the lengths of the lead-in, under their saved keys, and the inner scheduler's settings."""
        warmup = settings.get("warmup_steps", 0)
        flat = int((settings["total_steps"] - warmup) * settings["pct_start"]) if "pct_start" in self.defaults else 0
        lead_in = {"warmup_epochs": int(warmup), "delay_epochs": flat}
        formula = self.inner.formula
        inner = {**formula.defaults, **{name: settings[name] for name in formula.setting_names if name in settings}}
        if self.has_milestones:
            inner["milestones"] = [step - warmup for step in settings["milestones"] if step >= warmup]
        else:
            inner["total_steps"] = settings["total_steps"] - warmup - flat
        return {key: lead_in[key] for key in self.lead_in_keys}, inner

    def join_stages(self, lead_in: Settings, inner: Settings) -> dict[str, Any]:
        """Return the outer scheduler's settings, given the two values that `split_stages` returns."""
        warmup, flat = (require_number(lead_in.get(key, 0), key) for key in ("warmup_epochs", "delay_epochs"))
        settings = {**inner, "warmup_steps": warmup}
        if self.has_milestones:
            settings["milestones"] = [step + warmup for step in inner["milestones"]]
        else:
            after_warmup = flat + require_number(inner["total_steps"], "decay length")
            settings.update(total_steps=warmup + after_warmup, pct_start=_pct_start_for(flat, after_warmup))
        return {name: value for name, value in settings.items() if name in self.setting_names}

    def has_stock_gains(self, parsed: Parsed) -> bool:
        """Return True if every saved learning rate is on the plain cosine, or on the stock class's overshoot of it."""
        stock_gains = {1.0, _overshoot(self.split_stages(parsed.settings)[1])}
        return all(group.get("gain", 1.0) in stock_gains for group in parsed.groups)

    def _build_curve(self, settings: Settings) -> Curve:
        lead_in, inner = self.split_stages(settings)
        base_lr, warmup, start = settings["initial_lr"], lead_in.get("warmup_epochs", 0), sum(lead_in.values())
        if self.has_milestones and not warmup:
            # Both constructors take a first step, so a milestone at 0 counts twice.
            inner["milestones"] += [step for step in inner["milestones"] if step == 0]
        later = self.inner.formula.shape({**inner, "initial_lr": base_lr})
        if settings.get("gain", 1) != 1:
            wave = later.phases[0]
            later = Curve.of(replace(wave, scale=wave.scale * settings["gain"]).through(wave.span), wave)
        rise = phases.line(-1, 0, warmup - 1, base_lr).before(warmup)
        return Curve.of(rise, phases.constant(base_lr)).then(start, later.moved(0, start))


class _TwoStageState(LRSchedulerState):
    formula: TwoStageFormula

    def matches(self, state: Settings) -> bool:
        if state.get("after_scheduler_type") != self.formula.inner.class_name:
            return False
        return tuple(key for key in ("warmup_epochs", "delay_epochs") if key in state) == self.formula.lead_in_keys

    def parse(self, state: Settings) -> Parsed:
        formula, nested = self.formula, saved_value(state, "after_scheduler_dict")
        require(isinstance(nested, Mapping), "The saved after_scheduler_dict must be a state dict")
        inner, outer = formula.inner.saved.parse(nested), parse_progress(state)
        settings = formula.join_stages({key: state[key] for key in formula.lead_in_keys}, inner.settings)
        # The outer counter stops when the inner counter starts.
        counter = outer.counter + (inner.counter if state.get("finished") else 0)
        parsed = replace(outer, counter=counter, settings=settings)
        return self._add_gains(parsed) if formula.has_cosine else parsed

    def _add_gains(self, parsed: Parsed) -> Parsed:
        """Return `parsed` with each group's `gain`: the multiple of the plain cosine that its learning rate is on."""
        self.formula.check_values(parsed.settings)
        lead_in, inner = self.formula.split_stages(parsed.settings)
        into_cosine = parsed.counter - sum(lead_in.values())
        if into_cosine < 0:
            note = "The decay is the plain cosine; on recent torch the stock class would overshoot it slightly."
            return replace(parsed, notes=(note,))
        groups, min_lr = [], inner["eta_min"]
        for group, lr in zip(parsed.groups, parsed.rates, strict=False):
            height = self.formula.lr_curve(parsed.settings, group).at(parsed.counter) - min_lr
            gain = (lr - min_lr) / height if height and into_cosine < inner["total_steps"] else 1.0
            for stock_gain in (1.0, _overshoot(inner)):
                if abs(stock_gain - gain) * abs(height) <= 1e-11 * group["initial_lr"]:
                    gain = stock_gain
                    break
            groups.append({**group, "gain": gain})
        gains = {group["gain"] for group in groups}
        if gains <= {1.0}:
            return parsed
        note = f"The saved learning rate is {max(gains):.6g} times the plain cosine's, and the run goes on from it."
        return replace(parsed, groups=groups, notes=(note,))

    def is_equivalent(self, name: str, value: Any, settings: Settings) -> bool:
        if name not in ("pct_start", "milestones"):
            return False
        return self.formula.split_stages({**settings, name: value}) == self.formula.split_stages(settings)


class _LiveTwoStage(LiveObject):
    formula: TwoStageFormula

    def read_settings(self, live: Any) -> dict[str, Any]:
        lead_in = {key: getattr(live, key) for key in self.formula.lead_in_keys}
        return self.formula.join_stages(lead_in, self.formula.inner.live.read_settings(live.after_scheduler) or {})


class _TwoStageTarget(_Target):
    formula: TwoStageFormula

    def stock_lr_curve(self, setup: Setup, group: Settings) -> Curve:
        lead_in, inner = self.formula.split_stages(setup.settings)
        start = sum(lead_in.values())
        require(inner.get("total_steps", 1) > 0, "The stock class divides by zero")
        if self.formula.has_cosine:
            _require_safe_cosine(inner["total_steps"], setup.last and setup.last - start)
            if setup.fresh or setup.counter < start:
                require(inner["total_steps"] > 1, "The stock class starts so short a cosine at twice its height")
                group = {**group, "gain": _overshoot(inner)}
        return super().stock_lr_curve(setup, group)

    def param_groups(self, setup: Setup) -> list[dict[str, Any]]:
        return [{key: value for key, value in group.items() if key != "gain"} for group in super().param_groups(setup)]

    def state_dict(self, setup: Setup) -> dict[str, Any]:
        inner, (lead_in, inner_settings) = self.formula.inner, self.formula.split_stages(setup.settings)
        start, base_lrs, lrs = sum(lead_in.values()), setup.base_lrs, setup.rates
        nested = replace(setup, scheduler=inner, settings=inner_settings, counter=max(0, setup.counter - start))
        inner_state = inner.require_target().state_dict(nested) or {}
        finished = setup.counter >= start
        return {
            **lead_in,
            "finished": finished,
            **progress_keys(base_lrs, min(setup.counter, start), lrs),
            "after_scheduler_type": inner.class_name,
            "after_scheduler_dict": {**inner_state, "_last_lr": lrs if finished else base_lrs},
        }

    def advice(self, setup: Setup) -> Iterable[str]:
        yield "The stock class computes each learning rate from the last, so the groups' `lr` must be set as well."


def next_recursive_lr(held_lr: float, before: float, after: float, min_lr: float) -> float:
    """Return the next learning rate of a scheduler that computes each from the last, for a group now at `held_lr`.

    In this step the plain curve goes from `before` to `after`. The group keeps its relative height above `min_lr`.
    """
    if held_lr == before:
        return after
    if before == min_lr:
        return held_lr + (after - before)
    return min_lr + (held_lr - min_lr) * (after - min_lr) / (before - min_lr)


def _require_safe_cosine(length: float, last: float | None) -> None:
    """Raise SettingsError if the stock cosine could divide by zero before step `last`.

    The stock class divides by the previous step's height above the minimum, and avoids a height of 0 only if `length`
    is a whole number.
    """
    require(is_whole(length) or (last is not None and last < length + 1), "The stock class can divide by zero")


def _overshoot(inner: Settings) -> float:
    """Return the factor by which the stock class overshoots its inner cosine.

    On torch 2.13, handing over to the inner cosine applies one step of its recursion too early.
    """
    length = inner["total_steps"]
    return 1 / phases.cosine(0, 1, length, 0).formula()(1) if length > 1 else 1.0


def _pct_start_for(flat: float, after_warmup: float) -> float:
    """Return the shortest `pct_start` with which the constructor keeps `flat` of the `after_warmup` steps constant."""
    if not after_warmup:
        return 0.0
    for digits in range(1, 17):
        share = round(flat / after_warmup, digits)
        if int(after_warmup * share) == flat:
            return share
    return (flat + 0.5) / after_warmup


def _linear_warmup(settings: Settings) -> Curve:
    warmup, base = settings["warmup_steps"], settings["initial_lr"]
    decay = phases.line(warmup, base, settings["total_steps"], 0)
    return Curve.of(phases.line(-1, 0, warmup, base).before(warmup), decay)


def _polynomial(settings: Settings) -> Curve:
    decay: Phase = phases.polynomial(
        0, settings["initial_lr"], settings["total_steps"], settings["end_lr"], settings["power"]
    )
    return Curve.of(
        decay.before(settings["total_steps"]),
        phases.constant(settings["end_lr"] if settings["power"] else settings["initial_lr"]),
    )


def _warmup_steps_for(outline: Outline) -> int:
    """Return `warmup_steps` for an outline. ColossalAI's warm-up reaches the peak one step before it ends."""
    steps = outline.rise_end + 1 if outline.rise else outline.rise_end
    if outline.rise and outline.fall:
        steps = min(steps, outline.fall_start)
    return max(0, round(steps))


def _propose_cosine_warmup(outline: Outline) -> Proposals:
    yield {"total_steps": outline.fall_end, "warmup_steps": max(0, round(outline.warmup)), "eta_min": outline.bottom}


def _propose_flat(outline: Outline) -> Proposals:
    end = round(outline.fall_end)
    yield {"total_steps": end, "pct_start": _pct_start_for(round(outline.fall_start), end)}


def _propose_flat_warmup(outline: Outline) -> Proposals:
    warmup, end = _warmup_steps_for(outline), round(outline.fall_end)
    share = _pct_start_for(round(outline.fall_start) - warmup, end - warmup)
    yield {"total_steps": end, "warmup_steps": warmup, "pct_start": share, "eta_min": outline.bottom}


def _propose_polynomial(outline: Outline) -> Proposals:
    yield {
        "total_steps": outline.fall_end,
        "end_lr": outline.bottom,
        "power": outline.power if outline.fall == "power" else 1.0,
    }


def _propose_multi_step(outline: Outline) -> Proposals:
    steps = [round(step) for step, _ in outline.levels] or [round(outline.far)]
    yield {"milestones": steps, "gamma": tidy(outline.ratio(outline.levels[0][1])) if outline.levels else 1.0}


def _cosine(settings: Settings) -> Curve:
    return closed_form.cosine({**settings, "T_max": settings["total_steps"]})


def _one_stage(
    saved: LRSchedulerState,
    propose: Callable[[Outline], Proposals],
    target: type[_Target] = _Target,
    divisor: Callable[[Settings], float] | None = None,
) -> Scheduler:
    return Scheduler(saved.formula, saved, _Live(saved), target(saved, propose, divisor=divisor))


def _two_stage(
    class_name: str, inner: Scheduler, propose: Callable[[Outline], Proposals], required: str, **defaults: Any
) -> Scheduler:
    formula = TwoStageFormula(f"colossalai.{class_name}", inner, required, defaults)
    saved = _TwoStageState(formula)
    return Scheduler(formula, saved, _LiveTwoStage(formula, _MODULES), _TwoStageTarget(saved, propose))


def _tutorial_annealing() -> Scheduler:
    formula = _TutorialFormula("colossalai.AnnealingLR")
    saved = annealing.V2State(formula)
    live = annealing.LiveV2(formula, default_increment=1)
    return Scheduler(formula, saved, live, _TutorialTarget(saved, annealing.propose_v2))


def _one_cycle() -> Scheduler:
    """Build ColossalAI's OneCycleLR, a source only. It is torch's class, with each group's `lr` as its `max_lr`."""
    formula = cycles.OneCycleFormula("colossalai.OneCycleLR")
    saved = cycles.OneCycleState(formula, identified_by_keys=False)
    return Scheduler(formula, saved, cycles.LiveOneCycle(formula, _MODULES))


_TOTAL: dict[str, Any] = {"required": ("total_steps",), "end_setting": "total_steps"}
_POLYNOMIAL = {"end_lr": 0.0001, "power": 1.0}

ANNEALING = _tutorial_annealing()
COSINE = _one_stage(
    _CosineState(_Formula(_COSINE_NAME, _cosine, defaults={"eta_min": 0}, **_TOTAL), identified_by_keys=False),
    lambda outline: [{"total_steps": outline.fall_end, "eta_min": outline.bottom}],
    _CosineTarget,
    divisor=lambda settings: settings["total_steps"],
)
LINEAR_WARMUP = _one_stage(
    LRSchedulerState(_Formula("colossalai.LinearWarmupLR", _linear_warmup, defaults={"warmup_steps": 0}, **_TOTAL)),
    lambda outline: [{"total_steps": outline.reaches(0), "warmup_steps": outline.warmup}],
    _LinearWarmupTarget,
    divisor=lambda settings: settings["total_steps"] - settings["warmup_steps"],
)
POLYNOMIAL = _one_stage(
    LRSchedulerState(_Formula("colossalai.PolynomialLR", _polynomial, defaults=_POLYNOMIAL, **_TOTAL)),
    _propose_polynomial,
    divisor=lambda settings: settings["total_steps"],
)
MULTI_STEP = _one_stage(
    LRSchedulerState(
        _Formula("colossalai.MultiStepLR", closed_form.multi_step, required=("milestones",), defaults={"gamma": 0.1}),
        identified_by_keys=False,
    ),
    _propose_multi_step,
)
COSINE_WARMUP = _two_stage(
    "CosineAnnealingWarmupLR", COSINE, _propose_cosine_warmup, "total_steps", warmup_steps=0, eta_min=0.0
)
FLAT = _two_stage("FlatAnnealingLR", COSINE, _propose_flat, "total_steps", pct_start=0.72)
FLAT_WARMUP = _two_stage(
    "FlatAnnealingWarmupLR", COSINE, _propose_flat_warmup, "total_steps", warmup_steps=0, pct_start=0.72, eta_min=0
)
POLYNOMIAL_WARMUP = _two_stage(
    "PolynomialWarmupLR",
    POLYNOMIAL,
    lambda outline: (
        {**offer, "warmup_steps": max(0, round(outline.warmup))} for offer in _propose_polynomial(outline)
    ),
    "total_steps",
    warmup_steps=0,
    **_POLYNOMIAL,
)
MULTI_STEP_WARMUP = _two_stage(
    "MultiStepWarmupLR",
    MULTI_STEP,
    lambda outline: ({**offer, "warmup_steps": _warmup_steps_for(outline)} for offer in _propose_multi_step(outline)),
    "milestones",
    warmup_steps=0,
    gamma=0.1,
)

SCHEDULERS = (
    ANNEALING,
    COSINE,
    LINEAR_WARMUP,
    POLYNOMIAL,
    MULTI_STEP,
    COSINE_WARMUP,
    POLYNOMIAL_WARMUP,
    MULTI_STEP_WARMUP,
    FLAT,
    FLAT_WARMUP,
    _one_cycle(),
)
