"""Checks whether a launch goes on with the run's samples, and says how many it would repeat or skip."""

from __future__ import annotations

from lrshim.checking import loading
from lrshim.checking.report import Report
from lrshim.checkpoint.reader import CheckpointReader
from lrshim.errors import MissingFactError, Problem
from lrshim.launch.changes import DATA_CHANGED
from lrshim.launch.user_launch import UserLaunch
from lrshim.reading import sample_order
from lrshim.run.config import TrainingConfig
from lrshim.run.overrides import Overrides
from lrshim.run.sample_order import ONE_PASS, SampleOrder
from lrshim.schedule.state import State

_USES_THE_ORDER = r"\b(use_samples|remaining_samples)\("


def examine(
    checkpoint: CheckpointReader,
    state: State,
    launch: UserLaunch,
    config: TrainingConfig,
    overrides: Overrides,
    report: Report,
) -> None:
    try:
        order = sample_order.resolve(checkpoint, state, overrides)
    except MissingFactError:
        if overrides.data_order:
            raise
        return
    if not isinstance(order, SampleOrder) or DATA_CHANGED in overrides.ignore:
        return
    launched = config.sample_order.value
    if launched and launched.first_step and loading.script_has(launch, _USES_THE_ORDER):
        report.findings = [finding for finding in report.findings if finding.code != DATA_CHANGED]
        return
    found = [index for index, finding in enumerate(report.findings) if finding.code == DATA_CHANGED]
    if found:
        finding = report.findings[found[0]]
        report.findings[found[0]] = finding._replace(cause=f"{finding.cause} {_how_many(order, launched)}")
    elif launched and launched.batch_size == order.batch_size and not order.draws_like(launched):
        if order.draws_like(launched, for_lengths=any):
            report.notes.append(
                "Depending on the data's length, the launch ends each epoch with a few other samples than the run. "
                f"To know, give --dataset-length. {checkpoint.loop.samples_call} gives the same samples."
            )
            return
        cause = f"The launch's own data loader does not go on with the run's samples. {_how_many(order, launched)}"
        fix = (
            f"Call {checkpoint.loop.samples_call} in the script. If the script has that, or if another order is meant, "
            f"give --ignore {DATA_CHANGED}."
        )
        report.findings.append(Problem(DATA_CHANGED, cause, fix))


def _how_many(order: SampleOrder, launched: SampleOrder | None) -> str:
    """The counts are exact if the data's length is known and the shuffle is the same, and otherwise expected values."""
    used = sum(steps * size for steps, size in order.done)
    lengths = list(order.possible_lengths(1)) if order.dataset_length or order.steps_per_epoch else []
    if not lengths or (order.padding == ONE_PASS and used >= lengths[-1]):
        if launched and launched.first_step and _shuffles_alike(order, launched) and order.padding != ONE_PASS:
            most = max(order.samples_at_once, launched.samples_at_once) - 1
            return f"Each epoch can end with up to {most} other samples. For the count, give --dataset-length."
        return f"Up to {used:,} samples that the run has used can come again, and as many be skipped."
    if launched and _shuffles_alike(order, launched):
        length = next(
            (n for n in reversed(lengths) if order.epoch_samples(n) != launched.epoch_samples(n)), lengths[-1]
        )
        return _in_the_same_shuffle(order, launched, length)
    length = lengths[-1]
    used = order.position(length) % order.epoch_slots(length)
    expected = round(used * (length - used) / length)
    return f"In this epoch, about {expected:,} of its {length:,} samples would come twice, and as many not at all."


def _shuffles_alike(one: SampleOrder, other: SampleOrder) -> bool:
    return (one.shuffle, one.seed, one.reshuffles) == (other.shuffle, other.seed, other.reshuffles)


def _in_the_same_shuffle(order: SampleOrder, launched: SampleOrder, length: int) -> str:
    about = "" if order.dataset_length else f"If the dataset has {length:,} samples: "
    ours, theirs = (own.position(length) % own.epoch_slots(length) for own in (order, launched))
    if ours != theirs:
        return f"{about}It would {'repeat' if theirs < ours else 'skip'} {abs(ours - theirs):,} samples of this epoch."
    gap = launched.epoch_samples(length) - order.epoch_samples(length)
    if gap:
        return f"{about}It would {'repeat' if gap > 0 else 'skip'} {abs(gap):,} samples at the end of each epoch."
    return "It would draw the same samples, in other optimizer steps."
