"""Plans a conversion that writes a whole checkpoint: what becomes of the optimizer, and what the launch must have."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from lrshim.errors import InexactError, LrshimError, about
from lrshim.export import data_place, into, receivers
from lrshim.export.into import Planned
from lrshim.export.optimizer_choice import LEAVE_IT, Choice, choose
from lrshim.export.request import Target
from lrshim.formats import weights
from lrshim.formats.plan import Plan, WriteText
from lrshim.reading.sources import Read
from lrshim.run import launch_record
from lrshim.run.checkpoint import Checkpoint
from lrshim.run.exported import Aside, Export
from lrshim.run.given import Given
from lrshim.run.launch_record import KEPT, MOVED, RESTARTED, LaunchRecord
from lrshim.run.store import Store, store_of
from lrshim.run.training import NOT_RECORDED, SHORT_BATCHES, Training
from lrshim.schedule.values import is_number


class Converted(NamedTuple):
    exported: Export
    plan: Plan
    choice: Choice
    record: LaunchRecord
    #: What becomes of the place in the data.
    data: str
    #: Whether the target's script has to build the groups that the conversion chose.
    has_new_groups: bool


def plan(read: Read, target: Target, given: Given) -> Converted:
    source = read.snapshot if isinstance(read.snapshot, Checkpoint) else None
    with about(target.path):
        checkpoint = receivers.opened(target.path)
        target = receivers.for_its_loop(target, checkpoint)
    choice = choose(source, checkpoint, target)
    is_in_place = choice.outcome == KEPT and choice.is_the_same_run
    training = _training(read, source, checkpoint, choice, given)
    has_only_weights = type(checkpoint) is Checkpoint
    is_new = choice.outcome == RESTARTED and choice.is_the_same_run and (target.layout or has_only_weights)
    if choice.outcome == MOVED or is_new:
        planned = _with_an_optimizer(read, store_of(source), checkpoint, target, given, training, choice)
    else:
        planned = _with_the_schedule(read, checkpoint, target, given, training, choice)
    has_one_loader = source and source.loader == planned.checkpoint.loader != "" and choice.is_the_same_run
    is_counted_anew = planned.exported.source.sources.keys() & {"target_ticks", "target_updates"}
    counted = planned.source if planned.source.batch_size or is_counted_anew else planned.exported.source
    has_one_order = bool(is_in_place or has_one_loader)
    data = data_place.note(counted, planned.plan.data_place, has_one_order)
    saved = source.settings if source else {}
    if saved.get(SHORT_BATCHES) and not (has_one_order and saved.get("batch_size") == training.batch_size):
        data = f"{data_place.note(counted, planned.plan.data_place)} {data_place.BY_WHOLE_BATCHES}"
    record = _record(planned, choice)
    return Converted(
        planned.exported, _with_record(planned, record, choice, data), choice, record, data, planned.has_new_groups
    )


def _training(read: Read, source: Checkpoint | None, checkpoint: Checkpoint, choice: Choice, given: Given) -> Training:
    """The source's settings; or the target's, where the target stays another run."""
    own = source if choice.is_the_same_run else checkpoint
    training = Training.among(own.settings) if own else Training()
    batch_size = read.state.batch_size or (None if choice.is_the_same_run else training.batch_size)
    training = replace(training, loader=own.loader if own else "", is_the_sources=choice.is_the_same_run)
    training = replace(training, loop_state=own.loop_state if own else {})
    return replace(training, batch_size=batch_size, processes=given.to_processes)


def _with_an_optimizer(
    read: Read,
    store: Store | None,
    checkpoint: Checkpoint,
    target: Target,
    given: Given,
    training: Training,
    choice: Choice,
) -> Planned:
    from lrshim.export import moving

    if choice.outcome != MOVED:
        return moving.plan_move(read.state, None, checkpoint, target, given, training)
    try:
        return moving.plan_move(read.state, store, checkpoint, target, given, training)
    except LrshimError as error:
        if not isinstance(error, InexactError):
            error.args = (f"{error} {LEAVE_IT}", *error.args[1:])
        raise


def _with_the_schedule(
    read: Read, checkpoint: Checkpoint, target: Target, given: Given, training: Training, choice: Choice
) -> Planned:
    if choice.outcome == KEPT:
        return into.plan_into(read.state, checkpoint, target, given, training)
    from lrshim.export import weights_match

    with about(target.path):
        if len(weights.entries_in(checkpoint.root)) > 1:
            weights_match.require_one_set(weights.at(checkpoint.root))
    return into.plan_into(read.state, checkpoint, target, given, training)


def _record(planned: Planned, choice: Choice) -> LaunchRecord:
    exported, adam, training = planned.exported, planned.adam, planned.exported.training
    conversion, setup, place = exported.conversion, exported.setup, planned.plan.data_place
    requires: dict[str, Any] = {
        "batch_size": None if exported.source.clock.ramps_after(exported.source.position) else training.batch_size,
        "clipping": NOT_RECORDED if training.clipping is None and choice.outcome == MOVED else training.clipping,
        "precision": training.precision,
        **{f"data.{name}": value for name, value in training.data_order.items()},
        **planned.requirements,
    }
    groups = [
        {
            "initial_lr": base,
            "lr": update["lr"],
            **group.hyperparameters._asdict(),
            "parameters": [p.name for p in group.parameters],
        }
        for group, base, update in zip(
            adam.groups if adam else (), conversion.base_lrs, conversion.param_groups, strict=False
        )
    ]
    return LaunchRecord(
        conversion.launch,
        conversion.scheduler,
        conversion.settings,
        choice.outcome,
        place.updates if place else setup.scheduler.launcher.iteration(setup),
        exported.optimizer_step,
        {name: value for name, value in requires.items() if value is not None},
        groups,
        list(planned.frozen),
    )


def _with_record(planned: Planned, record: LaunchRecord, choice: Choice, data: str) -> Plan:
    """A converted file has no folder to hold the record."""
    plan, batch_size = planned.plan, planned.exported.training.batch_size
    notes = [*plan.notes, Aside(data)]
    if choice.outcome != MOVED:
        notes.insert(-1, Aside(f"The optimizer's state is {choice.words}."))
    own = planned.checkpoint.launch.get("batch_size")
    if own and is_number(own.value) and batch_size not in (None, own.value):
        note = (
            f"Launch with a global batch of {batch_size}, which the schedule is for. To go on with the {own.value} "
            f"that {planned.checkpoint.root} was saved with, give --to-batch-size {own.value}."
        )
        notes.insert(0, note)
    if not plan.root.is_dir():
        return replace(plan, notes=tuple(notes))
    written = WriteText(plan.root / launch_record.NAME, record.to_json(), ("what the next launch must have",))
    return replace(plan, edits=(*plan.edits, written), notes=tuple(notes))
