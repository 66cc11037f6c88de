"""How a checkpoint keeps Adam's state: what each framework's reader implements."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from lrshim.errors import CheckpointError
from lrshim.formats import weights
from lrshim.formats.plan import Edit, Place
from lrshim.formats.weights import Weights
from lrshim.optimizer import kinds
from lrshim.optimizer.kinds import Holding
from lrshim.optimizer.names import parameter_key
from lrshim.optimizer.naming import Model
from lrshim.optimizer.state import OptimizerState
from lrshim.run import registry
from lrshim.run.checkpoint import Checkpoint
from lrshim.run.training import Training

_ANY_ADAMW = re.compile(r"adamw(_\w*fused)?", re.IGNORECASE)


@dataclass(frozen=True)
class Store:
    checkpoint: Checkpoint

    #: Stores are tried from the lowest.
    precedence: ClassVar[int]
    #: What it does to the loss if a move adds or drops rows of padding.
    on_padding: ClassVar[str] = ""

    @classmethod
    def holds(cls, checkpoint: Checkpoint) -> bool:
        """Whether a checkpoint with an optimizer's groups is of this kind. It opens no file."""
        raise NotImplementedError

    @property
    def layout(self) -> str:
        """In a few words."""
        raise NotImplementedError

    @property
    def holding(self) -> Holding:
        return self.checkpoint.slot.holdings[0]

    @property
    def kind(self) -> str:
        return self.holding.kind

    @property
    def has_moments(self) -> bool:
        return any(holding.state_keys for holding in self.checkpoint.slot.holdings)

    @property
    def keeps_masters(self) -> bool:
        return False

    @property
    def is_tied_to_its_ranks(self) -> bool:
        """Whether it loads only at the parallelism that saved it, until a move writes it anew."""
        return False

    @property
    def holders(self) -> list[Place]:
        """Each place that has a list of groups."""
        places = (group.place for groups in self.checkpoint.slot.groups_at for group in groups)
        return list(dict.fromkeys(p._replace(prefix="", keys=p.keys if p.prefix else p.keys[:-2]) for p in places))

    @property
    def buffers(self) -> frozenset[str]:
        """The weights that are known to be no parameters, for a layout whose groups do not list their members."""
        return frozenset()

    def read(self) -> OptimizerState:
        raise NotImplementedError

    def examined(self) -> OptimizerState | None:
        """As far as that takes no pass over the values. It refuses what is incomplete."""
        return self.adam

    @cached_property
    def adam(self) -> OptimizerState:
        """With what the saved launch says of it."""
        launch, found = self.checkpoint.settings, self.read()
        stated, training = launch.get("optim"), Training.among(launch)
        clipping = training.clipping if found.clipping is None else found.clipping
        found = replace(found, clipping=clipping, precision=found.precision or training.precision)
        if stated and found.is_decoupled is None:
            if not _ANY_ADAMW.fullmatch(stated):
                raise kinds.not_adam(stated, found.label)
            return replace(found, is_decoupled=True)
        return found

    @cached_property
    def weights(self) -> Weights:
        """Those that were saved with it."""
        root = self.checkpoint.root
        own = weights.at(root)
        return own if own.tensors or root.is_dir() else weights.at(root.parent)

    def edits(self, adam: OptimizerState) -> Iterable[Edit]:
        """Put another state in the place of its own. That has the same parameters, in the same places."""
        raise NotImplementedError


def store_of(checkpoint: object) -> Store | None:
    if not (isinstance(checkpoint, Checkpoint) and checkpoint.slot.groups_at):
        return None
    every = sorted((kind for entry in registry.frameworks() for kind in entry.stores()), key=lambda k: k.precedence)
    return next(kind(checkpoint) for kind in every if kind.holds(checkpoint))


def models_of(own: tuple[Weights, Path], *others: tuple[Weights, Path]) -> Iterator[Model]:
    """What shows the order of the parameters of one side's model: a config, or a state dict as the model saved it.

    The side's own evidence comes first, since the other side may build another class with the same names.
    """
    weights, folder = own
    described = model_at(folder)
    if described and described.is_in(weights):
        yield described
    if weights.is_ordered:
        yield Model.of(weights)
    # Its parameters are not the keys of its file, as with fused experts.
    if described and not described.is_in(weights):
        yield described
    for other in others:
        for model in models_of(other):
            # One side may have only an adapter's weights, and the other its base too.
            if model.is_in(weights) or set(map(parameter_key, weights.tensors)) <= set(
                map(parameter_key, model.shapes)
            ):
                yield model


def model_at(folder: Path, build: bool = True) -> Model | None:
    """The model that a folder's config describes. Without `build`, only one that is known without a framework."""
    try:
        return _built(folder, build)
    except CheckpointError:
        return None


def why_not_built(folder: Path) -> str | None:
    """If the folder describes a model."""
    try:
        _built(folder, True)
    except CheckpointError as error:
        return str(error)
    return None


def _built(folder: Path, build: bool) -> Model | None:
    return next(filter(None, (entry.model_at(folder, build) for entry in registry.frameworks())), None)
