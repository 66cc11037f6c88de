"""Reads the flags of MAE-style scripts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lrshim.frameworks.epoch.schedulers import LINEAR, SETTINGS
from lrshim.launch.arguments import Arguments
from lrshim.launch.kinds import LaunchKind
from lrshim.run.config import TrainingConfig

if TYPE_CHECKING:
    pass


def _read(args: Arguments) -> TrainingConfig:
    # MAE's own cosine takes the same arguments, so they only suggest the scheduler.
    return TrainingConfig(
        likely_scheduler=args.stated(LINEAR.name),
        counts_epochs=args.stated(True),
        scheduler_args={name: args.fact(args.number, name) for name in SETTINGS},
    )


LAUNCH = LaunchKind("MAE", lambda args: args.has("warmup_epochs"), _read, SETTINGS)
