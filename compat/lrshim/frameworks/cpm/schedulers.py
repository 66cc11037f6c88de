"""The schedulers of CPM's training scripts: bmtrain subclasses with a base rate for each group."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from lrshim.schedule import phases
from lrshim.schedule.curve import Curve, Phase
from lrshim.schedule.values import is_whole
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
from lrshim.scheduler.saved import require_number, require_numbers, saved_value

if TYPE_CHECKING:
    from lrshim.schedule.outline import Outline

_FLOOR = 0.1


class _Script(Launcher):
    has_one_rate = True

    def launch(self, setup: Setup) -> dict[str, Any] | None:
        s = {**setup.settings, "step": setup.counter}
        s.setdefault("end_iter", setup.last)
        flags = {flag: s[name] for name, flag in _FLAGS.items() if s.get(name) is not None}
        lengths = (value for flag, value in flags.items() if flag not in ("--lr", "--drop_rate"))
        if not all(is_whole(length) for length in lengths):
            return None
        return {"--lr_scheduler": setup.scheduler.class_name.lower(), **flags}

    def length(self, setup: Setup) -> float | None:
        return setup.scheduler.formula.end(setup.settings) or setup.last


class _Formula(Formula):
    start_setting = ("num_iter", 0)
    signed_settings = ("warmup_iter", "end_iter", "drop_iter", "drop_begin")

    def lr_curve(self, settings: Settings, group: Settings) -> Curve:
        return self.shape(settings).scaled(group["initial_lr"])


def saved_lengths(formula: Formula) -> tuple[str, str]:
    """Return the names of the two lengths that a CPM scheduler saves in its state dict."""
    return ("warmup_iter", formula.end_setting or "drop_begin")


class _State(SavedState):
    def matches(self, state: Settings) -> bool:
        return "_start_lr" in state and ("drop_begin" in state) == ("drop_begin" in saved_lengths(self.formula))

    def parse(self, state: Settings) -> Parsed:
        lengths = {name: saved_value(state, name) for name in saved_lengths(self.formula)}
        groups = [{"initial_lr": base_lr} for base_lr in require_numbers(saved_value(state, "start_lr"), "start_lr")]
        counter = require_number(saved_value(state, "num_iter"), "num_iter")
        return Parsed(counter, {"start_lr": state["_start_lr"], **lengths}, groups)

    def needed_settings(self, settings: Settings, counter: float, parsed: Parsed | None) -> Iterable[str]:
        yield from super().needed_settings(settings, counter, parsed)
        if parsed and "lr_end_restart" in self.formula.defaults and counter > settings["end_iter"]:
            yield "lr_end_restart"


class _Live(LiveObject):
    def read_settings(self, live: Any) -> dict[str, Any] | None:
        if not hasattr(live, "resume_step"):
            return None
        return {**self.read_attributes(live), "start_lr": live._start_lr, "num_iter": live.resume_step}


class _Target(Target):
    def state_dict(self, setup: Setup) -> dict[str, Any]:
        return {
            "_start_lr": setup.settings["start_lr"],
            "start_lr": setup.base_lrs,
            **{name: setup.settings[name] for name in saved_lengths(self.formula)},
            "num_iter": setup.counter,
        }

    def param_groups(self, setup: Setup) -> list[dict[str, Any]]:
        return [{"lr": lr} for lr in setup.rates]

    def advice(self, setup: Setup) -> Iterable[str]:
        yield "CPM takes each group's current rate as its peak, so build it before loading the optimizer."


def warmup(length: float) -> Phase:
    return phases.line(0, 0, length, 1).before(length).called("warmup")


def _factor(s: Settings, *later: Phase, silent_window: bool = False) -> Curve:
    """Fractions of the base rate: the window after a resume, the warm-up, and what follows."""
    start, length = s["num_iter"], s["resume_no_optimze"]
    window = phases.constant(0) if silent_window else phases.line(start, 0, start + length, 1)
    return Curve.of(
        *([window.before(start + length).called("window")] if length else []),
        warmup(s["warmup_iter"]),
        *later,
    )


def _cosine(s: Settings) -> Curve:
    start = s["warmup_iter"]
    length = max(1, s["end_iter"] - start)
    end = start + length
    decay = phases.cosine(start, 1, end, _FLOOR)
    past_the_end = {0: phases.constant(_FLOOR), 2: phases.cosine(end, 1, end + length, _FLOOR)}
    later = [decay.through(end), past_the_end[s["lr_end_restart"]]] if s["lr_end_restart"] in (0, 2) else [decay]
    return _factor(s, *(phase.called("decay") for phase in later), silent_window=True)


def _stable_then(s: Settings, start: float, drop: Phase) -> Curve:
    return _factor(s, phases.constant(1).through(start).called("stable"), drop.called("drop"))


def _stable_drop(s: Settings) -> Curve:
    start = s["end_iter"] - s["drop_iter"]
    return _stable_then(s, start, phases.line(start, 1, s["end_iter"], _FLOOR, clamp=_FLOOR))


def _stable_exp(s: Settings) -> Curve:
    drop = phases.exponential(s["drop_begin"], 1, s["drop_rate"], every=max(0, s["drop_iter"]))
    return _stable_then(s, s["drop_begin"], drop)


def _propose_cosine(o: Outline) -> Proposals:
    for mode in (0, 1):
        yield {"start_lr": o.peak, "warmup_iter": o.warmup, "end_iter": o.fall_end, "lr_end_restart": mode}


def _propose_stable_drop(o: Outline) -> Proposals:
    end = o.reaches(_FLOOR * o.peak)
    drop = end - o.fall_start if o.bottom < o.peak else 1
    yield {"start_lr": o.peak, "warmup_iter": o.rise_end, "end_iter": end, "drop_iter": drop}


def _propose_stable_exp(o: Outline) -> Proposals:
    drop = {"drop_begin": o.fall_start, "drop_rate": 0.5, "drop_iter": o.half_life if o.fall else -1}
    yield {"start_lr": o.peak, "warmup_iter": o.rise_end, **drop}


_FLAGS = {
    "start_lr": "--lr",
    "warmup_iter": "--warmup-iters",
    "end_iter": "--train-iters",
    "drop_iter": "--drop-iters",
    "drop_begin": "--drop_begin",
    "drop_rate": "--drop_rate",
    "lr_end_restart": "--lr_end_restart",
    "step": "--start-step",
}


def _scheduler(
    formula: _Formula,
    propose: Callable[[Outline], Proposals],
    unsaved: tuple[str, ...] = (),
    divisor: Callable[[Settings], float] | None = None,
) -> Scheduler:
    saved = _State(formula, unsaved=unsaved)
    return Scheduler(formula, saved, _Live(formula), _Target(saved, propose, divisor=divisor), _Script())


_WINDOW = {"num_iter": 0, "resume_no_optimze": 0}
_TO_AN_END: dict[str, Any] = {"required": ("start_lr", "warmup_iter", "end_iter"), "end_setting": "end_iter"}

COSINE = _scheduler(
    _Formula("cpm.Cosine", _cosine, defaults={"lr_end_restart": 0, **_WINDOW}, **_TO_AN_END), _propose_cosine
)
STABLE_DROP = _scheduler(
    _Formula("cpm.WarmupStableDrop", _stable_drop, defaults={"drop_iter": 0, **_WINDOW}, **_TO_AN_END),
    _propose_stable_drop,
    unsaved=("drop_iter",),
    divisor=lambda s: s["drop_iter"],
)
STABLE_EXP = _scheduler(
    _Formula(
        "cpm.WarmupStableExp",
        _stable_exp,
        required=("start_lr", "warmup_iter"),
        defaults={"drop_begin": -1, "drop_rate": 0.5, "drop_iter": 0, **_WINDOW},
    ),
    _propose_stable_exp,
    unsaved=("drop_iter", "drop_rate"),
    divisor=lambda s: abs(s["drop_iter"]),
)

SCHEDULERS = (COSINE, STABLE_DROP, STABLE_EXP)
