"""The schedulers of CPM's training scripts: subclasses of bmtrain's, with a base learning rate for each group."""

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

#: CPM's minimum learning rate is always this fraction of the peak.
_MIN_LR_FACTOR = 0.1


class _ScriptLauncher(Launcher):
    """CPM's training script, which builds the scheduler from command-line flags."""

    has_one_lr = True

    def launch(self, setup: Setup) -> dict[str, Any] | None:
        settings = {**setup.settings, "step": setup.counter}
        settings.setdefault("end_iter", setup.last)
        flags = {flag: settings[name] for name, flag in _FLAGS.items() if settings.get(name) is not None}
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
        yield (
            "CPM takes each group's current learning rate as its peak, so build the scheduler before loading the "
            "optimizer."
        )


def warmup_phase(length: float) -> Phase:
    """Return a linear rise from 0 to 1 over `length` steps, named for the adapter's warm-up hook."""
    return phases.line(0, 0, length, 1).before(length).called("warmup")


def _factor(settings: Settings, *later: Phase, window_at_zero: bool = False) -> Curve:
    """Return the fraction of the base learning rate: a window after a resume, the warm-up, and then `later`.

    The window lasts `resume_no_optimze` steps from `num_iter`. In it the factor rises from 0 to 1 or, with
    `window_at_zero`, stays at 0.
    """
    start, length = settings["num_iter"], settings["resume_no_optimze"]
    window = phases.constant(0) if window_at_zero else phases.line(start, 0, start + length, 1)
    after_resume = [window.before(start + length).called("window")] if length else []
    return Curve.of(*after_resume, warmup_phase(settings["warmup_iter"]), *later)


def _cosine(settings: Settings) -> Curve:
    start = settings["warmup_iter"]
    length = max(1, settings["end_iter"] - start)
    end = start + length
    decay = phases.cosine(start, 1, end, _MIN_LR_FACTOR)
    past_the_end = {0: phases.constant(_MIN_LR_FACTOR), 2: phases.cosine(end, 1, end + length, _MIN_LR_FACTOR)}
    mode = settings["lr_end_restart"]
    later = [decay.through(end), past_the_end[mode]] if mode in (0, 2) else [decay]
    return _factor(settings, *(phase.called("decay") for phase in later), window_at_zero=True)


def _stable_then(settings: Settings, start: float, drop: Phase) -> Curve:
    return _factor(settings, phases.constant(1).through(start).called("stable"), drop.called("drop"))


def _stable_drop(settings: Settings) -> Curve:
    start = settings["end_iter"] - settings["drop_iter"]
    drop = phases.line(start, 1, settings["end_iter"], _MIN_LR_FACTOR, clamp=_MIN_LR_FACTOR)
    return _stable_then(settings, start, drop)


def _stable_exp(settings: Settings) -> Curve:
    drop = phases.exponential(settings["drop_begin"], 1, settings["drop_rate"], every=max(0, settings["drop_iter"]))
    return _stable_then(settings, settings["drop_begin"], drop)


def _propose_cosine(outline: Outline) -> Proposals:
    for mode in (0, 1):
        yield {
            "start_lr": outline.peak,
            "warmup_iter": outline.warmup,
            "end_iter": outline.fall_end,
            "lr_end_restart": mode,
        }


def _propose_stable_drop(outline: Outline) -> Proposals:
    end = outline.reaches(_MIN_LR_FACTOR * outline.peak)
    drop = end - outline.fall_start if outline.bottom < outline.peak else 1
    yield {"start_lr": outline.peak, "warmup_iter": outline.rise_end, "end_iter": end, "drop_iter": drop}


def _propose_stable_exp(outline: Outline) -> Proposals:
    drop = {"drop_begin": outline.fall_start, "drop_rate": 0.5, "drop_iter": outline.half_life if outline.fall else -1}
    yield {"start_lr": outline.peak, "warmup_iter": outline.rise_end, **drop}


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
    return Scheduler(formula, saved, _Live(formula), _Target(saved, propose, divisor=divisor), _ScriptLauncher())


_WINDOW = {"num_iter": 0, "resume_no_optimze": 0}
_TO_AN_END: dict[str, Any] = {"required": ("start_lr", "warmup_iter", "end_iter"), "end_setting": "end_iter"}

COSINE = _scheduler(
    _Formula("cpm.Cosine", _cosine, defaults={"lr_end_restart": 0, **_WINDOW}, **_TO_AN_END), _propose_cosine
)
STABLE_DROP = _scheduler(
    _Formula("cpm.WarmupStableDrop", _stable_drop, defaults={"drop_iter": 0, **_WINDOW}, **_TO_AN_END),
    _propose_stable_drop,
    unsaved=("drop_iter",),
    divisor=lambda settings: settings["drop_iter"],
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
    divisor=lambda settings: abs(settings["drop_iter"]),
)

SCHEDULERS = (COSINE, STABLE_DROP, STABLE_EXP)
