"""Converts a run, or gives it a new plan in its own framework, and writes the result."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lrshim import registry
from lrshim.commands.new_plan import NewPlan
from lrshim.conversion import data_position
from lrshim.conversion.request import TargetRequest
from lrshim.errors import InexactError, SettingsError, UnusableValueError, about, require
from lrshim.export.stock import carrying, export, fitted_note, targets
from lrshim.export.target_counter import counter_for
from lrshim.formats import files
from lrshim.formats.plan import NOWHERE, Plan
from lrshim.questions import Questions
from lrshim.reading import sources
from lrshim.reading.needs import Needs
from lrshim.reading.sources import Source
from lrshim.run import metadata
from lrshim.run.config import INTERVALS
from lrshim.run.exported import Conversion, Export
from lrshim.run.overrides import Overrides
from lrshim.run.saved_run import SavedRun
from lrshim.schedule.state import State
from lrshim.scheduler import lookup
from lrshim.writing.ranks import ALONE, Ranks

if TYPE_CHECKING:
    from lrshim.conversion.planning import Converted
    from lrshim.writing.output import AnyDestination, Written

_NO_NEW_PLAN = NewPlan()
#: An output with one of these suffixes gets the scheduler's state alone.
_STATE_SUFFIXES = (".pt", ".pth", ".bin", ".json")


@dataclass(frozen=True)
class Request:
    """docs/reference.md explains each option."""

    source: Any
    to: str = ""
    output: Path | None = None
    into: Path | None = None
    optimizer: bool | None = None
    layout: str | None = None
    names: Path | None = None
    to_names: Path | None = None
    model_order: bool = False
    intervals: Mapping[str, int] = field(default_factory=dict)
    from_optimizer: str | None = None
    carry: bool = False
    fresh: bool = False
    tolerance: float | None = None
    force: bool = False
    link: bool = False
    new_plan: NewPlan = field(default_factory=NewPlan)
    model: Path | None = None
    attribute: str | None = None
    expert_parallel: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.source, (str, os.PathLike)):
            vars(self)["source"] = files.as_path(self.source)
        vars(self)["layout"] = registry.LAYOUT_ALIASES.get(str(self.layout), self.layout)
        is_a_count = type(self.expert_parallel) is int and self.expert_parallel > 0
        require(
            self.expert_parallel is None or is_a_count,
            f"expert_parallel is {self.expert_parallel!r:.40}. Give 1 or more",
        )
        layouts = ", ".join(registry.LAYOUTS)
        require(self.layout in (None, *registry.LAYOUTS), f"The layout is {self.layout!r:.40}. Give one of {layouts}")
        require(
            self.from_optimizer in (None, "adam", "adamw"),
            f"from_optimizer is {self.from_optimizer!r:.40}. Give adam or adamw",
        )
        for kind, steps in self.intervals.items():
            is_valid = kind in INTERVALS and type(steps) is int and steps > 0
            require(
                is_valid, f"The interval {kind}={steps} is not valid. Give save, log or eval, and a number of steps"
            )

    def target(self, into: Path, overrides: Overrides) -> TargetRequest:
        return TargetRequest(
            into,
            self.to,
            self.layout or "",
            self.output,
            self.carry,
            self.tolerance,
            self.optimizer,
            self.names,
            self.to_names,
            self.model_order,
            self.from_optimizer == "adamw" if self.from_optimizer else None,
            bool(self.new_plan or overrides.to_batch_size or self.carry),
            self.intervals,
            self.model,
            self.attribute,
            self.expert_parallel,
        )


@dataclass(frozen=True)
class Result:
    source: State
    exported: Export
    is_carried: bool
    output: Path | None = None
    #: For a whole checkpoint.
    whole: Converted | None = None
    written: Written | None = None
    #: The lines of Python or shell that go on from a whole run's output.
    next_step: str = ""
    #: True if `source` is a new plan, and not the schedule that was saved.
    is_replanned: bool = False

    @property
    def plan(self) -> Plan | None:
        return self.whole.plan if self.whole else None

    @property
    def conversion(self) -> Conversion:
        """The public result, with all of its notes and, for a whole checkpoint, with what became of the optimizer."""
        fitted = [fitted_note(self.source.step)] if self.is_replanned and not self.is_carried else []
        conversion = replace(self.exported.conversion, notes=tuple(dict.fromkeys([*fitted, *self._notes()])))
        if not self.whole:
            return conversion
        record = self.whole.record
        return replace(conversion, optimizer_state=record.optimizer_state, requires=record.requires.as_dict())

    def _notes(self) -> list[str]:
        conversion = self.exported.conversion
        if self.plan:
            return [*conversion.notes, *self.plan.notes, *(self.written.notes if self.written else ())]
        notes = [*conversion.notes, data_position.note(self.source, None)]
        if self.output and "base_lrs" in (conversion.state_dict or {}) and not self.is_carried:
            count = len(conversion.base_lrs)
            notes.append(f"The state's number of groups is {count}. If the optimizer has another, give --groups.")
            if conversion.launch and (note := self.exported.setup.scheduler.launcher.state_file_note):
                notes.insert(0, note)
        return notes


@files.watching()
def convert(request: Request, overrides: Overrides, ranks: Ranks = ALONE) -> Result:
    require(
        not (request.fresh and (request.carry or request.output or request.into)),
        "--fresh gives launch settings and no state. Leave out -o, --into and --carry",
    )
    require(request.output or not request.into, "--into never changes its checkpoint. Give -o for the converted copy")
    require(not (request.into and request.model), "--into has the model already. Leave out --model")
    destination = _claimed(request, overrides)
    source = sources.open_source(request.source, overrides)
    if request.into:
        require(request.to, "--into needs the framework that its checkpoint is for. Give --to")
        return _whole_checkpoint(request, source, None, overrides, destination, ranks)
    output, checkpoint = request.output, source.checkpoint
    if output and output.suffix.lower() not in _STATE_SUFFIXES and checkpoint:
        with about(source.label):
            has_weights = checkpoint.has_weights
        if has_weights:
            return _whole_run(request, source, overrides, destination, ranks)
    about_a_move = (request.optimizer, request.layout, request.names, request.to_names, request.from_optimizer)
    about_the_model = (request.model, request.attribute, request.expert_parallel)
    require(
        not any((*about_a_move, *about_the_model, request.model_order, request.intervals)),
        "--optimizer, --layout, --interval and the flags for the model and its optimizer are for a whole checkpoint. "
        "Give a source that has weights and a folder's name for -o. Or give --into",
    )
    require(request.to, "Nothing says what to convert to. Give --to, or give -o a folder's name for a whole checkpoint")
    return _scheduler_state(request, resolve_for(request.to, source, overrides, request.new_plan), destination)


def _whole_run(
    request: Request, source: Source, overrides: Overrides, destination: AnyDestination | None, ranks: Ranks
) -> Result:
    """Write the run's weights, optimizer state and schedule with no --into. Without --to, its framework stays."""
    from lrshim.conversion.template import is_its_own_template

    assert source.checkpoint
    schedule, keeps_the_framework = None, not (request.to or request.layout)
    request = replace(request, to=request.to or registry.FRAMEWORK_OF_LAYOUT.get(str(request.layout), ""))
    if not request.to:
        schedule = sources.resolve_schedule(source, overrides, request.new_plan.needs)
        request = _for_its_own_framework(request, source, schedule, "Give --to.")
    into = NOWHERE
    if is_its_own_template(source.checkpoint, request.target(into, overrides), keeps_the_framework):
        into, own = request.source, source.checkpoint.optimizer_files
        must_move = bool(own and own.is_tied_to_its_ranks) or request.expert_parallel is not None
        request = replace(request, optimizer=must_move or None)
    result = _whole_checkpoint(replace(request, into=into), source, schedule, overrides, destination, ranks)
    return replace(result, next_step=result.whole.next_step if result.whole else "")


