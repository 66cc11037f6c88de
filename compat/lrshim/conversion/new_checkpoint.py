"""Arranges a whole run for a checkpoint that is made from nothing but the source."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from lrshim import registry
from lrshim.checkpoint.models import model_in
from lrshim.checkpoint.reader import CheckpointReader
from lrshim.checkpoint.writer import CheckpointWriter
from lrshim.conversion import muon, source_model, tensors, translation
from lrshim.conversion.parameter_names import ParameterNames
from lrshim.conversion.request import TargetRequest
from lrshim.conversion.source_model import Tensors
from lrshim.conversion.tensors import Arranged
from lrshim.errors import Problem
from lrshim.formats.tensors import Tensor
from lrshim.formats.weights import Weights
from lrshim.models.layout import DeclaredModel
from lrshim.optimizer import accounting, matching, naming
from lrshim.optimizer.matching import MatchedState
from lrshim.optimizer.names import parameter_key
from lrshim.optimizer.naming import Model
from lrshim.optimizer.state import OptimizerState
from lrshim.run.overrides import Overrides
from lrshim.run.run import Run


def arrange(
    run: Run, source: CheckpointReader, writer: CheckpointWriter, request: TargetRequest, overrides: Overrides
) -> Arranged:
    if run.optimizers:
        tensors.require_a_target_with_it(run.optimizer, writer)
    folder = files_from = source_model.model_folder(source, request.model)
    source = source.with_model_folder(folder)
    attribute = None if writer.wraps_its_model else request.attribute
    if writer.wraps_its_model and source.wraps_its_model and request.attribute is None:
        attribute, folder = "", None  # the same wrapper goes on, under its own names
        run = replace(run, settings=run.settings._replace(attribute=""))
    source_model.require_config_fits(source, folder, attribute)
    names = ParameterNames(source, writer, request, folder)
    optimizer = None
    if run.optimizers:
        optimizer = tensors.with_names_and_masters(run.optimizer, source, names)[0]
        optimizer = tensors.with_masters_as_wide_as_the_state(optimizer, writer)
    found = source_model.read(source, optimizer, folder, attribute)
    if attribute is None:
        # A launcher skips in silence each weight whose name its model does not have.
        is_unproved = source.wraps_its_model and not folder and writer.template.loop.has_launcher
        source_model.require_a_known_wrapper(found, needs_the_bare_model=is_unproved)
    found, declared, muon_differences = _as_the_targets_model(found, source, writer, folder, overrides)
    models = [declared.as_model()] if declared else names.target_models(_with_tied_names(found.weights, found.ties))
    if found.optimizer:
        optimizer, notes = _trained_by_the_target(names.select_trained(found.optimizer), writer), found.notes
    else:
        optimizer = tensors.before_the_first_step(run.schedule, found.weights, list(models))
        notes = (*found.notes, tensors.restart_note(optimizer))
    if not (files_from or source.has_own_models):
        notes += (
            "The output has no config.json, so from_pretrained cannot load it. If your model has one, convert with "
            "--model and the folder that has it.",
        )
    model_files = registry.load(registry.MODEL_FILES)(files_from, None if writer.has_own_models else declared)
    if source.loop.name == writer.template.loop.name:
        model_files |= {path.name: path for path in source.random_state_files()}
    weights = _in_the_targets_dtypes(found.weights, optimizer, writer)
    if run.optimizers:
        tensors.require_movable(run, source, writer, weights, overrides)
        run = replace(run, settings=run.settings._replace(clipping=optimizer.clipping, precision=optimizer.precision))
    run = replace(
        run.with_optimizer(optimizer), weights=weights, models=models, model=declared, model_files=model_files
    )
    run, muon_notes = muon.fit_to_target(run, writer, overrides.ignore, muon_differences)
    run, adapter_notes = _with_weights_file(run, found.ties, writer, folder)
    arranged = tensors.arrange(run, writer, None, names)
    notes += (*muon_notes, *adapter_notes, *(tensors.notes(arranged, writer) if found.optimizer else ()))
    return Arranged(arranged, len(optimizer.groups), weights, notes)


def _as_the_targets_model(
    found: Tensors, source: CheckpointReader, writer: CheckpointWriter, folder: Path | None, overrides: Overrides
) -> tuple[Tensors, DeclaredModel | None, tuple[Problem, ...]]:
    """Return what `translation.translate` does. The model is None if the target's is the source's."""
    if found.optimizer:
        found = source_model.with_masters_compared(found, writer.keeps_master_weights)
    if source.needs_translation_to(writer.template):
        return translation.translate(found, source, writer, folder, overrides.ignore)
    if folder and writer.needs_tied_names and not (found.ties or found.weights.is_ordered):
        return found._replace(ties=getattr(model_in(folder), "ties", {})), None, ()
    return found, None, ()


def _trained_by_the_target(optimizer: OptimizerState, writer: CheckpointWriter) -> OptimizerState:
    """A script may hand its optimizer an adapter's frozen base too. A launcher's own optimizer leaves that out."""
    if writer.template.loop.has_launcher and any(".lora_" in parameter.key for parameter in optimizer.parameters):
        return optimizer.filter_parameters(lambda parameter: parameter.has_state or ".lora_" in parameter.key)
    return optimizer


def _with_tied_names(weights: Weights, ties: Mapping[str, str]) -> Weights:
    held = weights.tensors
    return replace(weights, tensors={**held, **{alias: held[name] for alias, name in ties.items() if name in held}})


def _in_the_targets_dtypes(weights: Weights, optimizer: OptimizerState, writer: CheckpointWriter) -> Weights:
    """Return the weights in the run's half precision, if the target has float32 master weights besides."""
    if not (writer.keeps_master_weights and optimizer.half_precision):
        return weights
    dtype, trained = optimizer.dtype, set(matching.weights_names(optimizer, weights).values())
    return replace(weights, tensors={n: t.cast(dtype) if n in trained else t for n, t in weights.tensors.items()})


