"""Launch flags as the arguments that Megatron saves, and as Megatron-Bridge's keys."""

from __future__ import annotations

from typing import Any

from lrshim.formats.scalars import canonical_key
from lrshim.frameworks.megatron import flags
from lrshim.frameworks.megatron.lengths import section
from lrshim.scheduler import Setup

_COUNTERS = ("consumed_train_samples", "iteration")


def after_launch(launched: dict[str, Any], setup: Setup) -> dict[str, Any]:
    """Return the attributes that Megatron's `args` would hold after a launch with these flags."""
    cleared = ["lr_warmup_fraction", "step_lr_rescale_schedule", "max_steps"]
    cleared += [f"{name}_{unit}" for name in ("lr_decay", "lr_wsd_decay") for unit in ("iters", "samples")]
    values: dict[str, Any] = {
        **dict.fromkeys((*cleared, "rampup_batch_size", "step_batch_size_schedule")),
        **dict.fromkeys(("lr_warmup_iters", "lr_warmup_samples", "step_lr_rescale_warmup_samples"), 0),
        **dict.fromkeys(("override_opt_param_scheduler", "use_checkpoint_opt_param_scheduler"), False),
        "decrease_batch_size_if_needed": False,
        "lr_warmup_init": 0.0,
    }
    if setup.to_go is not None or "--lr-decay-iters" in launched:
        values["train_samples"] = None
    if setup.to_go is not None:
        values["train_iters"] = flags.iteration(setup) + setup.to_go
    values.update({canonical_key(flag): value for flag, value in launched.items()})
    values["lr_warmup_init"] = float(values["lr_warmup_init"])
    if "weight_decay" in values:
        values.update(dict.fromkeys(("start_weight_decay", "end_weight_decay"), values["weight_decay"]))
        values["weight_decay_incr_style"] = "constant"
    return {**values, **dict(zip(_COUNTERS, (flags.consumed(setup), flags.iteration(setup)), strict=True))}


def bridge_keys(launched: dict[str, Any], setup: Setup) -> dict[str, Any]:
    """Return the flags as Bridge's keys. Its recipes set most keys, so those that must be unset are listed too."""
    values = {name: value for name, value in after_launch(launched, setup).items() if name not in _COUNTERS}
    values.pop("padded_vocab_size", None)
    if values.pop("no_load_rng", None):
        values["load_rng"] = False
    if values.get("train_samples"):
        values["train_iters"] = None
    # These keys are not in every Bridge, and it refuses one that it lacks.
    optional = ("step_lr_rescale_schedule", "step_lr_rescale_warmup_samples", "step_batch_size_schedule", "max_steps")
    keys = {f"{section(name)}.{name}": value for name, value in values.items() if value or name not in optional}
    return {**dict(sorted(keys.items())), "checkpoint.load_optim": True, "checkpoint.finetune": False}
