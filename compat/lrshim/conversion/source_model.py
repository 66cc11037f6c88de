"""Reads all of a source's weights and optimizer state, under the names of the bare model."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from lrshim import registry
from lrshim.checkpoint.models import model_in
from lrshim.checkpoint.reader import CheckpointReader
from lrshim.conversion import weights_match
from lrshim.errors import CheckpointError, SettingsError
from lrshim.formats.tensors import Shape
from lrshim.formats.weights import Weights
from lrshim.optimizer import accounting, matching
from lrshim.optimizer.names import parameter_key, strip_wrappers
from lrshim.optimizer.naming import Model
from lrshim.optimizer.parameter_map import ParameterMap
from lrshim.optimizer.state import OptimizerState

_LAYER = re.compile(r"\.\d+\.")
_CORRECT_IT = "Correct the config, or give --model the folder with the config of these weights."


class Tensors(NamedTuple):
    """A model's tensors. A tied weight is there once."""

    weights: Weights
    #: With a name and master weights for each parameter. None if the optimizer's state is not read.
    optimizer: OptimizerState | None
    #: For each further name of a tied weight, the name that `weights` has.
    ties: Mapping[str, str]
    notes: tuple[str, ...] = ()

    def mapped(self, parameter_map: ParameterMap) -> Tensors:
        """Return the tensors that a declared map makes of these. Weights that the map does not name are dropped."""
        held, optimizer = self.weights.tensors, self.optimizer
        moved = {own.name: own.move_weights([held[name] for name in own.sources]) for own in parameter_map.operations}
        if optimizer:
            optimizer = parameter_map.for_the_parameters_of(optimizer).apply(optimizer)
        return Tensors(Weights(self.weights.label, moved, is_ordered=True), optimizer, {}, self.notes)


def model_folder(source: CheckpointReader, stated: Path | None) -> Path | None:
    """Return the folder with the model's config and tokenizer: the one that --model names, or else the source's own."""
    if stated and not stated.is_dir():
        raise SettingsError("--model is not a folder.", "Give the folder that has config.json.", path=stated)
    found: Path | None = stated or registry.load(registry.MODEL_FOLDER)(source.model_folders())
    return found


def require_config_fits(source: CheckpointReader, folder: Path | None, attribute: str | None) -> None:
    """Raise if a declared architecture's config disagrees with the weights.

    This comes first, since the optimizer's parameters are named by that config.
    """
    if folder and not source.has_own_models and registry.load(registry.MODEL_IN_FOLDER)(folder, False):
        read(source, None, folder, attribute)


def read(
    source: CheckpointReader, optimizer: OptimizerState | None, folder: Path | None, attribute: str | None
) -> Tensors:
    """`optimizer` is the source's, with its names. `attribute` is the attribute of a wrapper that has the model."""
    weights = source.read_weights()
    weights_match.require_one_set(weights)
    described = model_in(folder, build=False) if folder and not source.has_own_models else None
    if not optimizer or not matching.are_all_named_in(weights, optimizer.parameters):
        weights = _as_parameters(source, weights, optimizer)
    first_words = {strip_wrappers(name).partition(".")[0] for name in weights.tensors}
    if folder and not described and len(first_words) == 1 and not source.has_own_models and folder != source.root:
        described = model_in(folder)  # only the built model shows whether that word is a wrapper's
    found = _without_wrappers(Tensors(weights, optimizer, {}), _prefix(source, weights, described, attribute))
    found = _with_ties_apart(found, described)
    if described and described.shapes.keys() & found.weights.tensors.keys():
        require_shapes(found, described.shapes, folder)
    if renaming := source.usual_names(found.weights):
        found = found.mapped(renaming)
    return found


def _as_parameters(source: CheckpointReader, weights: Weights, optimizer: OptimizerState | None) -> Weights:
    """A file can have other keys than the model has parameters, as with a tensor for each expert."""
    if optimizer and len(matching.weights_names(optimizer, weights)) == len(list(optimizer.parameters)):
        return weights
    if weights.is_ordered or source.has_own_models:
        return weights
    return weights_match.as_parameters(weights, model_in(source.root))


