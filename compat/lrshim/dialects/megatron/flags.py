"""Megatron's launch flags, read and written."""

from __future__ import annotations

import math
from typing import Any

from lrshim.dialects.arguments import UNSET, Arguments, Recipes, canonical_key
from lrshim.dialects.megatron import curves, ramps
from lrshim.dialects.scheduler import Setup
from lrshim.errors import MissingFactError
from lrshim.schedule.clock import Clock
from lrshim.schedule.values import is_whole, plain

USE_CHECKPOINT = "--use-checkpoint-opt_param-scheduler"
#: Megatron-Bridge's and run_config.yaml's section for each argument that is not under `scheduler`.
SECTIONS = {
    **dict.fromkeys(("lr", "min_lr", "weight_decay", "decoupled_lr", "decoupled_min_lr"), "optimizer"),
    **dict.fromkeys(
        (
            "train_iters",
            "train_samples",
            "global_batch_size",
            "rampup_batch_size",
            "step_batch_size_schedule",
        ),
        "train",
    ),
    **dict.fromkeys(("finetune", "load_optim"), "checkpoint"),
    "seq_length": "model",
}
_LENGTHS = {"lr_warmup_steps": "lr-warmup", "lr_decay_steps": "lr-decay", "wsd_decay_steps": "lr-wsd-decay"}


def policy(override: object, use_checkpoint: object) -> str:
    """Whose settings count when a checkpoint is loaded."""
    return "launch" if override else "checkpoint" if use_checkpoint else "equal"


def iteration(setup: Setup) -> int:
    """The iteration to resume at. Megatron sizes its data by iterations, so they must cover the samples used."""
    if setup.clock.ramps_after(setup.counter):
        return setup.step
    return max(setup.step, math.ceil(setup.counter / setup.clock.size))


def train_samples(setup: Setup) -> int:
    """The train length, in samples, with which the run takes as many more updates as the source would."""
    if setup.last is None or setup.to_go is None:
        return math.ceil(float(setup.settings["lr_decay_steps"]))
    if setup.clock.ramps_after(setup.counter):
        return math.ceil(setup.last)
    return int((iteration(setup) + setup.to_go) * setup.clock.size)


def rescale_text(schedule: Any) -> str:
    return ",".join(f"{tick}:{factor!r}" for tick, factor in curves.rescale_entries(schedule))


def launch(setup: Setup) -> dict[str, Any] | None:
    s, batch_size, total = setup.settings, int(setup.clock.size), train_samples(setup)
    lengths = {flag: s[name] for name, flag in _LENGTHS.items() if s.get(name) is not None}
    fractional = [flag for flag, length in lengths.items() if not is_whole(length)]
    moving = s["start_wd"] is not None and s["wd_incr_style"] != "constant"
    # Flags that only come near the saved values are overruled by them, where there are saved values.
    differs = bool(fractional) or (moving and s["wd_incr_steps"] != total)
    if "lr-wsd-decay" in fractional or (differs and setup.fresh):
        return None
    ramping = setup.clock.ramps_after(setup.counter)
    by_iters = not ramping and all(length % batch_size == 0 for length in (*lengths.values(), total))
    unit, size = ("iters", batch_size) if by_iters else ("samples", 1)
    flags: dict[str, Any] = {
        "--lr": s["max_lr"],
        "--min-lr": s["min_lr"],
        "--lr-decay-style": s["lr_decay_style"],
        **{f"--{flag}-{unit}": round(length / size) for flag, length in lengths.items()},
        **({"--lr-wsd-decay-style": s["lr_wsd_decay_style"]} if s["lr_decay_style"] == "WSD" else {}),
        **({"--lr-warmup-init": s["init_lr"]} if s["init_lr"] else {}),
        **({f"--train-{unit}": total // size} if setup.to_go is not None else {}),
        **(plain(setup.clock.ramp_flags) if ramping else {"--global-batch-size": batch_size}),
    }
    if s["step_lr_rescale_schedule"]:
        flags["--step-lr-rescale-schedule"] = rescale_text(s["step_lr_rescale_schedule"])
        flags["--step-lr-rescale-warmup-samples"] = s["step_lr_rescale_warmup_samples"]
    if moving:
        flags["--start-weight-decay"], flags["--end-weight-decay"] = s["start_wd"], s["end_wd"]
        flags["--weight-decay-incr-style"] = s["wd_incr_style"]
    elif s["start_wd"] is not None:
        flags["--weight-decay"] = s["end_wd"]
    if not setup.fresh and (differs or setup.to_go is None):
        flags[USE_CHECKPOINT] = True
    return flags


def saved_arguments(launched: dict[str, Any], setup: Setup) -> dict[str, Any]:
    """The attributes that Megatron's `args` would hold after a launch with these flags."""
    cleared = [
        "lr_warmup_fraction",
        "rampup_batch_size",
        "step_batch_size_schedule",
        "step_lr_rescale_schedule",
        "max_steps",
    ]
    cleared += [f"{name}_{unit}" for name in ("lr_decay", "lr_wsd_decay") for unit in ("iters", "samples")]
    values: dict[str, Any] = {
        **dict.fromkeys(cleared),
        "lr_warmup_iters": 0,
        "lr_warmup_samples": 0,
        "lr_warmup_init": 0.0,
    }
    if setup.to_go is not None or "--lr-decay-iters" in launched:
        values["train_samples"] = None
    if setup.to_go is not None:
        values["train_iters"] = iteration(setup) + setup.to_go
    values.update({canonical_key(flag): value for flag, value in launched.items()})
    if "weight_decay" in values:
        values.update(dict.fromkeys(("start_weight_decay", "end_weight_decay"), values["weight_decay"]))
        values["weight_decay_incr_style"] = "constant"
    return {**values, "consumed_train_samples": round(setup.counter), "iteration": iteration(setup)}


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
            "seq_length": lambda: self.count("seq_length"),
        }
        return {
            "scheduler": lambda: "megatron",
            "suggested": lambda: "megatron.OptimizerParamScheduler",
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
