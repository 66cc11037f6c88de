"""The launch flags that give a scheduler its settings."""

from __future__ import annotations

import math
from typing import Any

from lrshim.dialects.arguments import canonical_key
from lrshim.dialects.megatron import curves
from lrshim.dialects.scheduler import Setup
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
