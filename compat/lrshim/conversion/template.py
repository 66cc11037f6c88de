"""Opens what --into names, which is the template of the output, and chooses its writer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from lrshim.checkpoint import formats, weight_files
from lrshim.checkpoint.finding import NoCheckpointError, open_checkpoint
from lrshim.checkpoint.reader import CheckpointReader
from lrshim.checkpoint.writer import CheckpointWriter
from lrshim.conversion.request import TargetRequest
from lrshim.errors import CheckpointError, about
from lrshim.export.stock import targets
from lrshim.formats.plan import NOWHERE
from lrshim.optimizer.recognition import is_of_bitsandbytes
from lrshim.run.overrides import NO_OVERRIDES
from lrshim.run.saved_run import SavedRun
from lrshim.scheduler import Scheduler, lookup


def open_template(path: Path) -> CheckpointReader:
    """A folder that has nothing but weights counts as an empty checkpoint."""
    if path == NOWHERE:
        return CheckpointReader(path, SavedRun("The new checkpoint"))
    with about(path):
        try:
            return open_checkpoint(path, NO_OVERRIDES)
        except NoCheckpointError:
            return CheckpointReader(path, SavedRun(str(path)))


def for_its_loop(request: TargetRequest, template: CheckpointReader) -> TargetRequest:
    """`--to` may name a loop that has no schedulers of its own. The output must then be that loop's checkpoint."""
    loop = lookup.loop_named(request.to)
    if loop is None or request.layout or template.layout == loop:
        return request
    return request._replace(layout=loop)


def keeps_its_layout(request: TargetRequest, template: CheckpointReader) -> bool:
    """True if the output is a checkpoint of the template's own kind, with a scheduler that can stand in its place."""
    if request.layout not in ("", template.layout):
        return False
    wanted = targets(request.to, superseded=True)
    try:
        return bool(scheduler_choices(template, wanted))
    except CheckpointError:
        return False


def is_its_own_template(source: CheckpointReader, request: TargetRequest, keeps_the_framework: bool) -> bool:
    """Without --into: True if the output is a changed copy of the source, and False if it is a new checkpoint."""
    request, own = for_its_loop(request, source), source.optimizer_files
    if (
        (request.model and not source.has_own_models)
        or (own and own.needs_a_new_checkpoint)
        or (own and is_of_bitsandbytes(own.summary) and not (keeps_the_framework or request.changes_the_run))
        or not keeps_its_layout(request, source)
    ):
        return False
    if request.optimizer is False or not (own and own.has_moments):
        return False
    framework = targets(request.to, superseded=True)[0].framework
    return keeps_the_framework or formats.writer_of(source) is formats.writer_of_a_new_checkpoint(
        framework, request.layout
    )


def scheduler_choices(template: CheckpointReader, wanted: list[Scheduler]) -> list[list[Scheduler]]:
    """Return the wanted schedulers that save what the template holds, and then those its script could switch to."""
    state = template.saved.scheduler.state
    if state is None:
        return [[scheduler for scheduler in wanted if not scheduler.require_target().superseded] or wanted]
    savers = lookup.matching(state)
    same = [scheduler for scheduler in wanted if scheduler in savers]
    holds_a_lambda = any(saver.formula.stepped_per_process for saver in savers)
    alike = [s for s in wanted if s in same or (holds_a_lambda and s.formula.stepped_per_process)]
    if not alike:
        raise _holds_another_scheduler(savers, wanted[0])
    return [same, alike] if same and same != alike else [alike]


def _holds_another_scheduler(savers: Sequence[Scheduler], wanted: Scheduler) -> CheckpointError:
    if relatives := [saver for saver in savers if saver.framework == wanted.framework]:
        able = [saver.name for saver in relatives if saver.target]
        fix = f"Give --to {able[0]}." if able else "lrshim only reads that one: convert with --fresh instead of --into."
        return CheckpointError(f"The target holds the state of {relatives[0].name}, not of {wanted.name}.", fix)
    held = max(savers, key=lambda saver: len(lookup.of_framework(saver.framework)), default=None)
    whose = f"the format of {held.framework}" if held else "a format that lrshim does not know"
    cause = f"The target holds a scheduler's state in {whose}, which {wanted.framework} does not write."
    return CheckpointError(cause, "Change --to or --into.")


def schedule_writer(request: TargetRequest, template: CheckpointReader) -> CheckpointWriter:
    """Return the writer that changes only the template's schedule."""
    return formats.writer_of(template)(template, output=request.output)


def optimizer_writer(request: TargetRequest, template: CheckpointReader) -> tuple[CheckpointWriter, frozenset[Path]]:
    """Return the writer that puts an optimizer into the output, and the files of another layout that must go."""
    framework = targets(request.to, superseded=True)[0].framework
    if template.root == NOWHERE:
        writer = formats.writer_of_a_new_checkpoint(framework, request.layout).new(request.layout)
        return replace(writer, output=request.output), frozenset()
    if keeps_its_layout(request, template):
        own = formats.writer_of(template, replaces_the_optimizer=True).in_place(template, framework)
        if own:
            return replace(own, output=request.output), frozenset()
    # In a run's folder, the weights are those of its latest checkpoint.
    has_weights = weight_files.find(request.path).tensors or not template.root.is_dir()
    try:
        kind = formats.writer_of_a_new_checkpoint(framework, request.layout)
        writer = kind.beside_weights(request.path if has_weights else template.root, request.layout)
    except CheckpointError:
        if not (request.layout or request.optimizer):  # a checkpoint that --to does not fit has a better way forward
            scheduler_choices(template, targets(request.to, superseded=True))
        raise
    old_optimizer = template.optimizer_files.places if template.optimizer_files else ()
    stale = {place.path for place in (*template.saved.scheduler.state_at, *old_optimizer)}
    stale.update(template.training_files())
    if writer.template.loop.name != template.loop.name:
        stale.update(template.loop_files())
    return replace(writer, output=request.output), frozenset(stale)
