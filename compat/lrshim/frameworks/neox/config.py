"""Reads GPT-NeoX's YAML configs."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from lrshim.frameworks.megatron.config import policy
from lrshim.frameworks.torch import processes
from lrshim.launch.arguments import Arguments
from lrshim.launch.kinds import LaunchKind
from lrshim.run.config import ResumeFacts, SchedulerSkip, TrainingConfig
from lrshim.run.facts import ABSENT

if TYPE_CHECKING:
    pass


def _read(args: Arguments) -> TrainingConfig:
    def end() -> Any:
        stated = args.overrides.settings.get("total_iters") or args.count("lr_decay_iters")
        return stated or int(
            args.or_override(args.overrides.until, lambda: args.need("train_iters"))
            * (args.number("lr_decay_fraction") or 1)
        )

    def skips_scheduler() -> SchedulerSkip | None:
        if args.is_on("no_load_optim"):
            return SchedulerSkip("no_load_optim")
        return SchedulerSkip("finetune", restarts_the_run=True) if args.is_on("finetune") else None

    return TrainingConfig(
        likely_scheduler=args.stated("neox"),
        may_be_an_old_scheduler=args.stated(_is_dated(args.written_keys()) or None),
        until=args.fact(args.count, "train_iters"),
        batch_size=args.fact(args.count, "train_batch_size"),
        scheduler_args={
            "start_lr": args.fact(args.number, "optimizer.params.lr"),
            "min_lr": args.fact(args.number, "min_lr", 0.0),
            "total_iters": args.fact(end),
            "warmup_iter": args.fact(lambda: args.number("warmup", 0.01) * end()),
            "decay_style": args.fact(args.text, "lr_decay_style", "linear"),
            "use_mup": args.fact(args.is_on, "use_mup"),
        },
        ranks=args.fact(processes.counted, args, partial(_ranks, args)) if args.is_resuming else ABSENT,
        resume=ResumeFacts(
            load=args.fact(args.load, "load"),
            policy=args.fact(
                lambda: policy(args.is_on("override_lr_scheduler"), args.is_on("use_checkpoint_lr_scheduler"))
            ),
            skips_scheduler=args.fact(skips_scheduler),
            overwritten={name: args.fact(_adam, args, name) for name in ("beta1", "beta2", "eps")},
        ),
    )


def _ranks(args: Arguments) -> int | None:
    """deepy.py starts DeepSpeed's runner with the config's counts, and by default on all the GPUs."""
    if args.has("global_num_gpus"):
        return processes.whole(args, "global_num_gpus")
    nodes = processes.whole(args, "num_nodes", default=0 if args.has("hostfile") else 1)
    return processes.whole(args, "num_gpus") * nodes or None


def _is_dated(keys: list[str]) -> bool:
    """True if the keys have hyphens, as GPT-NeoX's did until 2023, when its formula changed too."""
    return any("-" in key for key in keys) and not {"train_iters", "lr_decay_iters", "lr_decay_style"} & set(keys)


def _adam(args: Arguments, name: str) -> Any:
    betas = args.get("optimizer.params.betas")
    if name == "eps":
        return args.number("optimizer.params.eps")
    if not (isinstance(betas, list) and len(betas) == 2):
        return None
    return betas[0] if name == "beta1" else betas[1]


LAUNCH = LaunchKind(
    "GPT-NeoX",
    lambda args: args.has("optimizer.params.lr") and args.has("train_iters", "lr_decay_style", "lr_decay_iters"),
    _read,
    (
        *("optimizer.params.lr", "min_lr", "warmup", "lr_decay_style", "lr_decay_iters", "lr_decay_fraction"),
        *("train_iters", "override_lr_scheduler", "use_checkpoint_lr_scheduler"),
    ),
    abbreviates=False,
)
