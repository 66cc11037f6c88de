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
from lrshim.errors import CheckpointError, MissingFactError, SettingsError
from lrshim.formats.tensors import Shape
from lrshim.formats.weights import Weights
from lrshim.optimizer import matching, owners, value_checks
from lrshim.optimizer.names import parameter_key, strip_wrappers
from lrshim.optimizer.naming import Model
from lrshim.optimizer.parameter_map import ParameterMap
from lrshim.optimizer.state import OptimizerState
from lrshim.schedule.values import Aside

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
    #: What a wrapper had before the model's names, and the wrapper's own weights, which `weights` lacks.
    prefix: str = ""
    left_out: tuple[str, ...] = ()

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
    if not optimizer or not matching.are_all_named_in(weights, optimizer.parameters):
        weights = _as_parameters(source, weights, optimizer)
    found, described = Tensors(weights, optimizer, {}), _described(source, weights, folder)
    found = _without_wrappers(
        found, _prefix(found, source, described) if attribute is None else attribute and f"{attribute}."
    )
    found = _with_ties_apart(found, described.ties if described else source.tied_names(found.weights))
    if described:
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


def _described(source: CheckpointReader, weights: Weights, folder: Path | None) -> Model | None:
    """Return the model of a folder's config.

    Building one imports torch, so that is done only where names are in doubt.
    """
    if folder is None or source.has_own_models:
        return None
    if (
        any(".lora_" in name for name in weights.tensors)
        and not (folder / registry.load(registry.ADAPTER_CONFIG)).exists()
    ):
        return None  # the config is that of the adapter's base
    first_words = {strip_wrappers(name).partition(".")[0] for name in weights.tensors}
    own = source.optimizer_files
    is_indexed = bool(own and own.has_moments and not owners.is_named(source.optimizer))
    is_saved_by_the_model = source.loop.has_launcher and folder == source.root
    may_differ = source.wraps_its_model or is_indexed or len(first_words) == 1 or folder not in source.model_folders()
    return model_in(folder, build=may_differ and not is_saved_by_the_model)


def _prefix(found: Tensors, source: CheckpointReader, described: Model | None) -> str:
    """Return what a wrapper puts before the names of the model's weights."""
    keys = list(map(parameter_key, found.weights.tensors))
    if described:
        # The model's first weight may be tied, and so not saved.
        wanted = parameter_key(list(described.shapes)[:2][-1])
        return min((key.removesuffix(wanted) for key in keys if f".{key}".endswith(f".{wanted}")), key=len, default="")
    in_modules = [key for key in keys if "." in key]
    trained = [parameter.key for parameter in found.optimizer.parameters] if found.optimizer else in_modules
    first_words = {key.partition(".")[0] for key in trained}
    is_wrapped = source.wraps_its_model and len(first_words) == 1 and all(key.count(".") > 1 for key in trained)
    return f"{first_words.pop()}." if is_wrapped else ""


def _without_wrappers(found: Tensors, prefix: str) -> Tensors:
    weights, optimizer = found.weights, found.optimizer
    named = {strip_wrappers(name): tensor for name, tensor in weights.tensors.items()}
    held = {name.removeprefix(prefix): tensor for name, tensor in named.items() if name.startswith(prefix)}
    trained = [parameter.key for parameter in optimizer.parameters if parameter.has_state] if optimizer else []
    if outside := next(
        (key for key in trained if not key.startswith(prefix)), None if held else next(iter(named), None)
    ):
        raise CheckpointError(
            f"The run has {outside!r}, which is not in its model, self.{prefix[:-1]}.",
            'To move the whole module under its own names, give --attribute "" and no config of the inner model.',
            path=weights.label,
        )
    if optimizer:
        optimizer = optimizer.filter_parameters(lambda parameter: parameter.key.startswith(prefix))
        renamed = (replace(p, name=strip_wrappers(str(p.name)).removeprefix(prefix)) for p in optimizer.parameters)
        optimizer = optimizer.with_parameters(renamed)
    notes: list[str] = (
        [Aside(f"The output has the source's self.{prefix[:-1]}, without its wrapper.")] if prefix else []
    )
    if left := [name for name in named if not name.startswith(prefix)]:
        notes.append(
            f"The wrapper's own tensors are not in the output: {', '.join(left):.300}. Set them in your script."
        )
    left_out = tuple(name for name in left if named[name].is_floating)
    return Tensors(Weights(weights.label, held, weights.is_ordered), optimizer, {}, tuple(notes), prefix, left_out)


def require_a_known_wrapper(found: Tensors, needs_the_bare_model: bool) -> None:
    """Ask for --attribute if nothing has shown which part of a wrapper is the model, or that the rest is untrained."""
    if found.left_out and not found.optimizer:
        cause = (
            f"The run has {found.left_out[0]} outside its model, and without the optimizer's state nothing shows "
            "whether that weight is trained."
        )
        fix = f'To leave it out, give --attribute {found.prefix[:-1]}. To move the whole module, give --attribute "".'
    elif needs_the_bare_model and not found.prefix:
        modules = ", ".join(dict.fromkeys(name.partition(".")[0] for name in found.weights.tensors))
        cause = f"The module has {modules:.200}, and nothing shows whether it is the model or has the model inside."
        fix = 'Give --attribute with the name of the model, or --attribute "" if the whole module is the model.'
    else:
        return
    raise MissingFactError(cause, "attribute", fix=fix, path=found.weights.label)


def _with_ties_apart(found: Tensors, declared: Mapping[str, str]) -> Tensors:
    """Return each tied weight once, under the name that the optimizer or the model has for it."""
    held, optimizer = dict(found.weights.tensors), found.optimizer
    ties = {**Model.of(found.weights).ties, **declared}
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
    by_key = {parameter_key(name): tensor for name, tensor in found.weights.tensors.items()}
    for name, shape in shapes.items():
        tensor = by_key.get(parameter_key(name))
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


def with_masters_compared(found: Tensors, writes_both: bool) -> Tensors:
    """Return the tensors with a check, made as they are written, that each weight is of its master weights' step.

    Unless the target `writes_both`, a weight that is as wide as its master weights is taken from those, with their
    checks.
    """
    assert found.optimizer
    optimizer = value_checks.with_compared_masters(found.optimizer, found.weights)
    held, names = dict(found.weights.tensors), matching.weights_names(optimizer, found.weights)
    for parameter in () if writes_both else optimizer.parameters:
        name, master = names[parameter.key], parameter.master_weights
        if master.width <= held[name].width:
            held[name] = master.cast(held[name].dtype)
    return found._replace(weights=replace(found.weights, tensors=held), optimizer=optimizer)
