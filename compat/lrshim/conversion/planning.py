"""Plans a whole converted checkpoint: the tensors, the schedule, and what the next launch must have."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from lrshim.checkpoint.reader import CheckpointReader
from lrshim.checkpoint.writer import CheckpointWriter, TargetRequirements
from lrshim.conversion import data_position, fitting
from lrshim.conversion import template as templates
from lrshim.conversion.optimizer_choice import LEAVE_IT, Choice, choose
from lrshim.conversion.request import TargetRequest
from lrshim.errors import ContradictionError, InexactError, LrshimError, MissingFactError, SettingsError, about
from lrshim.formats.plan import NOWHERE, Edit, Plan, WriteText
from lrshim.optimizer.names import parameter_key
from lrshim.optimizer.state import OptimizerState
from lrshim.questions import Questions
from lrshim.reading import sample_order
from lrshim.run import launch_record
from lrshim.run.config import NO_CONFIG
from lrshim.run.exported import Export
from lrshim.run.launch_record import KEPT, MOVED, NOT_RECORDED, RESTARTED, LaunchRecord, Requirements
from lrshim.run.overrides import Overrides
from lrshim.run.run import Run, RunSettings
from lrshim.run.sample_order import SampleOrder, UnknownOrder
from lrshim.schedule.state import State
from lrshim.schedule.values import Aside, FrozenMap, is_number

if TYPE_CHECKING:
    from lrshim.conversion.tensors import Arranged


class Target(NamedTuple):
    """All that can be decided about a conversion before the source's schedule is resolved."""

    request: TargetRequest
    template: CheckpointReader
    choice: Choice
    #: The source's optimizers, if their state moves.
    optimizers: tuple[OptimizerState, ...] = ()


class Converted(NamedTuple):
    exported: Export
    plan: Plan
    choice: Choice
    record: LaunchRecord
    #: A sentence on what becomes of the position in the data.
    data: str
    #: True if the target's script has to build the groups that the conversion chose.
    has_new_groups: bool
    #: What became of the weights, and how to go on from the output. Either may be empty.
    weights: str = ""
    next_step: str = ""
    #: The optimizer and its main settings, in words.
    optimizer: str = ""
    #: What the writer's `optimizer_calls` gives, if the script has to build the groups.
    optimizers: Mapping[str, str] = FrozenMap()


def prepare(
    source: CheckpointReader | None, template: CheckpointReader, request: TargetRequest, overrides: Overrides
) -> Target:
    """Choose what becomes of the optimizer, and ask for whatever that choice or the template leaves open."""
    request = templates.for_its_loop(request, template)
    target = Target(request, template, choose(source, template, request))
    questions = Questions()
    if source and target.choice.outcome == MOVED:
        from lrshim.conversion import tensors

        with questions.collect(), offering_to_leave_it():
            target = target._replace(optimizers=tensors.read_optimizers(source, request.is_decoupled))
    if templates.keeps_its_layout(request, template):
        with questions.collect(), about(template.root):
            fitting.target_processes(template, overrides)
    questions.ask()
    return target


def plan(schedule: State, source: CheckpointReader | None, target: Target, overrides: Overrides) -> Converted:
    request, template, choice = target.request, target.template, target.choice
    optimizers = tuple(optimizer.counting(schedule.step) for optimizer in target.optimizers)
    run = Run(
        schedule, _settings(schedule, source, target, overrides), optimizers=optimizers, accepted=overrides.ignore
    )
    if choice.is_the_same_run:
        order = _sample_order(source, schedule, overrides)
        size = order.micro_batch_size if isinstance(order, SampleOrder) and overrides.data_order else None
        settings = run.settings._replace(micro_batch_size=run.settings.micro_batch_size or size)
        run = replace(run, sample_order=order, settings=settings)
    has_only_weights = type(template) is CheckpointReader
    needs_a_new_optimizer = (
        choice.outcome == RESTARTED and choice.is_the_same_run and (request.layout or has_only_weights)
    )
    if not (run.optimizers or needs_a_new_optimizer):
        _require_one_set_of_weights(target)
        run = replace(run, optimizer_step=_own_optimizer_step(template))
        return _write(run, templates.schedule_writer(request, template), source, target, overrides)
    from lrshim.conversion import new_checkpoint, tensors

    is_new = template.root == NOWHERE
    with offering_to_leave_it() if run.optimizers and not is_new else nullcontext():
        with about(request.path):
            writer, stale = templates.optimizer_writer(request, template)
        if source and is_new:
            arranged = new_checkpoint.arrange(run, source, writer, request, overrides)
        elif source and run.optimizers:
            arranged = tensors.move_optimizer(run, source, writer, request, overrides)
        else:
            arranged = tensors.new_optimizer(run, writer, request)
        run = replace(arranged.run, schedule=fitting.follow_the_parameters(arranged.run, arranged.source_groups))
        converted = _write(run, writer, source, target, overrides, arranged.notes)
    if is_new:
        return converted
    left_out = (
        converted.plan.left_out
        | (stale - arranged.proved.files)
        | _stale_weights(arranged, writer, converted.plan.root)
    )
    return converted._replace(plan=replace(converted.plan, left_out=left_out))


