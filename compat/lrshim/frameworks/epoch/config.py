"""Reads the flags of MAE-style scripts."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from lrshim.frameworks.epoch.schedulers import LINEAR, SETTINGS
from lrshim.run.arguments import Arguments, Recipes
from lrshim.run.launch_kind import LaunchKind

if TYPE_CHECKING:
    pass


def _recipes(args: Arguments) -> Recipes:
    # MAE's own cosine takes the same arguments, so they only suggest the scheduler.
    return {
        "suggested": lambda: LINEAR.name,
        "counts_epochs": lambda: True,
        **{f"settings.{n}": partial(args.number, n) for n in SETTINGS},
    }


LAUNCH = LaunchKind("MAE", lambda args: args.has("warmup_epochs"), _recipes, SETTINGS)
