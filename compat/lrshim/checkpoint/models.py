"""What shows the names and the order of a model's parameters: its config, its saved weights, or a user's list."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lrshim import registry
from lrshim.errors import CheckpointError
from lrshim.formats.weights import Weights
from lrshim.optimizer.names import parameter_key
from lrshim.optimizer.naming import Model


class Side(NamedTuple):
    """The source or the target of a move."""

    weights: Weights
    folder: Path


@dataclass(frozen=True)
class ModelEvidence:
    """Iterates over what is known of one side's model, the best evidence first.

    Building a model from its config takes seconds, so each item is made only when it is asked for.
    """

    own: Side
    other: Side | None = None
    #: A user's list that outranks the files, and one that is used only if the files show nothing.
    stated: Model | None = None
    fallback: Model | None = None

    def __iter__(self) -> Iterator[Model]:
        if self.stated:
            yield self.stated
        # The side's own evidence comes first, since the other side may build another class with the same names.
        yield from _models_of(self.own)
        keys = set(map(parameter_key, self.own.weights.tensors))
        for model in _models_of(self.other) if self.other else ():
            # One side may have only an adapter's weights, and the other side the adapter's base too.
            if model.is_in(self.own.weights) or keys <= set(map(parameter_key, model.shapes)):
                yield model
        if self.fallback:
            yield self.fallback


def _models_of(side: Side) -> Iterator[Model]:
    described = model_in(side.folder)
    if described and described.is_in(side.weights):
        yield described
    if side.weights.is_ordered:
        yield Model.of(side.weights)
    # The model's parameters need not be the keys of its file, as with fused experts.
    if described and not described.is_in(side.weights):
        yield described


def model_in(folder: Path, build: bool = True) -> Model | None:
    """Return the model that a folder's config describes. Without `build`, no framework is imported to build it."""
    try:
        model: Model | None = registry.load(registry.MODEL_IN_FOLDER)(folder, build)
    except CheckpointError:
        return None
    return model


def why_not_built(folder: Path) -> str | None:
    """Return why the model that a folder describes cannot be built, or None if there is no such model."""
    try:
        registry.load(registry.MODEL_IN_FOLDER)(folder, True)
    except CheckpointError as error:
        return str(error)
    return None
