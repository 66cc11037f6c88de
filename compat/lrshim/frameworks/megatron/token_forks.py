"""The BigScience and Megatron-DeepSpeed forks, which can decay by tokens. lrshim reads but does not export to them.

Their curves are restated by samples, on the assumption that every sample from now on adds `seq_length` tokens.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from lrshim.errors import require
from lrshim.frameworks.megatron import annealing, curves
from lrshim.frameworks.megatron.launcher import BySamples
from lrshim.frameworks.megatron.param_scheduler import WEIGHT_DECAY, ParamFormula, ParamState
from lrshim.schedule.curve import Curve
from lrshim.schedule.values import is_whole
from lrshim.scheduler import LiveObject, Parsed, Scheduler, Settings, Setup
from lrshim.scheduler.saved import saved_value

_TOKENS = {
    "num_tokens": 0,
    "lr_warmup_tokens": None,
    "lr_decay_tokens": None,
    "seq_length": None,
    "num_steps": 0,
}


def _counts_tokens(settings: Settings) -> bool:
    return settings.get("lr_decay_tokens") is not None or bool(settings.get("lr_warmup_tokens"))


class _Formula(ParamFormula):
    ignored_arguments = (*annealing.POLICY_FLAGS, *ParamFormula.ignored_arguments)
    group_keys = ("wd_mult", "lr_mult")

    def __init__(self, name: str, is_deepspeed: bool) -> None:
        defaults = {**_TOKENS, **dict.fromkeys(WEIGHT_DECAY)}
        super().__init__(name, _lr_curve, required=tuple(ParamState.keys), defaults=defaults)
        #: True for Megatron-DeepSpeed, the later fork. It applies `lr_mult`, saves its token limit, can warm up by
        #: tokens, and begins its keys and attributes with `lr_`.
        self.is_deepspeed = is_deepspeed
        self.key_prefix = "lr_" if is_deepspeed else ""

    def lr_curve(self, settings: Settings, group: Settings) -> Curve:
        return self.shape(settings).scaled(group.get("lr_mult", 1) if self.is_deepspeed else 1)

    def end(self, settings: Settings) -> float | None:
        tokens = settings["lr_decay_tokens"]
        return super().end(settings) if tokens is None else _tokens_to_samples(settings, tokens)

    def normalise(self, settings: Settings) -> dict[str, Any]:
        return {name: value for name, value in curves.with_current_names(settings).items() if name != "init_lr"}

    def describe_setting(self, name: str) -> str:
        if name == "lr_decay_tokens":
            return "the value of --lr-decay-tokens, or None"
        return super().describe_setting(name)

    def check_constraints(self, settings: Settings) -> None:
        require(settings["seq_length"] != 0, "seq_length must be positive")
        if _counts_tokens(settings) and settings.get("num_tokens") is not None:
            require(settings["seq_length"] is not None, "seq_length must be set where the lengths are in tokens")


class _State(ParamState):
    formula: _Formula

    def matches(self, state: Settings) -> bool:
        return "num_tokens" in state and f"{self.formula.key_prefix}warmup_tokens" in state

    def parse(self, state: Settings) -> Parsed:
        parsed = super().parse(state)
        tokens = {
            "num_tokens": state["num_tokens"],
            "lr_warmup_tokens": state[f"{self.formula.key_prefix}warmup_tokens"],
        }
        if self.formula.is_deepspeed:
            tokens["lr_decay_tokens"] = saved_value(state, "lr_decay_tokens")
        return replace(parsed, settings={**parsed.settings, **tokens, "num_steps": parsed.counter})

    def needed_settings(self, settings: Settings, counter: float, parsed: Parsed | None) -> Iterable[str]:
        yield from (*self.keys, "lr_decay_tokens")
        if _counts_tokens(settings):
            yield from ("seq_length", "num_tokens")

    def complete_setup(self, setup: Setup, saved_lrs: Sequence[float]) -> tuple[Setup, float]:
        settings = {**setup.settings, "num_steps": setup.counter}
        is_deepspeed, warmup = self.formula.is_deepspeed, settings["lr_warmup_steps"]
        seq_length, tokens = settings["seq_length"], settings["num_tokens"]
        not_recorded = (None,) if is_deepspeed else (None, 0)
        by_samples = settings.get("warms_up_by_samples") or not is_deepspeed
        if settings["lr_decay_tokens"] is not None and settings["lr_warmup_tokens"] in not_recorded:
            # The forks record the warm-up's token count only if an optimizer step lands exactly on its last sample.
            if setup.counter < warmup and is_whole(setup.clock.steps_between(setup.counter, warmup)):
                settings["lr_warmup_tokens"] = tokens + (warmup - setup.counter) * seq_length
                by_samples = True
            problem = "The tokens at the warm-up's end are not recorded; a run with no optimizer step there fails"
            require(settings["lr_warmup_tokens"] is not None, f"{problem}. Set lr_warmup_tokens")
        settings["warms_up_by_samples"] = by_samples or settings["lr_warmup_tokens"] is None
        # If earlier samples were shorter, as under curriculum learning, the earlier part of the curve is not known.
        has_one_length = seq_length is None or tokens == setup.counter * seq_length
        return replace(setup, settings=settings), 0 if has_one_length else setup.counter


class _Live(LiveObject):
    formula: _Formula

    def read_settings(self, live: Any) -> dict[str, Any] | None:
        name = f"{self.formula.key_prefix}decay_tokens"
        return {"lr_decay_tokens": getattr(live, name)} if hasattr(live, name) else None


def _tokens_to_samples(settings: Settings, tokens: float) -> Any:
    """Return the number of samples at which the run will have seen `tokens` tokens."""
    return settings["num_steps"] + (tokens - settings["num_tokens"]) / settings["seq_length"]


def _lr_curve(settings: Settings) -> Curve:
    """Return the learning rate by samples. The warm-up and the decay may each be measured in samples or in tokens."""
    by_samples = curves.lr_curve({**settings, "init_lr": 0})
    if settings["lr_decay_tokens"] is None and settings["warms_up_by_samples"]:
        return by_samples
    lengths = {
        "lr_warmup_steps": settings["lr_warmup_tokens"],
        "lr_decay_steps": settings["lr_decay_tokens"] or float("inf"),
    }
    if settings["lr_decay_tokens"] is None and settings["lr_decay_style"] != "inverse-square-root":
        lengths["lr_decay_steps"] = settings["lr_warmup_tokens"] + 1
    by_tokens = curves.lr_curve({**settings, "init_lr": 0, **lengths}).moved(
        settings["num_tokens"], settings["num_steps"], 1 / settings["seq_length"]
    )
    if settings["warms_up_by_samples"]:
        warmup = by_samples.phases[:1] if settings["lr_warmup_steps"] > 0 else ()
    else:
        warmup = by_tokens.phases[:1] if settings["lr_warmup_tokens"] > 0 else ()
    if settings["lr_decay_tokens"] is not None:
        later = by_tokens.phases[1:] if settings["lr_warmup_tokens"] > 0 else by_tokens.phases
    elif settings["lr_decay_style"] == "inverse-square-root":
        later = (by_tokens.phases[-2].through(settings["lr_decay_steps"]), by_tokens.phases[-1])
    else:
        later = by_samples.phases[1:] if settings["lr_warmup_steps"] > 0 else by_samples.phases
    return Curve.of(*warmup, *later)


def _scheduler(formula: _Formula, class_name: str, alias: str) -> Scheduler:
    live = _Live(formula, class_name=class_name)
    return Scheduler(formula, _State(formula), live, launcher=BySamples(), aliases=(class_name, alias))


BIGSCIENCE = _scheduler(_Formula("megatron.BigScienceAnnealingLR", is_deepspeed=False), "AnnealingLR", "bigscience")
MEGATRON_DEEPSPEED = _scheduler(
    _Formula("megatron.DeepSpeedOptimizerParamScheduler", is_deepspeed=True), "OptimizerParamScheduler", "deepspeed"
)
