"""Converts a run, or gives it a new plan in its own framework, and writes the result."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lrshim.commands.replanning import Changes
from lrshim.errors import SettingsError, about, require
from lrshim.export import data_place, needs
from lrshim.export.conversion import carrying, export, targets
from lrshim.export.request import Target
from lrshim.formats.files import Advance
from lrshim.formats.plan import Plan
from lrshim.reading import questions, sources
from lrshim.run import registry
from lrshim.run.exported import Conversion, Export
from lrshim.run.given import Given
from lrshim.run.stamp import carried_in
from lrshim.run.training import INTERVALS
from lrshim.schedule.state import State

if TYPE_CHECKING:
    from lrshim.export.whole_checkpoint import Converted
    from lrshim.formats.destination import Destination
    from lrshim.formats.output import Written

#: Given a plan, gives what is told of the bytes as they are written.
Progress = Callable[[Plan], AbstractContextManager[Advance]]


def _silently(plan: Plan) -> AbstractContextManager[Advance]:
    return nullcontext(lambda size: None)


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
    changes: Changes = field(default_factory=Changes)

    def __post_init__(self) -> None:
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

    def target(self, into: Path, facts: Given) -> Target:
        return Target(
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
            bool(self.changes or facts.to_batch_size or self.carry),
            self.intervals,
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

    @property
    def plan(self) -> Plan | None:
        return self.whole.plan if self.whole else None

    @property
    def conversion(self) -> Conversion:
        """With all of its notes, and for a whole checkpoint with what became of the optimizer."""
        conversion = replace(self.exported.conversion, notes=tuple(self._notes()))
        if not self.whole:
            return conversion
        record = self.whole.record
        return replace(conversion, optimizer_state=record.optimizer_state, requires=dict(record.requires))

    def _notes(self) -> list[str]:
        conversion = self.exported.conversion
        if self.plan:
            return [*conversion.notes, *self.plan.notes, *(self.written.notes if self.written else ())]
        notes = [*conversion.notes, data_place.note(self.source, None)]
        if self.output and "base_lrs" in (conversion.state_dict or {}) and not self.is_carried:
            count = len(conversion.base_lrs)
            notes.append(f"The state's number of groups is {count}. If the optimizer has another, give --groups.")
            if conversion.launch and (note := self.exported.setup.scheduler.launcher.state_file_note):
                notes.insert(0, note)
        return notes


def convert(request: Request, facts: Given, progress: Progress = _silently) -> Result:
    require(
        not (request.fresh and (request.carry or request.output or request.into)),
        "--fresh gives launch settings and no state. Leave out -o, --into and --carry",
    )
    require(request.output or not request.into, "--into never changes its checkpoint. Give -o for the converted copy")
    about_a_move = (request.optimizer, request.layout, request.names, request.to_names, request.from_optimizer)
    require(
        request.into or not any((*about_a_move, request.model_order, request.intervals)),
        "--optimizer, --layout, --interval and the optimizer's other flags are for a whole checkpoint. Give --into",
    )
    destination = _claimed(request, facts)
    of_the_target = (
        needs.of_checkpoint(request.target(request.into, facts)) if request.into else needs.of_target(request.to)
    )
    with questions.all_at_once(request.source, facts, [request.changes.applied, of_the_target]):
        return _converted(request, sources.in_updates(request.source, facts), facts, destination, progress)


def replan(request: Request, facts: Given, progress: Progress = _silently) -> Result:
    """A conversion to the source's own framework, and into the source itself."""
    require(
        request.changes or facts.to_batch_size or facts.to_processes or request.intervals,
        "Nothing says what to change. Give --end, --decay, --floor, --rewarm or --to-batch-size",
    )
    destination = _claimed(request, facts)
    with questions.all_at_once(request.source, facts, [request.changes.applied]):
        read = sources.in_updates(request.source, facts)
        carried = carried_in(read.snapshot.slot.state if read.snapshot else None)
        own = carried.carrier.partition(".")[0] if carried else read.state.framework
        if not (own and read.snapshot and any(scheduler.target for scheduler in registry.named(own))):
            raise SettingsError(
                f"{request.source}: lrshim writes no checkpoint of its kind. Give the same flags to `lrshim convert`, "
                "with --to and --into for a framework that it writes."
            )
        carry = request.carry or bool(carried)
        request = replace(request, to=own, into=Path(request.source), optimizer=False, carry=carry)
        return _converted(request, read, facts, destination, progress)


def _claimed(request: Request, facts: Given) -> Destination | None:
    from lrshim.formats.destination import Destination

    named = (request.source, request.into, facts.config, request.names, request.to_names)
    inputs = [Path(path) for path in named if isinstance(path, (str, os.PathLike))]
    # A "#place" at the end of a path picks a scheduler inside the file.
    inputs = [path if os.path.exists(path) else Path(str(path).rpartition("#")[0] or path) for path in inputs]
    return Destination.claim(request.output, inputs, request.force) if request.output else None


def _converted(
    request: Request, read: sources.Read, facts: Given, destination: Destination | None, progress: Progress
) -> Result:
    from lrshim.formats import output

    with about(sources.label(request.source)):
        read = request.changes.applied(read, facts)
    if not request.into:
        return _as_a_state(request, read.state, destination)
    from lrshim.export import whole_checkpoint

    converted = whole_checkpoint.plan(read, request.target(request.into, facts), facts)
    result = Result(read.state, converted.exported, request.carry, request.output, converted)
    if not destination:
        return result
    with progress(converted.plan) as advance:
        return replace(result, written=output.execute(converted.plan, destination, request.link, advance))


def _as_a_state(request: Request, state: State, destination: Destination | None) -> Result:
    from lrshim.formats import output
    from lrshim.formats.torchfile.file import write_new

    with about(sources.label(request.source)):
        to = targets(request.to)
        launchable = request.fresh and to[0].launcher.starts_by_flags
        exported = (
            carrying(state, to) if request.carry else export(state, to, request.tolerance, request.fresh, launchable)
        )
    if registry.loop_named(request.to):
        exported = replace(exported, is_for_a_script=True)
    if destination:
        saved = exported.conversion.state_dict
        require(saved, f"Stock {exported.conversion.scheduler} has no state. Leave out -o, or give --carry")
        output.write_file(destination, lambda out, advance: write_new(out, saved))
    return Result(state, exported, request.carry, request.output)
