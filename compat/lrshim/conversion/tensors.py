"""Reads a run's optimizer and weights, accounts for every tensor, and arranges them as the target has them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from lrshim.checkpoint import counters
from lrshim.checkpoint.models import model_in
from lrshim.checkpoint.reader import CheckpointReader
from lrshim.checkpoint.writer import CheckpointWriter
from lrshim.conversion import muon, weights_match
from lrshim.conversion.parameter_names import ParameterNames
from lrshim.conversion.request import TargetRequest
from lrshim.errors import CheckpointError, ContradictionError, MissingFactError, about
from lrshim.formats.weights import Weights
from lrshim.optimizer import accounting, kinds, matching, recognition, value_checks
from lrshim.optimizer.kinds import Hyperparameters
from lrshim.optimizer.names import parameter_key
from lrshim.optimizer.naming import Model, OrderError
from lrshim.optimizer.state import OptimizerState, ParameterGroup, ParameterState
from lrshim.run.exported import optimizer_settings
from lrshim.run.overrides import Overrides
from lrshim.run.run import Run
from lrshim.schedule.state import State

PADDED, _LION_DECAY = "padded-vocabulary", "lion-decay"
_TORCH_DEFAULTS = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.0}


class Arranged(NamedTuple):
    #: The run with the target's weights, and with the optimizer's state in the target's groups.
    run: Run
    #: The number of groups that the source's optimizer has.
    source_groups: int
    #: The template's weights as they were proved, before the writer chose their file.
    proved: Weights
    notes: tuple[str, ...]


def read_optimizers(source: CheckpointReader, is_decoupled: bool | None) -> tuple[OptimizerState, ...]:
    """`is_decoupled` is what --from-optimizer says of the optimizer that the schedule drives."""
    optimizer, *others = source.read_optimizers()
    if optimizer.keeps_state and not any(parameter.has_state for parameter in optimizer.parameters):
        raise CheckpointError("The optimizer has no moments yet.", path=optimizer.label)
    if is_decoupled is not None and optimizer.is_decoupled not in (None, is_decoupled):
        cause = "The checkpoint shows another optimizer than --from-optimizer."
        raise ContradictionError(cause, "Leave that out.", path=optimizer.label)
    if is_decoupled is None and optimizer.is_decoupled is None and optimizer.has_weight_decay:
        raise MissingFactError(
            "The checkpoint does not show whether weight decay is AdamW's or is added to the gradient.",
            "from_optimizer",
            fix="Give --from-optimizer adamw or --from-optimizer adam. Fused and hybrid Adams are AdamW by default.",
            path=optimizer.label,
        )
    groups = tuple(replace(group, origins=(index,)) for index, group in enumerate(optimizer.groups))
    is_decoupled = optimizer.is_decoupled if is_decoupled is None else is_decoupled
    return replace(optimizer, groups=groups, is_decoupled=is_decoupled), *others


def move_optimizer(
    run: Run, source: CheckpointReader, writer: CheckpointWriter, request: TargetRequest, overrides: Overrides
) -> Arranged:
    """Return the run with the source's optimizer state on the target's weights."""
    target, names = _read_target_weights(writer, request), ParameterNames(source, writer, request)
    require_a_target_with_it(run.optimizer, writer)
    require_movable(run, source, writer, target, overrides)
    source_optimizer, weights = with_names_and_masters(run.optimizer, source, names, target)
    source_optimizer = with_masters_as_wide_as_the_state(source_optimizer, writer)
    run = replace(run.with_optimizer(source_optimizer), weights=weights)
    target, matched = weights_match.match(run, target, writer, is_the_source=writer.template is source)
    if matched.padding and PADDED not in overrides.ignore:
        assert source.optimizer_files
        why = source.optimizer_files.padding_effect or writer.padding_effect or "Those rows may take part in the loss."
        fix = (
            "Convert the weights so that both sides have the same rows, or accept the difference with --ignore "
            f"{PADDED}."
        )
        raise CheckpointError(f"{matched.padding[0]} {why}", fix, path=target.label)
    replaced = names.name_the_target(target) if writer.replaced else None
    optimizer = matched.optimizer if replaced else names.select_trained(matched.optimizer)
    run = replace(
        run.with_optimizer(optimizer),
        settings=run.settings._replace(clipping=optimizer.clipping, precision=optimizer.precision),
        weights=target,
        master_weights=matched.rounded,
        buffers=matched.restored,
        models=names.target_models(target),
    )
    differences = list(muon.differences_of_a_map(source_optimizer, optimizer))
    run, muon_notes = muon.fit_to_target(run, writer, overrides.ignore, differences)
    arranged = arrange(run, writer, replaced, names)
    return Arranged(arranged, len(optimizer.groups), target, (*matched.padding, *muon_notes, *notes(arranged, writer)))


def new_optimizer(run: Run, writer: CheckpointWriter, request: TargetRequest) -> Arranged:
    """Return the run with an Adam that has not made a step yet, on the target's weights."""
    target, names = _read_target_weights(writer, request), ParameterNames(None, writer, request)
    weights_match.require_one_set(target)
    models = list(names.target_models(target))
    weights = weights_match.as_parameters(target, model_in(writer.root))
    optimizer = before_the_first_step(run.schedule, weights, models)
    run = replace(run.with_optimizer(optimizer), weights=weights, models=models)
    run = arrange(run, writer, None, names)
    return Arranged(run, len(optimizer.groups), weights, (restart_note(run.optimizer),))


