"""Plans a copy of a target's checkpoint, or of its weights, with the source's schedule and Adam's state in it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from lrshim.errors import CheckpointError, ContradictionError, LrshimError, MissingFactError, about
from lrshim.export import into, receivers, weights_match
from lrshim.export.into import Planned
from lrshim.export.parameter_names import Names
from lrshim.export.request import Target
from lrshim.formats import weights
from lrshim.formats.weights import Weights
from lrshim.optimizer import accounting, matching
from lrshim.optimizer.matching import MatchedState
from lrshim.optimizer.names import parameter_key
from lrshim.optimizer.naming import Model, OrderError
from lrshim.optimizer.state import Hyperparameters, OptimizerState, ParameterGroup, ParameterState
from lrshim.run import counters
from lrshim.run.checkpoint import Checkpoint
from lrshim.run.exported import optimizer_settings
from lrshim.run.given import Given
from lrshim.run.receiver import Receiver
from lrshim.run.store import Store, model_at
from lrshim.run.training import Training
from lrshim.schedule.regroup import regrouped
from lrshim.schedule.state import State
from lrshim.schedule.values import FrozenMap

PADDED = "padded-vocabulary"
_TORCH_DEFAULTS = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.0}


def plan_move(
    state: State, store: Store | None, checkpoint: Checkpoint, target: Target, given: Given, training: Training
) -> Planned:
    """`store` is the source's. Without one, the output has a new optimizer whose moments start at 0."""
    adam = store and source_adam(store, target.is_decoupled)
    with about(target.path):
        receiver, stale = receivers.receiver_at(target, checkpoint)
    names = Names(store, receiver, target)
    try:
        if store and adam:
            receiver, matched = _moved(adam, store, receiver, names, state.step, given)
            training = replace(training, clipping=matched.optimizer.clipping, precision=matched.optimizer.precision)
        else:
            weights_match.require_one_set(receiver.weights)
            held = weights_match.as_parameters(receiver.weights, model_at(receiver.checkpoint.root))
            receiver, matched = replace(receiver, weights=held), _fresh(state, held, list(names.models()))
        planned = _planned(state, receiver, matched, names, target, given, training, is_moved=bool(store))
    except OrderError as error:
        raise names.question_for_the_target(error) from None
    return planned._replace(plan=replace(planned.plan, left_out=planned.plan.left_out | stale))


def source_adam(store: Store, is_decoupled: bool | None) -> OptimizerState:
    adam = store.adam
    if not any(parameter.has_state for parameter in adam.parameters):
        raise CheckpointError(f"{adam.label}: Its optimizer has no moments yet.")
    if is_decoupled is not None and adam.is_decoupled not in (None, is_decoupled):
        raise ContradictionError(f"{adam.label}: It shows another optimizer than --from-optimizer. Leave that out.")
    if is_decoupled is None and adam.is_decoupled is None and adam.has_weight_decay:
        raise MissingFactError(
            f"{adam.label}: It does not show whether weight decay is AdamW's or is added to the gradient. "
            "Give --from-optimizer adamw or --from-optimizer adam. Fused and hybrid Adams are AdamW by default.",
            "from_optimizer",
        )
    groups = tuple(replace(group, origins=(index,)) for index, group in enumerate(adam.groups))
    return replace(adam, groups=groups, is_decoupled=adam.is_decoupled if is_decoupled is None else is_decoupled)


def _moved(
    adam: OptimizerState, store: Store, receiver: Receiver, names: Names, scheduler_step: int, given: Given
) -> tuple[Receiver, MatchedState]:
    """The source's state, accounted for and under the target's names."""
    accounting.require_all_state_read(adam)
    _require_no_other_optimizer(store, receiver)
    if finding := counters.disagreement(store, adam.step, scheduler_step, bool(adam.loss_scale), given):
        raise CheckpointError(f"{adam.label}: {finding.cause} {finding.fix}")
    _require_the_same_decay(adam, receiver)
    adam, is_listed = names.of_source(adam)
    accounting.require_distinct_names(adam)
    own = weights_match.source_weights(adam, store)
    adam = matching.with_masters(replace(adam, precision=_precision(adam, own)), own)
    if not (adam.lists_members or is_listed):
        accounting.require_state_for_each_weight(adam, own, store.buffers)
    accounting.require_usable_values(adam)
    receiver, matched = weights_match.matched(adam, own, receiver)
    if matched.padding and PADDED not in given.ignore:
        why = store.on_padding or receiver.on_padding or "Those rows may take part in the loss."
        raise CheckpointError(
            f"{receiver.weights.label}: {matched.padding[0]} {why} Convert the weights so that both sides have the "
            f"same rows, or accept the difference with --ignore {PADDED}."
        )
    receiver, adam = names.of_target(receiver, matched.optimizer)
    return receiver, matched._replace(optimizer=adam)


