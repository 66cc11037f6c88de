"""Accounts for every tensor of a move, whatever the layouts are. A leftover tensor is named in an error."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from lrshim.errors import CheckpointError
from lrshim.formats import tensors
from lrshim.formats.tensors import Tensor
from lrshim.formats.weights import Weights
from lrshim.optimizer import matching
from lrshim.optimizer.matching import MatchedState
from lrshim.optimizer.names import parameter_key
from lrshim.optimizer.naming import Model
from lrshim.optimizer.state import OptimizerState
from lrshim.optimizer.value_index import ValueIndex


def require_all_state_read(optimizer: OptimizerState) -> None:
    if optimizer.unread:
        others = f" and {len(optimizer.unread) - 1} more" if len(optimizer.unread) > 1 else ""
        raise CheckpointError(
            f"The optimizer's state has {optimizer.unread[0]:.200}{others}, which lrshim cannot give to any parameter "
            "and would lose.",
            path=optimizer.label,
        )


def require_distinct_names(optimizer: OptimizerState) -> None:
    for key, count in Counter(parameter.key for parameter in optimizer.parameters).items():
        if count > 1:
            raise CheckpointError(f"The optimizer has {count} parameters named {key}.", path=optimizer.label)


def require_factored_matrices(optimizer: OptimizerState) -> None:
    matrices = (p for p in optimizer.parameters if p.has_state and len(p.master_weights.shape) > 1)
    if optimizer.kind.factors and (flat := next((p for p in matrices if not p.factors), None)):
        cause = f"Adafactor had {flat.name} as a flat shard, and so kept other state than it keeps for a matrix."
        raise CheckpointError(cause, path=optimizer.label)


def require_state_for_each_weight(optimizer: OptimizerState, weights: Weights, buffers: Collection[str]) -> None:
    """Raise if a weight that is not among `buffers` has no optimizer state.

    This is for a layout whose groups do not list their members, where missing state does not show a frozen parameter.
    """
    known = {parameter.key for parameter in optimizer.parameters} | set(map(parameter_key, buffers))
    if absent := [key for key in matching.distinct_weights(optimizer, weights) if key not in known]:
        others = f" and {len(absent) - 1} more weights" if len(absent) > 1 else ""
        raise CheckpointError(
            f"There is no optimizer state for {absent[0]}{others}, and this layout does not record which parameters "
            "are frozen.",
            "If the run froze them, give --names with a file that lists the trained parameters, one a line.",
            path=optimizer.label,
        )


def have_equal_totals(one: OptimizerState, other: OptimizerState) -> bool:
    """Return whether each slot has the same sum of absolute values in two optimizers.

    That shows equal state without knowing the parameters' names or their order.
    """

    def sum_slot(optimizer: OptimizerState, slot: str) -> float:
        slots = (own for parameter in optimizer.parameters if (own := parameter.saved_tensors.get(slot)))
        blocks = (tensors.decoded(block, tensor.dtype) for tensor in slots for block in tensor.blocks())
        return sum(float(abs(block).sum(dtype="<f8")) for block in blocks)

    slot_names = {slot for own in (one, other) for parameter in own.parameters for slot in parameter.saved_tensors}
    return all(math.isclose(sum_slot(one, slot), sum_slot(other, slot), rel_tol=1e-6) for slot in slot_names)


def with_tied_copies(matched: MatchedState, source: Weights, target: Weights, model: Model | None) -> MatchedState:
    """Return `matched` with the master weights of a tied weight under each name that the target's file has for it.

    Otherwise a stale copy that is loaded second would overwrite the master weights. Equal values alone do not show a
    tie. Shared storage does, and so does the model, or a name that the source did not save.
    """
    trained_names = matching.weights_names(matched.optimizer, target)
    masters = {trained_names[p.key]: p.master_weights for p in matched.optimizer.parameters}
    tie_of = _merge_ties([Model.of(source).ties, Model.of(target).ties, model.ties if model else {}])
    trained_by_tie = {tie_of[parameter_key(name)]: name for name in masters if parameter_key(name) in tie_of}
    source_keys = matching.by_key(source).keys()
    index = ValueIndex({name: target.tensors[name] for name in matched.rounded})
    rounded = dict(matched.rounded)
    for name, tensor in _select_untrained(target, masters).items():
        key = parameter_key(name)
        tied_to = trained_by_tie.get(tie_of.get(key, ""))
        if tied_to and not matching.are_same_weight(masters[tied_to], tensor):
            raise matching.OtherWeightsError(matched.optimizer, target, name)
        is_known_untied = model or (source.is_ordered and key in source_keys) or len(tensor.shape) < 2
        if not (tied_to or is_known_untied):
            tied_to = _find_equal_master(tensor, masters, index)
            if tied_to and key in source_keys:
                raise CheckpointError(
                    f"{name} has the values of {tied_to}, and nothing shows whether the two are tied or one is frozen.",
                    "Put the model's config.json beside the weights, or give them in float32.",
                    path=target.label,
                )
        if tied_to in matched.rounded:
            rounded[name] = matched.rounded[tied_to]
    return matched._replace(rounded=rounded)


def _select_untrained(weights: Weights, trained_names: Collection[str]) -> dict[str, Tensor]:
    return {name: t for name, t in weights.tensors.items() if name not in trained_names and t.size and t.is_floating}


def _find_equal_master(weight: Tensor, masters: Mapping[str, Tensor], index: ValueIndex) -> str | None:
    """Return the name of the first indexed weight whose master weights have this weight's shape and values, or None."""
    for name in sorted(index.find_roundings(weight)):
        if masters[name].shape == weight.shape and matching.are_same_weight(masters[name], weight):
            return name
    return None


def _merge_ties(all_ties: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Return, for each key of a tied weight, one key that stands for all keys of that weight."""
    representatives: dict[str, str] = {}
    for ties in all_ties:
        for alias, name in ties.items():
            old = representatives.setdefault(parameter_key(alias), parameter_key(alias))
            new = representatives.setdefault(parameter_key(name), parameter_key(name))
            representatives = {key: new if current == old else current for key, current in representatives.items()}
    return representatives


def require_each_trainable(optimizer: OptimizerState, source: Weights, target: Weights, model: Model) -> None:
    """Raise unless each parameter of the target's model has optimizer state, or is a weight that the source froze."""
    trained = {parameter_key(model.ties.get(str(p.name), p.key)) for p in optimizer.parameters}
    saved = matching.by_key(source).keys() - set(map(parameter_key, Model.of(source).ties))
    for key in map(parameter_key, model.shapes):
        if key not in trained and key not in saved:
            raise CheckpointError(
                f"The model has the parameter {key}, which the source neither trains nor has frozen.",
                "Give the source's own model, with the same weights tied.",
                path=target.label,
            )
