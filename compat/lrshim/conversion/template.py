"""Opens what --into names as the receiver of a move."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from lrshim.errors import CheckpointError
from lrshim.export import into
from lrshim.export.conversion import targets
from lrshim.export.request import Target
from lrshim.formats import weights
from lrshim.reading.layouts import NoCheckpointError, open_checkpoint
from lrshim.run import registry
from lrshim.run.checkpoint import Checkpoint
from lrshim.run.given import Given
from lrshim.run.receiver import InPlace, Receiver
from lrshim.run.store import store_of


def opened(path: Path) -> Checkpoint:
    """A folder of nothing but weights counts as an empty checkpoint."""
    try:
        return open_checkpoint(path, Given())
    except NoCheckpointError:
        return Checkpoint(label=str(path), root=path)


def for_its_loop(target: Target, checkpoint: Checkpoint) -> Target:
    """`--to` may name a loop that has no schedulers of its own. The output must then be that loop's checkpoint."""
    loop = registry.loop_named(target.to)
    if loop is None or target.layout or checkpoint.layout_name == loop:
        return target
    if loop in registry.LAYOUTS:
        return replace(target, layout=loop)
    raise CheckpointError(
        f"It is not a checkpoint of {loop}, and lrshim does not make one from weights. Let your module load the "
        "weights, make one optimizer step at a learning rate of 0, save, and give that file itself to --into."
    )


def keeps_its_layout(target: Target, checkpoint: Checkpoint) -> bool:
    is_asked_for = target.layout in ("", checkpoint.layout_name)
    return is_asked_for and into.takes(checkpoint, targets(target.to, superseded=True))


def receiver_at(target: Target, checkpoint: Checkpoint) -> tuple[Receiver, frozenset[Path]]:
    """The receiver, and the files of another layout that the output leaves out."""
    framework, store = targets(target.to, superseded=True)[0].framework, store_of(checkpoint)
    if keeps_its_layout(target, checkpoint):
        own = (entry.receiver(checkpoint, store, framework) for entry in registry.frameworks())
        if found := next(filter(None, own), store and InPlace(checkpoint, store.weights, store)):
            return _with_weights(found), frozenset()
    # In a run's folder, the weights are those of its latest checkpoint.
    root = target.path if weights.at(target.path).tensors or not checkpoint.root.is_dir() else checkpoint.root
    held, layout = weights.at(root), target.layout
    entries = [framework, *([layout] if layout in registry.NAMES else []), "torch"]
    makers = (registry.framework(name).makers().get(layout if name != layout else "") for name in entries)
    try:
        made = next(filter(None, makers))(Checkpoint(label=str(root), root=root), held)
    except CheckpointError:
        if not (layout or target.optimizer):  # a checkpoint that --to does not fit has a better way forward
            into.choices_for(checkpoint, targets(target.to, superseded=True))
        raise
    old = {place.path for place in (*checkpoint.slot.state_at, *(store.holders if store else ()))}
    if made.checkpoint.loader != checkpoint.loader:
        old.update(checkpoint.loop_files())
    return _with_weights(made), frozenset({*old, *checkpoint.training_files()}) - held.files


def _with_weights(receiver: Receiver) -> Receiver:
    if not receiver.weights.tensors:
        raise CheckpointError(
            "It has no weights that the target loads. Give --into the source's weights in the target's format."
        )
    return receiver
