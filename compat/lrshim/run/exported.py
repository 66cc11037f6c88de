"""What an export gives its user, and what lrshim keeps of how it was made."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lrshim.run.training import Training
from lrshim.schedule.state import State
from lrshim.scheduler import Setup


class Aside(str):
    """A note that asks nothing of its reader."""


@dataclass(frozen=True)
class Conversion:
    """What `lrshim.convert` returns. The first four fields after `scheduler` are used in their order."""

    scheduler: str
    #: Build the optimizer's groups with these rates.
    base_lrs: list[float]
    #: Build the stock scheduler with these keyword arguments.
    settings: dict[str, Any]
    #: Update each of the optimizer's groups with its dict.
    param_groups: list[dict[str, Any]]
    #: Load this. None for a fresh start, and for a scheduler that has no state.
    state_dict: dict[str, Any] | None
    #: The same settings for the framework's launcher; empty if it has none or cannot express them.
    launch: dict[str, Any]
    exact: bool
    #: The largest error up to the horizon, as a fraction of the peak.
    max_error: float
    notes: tuple[str, ...]
    #: The source's betas, epsilon and weight decay, as far as it records them, in the target's spelling.
    optimizer: dict[str, Any] = field(default_factory=dict)
    #: For a whole checkpoint: "moved", "kept" or "restarted", and what the next launch must have.
    optimizer_state: str | None = None
    requires: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Export:
    conversion: Conversion
    #: The stock scheduler that takes over, and the source as it was exported.
    setup: Setup
    source: State
    #: Those of the conversion's notes that are asides.
    asides: frozenset[str] = frozenset()
    #: Whether it goes into a checkpoint that no launcher loads.
    is_for_a_script: bool = False
    #: The part of the launch that loads a moved optimizer.
    loading: Mapping[str, Any] = field(default_factory=dict)
    #: For a whole checkpoint: the settings that the run goes on with, the optimizer's step, and the output's path.
    training: Training = field(default_factory=Training)
    optimizer_step: int | None = None
    output: Path | None = None


def optimizer_settings(state: State) -> dict[str, float]:
    """Those of the most decayed group, which are the ones that a launch states."""
    decayed = max(state.groups, key=lambda group: group.options.get("weight_decay", 0))
    known = {
        name: decayed.options[name] for name in ("beta1", "beta2", "eps", "weight_decay") if name in decayed.options
    }
    return {**known, "weight_decay": decayed.weight_decay.at(state.position)} if decayed.weight_decay else known