def _prefix(source: CheckpointReader, weights: Weights, described: Model | None, attribute: str | None) -> str:
    """Return what a wrapper puts before the name of every weight."""
    names = [strip_wrappers(name) for name in weights.tensors]
    if attribute is not None:
        prefix = f"{attribute}." if attribute else ""
        if outside := next((name for name in names if not name.startswith(prefix)), None):
            fix = 'Give the attribute that has the whole model, or --attribute "" to keep every name as it is.'
            raise CheckpointError(f"The weight {outside} is not in {attribute}.", fix, path=weights.label)
        return prefix
    last = list(described.shapes)[:2][-1] if described else None  # the first weight may be tied, and so not saved
    candidates = [name.removesuffix(last) for name in names if last and f".{name}".endswith(f".{last}")]
    if source.wraps_its_model and not candidates:
        candidates = [names[0].partition(".")[0] + "."]
    return next((prefix for prefix in candidates if all(name.startswith(prefix) for name in names)), "")


def _without_wrappers(found: Tensors, prefix: str) -> Tensors:
    def bare(name: str) -> str:
        return strip_wrappers(name).removeprefix(prefix)

    weights, optimizer = found.weights, found.optimizer
    held = {bare(name): tensor for name, tensor in weights.tensors.items()}
    if optimizer:
        optimizer = optimizer.with_parameters(replace(p, name=bare(str(p.name))) for p in optimizer.parameters)
    note = (
        f"The weights lose the prefix {prefix!r}, so the target's model is what the source has as self.{prefix[:-1]}."
    )
    return Tensors(Weights(weights.label, held, weights.is_ordered), optimizer, {}, (note,) if prefix else ())


def _with_ties_apart(found: Tensors, described: Model | None) -> Tensors:
    """Return each tied weight once, under the name that the optimizer or the model has for it."""
    held, optimizer = dict(found.weights.tensors), found.optimizer
    ties = {**Model.of(found.weights).ties, **(described.ties if described else {})}
    trained = {parameter.key for parameter in optimizer.parameters} if optimizer else set()
    for key, name in matching.weights_names(optimizer, found.weights).items() if optimizer else ():
        if key != parameter_key(name) and name not in ties:
            held[key] = held.pop(name)  # the file has this parameter under another name
    ties = {alias: name for alias, name in ties.items() if alias in held or name in held}
    for alias, name in ties.items():
        copy = held.pop(alias, None)
        if copy and (alias in trained or not matching.are_same_weight(held.setdefault(name, copy), copy)):
            raise CheckpointError(
                f"The model ties {alias} to {name}, and the run has them as two weights.",
                "Correct tie_word_embeddings in config.json, or give --model the right config.",
                path=found.weights.label,
            )
    return found._replace(weights=replace(found.weights, tensors=held), ties=ties)


def require_shapes(found: Tensors, shapes: Mapping[str, Shape | None], config: object) -> None:
    """Raise unless the source has each of a model's parameters, in its shape."""
    for name, shape in shapes.items():
        tensor = found.weights.tensors.get(name)
        if tensor and tensor.shape == shape:
            continue
        actual = f"the shape {tensor.shape}" if tensor else "no such weight"
        if name in found.ties:
            actual = f"it tied to {found.ties[name]}"
        raise CheckpointError(
            f"By the model's config, {name} has the shape {shape}. {found.weights.label} has {actual}.",
            _CORRECT_IT,
            path=config,
        )
    in_any_layer = {_LAYER.sub(".", name) for name in shapes}
    if extra := next(
        (n for n in found.weights.tensors if n not in shapes and _LAYER.sub(".", n) in in_any_layer), None
    ):
        cause = f"{found.weights.label} has {extra}, and the model's config has fewer layers."
        raise CheckpointError(cause, _CORRECT_IT, path=config)


def require_masters_match(found: Tensors) -> None:
    """Raise if the weights are of another optimizer step than the master weights."""
    assert found.optimizer
    try:
        matching.infer_map_by_name(found.optimizer, found.weights)
    except matching.OtherWeightsError as error:
        accounting.require_finite_weight(found.weights, error.name)
        raise CheckpointError(
            f"The weight {error.name} is not a rounding of its master weights, so the two are of different steps.",
            "Give a checkpoint whose files were all saved at one step.",
            path=found.weights.label,
        ) from None
