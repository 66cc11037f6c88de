"""Plans a copy of a target's checkpoint, or of its weights, with the source's schedule and Adam's state in it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from lrshim.errors import CheckpointError, ContradictionError, LrshimError, MissingFactError, about
from lrshim.export import into
from lrshim.export.conversion import targets
from lrshim.formats import weights
from lrshim.formats.plan import Plan
from lrshim.formats.weights import Weights
from lrshim.optimizer import matching, naming
from lrshim.optimizer.adam import Adam, Group, Parameter, Settings, key_of
from lrshim.optimizer.matching import Matched
from lrshim.optimizer.naming import Model
from lrshim.reading.layouts import NoCheckpointError, open_checkpoint
from lrshim.run import registry
from lrshim.run.checkpoint import Checkpoint
from lrshim.run.exported import Export, optimizer_settings
from lrshim.run.given import Given
from lrshim.run.receiver import InPlace, Models, Receiver
from lrshim.run.scheduler import Scheduler
from lrshim.run.store import Store, model_at, models_of, store_of, why_not_built
from lrshim.schedule.regroup import regrouped
from lrshim.schedule.state import State
from lrshim.schedule.values import FrozenMap

_TORCH_DEFAULTS = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.0}


@dataclass(frozen=True)
class Move:
    #: The source's, if its Adam is to move.
    store: Store | None
    layout: str = ""
    names: Path | None = None
    #: What the user says of the source's weight decay.
    is_decoupled: bool | None = None


def source_store(opened: object, label: str) -> Store:
    store = store_of(opened)
    if store is None:
        raise CheckpointError(
            f"{label}: There is no optimizer state in it. Give the whole checkpoint's folder, or leave out --optimizer."
        )
    return store


def plan_move(
    state: State, move: Move, to: str, path: Path, given: Given, tolerance: float | None, carry: bool
) -> tuple[Export, Plan]:
    try:
        return _planned(state, move, to, path, given, tolerance, carry)
    except naming.OrderError as error:
        raise CheckpointError(f"{error} {_ways_to_the_order(move, path)}") from None


def _ways_to_the_order(move: Move, target: Path) -> str:
    listing = f"correct {move.names}, which must have" if move.names else "give --names with a file that has"
    listing += " the parameters' names, one a line, as the optimizer has them, group after group."
    folders = [target, *([move.store.checkpoint.root] if move.store else [])]
    if cause := next(filter(None, map(why_not_built, folders)), None):
        return f"The model would show it. {cause} Or {listing}"
    described = any(map(model_at, folders))
    return f"To settle it, {listing}" if described else f"Put the model's config.json beside its weights, or {listing}"


def _planned(
    state: State, move: Move, to: str, path: Path, given: Given, tolerance: float | None, carry: bool
) -> tuple[Export, Plan]:
    wanted = targets(to, superseded=True)
    adam = move.store and source_adam(move.store, move.is_decoupled)
    with about(path):
        receiver, stale = _receiver(path, wanted, move.layout)
    if receiver.store and not move.store:  # it has that layout already, and keeps its own moments
        return into.plan_into(state, to, path, given, tolerance, carry)
    sides = [(receiver.weights, path), *([(move.store.weights, move.store.checkpoint.root)] if move.store else [])]
    stated = [naming.listed_in(move.names)] if move.names else []

    def models() -> Iterator[Model]:
        yield from models_of(*sides)
        yield from stated

    if adam and move.store:
        adam = naming.named(adam, chain(stated, models_of(*reversed(sides))), move.store.weights)
        _require_the_same_decay(adam, receiver)
        receiver, matched = _matched(adam, move.store, receiver)
    else:
        receiver = replace(receiver, weights=_as_parameters(receiver.weights, model_at(path)))
        matched = _fresh(state, receiver.weights, models, stated)
    sources = len(matched.adam.groups)
    matched = matched._replace(adam=receiver.grouped(matched.adam, models))
    state = _in_groups(state, matched.adam, sources)
    exported = into.fitted_to(
        state, receiver.checkpoint, to, given, tolerance, carry, lambda s: receiver.receive(s, matched.adam)
    )
    settings = exported.conversion.optimizer if move.store else {}
    launch, loading = exported.conversion.launch, receiver.launch(exported, matched.adam)
    launch = _merged({**launch, **(settings if launch else {}), **launch}, loading)
    exported = replace(exported, conversion=replace(exported.conversion, launch=launch), loading=loading)
    with about(path):
        plan = receiver.plan(exported, matched, models)
    notes = (*matched.notes, *_notes(matched.adam, receiver, bool(move.store)), *plan.notes)
    if move.names:
        notes += (f"Where nothing else shows the order of the parameters, it is taken on trust from {move.names}.",)
    plan = replace(plan, notes=notes, left_out=plan.left_out | stale)
    return exported, into.with_notes(plan, state, exported, receiver.checkpoint)


def _merged(base: Mapping[str, Any], added: Mapping[str, Any]) -> dict[str, Any]:
    both = {key: _merged(base[key], added[key]) for key in base.keys() & added.keys() if isinstance(base[key], dict)}
    return {**base, **added, **both}


def source_adam(store: Store, is_decoupled: bool | None) -> Adam:
    adam = store.adam
    if not any(parameter.first for parameter in adam.parameters):
        raise CheckpointError(f"{adam.label}: Its optimizer has no moments yet. Leave out --optimizer.")
    if is_decoupled is not None and adam.is_decoupled not in (None, is_decoupled):
        raise ContradictionError(f"{adam.label}: It shows another optimizer than --from-optimizer. Leave that out.")
    if is_decoupled is None and adam.is_decoupled is None and adam.decays:
        raise MissingFactError(
            f"{adam.label}: It does not show whether weight decay is AdamW's or is added to the gradient. "
            "Give --from-optimizer adamw or --from-optimizer adam. Fused and hybrid Adams are AdamW by default.",
            "from_optimizer",
        )
    groups = tuple(replace(group, origins=(index,)) for index, group in enumerate(adam.groups))
    return replace(adam, groups=groups, is_decoupled=adam.is_decoupled if is_decoupled is None else is_decoupled)


def _receiver(path: Path, wanted: Sequence[Scheduler], layout: str) -> tuple[Receiver, frozenset[Path]]:
    """And the files of another layout that are left behind."""
    try:
        checkpoint = open_checkpoint(path, Given())
    except NoCheckpointError:
        checkpoint = Checkpoint(label=str(path), root=path)
    store = store_of(checkpoint)
    if layout in ("", checkpoint.layout_name) and into.takes(checkpoint, wanted):
        own = (entry.receiver(checkpoint, store, wanted[0].framework) for entry in registry.frameworks())
        if found := next(filter(None, own), store and InPlace(checkpoint, store.weights, store)):
            return _with_weights(found), frozenset()
    held = weights.at(path)
    entries = [wanted[0].framework, *([layout] if layout in registry.NAMES else []), "torch"]
    makers = (registry.framework(name).makers().get(layout if name != layout else "") for name in entries)
    made = next(filter(None, makers))(Checkpoint(label=str(path), root=path), held)
    old = {place.path for place in (*checkpoint.slot.state_at, *(store.holders if store else ()))}
    return _with_weights(made), frozenset(old | set(checkpoint.training_files())) - {
        p.path for p in held.places.values()
    }


def _with_weights(receiver: Receiver) -> Receiver:
    if not receiver.weights.tensors:
        raise CheckpointError(
            "It has no weights that the target loads. Give --into the source's weights in the target's format."
        )
    return receiver


def _require_the_same_decay(adam: Adam, receiver: Receiver) -> None:
    if adam.decays and receiver.is_decoupled not in (None, adam.is_decoupled):
        ways = ("adds its weight decay to the gradient (Adam, coupled)", "decays the weights apart (AdamW, decoupled)")
        raise CheckpointError(
            f"{adam.label}: It {ways[bool(adam.is_decoupled)]}, and the target {ways[not adam.is_decoupled]}, so the "
            "same moments would give other updates. Give a target with the source's optimizer, or drop --optimizer."
        )


def _matched(adam: Adam, store: Store, receiver: Receiver) -> tuple[Receiver, Matched]:
    """By the parameters' names if those fit, and otherwise by the weights' values."""
    own = store.weights
    if not matching.are_all_named_in(own, (parameter for parameter in adam.parameters if not parameter.master)):
        own = _as_parameters(own, model_at(store.checkpoint.root))
    adam = matching.with_masters(replace(adam, precision=_precision(adam, own)), own)
    if not matching.are_all_named_in(receiver.weights, adam.parameters):
        receiver = replace(receiver, weights=_as_parameters(receiver.weights, model_at(receiver.checkpoint.root)))
    target, refusal = receiver.weights, None
    if matching.has_the_same_parameters(adam, target):
        matching.require_the_same_frozen(adam, own, target)
        try:
            return receiver, matching.by_name(adam, target)
        except CheckpointError as error:
            refusal = error  # unless a converter has only reordered some rows
    from lrshim.optimizer import mapping

    try:
        matched = mapping.by_values(adam, own, target, model_at(receiver.checkpoint.root) or Model.of(target))
    except CheckpointError as error:
        raise refusal or error from None
    advice = (store.on_padding or receiver.on_padding) if matched.is_padded else ""
    return receiver, matched._replace(notes=(*matched.notes, *filter(None, [advice])))


def _precision(adam: Adam, weights: Weights) -> str | None:
    """A loss scale shows fp16 only beside float32 weights: bmtrain scales the loss in bf16 too."""
    if adam.precision in ("fp16", "bf16"):
        return adam.precision
    dtypes = {tensor.dtype for tensor in weights.tensors.values()}
    if "bfloat16" in dtypes:
        return "bf16"
    if "float16" in dtypes or (adam.loss_scale and adam.precision is None):
        return "fp16"
    return adam.precision


def _as_parameters(held: Weights, model: Model | None) -> Weights:
    if not (model and model.load):
        return held
    keys = {key_of(model.ties.get(name, name)) for name in held.tensors}
    return held if keys >= set(map(key_of, model.shapes)) else model.load()


def _fresh(state: State, held: Weights, models: Models, stated: Sequence[Model]) -> Matched:
    """Adam before its first step, on a target's weights."""
    settings = Settings(**{**_TORCH_DEFAULTS, **optimizer_settings(state)})
    known = list(models())
    model = next((model for model in known if model.groups), known[0] if known else Model.of(held))
    trained = set(map(key_of, (stated[0] if stated else model).shapes))
    listed_groups = model.groups or [list(model.shapes)]
    parameters = [tuple(Parameter(name) for name in names if key_of(name) in trained) for names in listed_groups]
    groups = (
        Group(settings._replace(weight_decay=0.0) if index else settings, own) for index, own in enumerate(parameters)
    )
    adam = matching.with_masters(Adam(held.label, tuple(groups), is_decoupled=True), held)
    listed = ", ".join(f"{name} {value:g}" for name, value in settings._asdict().items())
    return Matched(adam, {}, (f"Adam's moments restart, with {listed}. To move them, give --optimizer.",))