def _with_weights_file(
    run: Run, ties: Mapping[str, str], writer: CheckpointWriter, folder: Path | None
) -> tuple[Run, Iterable[str]]:
    """Return the run with the weights that the target loads, their file, and the master weights that replace some."""
    weights, notes = run.weights, []
    is_an_adapter = writer.has_an_adapter(run) and writer.loads_an_adapter_file
    if is_an_adapter:
        trained = {parameter.key for parameter in run.optimizer.parameters if parameter.has_state}
        keyed = {parameter_key(name): tensor for name, tensor in weights.tensors.items()}
        if any(name != parameter_key(name) for name in weights.tensors):  # the live model's state, with its base
            keyed = {key: tensor for key, tensor in keyed.items() if key in trained or ".lora_" in key}
        weights = replace(weights, tensors=keyed)
        run = run.with_optimizer(run.optimizer.filter_parameters(lambda parameter: parameter.key in keyed))
    elif writer.has_an_adapter(run):
        run = run.with_optimizer(naming.with_live_names(run.optimizer, run.models))
        weights = naming.with_base_weights(weights, run.optimizer, run.models)
        notes += [naming.WITHOUT_THE_BASE] if naming.lacks_the_base(weights) else []
    masters = _wider_masters(run.optimizer, weights, None if folder is None else model_in(folder, build=False))
    if writer.needs_tied_names:
        weights = _with_tied_names(weights, ties)
        masters |= {alias: masters[name] for alias, name in ties.items() if name in masters}
    weights = replace(weights, home=writer.root / writer.weights_file(replace(run, weights=weights), is_an_adapter))
    return replace(run, weights=weights, master_weights=masters), notes


def _wider_masters(optimizer: OptimizerState, weights: Weights, model: Model | None) -> dict[str, Tensor]:
    names = matching.weights_names(optimizer, weights)
    masters = {names[parameter.key]: parameter.master_weights for parameter in optimizer.parameters}
    wider = {name: master for name, master in masters.items() if master.width > weights.tensors[name].width}
    # This refuses an untrained copy of a trained weight, where nothing shows whether the two are tied.
    return accounting.with_tied_copies(MatchedState(optimizer, wider), weights, weights, model).rounded
