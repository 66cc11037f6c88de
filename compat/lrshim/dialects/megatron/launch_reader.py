"""Derives the scheduler's settings from Megatron's launch flags or saved arguments."""

from __future__ import annotations

import math
from typing import Any

from lrshim.dialects.arguments import UNSET, Arguments, Recipes
from lrshim.dialects.megatron import curves, ramps
from lrshim.dialects.megatron.flags import SECTIONS, policy
from lrshim.errors import MissingFactError
from lrshim.schedule.clock import Clock


def read_launch(source: Arguments) -> Recipes | None:
    sectioned = source.has("scheduler.lr_decay_style", "train.global_batch_size")
    marks = (
        "lr_decay_style",
        "train_iters",
        "train_samples",
        "global_batch_size",
        "lr_decay_iters",
        "lr_warmup_iters",
    )
    if not sectioned and not source.has(*marks):
        return None
    return _Launch(source, sectioned).recipes()


class _Launch:
    """Derives the constructor's arguments from the flags, as Megatron's training script does."""

    def __init__(self, args: Arguments, sectioned: bool) -> None:
        self.args, self.sectioned = args, sectioned

    def path(self, name: str) -> str:
        return f"{SECTIONS.get(name, 'scheduler')}.{name}" if self.sectioned else name

    def number(self, name: str, default: float | None = None) -> Any:
        return self.args.number(self.path(name), default)

    def count(self, name: str, default: float | None = None) -> Any:
        return self.args.count(self.path(name), default)

    def get(self, name: str, default: Any = None) -> Any:
        return self.args.get(self.path(name), default)

    def ramp(self) -> Clock | None:
        if schedule := self.get("step_batch_size_schedule"):
            return ramps.stepped(str(schedule), self.args.need(self.path("seq_length")))
        if rampup := self.get("rampup_batch_size"):
            return ramps.rampup(rampup, self.args.need(self.path("global_batch_size")))
        return None

    def batch_size(self) -> Any:
        clock = self.ramp() if self.args.has(self.path("step_batch_size_schedule")) else None
        return clock.size if clock else self.count("global_batch_size")

    @property
    def by_samples(self) -> bool:
        # A saved run that was launched by samples has train_iters filled in as well.
        return self.args.has(*map(self.path, ("train_samples", "lr_decay_samples")))

    def samples(self, iterations: float) -> Any:
        if self.args.has(self.path("step_batch_size_schedule")) and (clock := self.ramp()):
            return clock.advance(0, iterations)
        return iterations and iterations * self.args.need(self.path("global_batch_size"))

    def iterations(self, name: str) -> Any:
        """A length in iterations; --max-steps replaces the train length and the decay's."""
        most = self.count("max_steps")
        return most if most and most > 0 else self.count(f"{name}_iters") or self.count("train_iters")

    def total(self) -> Any:
        iterations = None if self.by_samples else self.iterations("train")
        total = self.samples(iterations) if iterations else self.count("train_samples")
        if total is None:
            raise MissingFactError("neither --train-iters nor --train-samples is set")
        return total

    def until(self) -> Any:
        if not self.by_samples:
            return self.count("train_iters")
        clock = self.ramp() or Clock("sample", self.args.need(self.path("global_batch_size")))
        return math.floor(clock.updates_between(0, self.total()))

    def decay(self) -> Any:
        if self.by_samples:
            return self.count("lr_decay_samples") or self.total()
        return self.samples(self.iterations("lr_decay") or 0) or self.total()

    def wsd_decay(self) -> Any:
        if self.by_samples:
            return self.count("lr_wsd_decay_samples")
        length, end = self.count("lr_wsd_decay_iters") or self.count("max_steps"), self.iterations("lr_decay")
        return self.decay() - self.samples(end - length) if length and end else None

    def warmup(self) -> Any:
        share = self.number("lr_warmup_fraction")
        if share is None:
            warmup = (
                self.count("lr_warmup_samples", 0)
                if self.by_samples
                else self.samples(self.count("lr_warmup_iters", 0))
            )
        elif self.by_samples or not self.args.has(self.path("step_batch_size_schedule")):
            warmup = share * self.decay()
        else:
            warmup = self.samples(share * (self.iterations("lr_decay") or 0))
        return min(warmup, self.decay() - 1) if self.sectioned else warmup

    def weight_decay(self, edge: str) -> Any:
        constant = self.get("weight_decay_incr_style", "constant") == "constant"
        return self.number("weight_decay", 0.01) if constant else self.number(f"{edge}_weight_decay")

    def weight_decay_length(self) -> Any:
        self.args.used_default = True  # it only follows from the train length, which people do change
        return self.total()

    def generation(self) -> str:
        if self.args.has("lr_decay_tokens", "lr_warmup_tokens"):
            return "megatron.DeepSpeedOptimizerParamScheduler"
        return "megatron.AnnealingLR_v1" if self.args.has("warmup") else "megatron.OptimizerParamScheduler"

    def flag(self, *names: str) -> bool:
        return any(self.args.is_on(self.path(name)) for name in names)

    def recipes(self) -> Recipes:
        def wsd() -> bool:
            return bool(self.get("lr_decay_style") == "WSD")

        shared: Recipes = {
            "max_lr": lambda: self.number("lr"),
            "min_lr": lambda: self.number("min_lr", 0.0),
        }
        renamed: Recipes = {
            "warmup_steps": self.warmup,
            "decay_steps": self.decay,
            "decay_style": lambda: self.get("lr_decay_style", "linear"),
        }
        settings: Recipes = {
            **shared,
            **renamed,
            **{f"lr_{name}": recipe for name, recipe in renamed.items()},
            "init_lr": lambda: self.number("lr_warmup_init", 0.0),
            "wsd_decay_steps": lambda: self.wsd_decay() if wsd() else None,
            "lr_wsd_decay_style": lambda: self.get("lr_wsd_decay_style", "exponential") if wsd() else None,
            "start_wd": lambda: self.weight_decay("start"),
            "end_wd": lambda: self.weight_decay("end"),
            "wd_incr_steps": self.weight_decay_length,
            "wd_incr_style": lambda: self.get("weight_decay_incr_style", "constant"),
            "step_lr_rescale_schedule": lambda: curves.rescale_entries(self.get("step_lr_rescale_schedule")) or None,
            "step_lr_rescale_warmup_samples": lambda: self.count("step_lr_rescale_warmup_samples") or None,
            "lr_decay_tokens": lambda: self.count("lr_decay_tokens") or UNSET,
            "lr_warmup_tokens": lambda: self.count("lr_warmup_tokens"),
            "seq_length": lambda: self.count("seq_length"),
        }
        return {
            "scheduler": lambda: "megatron",
            "suggested": self.generation,
            "batch_size": self.batch_size,
            "batch_ramp": self.ramp,
            "until": self.until,
            "policy": lambda: policy(
                self.flag("override_opt_param_scheduler", "override_lr_scheduler"),
                self.flag("use_checkpoint_opt_param_scheduler", "use_checkpoint_lr_scheduler"),
            ),
            "skips_scheduler": lambda: next((f for f in ("no_load_optim", "finetune") if self.flag(f)), None),
            **{f"settings.{name}": recipe for name, recipe in settings.items()},
        }
