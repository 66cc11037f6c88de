"""Reads GPT-NeoX's YAML configs."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from lrshim.frameworks.megatron import launch_reader
from lrshim.frameworks.torch import processes
from lrshim.run.arguments import Arguments, Recipes
from lrshim.run.launch_kind import LaunchKind

if TYPE_CHECKING:
    pass


def _recipes(args: Arguments) -> Recipes:
    def end() -> Any:
        stated = args.told.get("settings.total_iters") or args.count("lr_decay_iters")
        return stated or int(
            args.or_told("until", lambda: args.need("train_iters")) * (args.number("lr_decay_fraction") or 1)
        )

    return {
        "suggested": lambda: "neox",
        "may_be_old": lambda: _is_dated(args.written_keys()) or None,
        **{f"asks.{name}": partial(_adam, args, name) for name in ("beta1", "beta2", "eps")},
        "until": lambda: args.count("train_iters"),
        "batch_size": lambda: args.count("train_batch_size"),
        "settings.start_lr": lambda: args.number("optimizer.params.lr"),
        "settings.min_lr": lambda: args.number("min_lr", 0.0),
        "settings.total_iters": end,
        "settings.warmup_iter": lambda: args.number("warmup", 0.01) * end(),
        "settings.decay_style": lambda: args.text("lr_decay_style", "linear"),
        "settings.use_mup": lambda: args.is_on("use_mup"),
        "policy": lambda: launch_reader.policy(
            args.is_on("override_lr_scheduler"), args.is_on("use_checkpoint_lr_scheduler")
        ),
        "skips_scheduler": lambda: next((name for name in ("no_load_optim", "finetune") if args.is_on(name)), None),
        "load": partial(args.load, "load"),
        "ranks": lambda: processes.counted(args, partial(_ranks, args)) if args.is_typed and args.saved else None,
    }


def _ranks(args: Arguments) -> int | None:
    """deepy.py starts DeepSpeed's runner with the config's counts, and by default on all the GPUs."""
    if args.has("global_num_gpus"):
        return processes.whole(args, "global_num_gpus")
    nodes = processes.whole(args, "num_nodes", default=0 if args.has("hostfile") else 1)
    return processes.whole(args, "num_gpus") * nodes or None


def _is_dated(keys: list[str]) -> bool:
    """Its configs had hyphens until 2023, when the formula changed too. It still takes them."""
    return any("-" in key for key in keys) and not {"train_iters", "lr_decay_iters", "lr_decay_style"} & set(keys)


def _adam(args: Arguments, name: str) -> Any:
    betas = args.get("optimizer.params.betas")
    if name == "eps":
        return args.number("optimizer.params.eps")
    return betas[name == "beta2"] if isinstance(betas, list) and len(betas) == 2 else None


LAUNCH = LaunchKind(
    "GPT-NeoX",
    lambda args: args.has("optimizer.params.lr") and args.has("train_iters", "lr_decay_style", "lr_decay_iters"),
    _recipes,
    (
        *("optimizer.params.lr", "min_lr", "warmup", "lr_decay_style", "lr_decay_iters", "lr_decay_fraction"),
        *("train_iters", "override_lr_scheduler", "use_checkpoint_lr_scheduler"),
    ),
    abbreviates=False,
)
