"""Reads the flags of CPM's training scripts."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from lrshim.run.arguments import Arguments, Recipes
from lrshim.run.launch_kind import LaunchKind

if TYPE_CHECKING:
    pass


def _recipes(args: Arguments) -> Recipes:
    def total() -> Any:
        return args.told.get("settings.end_iter") or args.or_told("until", lambda: args.need("train_iters"))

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

    return {
        "scheduler": scheduler,
        "lr": lambda: args.number("lr"),
        "until": lambda: args.count("train_iters"),
        "settings.start_lr": lambda: args.number("lr"),
        "settings.warmup_iter": lambda: length("warmup_iters"),
        "settings.end_iter": end,
        "settings.drop_iter": lambda: length("drop_iters"),
        "settings.drop_begin": lambda: length("drop_begin"),
        "settings.drop_rate": lambda: args.number("drop_rate"),
        "settings.lr_end_restart": lambda: args.count("lr_end_restart"),
        "settings.resume_no_optimze": lambda: args.count("resume_no_optimze"),
        "settings.num_iter": lambda: args.count("start_step") or None,
    }


_MARKS = ("warmup_iters", "drop_iters", "resume_no_optimze", "lr_end_restart")
LAUNCH = LaunchKind(
    "CPM",
    lambda args: args.has(*_MARKS),
    _recipes,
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
