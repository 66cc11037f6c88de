"""What builds a scheduler from flags or a config, and what its load does to a checkpoint."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from lrshim.schedule.clock import Clock
    from lrshim.scheduler.formula import Settings
    from lrshim.scheduler.releases import Release
    from lrshim.scheduler.setup import AnySetup


class Finding(NamedTuple):
    """Something that would put a resumed run on the wrong rate."""

    code: str
    cause: str
    fix: str


class Relaunch(NamedTuple):
    """A launch that loads a checkpoint."""

    #: What it builds the scheduler with.
    settings: Settings
    #: Its facts, and the checkpoint's.
    facts: Settings
    saved_facts: Settings
    #: Whether the checkpoint has the optimizer's groups, and the samples that its loop has read.
    has_groups: bool
    consumed: int | None


class Loaded(NamedTuple):
    #: None if the load fails.
    setup: AnySetup | None
    findings: Sequence[Finding] = ()
    #: What the load changes unasked.
    notes: Sequence[str] = ()


class Launcher:
    """As it is, that of a scheduler which only a script builds."""

    CONFIG = "Merge this into the config:"

    #: The releases, oldest first, that differ in what they do with a launch.
    releases: tuple[Release, ...] = ()
    #: Whether it builds every group on one rate, so that the embeddings cannot have their own.
    has_one_rate = False
    #: Whether a fresh start is of no use on the command line unless there are flags for it.
    starts_by_flags = False
    #: Whether the first update after a load uses the optimizer's saved rate, whatever the new curve is.
    first_rate_is_saved = False
    #: Whether settings that the scheduler refuses are known to stop the launch.
    checks_at_start = False
    #: Whether it loads only checkpoints of its own, so that for any other a script builds the scheduler.
    needs_its_own_layout = False
    #: What to know of a scheduler's state that is written by itself.
    state_file_note = ""

    # Launching an export

    def launch(self, setup: AnySetup) -> dict[str, Any] | None:
        """Its settings: empty if it takes none, None if it cannot express these."""
        return {}

    def optimizer(self, settings: Settings) -> dict[str, Any]:
        """Its spelling of those that are known of beta1, beta2, eps and weight_decay."""
        betas = {"betas": [settings["beta1"], settings["beta2"]]} if "beta2" in settings else {}
        return {**betas, **{name: settings[name] for name in ("eps", "weight_decay") if name in settings}}

    def carrying(self, launch: dict[str, Any], setup: AnySetup) -> dict[str, Any] | None:
        """The launch for a carried curve, if that can have the run's own length where the nearest fit's has not."""
        return None

    def length(self, setup: AnySetup) -> float | None:
        """The counter at which it would end the run."""
        return setup.last

    def iteration(self, setup: AnySetup) -> int:
        """The iteration that its loop resumes at."""
        return int(setup.counter // setup.clock.size) + setup.lead.updates

    def moves_the_data(self, setup: AnySetup) -> bool:
        """Whether its loop would go on at another place in the data than it could."""
        return False

    def saved_arguments(self, launch: Mapping[str, Any], setup: AnySetup) -> dict[str, Any]:
        """What a checkpoint's `args` would hold after this launch."""
        return {}

    def advice(self, setup: AnySetup) -> Iterable[str]:
        return ()

    def to_paste(self, launch: Mapping[str, Any]) -> dict[str, list[str]]:
        """Blocks of lines, by their titles. Each is the whole launch, and the usual form is first."""
        from lrshim.formats import pasteable

        if all(key.startswith("--") for key in launch):
            return {"Launch with:": pasteable.shell(launch)}
        return {self.CONFIG: pasteable.config(launch)}

    # Reading a run that it launched

    def ramped(self, spelled: Any, steady: Clock) -> Clock:
        """The clock for a batch ramp as its users spell it."""
        return steady

    def built_groups(self, saved: Sequence[Settings], decoupled: Settings | None) -> Sequence[Settings]:
        """The optimizer's groups, with what the launch says of them."""
        return saved

    def releases_that_save(self, groups: Sequence[Settings], shown: Sequence[Release]) -> tuple[Release, ...]:
        """Of the releases that a run's arguments leave open, those that save such groups."""
        return tuple(shown)

    # Loading a checkpoint

    def faults(self, setup: AnySetup) -> Iterable[Finding]:
        """Each thing in a checkpoint that any launch would trip on."""
        return ()

    def loaded(self, setup: AnySetup, relaunch: Relaunch) -> Loaded:
        """What a load does besides choosing between saved and launched settings."""
        return Loaded(setup)