def _sample_order(source: CheckpointReader | None, schedule: State, overrides: Overrides) -> SampleOrder | UnknownOrder:
    """A missing fact is asked for only if the user has begun to state the order."""
    try:
        return sample_order.resolve(source, schedule, overrides)
    except (MissingFactError, ContradictionError) as error:
        if overrides.data_order or overrides.dataset_length:
            raise
        return UnknownOrder(error.cause)


def _write(
    run: Run,
    writer: CheckpointWriter,
    source: CheckpointReader | None,
    target: Target,
    overrides: Overrides,
    notes: Sequence[str] = (),
) -> Converted:
    """Export the schedule for the writer, and let the writer plan its files."""
    request, choice = target.request, target.choice
    exported, fitted = fitting.export_to_target(run, writer, request, overrides)
    run = replace(run, settings=_for_the_targets_loop(run.settings, writer, request))
    with about(request.path):
        needed = writer.requirements(run, exported)
        exported = _with_launch(exported, needed, is_moved=choice.outcome == MOVED)
        # A converted checkpoint that keeps its optimizer's files still needs what its own conversion recorded.
        earlier = None if run.optimizers else writer.template.record
        if earlier and earlier.loading:
            launch = _merge(earlier.loading, exported.conversion.launch) if exported.conversion.launch else {}
            exported = exported.with_launch(launch)._replace(
                loading={key: launch.get(key, own) for key, own in {**earlier.loading, **needed.loading}.items()}
            )
        planned = writer.plan(run, exported)
    is_counted_anew = fitted.by_one or fitted.steps_done is not None
    counted = run.schedule if run.schedule.batch_size or is_counted_anew else exported.source
    data = _data_note(counted, planned, run, source, writer, choice, needed.keeps_the_samples)
    record = _record(run, exported, earlier.requires if earlier else needed.recorded, planned, choice)
    record = _with_earlier_groups(record, earlier, exported) if earlier else record
    planned = replace(planned, notes=(*_batch_notes(run, writer), *notes, *planned.notes, *_asides(choice, data)))
    if planned.writes_a_folder:  # a converted file has no folder to hold the record
        planned = _with_files_for_the_launch(planned, record, writer.launch_file(run, exported))
        planned = replace(planned, edits=(*writer.model_file_edits(run), *planned.edits))
    keeps_its_groups = writer.replaced or writer.template.loop.has_launcher
    has_new_groups = bool(run.optimizers) and not keeps_its_groups and planned.writes_a_folder
    next_step = (
        writer.next_step(request.output, run)
        if request.output and (run.optimizers or writer.template.loop.has_launcher)
        else ""
    )
    return Converted(
        exported,
        planned,
        choice,
        record,
        data,
        has_new_groups,
        _weights_note(run, writer),
        next_step,
        run.optimizer.in_words() if run.optimizers else "",
        writer.optimizer_calls(run) if has_new_groups else {},
    )


