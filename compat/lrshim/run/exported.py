"""The result of an export: what the user gets, and what the writers need to know of how it was made."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from lrshim.schedule.state import State
from lrshim.schedule.values import FrozenMap
from lrshim.scheduler import Setup


@dataclass(frozen=True)
class Conversion:
    """What `lrshim.convert` returns. The first four fields after `scheduler` are used in their order."""

    scheduler: str
    #: Build the optimizer's groups with these learning rates.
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


class Export(NamedTuple):
    """A schedule as the settings and the state of one of the target's schedulers."""

    conversion: Conversion
    #: The stock scheduler that takes over, and the source's schedule in the target's groups and units.
    setup: Setup
    source: State
    #: The notes of `conversion` that are an `Aside` or `PastTheEnd`.
    asides: frozenset[str] = frozenset()
    #: True if the output is loaded by the user's own script, and not by a framework's launcher.
    is_for_a_script: bool = False
    #: The part of the launch that makes a moved optimizer load.
    loading: Mapping[str, Any] = FrozenMap()
    #: For a target that steps its scheduler once an epoch, so that `source` counts epochs: the optimizer steps done.
    steps_done: int | None = None

    @property
    def has_a_launch(self) -> bool:
        """True if a launcher builds the scheduler from `conversion.launch`, and False if the user's script does."""
        launcher = self.setup.scheduler.launcher
        return bool(self.conversion.launch) and not (self.is_for_a_script and launcher.needs_its_own_layout)

    def with_launch(self, launch: dict[str, Any]) -> Export:
        return self._replace(conversion=replace(self.conversion, launch=launch))


def optimizer_settings(state: State) -> dict[str, float]:
    """Return the hyperparameters of the group with the largest weight decay.

    A launcher takes one value of each, and applies the weight decay to that group.
    """
    decayed = max(state.groups, key=lambda group: group.options.get("weight_decay", 0))
    # Adam's betas are in its own groups, which need not be the first where Muon is beside it.
    adam = max(state.groups, key=lambda group: ("beta2" in group.options, group.options.get("weight_decay", 0)))
    known = {name: adam.options[name] for name in ("beta1", "beta2", "eps") if name in adam.options}
    known |= {name: value for name, value in decayed.options.items() if name == "weight_decay"}
    return {**known, "weight_decay": decayed.weight_decay.at(state.position)} if decayed.weight_decay else known
