"""torch's own schedulers that have a closed form, and a SequentialLR of them. Sources only."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Any

from lrshim.errors import LrshimError, require
from lrshim.formats.scalars import as_number
from lrshim.frameworks.torch.style import TorchStyle
from lrshim.run import stamp
from lrshim.run.scheduler import Parsed, Settings, amount, amounts, value_of
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve
from lrshim.schedule.values import is_number

MILESTONES = {"milestones": "a list of steps, such as [30, 80]"}


class Torch(TorchStyle):
    modules = ("torch.optim.",)
    free_form = MILESTONES
    often_by_epochs = True

    def parse(self, state: Settings) -> Parsed:
        saved = super().parse(state)
        return Parsed(saved.counter, self.normalised(saved.settings), saved.groups, saved.rates)

    def normalised(self, settings: Settings) -> dict[str, Any]:
        return {name: listed(value) if name == "milestones" else value for name, value in settings.items()}

    def settings_of(self, live: Any) -> dict[str, Any] | None:
        return self.normalised(super().settings_of(live) or {})


class Sequential(Torch):
    free_form = {**MILESTONES, "schedulers": "a list of dicts, each with `scheduler` and its settings"}  # noqa: RUF012

    def end(self, settings: Settings) -> float | None:
        start, last, own = _stages(settings)[-1]
        end = last.end(own)
        return end and start + end

    def matches(self, state: Settings) -> bool:
        return "_schedulers" in state and "_milestones" in state

    def parse(self, state: Settings) -> Parsed:
        members = state["_schedulers"]
        require(isinstance(members, list) and members, "The saved _schedulers must list each stage's state")
        stages, groups = [], []
        for member in members:
            found = next((s for s in _PLAIN if isinstance(member, Mapping) and s.matches(member)), None)
            if isinstance(member, Mapping) and stamp.KEY in member:
                raise LrshimError(
                    "A stage of this SequentialLR carries a curve, and the whole is read only by loading it. "
                    "For that stage's curve, give its own state as the source."
                )
            if found is None:
                raise _not_closed_form()
            saved = found.parse({**member, "last_epoch": 0})
            stages.append({"scheduler": found.name, **saved.settings})
            groups = saved.groups
        settings = {"schedulers": stages, "milestones": state["_milestones"]}
        rates = amounts(state["_last_lr"], "_last_lr") if "_last_lr" in state else []
        return Parsed(amount(value_of(state, "last_epoch"), "last_epoch"), settings, groups, rates)

    def settings_of(self, live: Any) -> dict[str, Any]:
        if not all(any(s.is_class(type(member)) for s in _PLAIN) for member in live._schedulers):
            raise _not_closed_form()
        return {}


def _not_closed_form() -> LrshimError:
    names = ", ".join(scheduler.class_name for scheduler in _PLAIN)
    return LrshimError(f"A stage of this SequentialLR is none of {names}. Only those can be converted.")


def listed(milestones: Any) -> list[Any]:
    """Milestones in order, from a list or from the Counter that torch keeps them in."""
    problem = f"milestones is {milestones!r:.60}; give {MILESTONES['milestones']}"
    require(isinstance(milestones, Iterable) and not isinstance(milestones, str), problem)
    # torch.distributed.checkpoint brings a Counter's keys back as text, beside the numbers.
    counts = {as_number(step): n for step, n in milestones.items()} if isinstance(milestones, Mapping) else None
    require(all(is_number(step) for step in counts or milestones), problem)
    require(all(type(n) is int and n < 1000 for n in (counts or {}).values()), problem)
    return sorted(Counter(counts).elements() if counts else milestones)


def multi_step(s: Settings) -> Curve:
    steps = [step for step in listed(s["milestones"]) if step >= 0]
    levels = list(accumulate(steps, lambda level, _: level * s["gamma"], initial=s["initial_lr"]))
    earlier = (phases.constant(level).before(step) for level, step in zip(levels, steps, strict=False))
    return Curve.of(*earlier, phases.constant(levels[-1]))


def _constant(s: Settings) -> Curve:
    base = s["initial_lr"]
    return Curve.of(phases.constant(base * s["factor"]).before(s["total_iters"]), phases.constant(base))


def _linear(s: Settings) -> Curve:
    ramp = phases.line(0, s["start_factor"], s["total_iters"], s["end_factor"]).before(s["total_iters"])
    return Curve.of(ramp, phases.constant(s["end_factor"])).scaled(s["initial_lr"])


def _polynomial(s: Settings) -> Curve:
    decay = phases.polynomial(0, s["initial_lr"], s["total_iters"], 0, s["power"])
    return Curve.of(decay.before(s["total_iters"]), phases.constant(0 if s["power"] else s["initial_lr"]))


def _step(s: Settings) -> Curve:
    require(s["step_size"] > 0, "step_size must be positive")
    return Curve.of(phases.stairs(s["initial_lr"], s["gamma"], s["step_size"]))


def _stages(s: Settings) -> list[tuple[float, Torch, dict[str, Any]]]:
    """Each stage's first tick, scheduler and settings."""
    starts, stages = [0, *listed(s["milestones"])], s["schedulers"]
    fitting = isinstance(stages, (list, tuple)) and len(stages) == len(starts)
    require(
        fitting and all(isinstance(stage, Mapping) for stage in stages),
        "Give one scheduler more than milestones",
    )
    found = []
    for start, stage in zip(starts, stages, strict=True):
        scheduler = next((plain for plain in _PLAIN if plain.name == stage.get("scheduler")), None)
        if scheduler is None:
            raise _not_closed_form()
        settings = {**scheduler.defaults, **{k: v for k, v in stage.items() if k != "scheduler"}}
        require(settings.keys() >= set(scheduler.required), f"{scheduler.name} needs {scheduler.required}")
        scheduler.check_values(settings)
        found.append((start, scheduler, settings))
    return found


def _sequential(s: Settings) -> Curve:
    curve = Curve.of(phases.constant(0))
    for start, scheduler, settings in _stages(s):
        curve = curve.then(start, scheduler.rate(settings, s).moved(0, start))
    return curve


COSINE = Torch(
    "torch.CosineAnnealingLR",
    lambda s: Curve.of(phases.cosine(0, s["initial_lr"], s["T_max"], s["eta_min"])),
    required=("T_max",),
    defaults={"eta_min": 0.0},
    ends_at="T_max",
)
MULTI_STEP = Torch("torch.MultiStepLR", multi_step, required=("milestones",), defaults={"gamma": 0.1})
_PLAIN = (
    Torch("torch.ConstantLR", _constant, defaults={"factor": 1 / 3, "total_iters": 5}),
    Torch("torch.LinearLR", _linear, defaults={"start_factor": 1 / 3, "end_factor": 1.0, "total_iters": 5}),
    COSINE,
    Torch(
        "torch.ExponentialLR",
        lambda s: Curve.of(phases.exponential(0, s["initial_lr"], s["gamma"])),
        required=("gamma",),
    ),
    Torch("torch.PolynomialLR", _polynomial, defaults={"total_iters": 5, "power": 1.0}, ends_at="total_iters"),
    Torch("torch.StepLR", _step, required=("step_size",), defaults={"gamma": 0.1}),
    MULTI_STEP,
)

SCHEDULERS = (*_PLAIN, Sequential("torch.SequentialLR", _sequential, required=("schedulers", "milestones")))