def _with_files_for_the_launch(planned: Plan, record: LaunchRecord, launch: tuple[str, str] | None) -> Plan:
    root = planned.root
    edits: list[Edit] = [WriteText(root / launch_record.NAME, record.to_json(), ("what the next launch must have",))]
    if launch:
        edits.append(WriteText(root / launch[0], launch[1], ("the next launch",)))
    earlier = {path for pattern in launch_record.LAUNCH_FILES for path in root.glob(pattern)}
    return replace(planned, edits=(*planned.edits, *edits), left_out=planned.left_out | earlier)


def _weights_note(run: Run, writer: CheckpointWriter) -> str:
    if not writer.is_new:
        return ""
    count = sum(tensor.size for tensor in set(run.weights.tensors.values()))
    return f"moved: {count:,} values" + (f", as {run.model.name}" if run.model else "")


@contextmanager
def offering_to_leave_it(kind: type[LrshimError] = LrshimError) -> Iterator[None]:
    """Add to each refusal of a move that the user can leave the optimizer's state behind."""
    try:
        yield
    except kind as error:
        if not isinstance(error, InexactError):
            error.add_fix(LEAVE_IT)
        raise


def _settings(schedule: State, source: CheckpointReader | None, target: Target, overrides: Overrides) -> RunSettings:
    """Return the source's settings or, if the target stays another run, the target's."""
    is_the_source = target.choice.is_the_same_run
    own = source if is_the_source else target.template
    settings = RunSettings.from_config(own.config if own else NO_CONFIG)
    return settings._replace(
        batch_size=schedule.batch_size or (None if is_the_source else settings.batch_size),
        loop=own.loop.name if own else "",
        loop_state=own.loop_state if own else {},
        averages_over_tokens=bool(own and own.loop.averages_over_tokens),
        is_the_source_run=is_the_source,
        processes=overrides.to_processes,
        expert_parallel=target.request.expert_parallel,
        attribute=target.request.attribute,
    )


def _for_the_targets_loop(settings: RunSettings, writer: CheckpointWriter, request: TargetRequest) -> RunSettings:
    if request.intervals and not writer.keeps_intervals:
        cause = "This target takes its intervals from its launch."
        raise SettingsError(cause, "Leave out --interval, and set them there.")
    settings = settings._replace(intervals={**settings.intervals, **request.intervals})
    # One loader's seed means nothing to another loader.
    return settings if settings.loop == writer.template.loop.name else settings._replace(data_order={}, loop_state={})


def _own_optimizer_step(template: CheckpointReader) -> int | None:
    has_moments = template.optimizer_files and template.optimizer_files.has_moments
    return template.saved.progress.optimizer_steps if has_moments else 0


def _require_one_set_of_weights(target: Target) -> None:
    """With no optimizer state to prove which weights are the run's, a folder's sets must all be the same."""
    if target.choice.outcome == KEPT:
        return
    from lrshim.checkpoint import weight_files
    from lrshim.conversion import weights_match

    with about(target.request.path):
        if len(weight_files.entries_in(target.template.root)) > 1:
            weights_match.require_one_set(weight_files.find(target.template.root))


def _stale_weights(arranged: Arranged, writer: CheckpointWriter, root: Path) -> frozenset[Path]:
    """Return the files of every other set of weights, since the output must hold exactly one set."""
    from lrshim.checkpoint import weight_files

    weights = arranged.run.weights
    stale = arranged.proved.files - weights.files
    if weights.entry or weights.home:
        stale |= weight_files.files_of_other_sets(root, weights)
    return stale - {path for form in writer.other_weight_forms(weights) for path in form.files}


def _with_launch(exported: Export, needed: TargetRequirements, is_moved: bool) -> Export:
    launch = _merge(exported.conversion.launch, needed.launch)
    if is_moved and launch:
        launch |= {name: value for name, value in exported.conversion.optimizer.items() if name not in launch}
    return exported.with_launch(_merge(launch, needed.loading))._replace(loading=needed.loading)


def _merge(base: Mapping[str, Any], added: Mapping[str, Any]) -> dict[str, Any]:
    both = {key: _merge(base[key], added[key]) for key in base.keys() & added.keys() if isinstance(base[key], dict)}
    return {**base, **added, **both}


