"""The two parameter groups that Trainer builds: with weight decay, and without."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from lrshim.errors import CheckpointError
from lrshim.frameworks.transformers import model as described_model
from lrshim.optimizer import naming
from lrshim.optimizer.names import parameter_key
from lrshim.optimizer.naming import Model, OrderError
from lrshim.optimizer.state import OptimizerState

_NOT_DECAYED = re.compile(r"bias|layernorm|rmsnorm|(^|\.|_)norm($|\.)")
_LAYER_NORM = re.compile(r"(^|\.)ln_\w+\.weight$")


def trainers_groups(optimizer: OptimizerState, models: Iterable[Model], folder: Path) -> list[list[str]]:
    """Return the keys of the parameters in each group. If the names show which are norm weights, no model is built."""
    shapes = {parameter.key: parameter.master_weights.shape for parameter in optimizer.parameters}
    exempt = {key for key in shapes if _NOT_DECAYED.search(key.lower()) or _LAYER_NORM.search(key)}
    unknown = {key for key, shape in shapes.items() if len(shape) < 2} - exempt
    model = _model_in_order(shapes, models, folder, needs_groups=bool(unknown))
    if model.groups:
        exempt = set(map(parameter_key, model.groups[1]))
    elif unknown:
        if len(optimizer.groups) != 2:
            raise CheckpointError(
                f"Trainer's groups depend on whether {min(unknown)} is a LayerNorm's, which is not shown.",
                "Give --into a checkpoint that Trainer has saved with these weights.",
                path=folder,
            )
        least_decayed = min(reversed(optimizer.groups), key=lambda group: group.hyperparameters.weight_decay)
        exempt |= unknown & set(least_decayed.keys)
    # Trainer leaves an adapter's frozen base out. A base weight that the source trains is refused by `regroup`.
    order = [key for key in map(parameter_key, model.shapes) if key in shapes]
    return [[key for key in order if key not in exempt], [key for key in order if key in exempt]]


def _model_in_order(keys: Collection[str], models: Iterable[Model], folder: Path, needs_groups: bool) -> Model:
    model = naming.first_with(keys, models)
    if model is None or model.is_stated or (needs_groups and not model.groups):
        with suppress(CheckpointError):
            # A script may have added a module, such as a value head, that the config knows nothing of.
            model = naming.first_with(keys, filter(None, [described_model.at(folder)])) or model
    if model is None:
        raise OrderError("Trainer's groups follow the model's order, which nothing here gives.", path=folder)
    if model.is_stated and len(model.shapes) > 2 and list(model.shapes) == sorted(model.shapes):
        raise OrderError(
            "Trainer's groups follow the model's order, and the names are in the alphabet's.",
            "If the model really has that one, give --into a checkpoint that Trainer has saved with these weights.",
            path=folder,
        )
    return model
