"""How a framework's launcher builds a scheduler from flags or from a config."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lrshim.errors import Problem
    from lrshim.schedule.clock import Clock
    from lrshim.scheduler.formula import Settings
    from lrshim.scheduler.releases import Release
    from lrshim.scheduler.setup import AnySetup


class Launcher:
    """The base class fits a scheduler that has no launcher, because only a user's script builds it."""

    CONFIG = "Merge this into the config:"

    #: The releases, oldest first, that differ in what they do with a launch.
    releases: tuple[Release, ...] = ()
    #: True if every group is built with one learning rate, so that the embeddings cannot have their own.
    has_one_lr = False
    #: True if `--fresh` must give settings that the launcher's flags can express.
    starts_by_flags = False
    #: True if the first optimizer step after a load uses the saved learning rate, whatever the new curve is.
    first_lr_is_saved = False
    #: True if settings that the scheduler refuses are known to stop the launch.
    checks_at_start = False
    #: True if the launcher loads only its own checkpoint format. For any other format, a script builds the scheduler.
    needs_its_own_layout = False
    #: True if a launch has the run's length, so that the run stops where the schedule ends.
    ends_the_run = False
    #: A note for the user who writes the scheduler's state alone, with no checkpoint around it.
    state_file_note = ""
    #: What to do about a curve that the scheduler cannot follow, if the loop takes no scheduler that carries a curve.
    inexact_advice = ""

    # Launching an export

    def launch(self, setup: AnySetup) -> dict[str, Any] | None:
        """Return the launcher's settings for a setup: empty if it takes none, and None if it cannot express these."""
        return {}

    def optimizer(self, settings: Settings) -> dict[str, Any]:
        """Return the known values of beta1, beta2, eps and weight_decay under the launcher's own names."""
        betas = {"betas": [settings["beta1"], settings["beta2"]]} if "beta2" in settings else {}
        return {**betas, **{name: settings[name] for name in ("eps", "weight_decay") if name in settings}}

    def carrying(self, launch: dict[str, Any], setup: AnySetup) -> dict[str, Any] | None:
        """Return `launch` with the run's own length, for a carried curve. None if the launcher cannot set that."""
        return None

    def length(self, setup: AnySetup) -> float | None:
        """Return the value of the scheduler's counter at which the launcher would end the run."""
        return setup.last

    def iteration(self, setup: AnySetup) -> int:
        """Return the iteration at which the launcher's training loop resumes."""
        return int(setup.counter // setup.clock.size) + setup.skipped.steps

    def moves_the_data(self, setup: AnySetup) -> bool:
        """True if this setup makes the training loop resume at another position in the data than the source's."""
        return False

    def saved_arguments(self, launch: Mapping[str, Any], setup: AnySetup) -> dict[str, Any]:
        """Return what a checkpoint's `args` would hold after this launch."""
        return {}

    def advice(self, setup: AnySetup) -> Iterable[str]:
        return ()

    def to_paste(self, launch: Mapping[str, Any]) -> dict[str, list[str]]:
        """Return the launch as blocks of lines to paste, by their titles. Each block is whole; the usual is first."""
        from lrshim.formats import pasteable

        if all(key.startswith("--") for key in launch):
            return {"Launch with:": pasteable.shell(launch)}
        return {self.CONFIG: pasteable.config(launch)}

    # Reading a run that it launched

    def ramped(self, spelled: Any, steady: Clock) -> Clock:
        """Return the clock of a batch ramp, given as the framework's users spell it."""
        return steady

    def built_groups(self, saved: Sequence[Settings], decoupled: Settings | None) -> Sequence[Settings]:
        """Return the saved groups with what the launch adds. `decoupled` is the embeddings' learning-rate bounds."""
        return saved

    def releases_that_save(self, groups: Sequence[Settings], shown: Sequence[Release]) -> tuple[Release, ...]:
        """Return those of the releases in `shown` that save groups like these."""
        return tuple(shown)

    # Loading a checkpoint

    def faults(self, setup: AnySetup) -> Iterable[Problem]:
        """Return each problem in a saved scheduler that would affect any launch."""
        return ()