def resolve_for(to: str, source: Source, overrides: Overrides, new_plan: NewPlan = _NO_NEW_PLAN) -> State:
    """Return a source's schedule, or ask at once for all that it, the new plan and the target's scheduler lack."""
    schedule = sources.resolve_schedule(source, overrides, _needs(to, new_plan))
    questions = Questions()
    with about(source.label):
        with questions.collect():
            schedule = new_plan.applied_to(schedule)
        with questions.collect():
            counter_for(schedule, targets(to)[0])
        questions.ask()
    return schedule


def _needs(to: str, new_plan: NewPlan, target_has_a_batch_size: bool = False) -> Needs:
    unit = targets(to)[0].formula.unit
    return new_plan.needs._replace(
        batch_size=unit == "sample" and not target_has_a_batch_size, steps_per_epoch=unit == "epoch"
    )


@files.watching()
def replan(request: Request, overrides: Overrides, ranks: Ranks = ALONE) -> Result:
    """Convert a checkpoint to its own framework, with itself as the template."""
    require(
        request.new_plan or overrides.to_batch_size or overrides.to_processes or request.intervals,
        "Nothing says what to change. Give --end, --decay, --floor, --rewarm or --to-batch-size",
    )
    destination = _claimed(request, overrides)
    source = sources.open_source(request.source, overrides)
    schedule = sources.resolve_schedule(source, overrides, request.new_plan.needs)
    fix = "Give the same flags to `lrshim convert`, with --to for a framework that it writes."
    request = replace(_for_its_own_framework(request, source, schedule, fix), into=request.source, optimizer=False)
    return _whole_checkpoint(request, source, schedule, overrides, destination, ranks)


