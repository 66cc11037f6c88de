"""The files that hold an optimizer's state.

Several checkpoint formats can keep that state in the same kind of files.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from lrshim import registry
from lrshim.formats.plan import Edit, KeyPath
from lrshim.optimizer.kinds import SGD
from lrshim.optimizer.recognition import OptimizerSummary
from lrshim.run.saved_run import SchedulerEntry

if TYPE_CHECKING:
    from lrshim.formats.weights import Weights
    from lrshim.optimizer.state import OptimizerState


class OptimizerFiles:
    """The part of a reader that deals with the optimizer. `registry.OPTIMIZER_FILES` lists the kinds."""

    #: What happens to the loss if a move adds or drops rows of padding in the vocabulary.
    padding_effect: ClassVar[str] = ""
    #: False if `read` takes a pass over the tensors' values. `check` then calls `require_complete` in its place.
    is_quick_to_read: ClassVar[bool] = True

    def __init__(self, entry: SchedulerEntry, root: Path) -> None:
        self.entry, self.root = entry, root

    @classmethod
    def holds(cls, entry: SchedulerEntry) -> bool:
        """True if the optimizer groups that were found are in this kind of files. No file is opened."""
        raise NotImplementedError

    @property
    def layout(self) -> str:
        """A few words for `lrshim inspect`."""
        raise NotImplementedError

    @property
    def summary(self) -> OptimizerSummary:
        return self.entry.optimizers[0]

    @property
    def kind(self) -> str:
        """The optimizer's name, such as "AdamW"."""
        return self.summary.kind

    @property
    def has_moments(self) -> bool:
        """True if there is state to move.

        SGD's groups count as that, since with no momentum they are all that it has.
        """
        return any(summary.state_keys or summary.kind == SGD.name for summary in self.entry.optimizers)

    @property
    def keeps_master_weights(self) -> bool:
        """True if the files have fp32 master weights of their own."""
        return False

    @property
    def is_tied_to_its_ranks(self) -> bool:
        """True if the state loads only at the parallelism that saved it, and a move can lift that limit."""
        return False

    @property
    def needs_a_new_checkpoint(self) -> bool:
        """True if the state is tied to its ranks, and only a checkpoint in another format can lift that limit."""
        return False

    @property
    def places(self) -> list[KeyPath]:
        """Each dict or file that has a list of the optimizer's groups."""
        places = (group.place for groups in self.entry.groups_at for group in groups)
        return list(dict.fromkeys(p._replace(prefix="", keys=p.keys if p.prefix else p.keys[:-2]) for p in places))

    @property
    def buffers(self) -> frozenset[str]:
        """The weights that are known not to be parameters, for files whose groups do not list their members."""
        return frozenset()

    @cached_property
    def weights(self) -> Weights:
        """The weights that were saved with the optimizer."""
        from lrshim.checkpoint import weight_files

        own = weight_files.find(self.root)
        return own if own.tensors or self.root.is_dir() else weight_files.find(self.root.parent)

    def whole_weights(self) -> Weights:
        """Return `weights`, with the values of those that only the optimizer's shards have."""
        return self.weights

    @cached_property
    def state(self) -> OptimizerState:
        return self.read()

    def read(self) -> OptimizerState:
        raise NotImplementedError

    def require_complete(self) -> None:
        """Raise if a file or an item of the state is missing."""
        raise NotImplementedError

    def replace_state(self, optimizer: OptimizerState) -> Iterable[Edit]:
        """For a writer's `plan`: the edits that put in another state with the same parameters in the same places."""
        raise NotImplementedError


def detect(entry: SchedulerEntry, root: Path) -> OptimizerFiles | None:
    """Return the files that have the optimizer of a scheduler entry, or None if no optimizer groups were found."""
    if not entry.groups_at:
        return None
    name = entry.groups_at[0][0].place.path.name
    for candidate in registry.OPTIMIZER_FILES:
        if re.search(f"({candidate.path_mark})$", name):
            kind: type[OptimizerFiles] = registry.load(candidate.files)
            if kind.holds(entry):
                return kind(entry, root)
    return None
