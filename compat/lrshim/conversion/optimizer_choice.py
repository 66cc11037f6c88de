"""Chooses what becomes of the optimizer's state: it moves, the target keeps its own, or the moments restart."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from lrshim.checkpoint import weight_files
from lrshim.checkpoint.reader import CheckpointReader
from lrshim.conversion.request import TargetRequest
from lrshim.conversion.template import keeps_its_layout
from lrshim.errors import CheckpointError
from lrshim.formats.content import byte_range
from lrshim.formats.tensors import Tensor, are_equal
from lrshim.optimizer.recognition import ADAMS
from lrshim.run.launch_record import KEPT, MOVED, RESTARTED

LEAVE_IT = "To leave the optimizer's state behind and move only the schedule, give --no-optimizer."


class Choice(NamedTuple):
    outcome: str
    #: The outcome and its reason, as the summary prints them.
    words: str
    #: False if the output is another run, which takes only the source's schedule.
    is_the_same_run: bool = True


_MOVE = Choice(MOVED, "moved")


def choose(source: CheckpointReader | None, template: CheckpointReader, request: TargetRequest) -> Choice:
    if request.optimizer:
        if not (source and source.optimizer_files):
            fix = "Give the whole checkpoint's folder, or leave out --optimizer."
            raise CheckpointError(
                "There is no optimizer state here.", fix, path=source.root if source else "The source"
            )
        return _MOVE
    has_state = _has_moments(template) or template.saved.scheduler.state is not None
    if has_state and keeps_its_layout(request, template):
        return _into_a_checkpoint(source, template, request)
    if source and source.unread_optimizer_file and request.optimizer is None:
        raise CheckpointError("lrshim does not read this optimizer state.", LEAVE_IT, path=source.unread_optimizer_file)
    why = _why_not_moved(source, request)
    return Choice(RESTARTED, f"NOT moved, and the moments start at 0: {why}") if why else _MOVE


def _into_a_checkpoint(source: CheckpointReader | None, template: CheckpointReader, request: TargetRequest) -> Choice:
    """The template has training state of its own, in the layout that is asked for."""
    if source and _is_a_copy(source, template):
        # With nothing else to change, a conversion into the source itself is made to load it on other ranks.
        is_tied = template.optimizer_files and template.optimizer_files.is_tied_to_its_ranks
        return (
            _MOVE
            if is_tied and request.optimizer is None and not request.changes_the_run
            else Choice(KEPT, "kept as it is")
        )
    why = _why_not_moved(source, request)
    if source and not why:
        if not _is_another_run(source, template):
            return (
                Choice(KEPT, "kept: the target has the same as the source")
                if _has_its_state(source, template)
                else _MOVE
            )
        why = "the target is another run, so only the schedule moves"
    if _has_moments(template):
        return Choice(KEPT, f"NOT moved, and the target keeps its own state: {why}", is_the_same_run=False)
    return Choice(RESTARTED, f"NOT moved, and the moments start at 0: {why}", is_the_same_run=False)


def _has_moments(checkpoint: CheckpointReader | None) -> bool:
    return bool(checkpoint and checkpoint.optimizer_files and checkpoint.optimizer_files.has_moments)


def _why_not_moved(source: CheckpointReader | None, request: TargetRequest) -> str:
    if not _has_moments(source):
        return "the source has none"
    return "--no-optimizer leaves the source's behind" if request.optimizer is False else ""


def _is_a_copy(source: CheckpointReader, template: CheckpointReader) -> bool:
    """True if the template is the source, or has the same optimizer files."""
    is_same_path = source.root.resolve() == template.root.resolve()
    if is_same_path and source.saved.scheduler.origin == template.saved.scheduler.origin:
        return True
    ours, theirs = source.optimizer_files, template.optimizer_files
    # Some layouts keep the moments outside the files that have the groups, so those files prove nothing.
    if not (ours and theirs and ours.summary.state_keys and len(ours.places) == len(theirs.places)):
        return False
    return all(
        one.keys == other.keys
        and one.path.is_file()
        and other.path.is_file()
        and are_equal(_bytes_of(one.path), _bytes_of(other.path))
        for one, other in zip(ours.places, theirs.places, strict=True)
    )


def _bytes_of(path: Path) -> Tensor:
    return byte_range(path, 0, path.stat().st_size)


def _is_another_run(source: CheckpointReader, template: CheckpointReader) -> bool:
    """True if a whole checkpoint has other weights than the source.

    A checkpoint of the same model that has made at most one step was saved to receive the run, whatever its values are.
    """
    from lrshim.conversion import weights_match
    from lrshim.optimizer import matching

    own = template.optimizer_files
    is_a_stub = (own is None or own.kind in ADAMS) and (template.saved.progress.optimizer_steps or 0) <= 1
    try:
        theirs = weights_match.values_of(template) if own else matching.by_key(weight_files.find(template.root))
    except CheckpointError:
        return not (is_a_stub and _has_moments(template))
    if not theirs:
        return True
    try:
        ours = weights_match.values_of(source)
    except CheckpointError:
        ours = {}
    return not (weights_match.are_the_same(ours, theirs, is_a_stub) if ours else is_a_stub)


def _has_its_state(source: CheckpointReader, template: CheckpointReader) -> bool:
    """For a template with the source's weights: True if it is the same save of the run, in another format."""
    from lrshim.optimizer import accounting

    if not template.optimizer_files or source.saved.progress.optimizer_steps != template.saved.progress.optimizer_steps:
        return False
    try:
        return accounting.have_equal_totals(source.optimizer, template.optimizer)
    except CheckpointError:
        return False
