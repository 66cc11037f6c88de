"""Compares two runs' weights and optimizer state, whatever their formats are."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from lrshim.checkpoint.reader import CheckpointReader
from lrshim.checkpoint.writer import CheckpointWriter
from lrshim.conversion import source_model, tensors, translation
from lrshim.conversion.parameter_names import ParameterNames
from lrshim.conversion.request import TargetRequest
from lrshim.conversion.source_model import Tensors
from lrshim.formats.plan import NOWHERE
from lrshim.formats.tensors import Tensor, decoded
from lrshim.optimizer.kinds import Settings, kind_with
from lrshim.optimizer.names import parameter_key
from lrshim.optimizer.state import ParameterState


class Side(NamedTuple):
    checkpoint: CheckpointReader
    #: The values of --names, --model-order and --model.
    names: Path | None = None
    model_order: bool = False
    model: Path | None = None


class TensorComparison(NamedTuple):
    #: How many tensors were found equal.
    equal: int
    #: The first tensor that differs, by its name in A, and a sentence on how. Both are None if none does.
    first: str | None = None
    cause: str | None = None


def compare(a: Side, b: Side) -> TensorComparison:
    """Compare every weight and every slot for exact equality. A weight that has master weights is compared by those."""
    a, b = (
        side._replace(checkpoint=side.checkpoint.with_model_folder(_folder(side) or _folder(other)))
        for side, other in ((a, b), (b, a))
    )
    ours, theirs = _read(a), _read(b)
    if a.checkpoint.needs_translation_to(b.checkpoint):
        theirs, their_model = translation.to_canonical(theirs, b.checkpoint, _folder(b) or _folder(a))
        ours, model = translation.to_canonical(ours, a.checkpoint, _folder(a) or _folder(b))
        if model.config.shapes() != their_model.config.shapes():
            return TensorComparison(0, "the model", "The two models have different parameters.")
        as_in_a = model.from_canonical()
        ours, theirs = ours.mapped(as_in_a), theirs.mapped(as_in_a)
    count = 0
    for name, cause in _differences(_by_key(ours, theirs), _by_key(theirs, ours)):
        if cause:
            return TensorComparison(count, name, cause)
        count += 1
    return TensorComparison(count)


def _folder(side: Side) -> Path | None:
    return source_model.model_folder(side.checkpoint, side.model)


def _read(side: Side) -> Tensors:
    source, optimizer = side.checkpoint, None
    if source.optimizer_files and source.optimizer_files.has_moments:
        request = TargetRequest(NOWHERE, "", names=side.names, model_order=side.model_order)
        names = ParameterNames(source, CheckpointWriter.new(""), request, _folder(side))
        optimizer = tensors.with_names_and_masters(source.optimizer, source, names)[0]
    return source_model.read(source, optimizer, _folder(side), None)


#: A weight, with its optimizer's state and settings if it is trained.
_Entry = tuple[Tensor, ParameterState | None, Settings | None]


def _by_key(found: Tensors, other: Tensors) -> dict[str, _Entry]:
    entries: dict[str, _Entry] = {parameter_key(name): (t, None, None) for name, t in found.weights.tensors.items()}
    for group in found.optimizer.groups if found.optimizer else ():
        entries |= {p.key: (p.master_weights, p, group.hyperparameters) for p in group.parameters if p.has_state}
    # A tied weight's second name counts only where the other side has a weight of its own under that name.
    ties = {alias: name for alias, name in found.ties.items() if alias in other.weights.tensors}
    return entries | {parameter_key(alias): entries[parameter_key(name)] for alias, name in ties.items()}


def _differences(ours: dict[str, _Entry], theirs: dict[str, _Entry]) -> Iterator[tuple[str, str | None]]:
    """Yield each tensor's name, and how the tensor differs or None. All weights come before the optimizer's state."""
    for own, other, side in ((ours, theirs, "A"), (theirs, ours, "B")):
        # An adapter's file has none of the frozen base model.
        is_an_adapter = any(".lora_" in key for key in other) and not any(".base_layer." in key for key in other)
        lacking = (key for key, (_, state, _) in own.items() if key not in other and (state or not is_an_adapter))
        yield from ((key, f"Only {side} has {key}.") for key in lacking)
    common = [key for key in ours if key in theirs]
    yield from ((key, _value_difference(key, ours[key][0], theirs[key][0])) for key in common)
    for key in common:
        yield from _state_differences(key, ours[key], theirs[key])


def _state_differences(key: str, ours: _Entry, theirs: _Entry) -> Iterator[tuple[str, str | None]]:
    (_, state, settings), (_, other_state, other_settings) = ours, theirs
    if bool(state) != bool(other_state):
        yield key, f"The weights are equal. Only {'A' if state else 'B'} has optimizer state for {key}."
    if not (state and other_state and settings and other_settings):
        return
    if type(settings) is not type(other_settings):
        yield key, f"A trains {key} with {kind_with(settings).name}, and B with {kind_with(other_settings).name}."
        return
    for slot, tensor in state.saved_tensors.items():
        other = other_state.saved_tensors.get(slot) or other_state.slot_or_zeros(slot)
        yield f"{key}.{slot}", _value_difference(f"The {slot} of {key}", tensor, other)
    values = zip(("step", *settings._fields), (state.step, *settings), (other_state.step, *other_settings), strict=True)
    yield from ((f"{key}.{n}", f"The {n} of {key} is {x!r} in A and {y!r} in B.") for n, x, y in values if x != y)


def _value_difference(name: str, one: Tensor, other: Tensor) -> str | None:
    import numpy as np

    if one.shape != other.shape:
        return f"{name} has the shape {one.shape} in A and {other.shape} in B."
    differing, largest = 0, 0.0
    for ours, theirs in zip(one.blocks(), other.blocks(), strict=True):
        a, b = decoded(ours, one.dtype), decoded(theirs, other.dtype)
        if not np.array_equal(a, b, equal_nan=True):
            differing += int(np.count_nonzero(a != b))
            largest = max(largest, float(np.nanmax(np.abs(a.astype("<f8") - b), initial=0)))
    return f"{name} differs in {differing:,} of its {one.size:,} values, by up to {largest:.3g}." if differing else None
