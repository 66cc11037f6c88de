"""Moves a model between two frameworks that each have models of their own, through the canonical parameters."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path

from lrshim.checkpoint.reader import CheckpointReader
from lrshim.checkpoint.writer import CheckpointWriter
from lrshim.conversion import muon
from lrshim.conversion.source_model import Tensors, require_shapes
from lrshim.errors import CheckpointError, Problem, about
from lrshim.models.config import require_accepted
from lrshim.models.layout import DeclaredModel
from lrshim.models.values import USE_INTO

#: Earlier releases saved these constants among the weights. Every model computes them anew.
_CONSTANTS = re.compile(r".*\.(inv_freq|attn\.bias|attn\.masked_bias)")


def to_canonical(found: Tensors, source: CheckpointReader, folder: Path | None) -> tuple[Tensors, DeclaredModel]:
    """Return the tensors under their canonical names, and the source's model. Every weight is accounted for."""
    with about(source.root):
        model = source.declared_model(found.weights, folder)
    shapes = model.shapes()
    require_shapes(found, shapes, source.root)
    if extra := [name for name in found.weights.tensors if name not in shapes and not _CONSTANTS.fullmatch(name)]:
        cause = f"The run has the weight {extra[0]}, which {model.name} with this config does not have."
        raise CheckpointError(cause, USE_INTO, path=found.weights.label)
    return found.mapped(model.to_canonical()), model


def translate(
    found: Tensors, source: CheckpointReader, writer: CheckpointWriter, folder: Path | None, accepted: Collection[str]
) -> tuple[Tensors, DeclaredModel, tuple[Problem, ...]]:
    """Return the tensors as the target's model has them, that model, and how Muon would treat its matrices differently.

    `accepted` has the codes of --ignore.
    """
    canonical, own = to_canonical(found, source, folder)
    with about(source.root):
        target = writer.declare_model(own.config, folder)
    notes = (
        *found.notes,
        *own.notes,
        *require_accepted((*own.differences, *target.differences), accepted, source.root),
    )
    if canonical.optimizer:
        optimizer, differences = muon.translated(canonical.optimizer, own, target)
        canonical = canonical._replace(optimizer=optimizer)
    else:
        differences = ()
    return canonical.mapped(target.from_canonical())._replace(ties=target.ties, notes=notes), target, differences
