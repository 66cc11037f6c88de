"""colossalai.nn.lr_scheduler, and the AnnealingLR of ColossalAI's BERT tutorial."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from lrshim.errors import require
from lrshim.frameworks.megatron import annealing
from lrshim.frameworks.torch import schedulers as torch
from lrshim.frameworks.torch.style import MILESTONES, TorchStyle, progress
from lrshim.run.launcher import Launcher
from lrshim.run.scheduler import Offers, Parsed, Settings, Setup, amount, value_of, whole
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve, Phase
from lrshim.schedule.values import is_whole, tidy

if TYPE_CHECKING:
    from lrshim.schedule.outline import Outline


class TutorialAnnealing(annealing.AnnealingV2):
    """Megatron's second AnnealingLR, stepped once an update."""

    unit = "step"
    default_increment = 1
    launcher = Launcher()

    def advice(self, setup: Setup) -> Iterable[str]:
        yield from super().advice(setup)
        yield (
            "AnnealingLR is in ColossalAI's BERT tutorial and in lrshim.colossalai, and not in the colossalai package. "
            "For a class of the package, name it, as in --to colossalai.CosineAnnealingWarmupLR."
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class OneStage(TorchStyle):
    #: Its attributes, which are also its saved keys, by the setting that each holds.
    attributes: Mapping[str, str] | None = None
    #: Whether the stock class works out each rate from the last, and whether that is along a cosine.
    recursive: bool = False
    is_cosine: bool = False

    modules = ("colossalai.",)
    fractional_counter = False
    inert = ("total_steps",)
    free_form = MILESTONES

    @property
    def _attributes(self) -> Mapping[str, str]:
        return self.attributes or {name: name for name in self.parameters}

    @property
    def saved_settings(self) -> tuple[str, ...]:
        return tuple(self._attributes.values())

    def normalised(self, settings: Settings) -> dict[str, Any]:
        return torch.MULTI_STEP.normalised(settings)

    def parse(self, state: Settings) -> Parsed:
        saved = super().parse(state)
        return replace(saved, settings=self.normalised({s: state[key] for s, key in self._attributes.items()}))

    def settings_of(self, live: Any) -> dict[str, Any]:
        return self.normalised({name: getattr(live, key) for name, key in self._attributes.items()})

    def stock_rate(self, setup: Setup, group: Settings) -> Curve:
        if self.is_cosine:
            _require_a_whole_turn(setup.settings["total_steps"], setup.last)
        return self.rate(setup.settings, group)

    def arguments(self, setup: Setup) -> dict[str, Any]:
        return {"total_steps": whole(setup.last or setup.counter), **super().arguments(setup)}

    def state_dict(self, setup: Setup) -> dict[str, Any]:
        saved = {key: setup.settings[name] for name, key in self._attributes.items()}
        if "milestones" in saved:
            saved["milestones"] = Counter(saved["milestones"])
        return {**saved, **progress(self.base_lrs(setup), setup.counter, setup.rates)}


class LinearWarmup(OneStage):
    def stock_rate(self, setup: Setup, group: Settings) -> Curve:
        warmup, decay = self.rate(setup.settings, group).phases
        return Curve.of(warmup, replace(decay, clamp=-math.inf))


@dataclass(frozen=True, eq=False, kw_only=True)
class TwoStage(OneStage):
    """A warm-up, a flat part or both, and then an inner scheduler with a counter of its own."""

    inner: OneStage | None = None

    #: `gain` multiplies a cosine's height, as a recursive scheduler's saved rate can show.
    group_keys = ("initial_lr", "gain")

    @property
    def second(self) -> OneStage:
        assert self.inner is not None
        return self.inner

    @property
    def by_milestones(self) -> bool:
        return "milestones" in self.parameters

    @property
    def lead_in_keys(self) -> tuple[str, ...]:
        keys = {"warmup_steps": "warmup_epochs", "pct_start": "delay_epochs"}
        return tuple(key for name, key in keys.items() if name in self.parameters)

    def check(self, settings: Settings) -> None:
        share = settings.get("pct_start", 0)
        require(0 <= share <= 1, f"pct_start is {share}; give a fraction from 0 to 1")
        require(settings.get("warmup_steps", 0) >= 0, "warmup_steps must be 0 or more")
        require(not self.by_milestones or settings["milestones"], "milestones must list at least one step")

    def matches(self, state: Settings) -> bool:
        lead_in = tuple(key for key in ("warmup_epochs", "delay_epochs") if key in state)
        return state.get("after_scheduler_type") == self.second.class_name and lead_in == self.lead_in_keys

    def stages(self, s: Settings) -> tuple[dict[str, int], dict[str, Any]]:
        """The lengths of the lead-in, under their saved names, and the inner scheduler's settings."""
        warmup = s.get("warmup_steps", 0)
        flat = int((s["total_steps"] - warmup) * s["pct_start"]) if "pct_start" in self.parameters else 0
        lead_in = {"warmup_epochs": int(warmup), "delay_epochs": flat}
        inner = {**self.second.defaults, **{k: s[k] for k in self.second.parameters if k in s}}
        if self.by_milestones:
            inner["milestones"] = [step - warmup for step in s["milestones"] if step >= warmup]
        else:
            inner["total_steps"] = s["total_steps"] - warmup - flat
        return {key: lead_in[key] for key in self.lead_in_keys}, inner

    def _joined(self, lead_in: Settings, inner: Settings) -> dict[str, Any]:
        """The inverse of `stages`."""
        warmup, flat = (amount(lead_in.get(key, 0), key) for key in ("warmup_epochs", "delay_epochs"))
        settings = {**inner, "warmup_steps": warmup}
        if self.by_milestones:
            settings["milestones"] = [step + warmup for step in inner["milestones"]]
        else:
            rest = flat + amount(inner["total_steps"], "decay length")
            settings.update(total_steps=warmup + rest, pct_start=_share(flat, rest))
        return {name: value for name, value in settings.items() if name in self.parameters}

    def curve(self, s: Settings) -> Curve:
        lead_in, inner = self.stages(s)
        base, warmup, start = s["initial_lr"], lead_in.get("warmup_epochs", 0), sum(lead_in.values())
        if self.by_milestones and not warmup:
            # Both constructors take a first step, so that a milestone at 0 counts twice.
            inner["milestones"] += [step for step in inner["milestones"] if step == 0]
        later = self.second.shape({**inner, "initial_lr": base})
        if s.get("gain", 1) != 1:
            wave = later.phases[0]
            later = Curve.of(replace(wave, scale=wave.scale * s["gain"]).through(wave.span), wave)
        rise = phases.line(-1, 0, warmup - 1, base).before(warmup)
        return Curve.of(rise, phases.constant(base)).then(start, later.moved(0, start))

    def parse(self, state: Settings) -> Parsed:
        nested = value_of(state, "after_scheduler_dict")
        require(isinstance(nested, Mapping), "The saved after_scheduler_dict must be a state dict")
        inner = self.second.parse(nested)
        outer = TorchStyle.parse(_BARE, state)
        settings = self._joined({key: state[key] for key in self.lead_in_keys}, inner.settings)
        # The outer counter stops when the inner one starts.
        counter = outer.counter + (inner.counter if state.get("finished") else 0)
        if not self.second.is_cosine:
            return Parsed(counter, settings, outer.groups, outer.rates)
        return self._with_gains(Parsed(counter, settings, outer.groups, outer.rates))

    def _with_gains(self, saved: Parsed) -> Parsed:
        """Find which multiple of the plain cosine each group's saved rate is on."""
        self.check_values(saved.settings)
        lead_in, inner = self.stages(saved.settings)
        into = saved.counter - sum(lead_in.values())
        if into < 0:
            note = "The decay is the plain cosine; on recent torch the stock class would overshoot it slightly."
            return replace(saved, notes=(note,))
        groups, floor = [], inner["eta_min"]
        for group, rate in zip(saved.groups, saved.rates, strict=False):
            height = self.rate(saved.settings, group).at(saved.counter) - floor
            gain = (rate - floor) / height if height and into < inner["total_steps"] else 1.0
            known = (g for g in (1.0, _overshoot(inner)) if abs(g - gain) * abs(height) <= 1e-11 * group["initial_lr"])
            groups.append({**group, "gain": next(known, gain)})
        gains = {group["gain"] for group in groups}
        if gains <= {1.0}:
            return saved
        note = f"The saved rate is {max(gains):.6g} times the plain cosine's, and the run goes on from there."
        return replace(saved, groups=groups, notes=(note,))

    def is_stock_gain(self, saved: Parsed) -> bool:
        """Whether the saved rates are on the plain cosine or on the stock class's overshoot of it."""
        return {group.get("gain", 1.0) for group in saved.groups} <= {
            1.0,
            _overshoot(self.stages(saved.settings)[1]),
        }

    def same_setting(self, name: str, given: Any, settings: Settings) -> bool:
        if name not in ("pct_start", "milestones"):
            return False
        # Several values of these lead to the same saved state.
        return self.stages({**settings, name: given}) == self.stages(settings)

    def settings_of(self, live: Any) -> dict[str, Any]:
        lead_in = {key: getattr(live, key) for key in self.lead_in_keys}
        return self._joined(lead_in, self.second.settings_of(live.after_scheduler))

    def stock_rate(self, setup: Setup, group: Settings) -> Curve:
        lead_in, inner = self.stages(setup.settings)
        require(inner.get("total_steps", 1) > 0, "The stock class divides by zero")
        if self.second.is_cosine:
            _require_a_whole_turn(inner["total_steps"], setup.last and setup.last - sum(lead_in.values()))
        if self.second.is_cosine and (setup.fresh or setup.counter < sum(lead_in.values())):
            require(inner["total_steps"] > 1, "The stock class starts so short a cosine at twice its height")
            group = {**group, "gain": _overshoot(inner)}
        return self.rate(setup.settings, group)

    def param_groups(self, setup: Setup) -> list[dict[str, Any]]:
        return [{k: v for k, v in group.items() if k != "gain"} for group in super().param_groups(setup)]

    def state_dict(self, setup: Setup) -> dict[str, Any]:
        lead_in, inner = self.stages(setup.settings)
        start, bases, rates = sum(lead_in.values()), self.base_lrs(setup), setup.rates
        nested = replace(setup, scheduler=self.second, settings=inner, counter=max(0, setup.counter - start))
        finished = setup.counter >= start
        return {
            **lead_in,
            "finished": finished,
            **progress(bases, min(setup.counter, start), rates),
            "after_scheduler_type": self.second.class_name,
            "after_scheduler_dict": {
                **self.second.state_dict(nested),
                "_last_lr": rates if finished else bases,
            },
        }

    def advice(self, setup: Setup) -> Iterable[str]:
        yield "The stock class works from each group's current rate, so the groups' `lr` must be set as well."


def recursion(held: float, before: float, after: float, floor: float) -> float:
    """The next rate of a group that holds `held`, where the plain curve goes from `before` to `after`."""
    if held == before:
        return after
    return held + (after - before) if before == floor else floor + (held - floor) * (after - floor) / (before - floor)


def _require_a_whole_turn(length: float, last: float | None) -> None:
    """The recursion divides by the last height, and steps around a 0 only at a whole length."""
    require(is_whole(length) or (last is not None and last < length + 1), "The stock class can divide by zero")


def _overshoot(inner: Settings) -> float:
    """On torch 2.13, handing over to the inner cosine applies one step of its recursion too early."""
    length = inner["total_steps"]
    return 1 / phases.cosine(0, 1, length, 0).formula()(1) if length > 1 else 1.0


def _share(flat: float, rest: float) -> float:
    """A pct_start that the constructor truncates to a given flat length."""
    if not rest:
        return 0.0
    return next(
        (share for digits in range(1, 17) if int(rest * (share := round(flat / rest, digits))) == flat),
        (flat + 0.5) / rest,
    )


def _linear_warmup(s: Settings) -> Curve:
    warmup, base = s["warmup_steps"], s["initial_lr"]
    decay = phases.line(warmup, base, s["total_steps"], 0)
    return Curve.of(phases.line(-1, 0, warmup, base).before(warmup), decay)


def _polynomial(s: Settings) -> Curve:
    decay: Phase = phases.polynomial(0, s["initial_lr"], s["total_steps"], s["end_lr"], s["power"])
    return Curve.of(decay.before(s["total_steps"]), phases.constant(s["end_lr"] if s["power"] else s["initial_lr"]))


def _warmup(o: Outline) -> int:
    """These warm-ups are at the peak one step before they end."""
    return max(0, whole(min(o.rise_end + 1, o.fall_start) if o.rise and o.fall else o.rise_end + bool(o.rise)))


def _offer_cosine_warmup(o: Outline) -> Offers:
    yield {"total_steps": o.fall_end, "warmup_steps": max(0, whole(o.warmup)), "eta_min": o.bottom}


def _offer_flat(o: Outline) -> Offers:
    end = whole(o.fall_end)
    yield {"total_steps": end, "pct_start": _share(whole(o.fall_start), end)}


def _offer_flat_warmup(o: Outline) -> Offers:
    warmup, end = _warmup(o), whole(o.fall_end)
    share = _share(whole(o.fall_start) - warmup, end - warmup)
    yield {"total_steps": end, "warmup_steps": warmup, "pct_start": share, "eta_min": o.bottom}


def _offer_polynomial(o: Outline) -> Offers:
    yield {"total_steps": o.fall_end, "end_lr": o.bottom, "power": o.power if o.fall == "power" else 1.0}


def _offer_multi_step(o: Outline) -> Offers:
    steps = [whole(tick) for tick, _ in o.levels] or [whole(o.far)]
    yield {"milestones": steps, "gamma": tidy(o.ratio(o.levels[0][1])) if o.levels else 1.0}


def _two_stage(name: str, inner: OneStage, offers: Any, required: tuple[str, ...], **defaults: Any) -> TwoStage:
    ends_at = "total_steps" if "total_steps" in required else ""
    made: TwoStage = TwoStage(
        f"colossalai.{name}",
        lambda s: made.curve(s),
        offers,
        required=required,
        defaults=defaults,
        ends_at=ends_at,
        inner=inner,
    )
    return made


_BARE = TorchStyle("", _polynomial)
_TOTAL = ("total_steps",)
_POLYNOMIAL = {"end_lr": 0.0001, "power": 1.0}

ANNEALING = TutorialAnnealing("colossalai.AnnealingLR", **annealing.V2_FIELDS)
COSINE = OneStage(
    "colossalai.CosineAnnealingLR",
    lambda s: torch.COSINE.shape({**s, "T_max": s["total_steps"]}),
    lambda o: [{"total_steps": o.fall_end, "eta_min": o.bottom}],
    required=_TOTAL,
    defaults={"eta_min": 0},
    recursive=True,
    is_cosine=True,
    divides_by=lambda s: s["total_steps"],
    ends_at="total_steps",
    told_by_keys=False,
    attributes={"total_steps": "T_max", "eta_min": "eta_min"},
)
LINEAR_WARMUP = LinearWarmup(
    "colossalai.LinearWarmupLR",
    _linear_warmup,
    lambda o: [{"total_steps": o.reaches(0), "warmup_steps": o.warmup}],
    required=_TOTAL,
    defaults={"warmup_steps": 0},
    divides_by=lambda s: s["total_steps"] - s["warmup_steps"],
    ends_at="total_steps",
)
POLYNOMIAL = OneStage(
    "colossalai.PolynomialLR",
    _polynomial,
    _offer_polynomial,
    required=_TOTAL,
    defaults=_POLYNOMIAL,
    divides_by=lambda s: s["total_steps"],
    ends_at="total_steps",
)
MULTI_STEP = OneStage(
    "colossalai.MultiStepLR",
    torch.multi_step,
    _offer_multi_step,
    required=("milestones",),
    defaults={"gamma": 0.1},
    recursive=True,
    told_by_keys=False,
)
COSINE_WARMUP = _two_stage("CosineAnnealingWarmupLR", COSINE, _offer_cosine_warmup, _TOTAL, warmup_steps=0, eta_min=0.0)
FLAT = _two_stage("FlatAnnealingLR", COSINE, _offer_flat, _TOTAL, pct_start=0.72)
FLAT_WARMUP = _two_stage(
    "FlatAnnealingWarmupLR", COSINE, _offer_flat_warmup, _TOTAL, warmup_steps=0, pct_start=0.72, eta_min=0
)
POLYNOMIAL_WARMUP = _two_stage(
    "PolynomialWarmupLR",
    POLYNOMIAL,
    lambda o: ({**offer, "warmup_steps": max(0, whole(o.warmup))} for offer in _offer_polynomial(o)),
    _TOTAL,
    warmup_steps=0,
    **_POLYNOMIAL,
)
MULTI_STEP_WARMUP = _two_stage(
    "MultiStepWarmupLR",
    MULTI_STEP,
    lambda o: ({**offer, "warmup_steps": _warmup(o)} for offer in _offer_multi_step(o)),
    ("milestones",),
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
)