def _for_its_own_framework(request: Request, source: Source, schedule: State, fix: str) -> Request:
    saved = source.content if isinstance(source.content, SavedRun) else None
    carried = metadata.carried_in(saved.scheduler.state if saved else None)
    own = carried.carrier.partition(".")[0] if carried else schedule.framework
    if not (own and saved and any(scheduler.target for scheduler in lookup.named(own))):
        raise SettingsError("lrshim writes no checkpoint of its kind.", fix, path=request.source)
    return replace(request, to=own, carry=request.carry or bool(carried))


def _claimed(request: Request, overrides: Overrides) -> AnyDestination | None:
    from lrshim.writing import output

    named = (request.source, request.into, overrides.config, request.names, request.to_names, request.model)
    inputs = [files.as_path(path) for path in named if isinstance(path, (str, os.PathLike))]
    # A "#place" at the end of a path picks a scheduler inside the file.
    inputs = [path if path.exists() else path.parent / (path.name.rpartition("#")[0] or path.name) for path in inputs]
    return output.claim(request.output, inputs, request.force) if request.output else None


def _whole_checkpoint(
    request: Request,
    source: Source,
    schedule: State | None,
    overrides: Overrides,
    destination: AnyDestination | None,
    ranks: Ranks,
) -> Result:
    """`schedule` is the source's, if the caller has resolved that already."""
    from lrshim.conversion import planning
    from lrshim.conversion.template import open_template
    from lrshim.writing import output

    assert request.into
    is_the_source = source.checkpoint and request.into == request.source and overrides.steps_per_epoch is None
    template = source.checkpoint if source.checkpoint and is_the_source else open_template(request.into)
    questions, target = Questions(), None
    with questions.collect():
        needs = _needs(request.to, request.new_plan, template.saved.config.batch_size.is_known)
        resolved = schedule or sources.resolve_schedule(source, overrides, needs)
        with about(source.label):
            schedule = request.new_plan.applied_to(resolved)
    with questions.collect():
        target = planning.prepare(source.checkpoint, template, request.target(request.into, overrides), overrides)
    questions.ask()
    assert schedule and target
    with _explaining_a_finished_run(schedule, source):
        converted = planning.plan(schedule, source.checkpoint, target, overrides)
    next_step = converted.next_step if converted.has_new_groups else ""
    result = Result(
        schedule,
        converted.exported,
        request.carry,
        request.output,
        converted,
        next_step=next_step,
        is_replanned=bool(request.new_plan),
    )
    if not destination:
        return result
    with planning.offering_to_leave_it(UnusableValueError):
        return replace(result, written=output.execute(converted.plan, destination, request.link, ranks))


@contextmanager
def _explaining_a_finished_run(schedule: State, source: Source) -> Iterator[None]:
    """No tolerance makes sense for a curve that the run never follows."""
    try:
        yield
    except InexactError:
        if schedule.until is None or schedule.step < schedule.until:
            raise
        raise SettingsError(
            f"The run has finished: it is at step {schedule.step} of {schedule.until}.",
            "Give an earlier checkpoint, or a new plan with --end and --rewarm.",
            path=source.label,
        ) from None


def _scheduler_state(request: Request, state: State, destination: AnyDestination | None) -> Result:
    from lrshim.formats.torchfile.file import new_content
    from lrshim.writing import output

    with about(sources.label_of(request.source)):
        to = targets(request.to)
        launchable = request.fresh and to[0].launcher.starts_by_flags
        exported = (
            carrying(state, to) if request.carry else export(state, to, request.tolerance, request.fresh, launchable)
        )
    if lookup.loop_named(request.to):
        exported = exported._replace(is_for_a_script=True)
    if destination:
        saved = exported.conversion.state_dict
        require(saved, f"Stock {exported.conversion.scheduler} has no state. Leave out -o, or give --carry")
        output.write_file(destination, new_content(saved))
    return Result(state, exported, request.carry, request.output, is_replanned=bool(request.new_plan))