def restart_note(optimizer: OptimizerState) -> str:
    listed = ", ".join(f"{name} {value:g}" for name, value in optimizer.main_hyperparameters._asdict().items())
    return f"Adam's moments restart, with {listed}."


def _read_target_weights(writer: CheckpointWriter, request: TargetRequest) -> Weights:
    with about(request.path):
        weights = writer.read_weights()
        if not weights.tensors:
            fix = "Give --into the source's weights in the target's format."
            raise CheckpointError("The target has no weights that the target loads.", fix)
    return weights


def arrange(run: Run, writer: CheckpointWriter, replaced: OptimizerState | None, names: ParameterNames) -> Run:
    try:
        return writer.arrange_tensors(run, replaced)
    except OrderError as error:
        raise names.question_for_the_target(error) from None


def require_a_target_with_it(optimizer: OptimizerState, writer: CheckpointWriter) -> None:
    kind, present = optimizer.kind, {group.kind for group in optimizer.groups if group.parameters}
    fix = "Choose a target that has it, such as --to torch for a script of your own."
    if len(present) > 1 and present != {kinds.MUON, kinds.ADAM_KIND}:
        cause = f"The run trains some parameters with {kind.name} and others with another optimizer."
        raise CheckpointError(cause, "Only Muon moves with an Adam beside it.", path=optimizer.label)
    if kind not in writer.optimizer_kinds():
        cause = f"The run's optimizer is {kind.name}, which lrshim does not write for this target."
        if kind.factors and writer.has_own_models:
            cause += " Adafactor's factored state cannot be split or fused, as this target's parameters are."
        raise CheckpointError(cause, fix, path=optimizer.label)
    if writer.replaced and (kind is kinds.MUON or recognition.is_of_bitsandbytes(writer.replaced.summary)):
        whose = "Muon's state into an existing checkpoint"
        whose = whose if kind is kinds.MUON else f"state into a checkpoint of {writer.replaced.kind}"
        cause = f"lrshim does not put {whose}."
        raise CheckpointError(cause, "Leave out --into, or give it a folder of the weights alone.", path=writer.root)


def require_movable(
    run: Run, source: CheckpointReader, writer: CheckpointWriter, target: Weights, overrides: Overrides
) -> None:
    optimizer, *others = run.optimizers
    accounting.require_all_state_read(optimizer)
    # A weight outside this optimizer is not frozen if another optimizer trains it.
    if others and not (writer.replaced and writer.entry.other_optimizers):
        raise CheckpointError(
            f"The run has a second optimizer, {others[0].label:.200}, whose state the target has no place for.",
            "Give --into a checkpoint that has both, and move each with PATH#SCHEDULER.",
            path=source.root,
        )
    if any(group.kind.counts_steps for group in optimizer.groups) and (
        problem := counters.disagreement(
            source, optimizer.step, run.schedule.step, bool(optimizer.loss_scale), overrides
        )
    ):
        raise CheckpointError(problem.cause, problem.fix, path=optimizer.label)
    is_a_decayed_lion = optimizer.kind is kinds.LION and optimizer.has_weight_decay
    if is_a_decayed_lion and optimizer.bitsandbytes_bits == 32 and _LION_DECAY not in overrides.ignore:
        raise CheckpointError(
            "In bitsandbytes 0.49, 32-bit Lion adds its weight decay to the gradient, which other Lions do not. The "
            "checkpoint does not show which release the run used.",
            f"If it used 0.50.2 or later, or to accept the difference, give --ignore {_LION_DECAY}.",
            path=optimizer.label,
        )
    if optimizer.has_weight_decay and writer.is_decoupled(target) not in (None, optimizer.is_decoupled):
        ways = {
            False: "adds its weight decay to the gradient (Adam, coupled)",
            True: "decays the weights apart (AdamW, decoupled)",
        }
        raise CheckpointError(
            f"The source {ways[bool(optimizer.is_decoupled)]}, and the target {ways[not optimizer.is_decoupled]}, so "
            "the same moments would give other updates.",
            "Give a target with the source's optimizer.",
            path=optimizer.label,
        )


