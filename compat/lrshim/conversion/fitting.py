"""Fits a run's schedule to the target's groups and to the way in which its loop steps a scheduler, and exports it."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from lrshim.checkpoint import stepping
from lrshim.checkpoint.reader import CheckpointReader
from lrshim.checkpoint.writer import CheckpointWriter, Groups, SkipsSchedulerError
from lrshim.conversion.request import TargetRequest
from lrshim.conversion.template import scheduler_choices
from lrshim.errors import CheckpointError, InexactError, LrshimError, about, missing
from lrshim.export.stock import carrying, export, targets
from lrshim.optimizer import kinds
from lrshim.run.exported import Export
from lrshim.run.overrides import Overrides
from lrshim.run.run import Run
from lrshim.schedule.clock import Clock
from lrshim.schedule.regroup import fitted, regroup_schedule
from lrshim.schedule.state import State
from lrshim.schedule.values import FrozenMap
from lrshim.scheduler import Scheduler, lookup


class Fitted(NamedTuple):
    """A schedule in the target's groups and units."""

    schedule: State
    groups: Groups = ()
    #: True if the target's loop steps a scheduler that is made for samples by 1 for each optimizer step.
    by_one: bool = False
    #: For a target that steps its scheduler once an epoch, so that `schedule` counts epochs: the optimizer steps done.
    steps_done: int | None = None


def follow_the_parameters(run: Run, source_groups: int) -> State:
    """Return the schedule in which each of the target's groups follows the source group that had its parameters."""
    schedule, optimizer = run.schedule, run.optimizer
    origins = [group.origins for group in optimizer.groups]
    if len(schedule.groups) == source_groups and any(origins) and "groups" not in schedule.sources:
        for index, own in enumerate(origins):
            if len({schedule.groups[origin].rate for origin in own}) > 1:
                raise LrshimError(
                    f"The target's group {index} has parameters that the source trains at different learning rates.",
                    "Give a checkpoint of torch's or ZeRO's that has the source's groups.",
                )
        schedule = regroup_schedule(schedule, [own[0] if own else 0 for own in origins])
    schedule = regroup_schedule(schedule, len(optimizer.groups))
    groups = (
        replace(group, options=FrozenMap({**group.options, **kinds.numbers(own.hyperparameters)}))
        for group, own in zip(schedule.groups, optimizer.groups, strict=True)
    )
    return replace(schedule, groups=tuple(groups), sources=FrozenMap({**schedule.sources, "groups": "the parameters"}))


def export_to_target(
    run: Run, writer: CheckpointWriter, request: TargetRequest, overrides: Overrides
) -> tuple[Export, Fitted]:
    template = writer.template
    with about(template.root):
        choices = scheduler_choices(template, targets(request.to, superseded=True))
        found = _in_the_loops_units(run.schedule, writer, overrides)
        found = _in_the_targets_groups(found, run, writer, choices[0])

    def export_as(schedulers: Sequence[Scheduler]) -> Export:
        if request.carry:
            return carrying(found.schedule, schedulers, found.groups, found.by_one)
        launchable = template.loop.has_launcher
        return export(found.schedule, schedulers, request.tolerance, launchable=launchable, by_one=found.by_one)

    try:
        exported = export_as(choices[0])
    except InexactError:
        if len(choices) == 1:
            raise
        exported = export_as(choices[1])
    return exported._replace(is_for_a_script=not template.loop.has_launcher, steps_done=found.steps_done), found


def target_processes(template: CheckpointReader, overrides: Overrides) -> int | None:
    """Return how often the template's loop steps its scheduler in one optimizer step, unless the user has said."""
    saved, shown = template.saved, template.saved.config.processes
    if overrides.to_processes:
        return None
    if not shown.is_set and not saved.has_stock_loop:
        shown = stepping.scheduler_steps_per_step(saved)
    if shown.question:
        values = "the scheduler steps in one optimizer step, which is the number of processes or 1"
        raise missing("to_processes", shown.question.cause.removesuffix("."), values)
    return shown.value


def _in_the_loops_units(schedule: State, writer: CheckpointWriter, overrides: Overrides) -> Fitted:
    """The template's counters show how its loop steps a scheduler."""
    saved = writer.template.saved
    if processes := target_processes(writer.template, overrides):
        schedule = replace(schedule, processes=processes)
    state = saved.scheduler.state
    if not state or not (savers := lookup.matching(state)):
        return Fitted(schedule)
    counter, units = savers[0].saved.parse(state).counter, {saver.formula.unit for saver in savers}
    if units == {"sample"} and stepping.is_stepped_by_one(saved, counter, None):
        return Fitted(_in_optimizer_steps(schedule), by_one=True)
    if writer.counts_its_epochs and (length := saved.config.steps_per_epoch.value):
        from lrshim.export import by_epochs

        return Fitted(by_epochs.state_for(schedule, length), steps_done=schedule.step)
    count = counter / ((schedule.processes or 1) if savers[0].formula.stepped_per_process else 1)
    if units == {"step"} and stepping.by_epochs(saved, count, overrides.steps_per_epoch, None):
        raise CheckpointError(
            "The target's loop steps the scheduler once an epoch, which cannot follow a learning rate for each "
            "optimizer step.",
            "Make the script step it once per optimizer step, and then say so with --steps-per-epoch 1.",
        )
    return Fitted(schedule)


def _in_optimizer_steps(schedule: State) -> State:
    if schedule.clock.ramps_after(schedule.position):
        cause = "The target's loop steps the scheduler by 1, so it cannot follow a batch ramp."
        raise CheckpointError(cause, "Give --to-batch-size.")
    schedule = replace(schedule.on_clock(Clock()), batch_size=1, skipped=schedule.skipped._replace(samples=None))
    return schedule.with_notes(
        "The target's loop steps its scheduler by 1 per optimizer step, so the lengths are in optimizer steps."
    )


def _in_the_targets_groups(
    found: Fitted, run: Run, writer: CheckpointWriter, schedulers: Sequence[Scheduler]
) -> Fitted:
    try:
        schedule, groups = writer.fit_schedule(found.schedule, run.optimizer if run.optimizers else None)
    except SkipsSchedulerError as error:
        error.add_fix(f"{_fresh_advice(error.source, schedulers)} call {error.carry}.")
        raise
    if schedule.decouples and not writer.knows_its_embeddings and "groups" not in schedule.sources:
        cause = (
            "The source has its embeddings on a learning rate of their own, and nothing says which group has them here"
        )
        main = schedule.groups.index(schedule.main)
        raise missing("groups", cause, f"the source group that each of its groups follows; the main one is {main}")
    return found._replace(schedule=fitted(schedule, groups) if groups else schedule, groups=groups)


def _fresh_advice(state: State, schedulers: Sequence[Scheduler]) -> str:
    try:
        launch = export(state, schedulers, fresh=True, launchable=True).conversion.launch
    except InexactError:
        return "No flags give the rest of this curve from iteration 0, so"
    words = shlex.join(str(word) for flag, value in launch.items() for word in (flag, value) if word is not True)
    return f"Either launch it with these flags, which --fresh prints and with which the data starts over: {words}; or"