def _planned(
    state: State,
    receiver: Receiver,
    matched: MatchedState,
    names: Names,
    target: Target,
    given: Given,
    training: Training,
    is_moved: bool,
) -> Planned:
    source_groups = len(matched.optimizer.groups)
    adam = receiver.grouped(matched.optimizer, names.models)
    proved = receiver.weights
    with about(target.path):
        receiver = replace(receiver, weights=receiver.loadable(matched, names.models))
    state = _in_groups(state, adam, source_groups)
    exported = into.fitted_to(state, receiver.checkpoint, target, given, lambda s: receiver.receive(s, adam))
    exported = into.with_training(exported, receiver.checkpoint, target, training, adam.step)
    launch, loading = exported.conversion.launch, receiver.launch(exported, adam)
    settings = exported.conversion.optimizer if is_moved and launch else {}
    launch = into.merged({**launch, **settings, **launch}, loading)
    exported = replace(exported, conversion=replace(exported.conversion, launch=launch), loading=loading)
    with about(target.path):
        plan = receiver.plan(exported, matched._replace(optimizer=adam), names.models)
    kept = {path for held in receiver.other_forms for path in held.files}
    rivals = proved.files - receiver.weights.files
    if receiver.weights.entry or receiver.weights.home:
        rivals |= weights.rival_files(plan.root, receiver.weights)
    notes = (*matched.padding, *_notes(adam, receiver, is_moved), *plan.notes)
    plan = replace(plan, notes=notes, left_out=plan.left_out | (rivals - kept))
    trained = {parameter.key for parameter in adam.parameters}
    model = Model.of(receiver.weights)
    frozen = [name for name in model.shapes if parameter_key(name) not in trained]
    needed, is_new = (
        receiver.requirements(exported, matched._replace(optimizer=adam)),
        not (receiver.store or receiver.checkpoint.launched or receiver.loads_by_name),
    )
    return Planned(state, exported, plan, receiver.checkpoint, adam, frozen, needed, is_new)


def _require_no_other_optimizer(store: Store, receiver: Receiver) -> None:
    """A weight outside this optimizer is not frozen if another one trains it."""
    others = store.checkpoint.slot.other_optimizers
    if others and not (receiver.store and receiver.store.checkpoint.slot.other_optimizers):
        raise CheckpointError(
            f"{store.checkpoint.root}: The run has a second optimizer, {others[0]:.200}, whose state the target has no "
            "place for. Give --into a checkpoint that has both, and move each with PATH#SCHEDULER."
        )


def _require_the_same_decay(adam: OptimizerState, receiver: Receiver) -> None:
    if adam.has_weight_decay and receiver.is_decoupled not in (None, adam.is_decoupled):
        ways = ("adds its weight decay to the gradient (Adam, coupled)", "decays the weights apart (AdamW, decoupled)")
        raise CheckpointError(
            f"{adam.label}: It {ways[bool(adam.is_decoupled)]}, and the target {ways[not adam.is_decoupled]}, so the "
            "same moments would give other updates. Give a target with the source's optimizer."
        )


def _precision(adam: OptimizerState, held: Weights) -> str | None:
    """A loss scale shows fp16 only beside float32 weights, since some loops scale the loss in bf16 too."""
    if adam.precision in ("fp16", "bf16"):
        return adam.precision
    dtypes = {tensor.dtype for tensor in held.tensors.values()}
    if "bfloat16" in dtypes:
        return "bf16"
    if "float16" in dtypes or (adam.loss_scale and adam.precision is None):
        return "fp16"
    return adam.precision


def _fresh(state: State, held: Weights, known: list[Model]) -> MatchedState:
    """Adam before its first step, on a target's weights."""
    settings = Hyperparameters(**{**_TORCH_DEFAULTS, **optimizer_settings(state)})
    model = next((model for model in known if model.groups), known[0] if known else Model.of(held))
    trained = set(map(parameter_key, next((listed for listed in known if listed.is_stated), model).shapes))
    listed_groups = model.groups or [list(model.shapes)]
    parameters = [
        tuple(ParameterState(name) for name in names if parameter_key(name) in trained) for names in listed_groups
    ]
    groups = (
        ParameterGroup(settings._replace(weight_decay=0.0) if index else settings, own)
        for index, own in enumerate(parameters)
    )
    return MatchedState(matching.with_masters(OptimizerState(held.label, tuple(groups), is_decoupled=True), held), {})


def _in_groups(state: State, adam: OptimizerState, sources: int) -> State:
    """Each of the target's groups follows the curve of the source's group that had its parameters."""
    origins = [group.origins for group in adam.groups]
    if len(state.groups) == sources and any(origins) and "groups" not in state.sources:
        for index, own in enumerate(origins):
            if len({state.groups[origin].rate for origin in own}) > 1:
                raise LrshimError(
                    f"The target's group {index} has parameters that the source trains at different rates. "
                    "Give a checkpoint of torch's or ZeRO's that has the source's groups."
                )
        state = regrouped(state, [own[0] if own else 0 for own in origins])
    state = regrouped(state, len(adam.groups))
    groups = (
        replace(group, options=FrozenMap({**group.options, **own.hyperparameters._asdict()}))
        for group, own in zip(state.groups, adam.groups, strict=True)
    )
    return replace(state, groups=tuple(groups), sources=FrozenMap({**state.sources, "groups": "the parameters"}))


def _notes(adam: OptimizerState, receiver: Receiver, is_moved: bool) -> Iterator[str]:
    if not is_moved:
        listed = ", ".join(f"{name} {value:g}" for name, value in adam.main_hyperparameters._asdict().items())
        yield f"Adam's moments restart, with {listed}."
    if is_moved and (idle := [parameter.key for parameter in adam.parameters if not parameter.has_state]):
        yield (
            f"The source has no moments for {len(idle)} parameters, from {idle[0]}, which stay in the groups. "
            "If the target's optimizer leaves them out as frozen, give --names without them."
        )
    if receiver.store and (others := receiver.store.checkpoint.slot.other_optimizers):
        yield f"The target's other optimizer, {others[0]:.200}, keeps its own state. Move that in a second conversion."
    if receiver.store and receiver.is_decoupled is None and adam.has_weight_decay:
        kind = "AdamW" if adam.is_decoupled else "Adam with L2 decay"
        yield f"Nothing shows the target's kind of Adam. It has to be {kind}."
