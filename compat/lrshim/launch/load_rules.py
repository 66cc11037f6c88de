"""What a framework's own load does to a saved scheduler, besides choosing between saved and launched settings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lrshim import registry
from lrshim.errors import Problem
from lrshim.run.config import TrainingConfig
from lrshim.run.saved_run import SavedRun
from lrshim.scheduler import Scheduler, Setup


class Relaunch(NamedTuple):
    """A launch, and the saved run that it loads."""

    #: The arguments with which the launch builds its scheduler, before the load.
    settings: Mapping[str, Any]
    config: TrainingConfig
    saved: SavedRun


class Loaded(NamedTuple):
    #: The scheduler after the load. None if the load fails.
    setup: Setup | None
    problems: Sequence[Problem] = ()
    #: What the load changes although the launch does not ask for that.
    notes: Sequence[str] = ()


class LoadRules:
    """The rules of a plain `load_state_dict`. A framework with other rules subclasses this."""

    #: True if the load also compares the settings that the launch leaves to their defaults.
    compares_defaults = False
    #: True if the saved groups keep their own learning-rate settings, whatever the launch builds.
    keeps_saved_groups = False
    #: The constructor argument that holds the warm-up's first learning rate, if there is one.
    initial_lr_setting = ""

    def load(self, setup: Setup, relaunch: Relaunch) -> Loaded:
        """`setup` has the saved groups, and the settings that the launch's policy leaves the scheduler with."""
        return Loaded(setup)


def rules_for(scheduler: Scheduler) -> LoadRules:
    """A framework whose releases differ in what they do with a launch has its rules in its `loading` module."""
    if not scheduler.launcher.releases:
        return LoadRules()
    rules: LoadRules = registry.load(f"{scheduler.framework}.loading:RULES")
    return rules