def _in_groups(state: State, adam: Adam, sources: int) -> State:
    """Each of the target's groups follows the curve of the source's group that had its parameters."""
    origins = [group.origins for group in adam.groups]
    if len(state.groups) == sources and any(origins) and "groups" not in state.sources:
        for index, own in enumerate(origins):
            if len({state.groups[origin].rate for origin in own}) > 1:
                raise LrshimError(
                    f"The target's group {index} has parameters that the source trains at different rates. "
                    "Give a checkpoint of torch's or ZeRO's that has the source's groups, or leave out --optimizer."
                )
        state = regrouped(state, [own[0] if own else 0 for own in origins])
    state = regrouped(state, len(adam.groups))
    groups = (
        replace(group, options=FrozenMap({**group.options, **own.settings._asdict()}))
        for group, own in zip(state.groups, adam.groups, strict=True)
    )
    return replace(state, groups=tuple(groups), sources=FrozenMap({**state.sources, "groups": "the parameters"}))


def _notes(adam: Adam, receiver: Receiver, is_moved: bool) -> Iterator[str]:
    if is_moved and adam.clipping is None and receiver.checkpoint.launched:
        yield "The source does not record its gradient clipping. Launch with the same, whatever the default is."
    if is_moved and (idle := [parameter.key for parameter in adam.parameters if not parameter.first]):
        yield (
            f"The source has no moments for {len(idle)} parameters, from {idle[0]}, which stay in the groups. "
            "If the target's optimizer leaves them out as frozen, give --names without them."
        )
    if receiver.store and receiver.is_decoupled is None and adam.decays:
        kind = "AdamW" if adam.is_decoupled else "Adam with L2 decay"
        yield f"Nothing shows the target's kind of Adam. It has to be {kind}."