def with_names_and_masters(
    optimizer: OptimizerState, source: CheckpointReader, names: ParameterNames, target: Weights | None = None
) -> tuple[OptimizerState, Weights]:
    """Return the source's optimizer with a name and master weights for each parameter, and the source's weights."""
    assert source.optimizer_files
    optimizer, is_listed = names.name_the_source(optimizer, target or source.optimizer_files.weights)
    accounting.require_distinct_names(optimizer)
    weights = weights_match.source_weights(optimizer, source)
    optimizer = matching.add_master_weights(replace(optimizer, precision=_precision(optimizer, weights)), weights)
    accounting.require_factored_matrices(optimizer)
    if not (optimizer.lists_members or is_listed):
        accounting.require_state_for_each_weight(optimizer, weights, source.optimizer_files.buffers)
    return value_checks.with_checked_values(optimizer), weights


def with_masters_as_wide_as_the_state(optimizer: OptimizerState, writer: CheckpointWriter) -> OptimizerState:
    """Give float32 master weights to a run that has float32 state beside weights in half precision.

    The target then gets its weights in float32. Otherwise it would round the state to their dtype, and in bf16
    `exp_avg_sq` stops decaying. Adafactor is left alone, since it rounds its state in that way on its own resume.
    """
    if optimizer.kind.factors or not writer.casts_state_on_load(optimizer.kind):
        return optimizer

    def widen(parameter: ParameterState) -> ParameterState:
        slot, master = parameter.first_slot, parameter.master_weights
        return replace(parameter, master=master.cast(slot.dtype)) if slot and slot.width > master.width else parameter

    return optimizer.with_parameters(map(widen, optimizer.parameters))


def _precision(optimizer: OptimizerState, weights: Weights) -> str | None:
    """A loss scale shows fp16 only beside float32 weights, since some loops scale the loss in bf16 too."""
    if optimizer.half_precision:
        return optimizer.precision
    dtypes = {tensor.dtype for tensor in weights.tensors.values()}
    if "bfloat16" in dtypes:
        return "bf16"
    if "float16" in dtypes or (optimizer.loss_scale and optimizer.precision is None):
        return "fp16"
    return optimizer.precision


def before_the_first_step(schedule: State, weights: Weights, models: Sequence[Model]) -> OptimizerState:
    decayed = Hyperparameters(**{**_TORCH_DEFAULTS, **optimizer_settings(schedule)})
    model = next((model for model in models if model.groups), models[0] if models else Model.of(weights))
    trained = set(map(parameter_key, next((listed for listed in models if listed.is_stated), model).shapes))
    members = model.groups or [list(model.shapes)]
    if not model.groups and decayed.weight_decay and any(g.options.get("weight_decay") == 0 for g in schedule.groups):
        # A group with no weight decay usually has the vectors.
        members = [
            [n for n, shape in model.shapes.items() if (len(shape or ()) > 1) == is_matrix]
            for is_matrix in (True, False)
        ]
    groups = []
    for index, names in enumerate(members):
        parameters = tuple(ParameterState(name) for name in names if parameter_key(name) in trained)
        groups.append(ParameterGroup(decayed._replace(weight_decay=0.0) if index else decayed, parameters))
    return matching.add_master_weights(OptimizerState(weights.label, tuple(groups), is_decoupled=True), weights)


def notes(run: Run, writer: CheckpointWriter) -> Iterator[str]:
    optimizer = run.optimizer
    if run.master_weights and writer.trains_the_models_weights():
        yield (
            "Build the model in float32, and train with mixed precision. A model in half precision would round the "
            "optimizer's float32 state."
        )
    if optimizer.bitsandbytes_bits == 8:
        yield (
            "The 8-bit state is now in float32, which takes four times the memory and is no longer rounded at each "
            "step."
        )
    if optimizer.keeps_state and (idle := [p.key for p in optimizer.parameters if not p.has_state]):
        yield (
            f"The source has no moments for {len(idle)} parameters, from {idle[0]}, which stay in the groups. "
            "If the target's optimizer leaves them out as frozen, give --names without them."
        )
    if writer.replaced and (others := writer.entry.other_optimizers):
        yield f"The target's other optimizer, {others[0]:.200}, keeps its own state. Move that in a second conversion."
    if writer.replaced and writer.is_decoupled(run.weights) is None and optimizer.has_weight_decay:
        kind = "AdamW" if optimizer.is_decoupled else "Adam with L2 decay"
        yield f"Nothing shows the target's kind of Adam. It has to be {kind}."
