"""Chooses what becomes of the optimizer's state: it moves, the target keeps its own, or the moments restart."""

from __future__ import annotations

import filecmp
from typing import NamedTuple

from lrshim.errors import CheckpointError
from lrshim.export import receivers
from lrshim.export.request import Target
from lrshim.formats import weights
from lrshim.optimizer import matching
from lrshim.optimizer.kinds import ADAMS
from lrshim.run.checkpoint import Checkpoint
from lrshim.run.launch_record import KEPT, MOVED, RESTARTED
from lrshim.run.store import Store, store_of

LEAVE_IT = "To leave the optimizer's state behind and move only the schedule, give --no-optimizer."


class Choice(NamedTuple):
    outcome: str
    #: As the summary says it.
    words: str
    #: Whether the output is the source's run, and not another one that only takes its schedule.
    is_the_same_run: bool = True


_MOVE = Choice(MOVED, "moved")


def choose(source: Checkpoint | None, checkpoint: Checkpoint, target: Target) -> Choice:
    store, own = store_of(source), store_of(checkpoint)
    if target.optimizer:
        if store is None:
            raise CheckpointError(
                f"{source.root if source else 'The source'}: There is no optimizer state in it. Give the whole "
                "checkpoint's folder, or leave out --optimizer."
            )
        return _MOVE
    has_moments = bool(own and own.has_moments)
    is_whole = (has_moments or checkpoint.slot.state is not None) and receivers.keeps_its_layout(target, checkpoint)
    if source and is_whole and _is_a_copy(source, checkpoint):
        # With nothing else to change, a conversion into the source itself is made to load it on other ranks.
        is_to_reshard = own and own.is_tied_to_its_ranks and target.optimizer is None and not target.changes_the_run
        return _MOVE if is_to_reshard else Choice(KEPT, "kept as it is")
    if source and source.unread_optimizer and target.optimizer is None and not is_whole:
        raise CheckpointError(f"{source.unread_optimizer}: lrshim does not read this optimizer state. {LEAVE_IT}")
    if not (store and store.has_moments):
        why = "the source has none"
    elif target.optimizer is False:
        why = "--no-optimizer leaves the source's behind"
    elif is_whole and _is_another_run(store, checkpoint):
        why = "the target is another run, so only the schedule moves"
    elif is_whole and own and _has_its_state(store, own):
        return Choice(KEPT, "kept: the target has the same as the source")
    else:
        return _MOVE
    if is_whole and has_moments:
        return Choice(KEPT, f"NOT moved, and the target keeps its own state: {why}", is_the_same_run=False)
    return Choice(RESTARTED, f"NOT moved, and the moments start at 0: {why}", is_the_same_run=not is_whole)


def _is_a_copy(source: Checkpoint, target: Checkpoint) -> bool:
    """Whether the target is the source, or has the same optimizer files."""
    if source.root.resolve() == target.root.resolve() and source.slot.origin == target.slot.origin:
        return True
    ours, theirs = store_of(source), store_of(target)
    # Some layouts keep the moments outside the files that have the groups.
    if not (ours and theirs and ours.holding.state_keys and len(ours.holders) == len(theirs.holders)):
        return False
    return all(
        one.keys == other.keys
        and one.path.is_file()
        and other.path.is_file()
        and filecmp.cmp(one.path, other.path, False)
        for one, other in zip(ours.holders, theirs.holders, strict=True)
    )


def _is_another_run(source: Store, checkpoint: Checkpoint) -> bool:
    """Whether a whole checkpoint has other weights than the source's.

    One of the same model that has made at most one step was saved to receive the run, whatever its values are.
    """
    from lrshim.export import weights_match

    own = store_of(checkpoint)
    is_a_stub = (own is None or own.kind in ADAMS) and (checkpoint.progress.optimizer_steps or 0) <= 1
    try:
        theirs = weights_match.values_of(own) if own else matching.by_key(weights.at(checkpoint.root))
    except CheckpointError:
        return not is_a_stub or not (own and own.has_moments)
    if not theirs:
        return True
    try:
        ours = weights_match.values_of(source)
    except CheckpointError:
        ours = {}
    return not (weights_match.are_the_same(ours, theirs, is_a_stub) if ours else is_a_stub)


def _has_its_state(source: Store, target: Store) -> bool:
    """For a target with the source's weights: whether it is the same save of the run, in another format."""
    from lrshim.optimizer import accounting

    if source.checkpoint.progress.optimizer_steps != target.checkpoint.progress.optimizer_steps:
        return False
    try:
        return accounting.have_equal_totals(source.adam, target.adam)
    except CheckpointError:
        return False
