"""Reads the flags of CPM's training scripts."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from lrshim.launch.arguments import Arguments
from lrshim.launch.kinds import LaunchKind
from lrshim.run.config import TrainingConfig

if TYPE_CHECKING:
    pass


def _read(args: Arguments) -> TrainingConfig:
    def total() -> Any:
        return args.overrides.settings.get("end_iter") or args.or_override(
            args.overrides.until, lambda: args.need("train_iters")
        )

    def length(flag: str) -> Any:
        value = args.count(flag)
        return int(value * total()) if value and 0 < value < 1 else value

    def scheduler() -> str | None:
        name = args.text("lr_scheduler")
        return f"cpm.{name}" if name else "bmtrain.Noam" if args.text("lr_decay_style") == "noam" else None

    def end() -> Any:
        if scheduler() == "bmtrain.Noam":
            return args.count("lr_decay_iters") or args.count("train_iters", -1)  # it has no use for its end
        return total()

    return TrainingConfig(
        scheduler=args.fact(scheduler),
        lr=args.fact(args.number, "lr"),
        until=args.fact(args.count, "train_iters"),
        scheduler_args={
            "start_lr": args.fact(args.number, "lr"),
            "warmup_iter": args.fact(length, "warmup_iters"),
            "end_iter": args.fact(end),
            "drop_iter": args.fact(length, "drop_iters"),
            "drop_begin": args.fact(length, "drop_begin"),
            "drop_rate": args.fact(args.number, "drop_rate"),
            "lr_end_restart": args.fact(args.count, "lr_end_restart"),
            "resume_no_optimze": args.fact(args.count, "resume_no_optimze"),
            "num_iter": args.fact(lambda: args.count("start_step") or None),
        },
    )


_MARKS = ("warmup_iters", "drop_iters", "resume_no_optimze", "lr_end_restart")
LAUNCH = LaunchKind(
    "CPM",
    lambda args: args.has(*_MARKS),
    _read,
    (
        *_MARKS,
        "lr",
        "lr_scheduler",
        "lr_decay_style",
        "lr_decay_iters",
        "train_iters",
        "drop_begin",
        "drop_rate",
        "start_step",
    ),
)
