"""The BigScience and Megatron-DeepSpeed forks, which can decay by tokens. Sources only.

Their curves are put on the sample axis: every sample from now on adds `seq_length` tokens.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lrshim.errors import require
from lrshim.frameworks.megatron import annealing, curves
from lrshim.frameworks.megatron.launcher import BySamples
from lrshim.frameworks.megatron.param_scheduler import WEIGHT_DECAY, ParamScheduler
from lrshim.run.scheduler import Parsed, Settings, Setup, value_of
from lrshim.schedule.curve import Curve
from lrshim.schedule.values import is_whole

_TOKENS = {
    "num_tokens": 0,
    "lr_warmup_tokens": None,
    "lr_decay_tokens": None,
    "seq_length": None,
    "num_steps": 0,
}


@dataclass(frozen=True, eq=False, kw_only=True)
class TokenFork(ParamScheduler):
    #: Megatron-DeepSpeed's has `lr_` before its keys, saves its token limit, and can warm up by tokens.
    is_later: bool

    modules = ()
    launcher = BySamples()
    inert = (*annealing.AnnealingV2.inert, *ParamScheduler.inert)  # type: ignore[assignment]
    group_keys = ("wd_mult", "lr_mult")  # type: ignore[assignment]

    def _key(self, name: str) -> str:
        return f"lr_{name}" if self.is_later else name

    def rate(self, settings: Settings, group: Settings) -> Curve:
        return self.shape(settings).scaled(group.get("lr_mult", 1) if self.is_later else 1)

    def end(self, settings: Settings) -> float | None:
        tokens = settings["lr_decay_tokens"]
        return super().end(settings) if tokens is None else _as_samples(settings, tokens)

    def describe(self, setting: str) -> str:
        return "the value of --lr-decay-tokens, or None" if setting == "lr_decay_tokens" else super().describe(setting)

    def check(self, settings: Settings) -> None:
        counts_tokens = settings.get("lr_decay_tokens") is not None or settings.get("lr_warmup_tokens")
        require(settings["seq_length"] != 0, "seq_length must be positive")
        if counts_tokens and "seq_length" in settings and settings.get("num_tokens") is not None:
            require(settings["seq_length"] is not None, "seq_length must be set where the lengths are in tokens")

    def matches(self, state: Settings) -> bool:
        return "num_tokens" in state and self._key("warmup_tokens") in state

    def parse(self, state: Settings) -> Parsed:
        saved = super().parse(state)
        tokens = {"num_tokens": state["num_tokens"], "lr_warmup_tokens": state[self._key("warmup_tokens")]}
        if self.is_later:
            tokens["lr_decay_tokens"] = value_of(state, "lr_decay_tokens")
        return replace(saved, settings={**saved.settings, **tokens, "num_steps": saved.counter})

    def normalised(self, settings: Settings) -> dict[str, Any]:
        return {name: value for name, value in curves.modern(settings).items() if name != "init_lr"}

    def is_class(self, kind: type) -> bool:
        return kind.__name__ == self.aliases[0]

    def settings_of(self, live: Any) -> dict[str, Any] | None:
        name = self._key("decay_tokens")
        return {"lr_decay_tokens": getattr(live, name)} if hasattr(live, name) else None

    def needed(self, settings: Settings, counter: float, saved: Parsed | None) -> Iterable[str]:
        yield from (*self.keys, "lr_decay_tokens")
        if settings.get("lr_decay_tokens") is not None or settings.get("lr_warmup_tokens"):
            yield from ("seq_length", "num_tokens")

    def complete(self, setup: Setup, rates: Sequence[float]) -> tuple[Setup, float]:
        s = {**setup.settings, "num_steps": setup.counter}
        warmup, unset = s["lr_warmup_steps"], None if self.is_later else 0
        if s["lr_decay_tokens"] is not None and s["lr_warmup_tokens"] in (None, unset):
            # The warm-up's token count is recorded only if an update lands exactly on its last sample.
            if setup.counter < warmup and is_whole(setup.clock.updates_between(setup.counter, warmup)):
                s["lr_warmup_tokens"] = s["num_tokens"] + (warmup - setup.counter) * s["seq_length"]
                s["warms_up_by_samples"] = True
            problem = "The tokens at the warm-up's end are not recorded; a run that had no update there fails"
            require(s["lr_warmup_tokens"] is not None, f"{problem}. Set lr_warmup_tokens")
        s["warms_up_by_samples"] = s.get("warms_up_by_samples") or not self.is_later or s["lr_warmup_tokens"] is None
        # Earlier samples may have been shorter, as under curriculum learning.
        steady = s["seq_length"] is None or s["num_tokens"] == setup.counter * s["seq_length"]
        return replace(setup, settings=s), 0 if steady else setup.counter


def _as_samples(s: Settings, tokens: float) -> Any:
    return s["num_steps"] + (tokens - s["num_tokens"]) / s["seq_length"]


def _rate(s: Settings) -> Curve:
    by_samples = curves.rate({**s, "init_lr": 0})
    if s["lr_decay_tokens"] is None and s["warms_up_by_samples"]:
        return by_samples
    lengths = {
        "lr_warmup_steps": s["lr_warmup_tokens"],
        "lr_decay_steps": s["lr_decay_tokens"] or float("inf"),
    }
    if s["lr_decay_tokens"] is None and s["lr_decay_style"] != "inverse-square-root":
        lengths["lr_decay_steps"] = s["lr_warmup_tokens"] + 1
    by_tokens = curves.rate({**s, "init_lr": 0, **lengths}).moved(s["num_tokens"], s["num_steps"], 1 / s["seq_length"])
    rise = by_samples if s["warms_up_by_samples"] else by_tokens
    warms_up = s["lr_warmup_steps" if s["warms_up_by_samples"] else "lr_warmup_tokens"] > 0
    if s["lr_decay_tokens"] is not None:
        later = by_tokens.phases[s["lr_warmup_tokens"] > 0 :]
    elif s["lr_decay_style"] == "inverse-square-root":
        later = (by_tokens.phases[-2].through(s["lr_decay_steps"]), by_tokens.phases[-1])
    else:
        later = by_samples.phases[s["lr_warmup_steps"] > 0 :]
    return Curve.of(*rise.phases[:warms_up], *later)


_FIELDS: dict[str, Any] = {
    "required": tuple(TokenFork.keys),
    "defaults": {**_TOKENS, **dict.fromkeys(WEIGHT_DECAY)},
}

BIGSCIENCE = TokenFork(
    "megatron.BigScienceAnnealingLR", _rate, aliases=("AnnealingLR", "bigscience"), is_later=False, **_FIELDS
)
MEGATRON_DEEPSPEED = TokenFork(
    "megatron.DeepSpeedOptimizerParamScheduler",
    _rate,
    aliases=("OptimizerParamScheduler", "deepspeed"),
    is_later=True,
    **_FIELDS,
)