def _data_note(
    schedule: State,
    planned: Plan,
    run: Run,
    source: CheckpointReader | None,
    writer: CheckpointWriter,
    choice: Choice,
    keeps_the_samples: bool,
) -> str:
    loop = writer.template.loop
    if keeps_the_samples:
        return data_position.SAME_SAMPLES
    if isinstance(run.sample_order, SampleOrder) and loop.samples_call:
        return data_position.with_a_call(loop.samples_call)
    has_one_loader = bool(source and source.loop.name and source.loop.name == loop.name)
    has_one_order = choice.is_the_same_run and (choice.outcome == KEPT or has_one_loader)
    saved = source.config if source else NO_CONFIG
    note = data_position.note(schedule, planned.data_position, has_one_order)
    if saved.may_have_short_batches.value and not (has_one_order and saved.batch_size.value == run.settings.batch_size):
        note = f"{data_position.note(schedule, planned.data_position)} {data_position.BY_WHOLE_BATCHES}"
    can_be_stated = isinstance(run.sample_order, UnknownOrder) and run.sample_order.cause and loop.samples_call
    return f"{note} {data_position.STATE_IT}" if can_be_stated and not has_one_order else note


def _batch_notes(run: Run, writer: CheckpointWriter) -> Iterator[str]:
    own, wanted = writer.template.saved.config.batch_size.value, run.settings.batch_size
    if is_number(own) and wanted not in (None, own):
        yield (
            f"Launch with a global batch of {wanted}, which the schedule is for. To go on with the {own} "
            f"that {writer.root} was saved with, give --to-batch-size {own}."
        )


def _asides(choice: Choice, data: str) -> Iterator[Aside]:
    if choice.outcome != MOVED:
        yield Aside(f"The optimizer's state is {choice.words}.")
    yield Aside(data)


def _record(run: Run, exported: Export, needed: Requirements, planned: Plan, choice: Choice) -> LaunchRecord:
    conversion, setup, settings, schedule = exported.conversion, exported.setup, run.settings, exported.source
    requires = needed._replace(
        batch_size=None if schedule.clock.ramps_after(schedule.position) else settings.batch_size,
        clipping=NOT_RECORDED if settings.clipping is None and choice.outcome == MOVED else settings.clipping,
        precision=needed.precision or settings.precision,
        data_order=settings.data_order,
    )
    groups, frozen = [], []
    if run.optimizers:
        from lrshim.optimizer.naming import Model

        for group, base, update in zip(
            run.optimizer.groups, conversion.base_lrs, conversion.param_groups, strict=False
        ):
            names = [parameter.name for parameter in group.parameters]
            own = {"optimizer": group.kind.name, **group.hyperparameters._asdict()}
            groups.append({"initial_lr": base, "lr": update["lr"], **own, "parameters": names})
        trained = {parameter.key for parameter in run.optimizer.parameters}
        frozen = [name for name in Model.of(run.weights).shapes if parameter_key(name) not in trained]
    iteration = planned.data_position.updates if planned.data_position else setup.scheduler.launcher.iteration(setup)
    return LaunchRecord(
        conversion.launch,
        conversion.scheduler,
        conversion.settings,
        choice.outcome,
        iteration,
        run.optimizer_step,
        requires,
        groups,
        frozen,
        _from_step(run.sample_order, iteration),
        exported.loading,
    )


def _with_earlier_groups(record: LaunchRecord, earlier: LaunchRecord, exported: Export) -> LaunchRecord:
    lrs = list(zip(exported.conversion.base_lrs, exported.conversion.param_groups, strict=True))
    if len(lrs) != len(earlier.groups):
        return record
    pairs = zip(earlier.groups, lrs, strict=True)
    groups = [{**group, "initial_lr": base, "lr": update["lr"]} for group, (base, update) in pairs]
    return record._replace(groups=groups, frozen=earlier.frozen)


def _from_step(order: SampleOrder | UnknownOrder, iteration: int) -> SampleOrder | None:
    """Return the order with its steps numbered as the target's loop counts them."""
    if isinstance(order, UnknownOrder):
        return None
    return order._replace(first_step=iteration, until=order.until and order.until + iteration - order.first_step)
