"""The settings of a run, as its checkpoint or its launch has them. Every launch reader fills in these same fields."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

from lrshim.errors import Problem
from lrshim.run.facts import ABSENT, Fact, Facts, only_set

if TYPE_CHECKING:
    from lrshim.run.sample_order import SampleOrder
    from lrshim.schedule.clock import Clock
    from lrshim.scheduler.releases import Release

Own = TypeVar("Own", bound=Facts)
#: Whose scheduler settings count on a load: the launch's, the checkpoint's, or both, which then must be equal.
LoadPolicy = Literal["launch", "checkpoint", "equal"]
#: What a loop does every so many optimizer steps.
INTERVALS = ("save", "log", "eval")


class Load(NamedTuple):
    """The setting by which a launch names its checkpoint."""

    setting: str
    is_set: bool
    #: None if the launch does not spell the path out.
    path: str | None
    #: True if the path may be a run's folder, from which the loop takes the latest checkpoint.
    takes_the_latest: bool = True


class SchedulerSkip(NamedTuple):
    """The setting with which a launch does not load the saved scheduler."""

    setting: str
    #: True if the loop also starts again at step 0 and at the beginning of its data.
    restarts_the_run: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class ResumeFacts(Facts):
    """What a launch does when it is given a checkpoint."""

    load: Fact[Load] = ABSENT
    policy: Fact[LoadPolicy] = ABSENT
    skips_scheduler: Fact[SchedulerSkip] = ABSENT
    #: Why the launch stops with an error.
    refusal: Fact[str] = ABSENT
    #: Settings that contradict each other, so that nothing else about the launch can be judged.
    conflict: Fact[Problem] = ABSENT
    #: A setting that is harmless by itself, and that is reported only beside another finding which it may explain.
    likely_cause: Fact[Problem] = ABSENT
    #: Why a setting of the launch has no effect.
    unused_setting: Fact[str] = ABSENT
    #: The parts of the checkpoint, other than the scheduler, that the launch leaves unloaded.
    skipped_state: Fact[Sequence[Problem]] = ABSENT
    #: The launch's values of "lr", "weight_decay", "beta1", "beta2" and "eps", where the saved groups replace them.
    overwritten: Mapping[str, Fact[float]] = field(default_factory=dict)
    #: The checkpoint's number of processes, if the launch gives none and its global batch size depends on that.
    assumed_ranks: Fact[int] = ABSENT
    #: Each way in which the launch changes the run outside its schedule. The keys only tell the entries apart.
    changes: Mapping[str, Fact[Problem]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        vars(self).update(overwritten=only_set(self.overwritten), changes=only_set(self.changes))


@dataclass(frozen=True, eq=False, repr=False)
class TrainingConfig(Facts):
    # The scheduler
    #: A name that --scheduler would take.
    scheduler: Fact[str] = ABSENT
    #: A scheduler that the arguments only suggest, and why they may be wrong about it.
    likely_scheduler: Fact[str] = ABSENT
    scheduler_doubt: Fact[str] = ABSENT
    #: True if the config's spelling is old enough for an earlier generation of the likely scheduler.
    may_be_an_old_scheduler: Fact[bool] = ABSENT
    #: The arguments of the scheduler's constructor, by their names.
    scheduler_args: Mapping[str, Fact[Any]] = field(default_factory=dict)
    #: The names in a section that the launcher hands to that constructor unchecked.
    forwarded_args: Fact[Sequence[str]] = ABSENT
    #: The launch's keys that look like learning-rate settings, and those of them that lrshim does not know.
    schedule_keys: Fact[Mapping[str, Any]] = ABSENT
    unknown_keys: Fact[Mapping[str, Any]] = ABSENT
    #: The optimizer step at which lrshim last put another schedule into the run.
    replanned_at: Fact[int] = ABSENT

    # The optimizer
    optimizer: Fact[str] = ABSENT
    #: The base learning rate, or one for each group.
    lr: Fact[Any] = ABSENT
    #: The learning rate that the optimizer is built with, which some schedulers read from `optimizer.defaults`.
    default_lr: Fact[float] = ABSENT
    #: `max_lr` and `min_lr` of the embeddings, if they have a learning rate of their own.
    embedding_lr: Fact[Mapping[str, float]] = ABSENT
    weight_decay: Fact[float] = ABSENT

    # The length and the batch
    #: The optimizer steps of the whole run.
    until: Fact[int] = ABSENT
    batch_size: Fact[int] = ABSENT
    batch_ramp: Fact[Clock] = ABSENT
    micro_batch_size: Fact[int] = ABSENT
    steps_per_epoch: Fact[int] = ABSENT
    #: The values that steps_per_epoch can have, where the checkpoint's counters only bound it.
    possible_steps_per_epoch: Fact[Sequence[int]] = ABSENT
    #: True if the loop saves its epoch in place of a scheduler state.
    counts_epochs: Fact[bool] = ABSENT

    # The processes
    #: The scheduler steps in one optimizer step: because each process takes one, or because each micro-batch does.
    processes: Fact[int] = ABSENT
    accumulated_steps: Fact[int] = ABSENT
    #: The processes that the launch starts, on all nodes.
    ranks: Fact[int] = ABSENT
    #: The only number of processes on which the checkpoint's shards load, and on which its curve keeps its speed.
    ranks_for_the_shards: Fact[int] = ABSENT
    ranks_for_the_curve: Fact[int] = ABSENT

    # The framework's release
    #: The releases that can have saved these arguments, and those that can run them.
    releases: Fact[Sequence[Release]] = ABSENT
    possible_releases: Fact[Sequence[Release]] = ABSENT

    # The rest of a saved run
    #: The norm that gradients are clipped to, which is 0 for none.
    clipping: Fact[float] = ABSENT
    #: "fp32", "bf16" or "fp16".
    precision: Fact[str] = ABSENT
    #: The optimizer steps between two saves, log lines or evaluations, by the names in INTERVALS.
    intervals: Mapping[str, Fact[int]] = field(default_factory=dict)
    checkpoints_kept: Fact[int] = ABSENT
    #: The settings that decide the order of the samples, by the loop's own names.
    data_order: Mapping[str, Fact[Any]] = field(default_factory=dict)
    #: The order in which a launch's own loader would go on from the checkpoint.
    sample_order: Fact[SampleOrder] = ABSENT
    #: True if the run has finished an epoch whose last batch may have been short.
    may_have_short_batches: Fact[bool] = ABSENT

    resume: ResumeFacts = field(default_factory=ResumeFacts)
    #: The facts that only one framework's rules read, by the class in which that framework declares them.
    framework_facts: Mapping[type[Facts], Facts] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("scheduler_args", "intervals", "data_order"):
            vars(self)[name] = only_set(vars(self)[name])

    def own(self, kind: type[Own]) -> Own:
        """Return one framework's own facts, which are all absent if that framework has not read the launch."""
        found = self.framework_facts.get(kind)
        return found if isinstance(found, kind) else kind()

    def with_own(self, facts: Facts) -> TrainingConfig:
        return replace(self, framework_facts={**self.framework_facts, type(facts): facts})

    @property
    def is_empty(self) -> bool:
        found: list[Fact[Any]] = []
        self.map(lambda fact: found.append(fact) or fact)  # type: ignore[func-returns-value]
        return not found


NO_CONFIG = TrainingConfig()
