"""Splits an optimizer's flat buffers into parameters, by finding the model's weights among the master weights.

Nothing in such a checkpoint records the order of the parameters in a buffer. Where weights have equal values, as norms
do early in a bf16 run, their neighbours in the buffer tell them apart.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Generic, TypeVar

from lrshim.errors import CheckpointError
from lrshim.formats import tensors
from lrshim.formats.tensors import Tensor
from lrshim.optimizer import matching
from lrshim.optimizer.incomplete import IncompleteError, only_remainders
from lrshim.optimizer.state import ParameterState

#: A weight's name, and which part of the weight is meant, since a weight may be saved in several parts.
PartKey = TypeVar("PartKey", bound=tuple[str, Hashable])
#: Sorts parts in the order that a buffer has them.
Position = tuple[int, ...]
#: How many of a part's first values are looked up.
_PREFIX_LENGTH = 4


def split_buffers(
    buffers: Iterable[ParameterState],
    parts: Mapping[PartKey, Tensor],
    alignment: int,
    is_padded_with_zeros: bool,
    position: Callable[[PartKey], Position | None],
) -> dict[PartKey, ParameterState]:
    """Return the optimizer's state for each part of a weight whose values are in one of the buffers.

    A weight starts at a multiple of `alignment`, and its parts follow each other. A part may be in several buffers.
    `position` gives the order of some parts, which every buffer keeps.
    """
    finder = _PartFinder(parts, alignment, is_padded_with_zeros)
    found: dict[PartKey, ParameterState] = {}
    scanned = [(buffer, list(finder.scan(buffer))) for buffer in buffers]
    positions = {key: own for key in parts if (own := position(key)) is not None}
    for (buffer, _), slots in zip(scanned, _told_apart([slots for _, slots in scanned], positions), strict=True):
        for start, keys in slots:
            for key in keys:
                state = replace(buffer.part(start, parts[key].shape), name=_weight_name(key))
                if len(keys) > 1 and key in found and not _have_equal_tensors(found[key], state):
                    raise CheckpointError(
                        f"{_weight_name(keys[0])} has the same values as another weight, so lrshim cannot tell which "
                        "optimizer state belongs to which.",
                        "Convert a later checkpoint, or a checkpoint that saves the state by name.",
                        path=buffer.name,
                    )
                found.setdefault(key, state)
    return found


#: Each index of a buffer at which a part starts, with the parts that have the values there.
_Slots = list[tuple[int, list[PartKey]]]


def _told_apart(buffers: list[_Slots[PartKey]], positions: Mapping[PartKey, Position]) -> list[_Slots[PartKey]]:
    """Return the slots with one part each if the known order decides them all, and otherwise as they are."""
    order = sorted(set(positions.values()))
    narrowed = [_in_order(slots, positions, order) for slots in buffers]
    placed = {keys[0] for slots in narrowed for _, keys in slots if len(keys) == 1}
    # A buffer with no other landmark gets what the others have left.
    narrowed = [
        [(start, [key for key in keys if key not in placed] or keys) for start, keys in slots] for slots in narrowed
    ]
    # A part that is left over is frozen, and a gap in the order could have shifted its neighbours.
    wanted, given = ({key for slots in own for _, keys in slots for key in keys} for own in (buffers, narrowed))
    return narrowed if wanted == given else buffers


def _in_order(
    slots: _Slots[PartKey], positions: Mapping[PartKey, Position], order: Sequence[Position]
) -> _Slots[PartKey]:
    ordered = [(start, keys) for start, keys in slots if all(key in positions for key in keys)]
    landmarks = (order.index(positions[keys[0]]) - index for index, (_, keys) in enumerate(ordered) if len(keys) == 1)
    first = next(landmarks, -1)
    if first < 0 or first + len(ordered) > len(order):
        return slots
    chosen = {
        start: [key for key in keys if positions[key] == own]
        for (start, keys), own in zip(ordered, order[first:], strict=False)
    }
    return [(start, chosen.get(start, keys)) for start, keys in slots] if all(chosen.values()) else slots


def _weight_name(key: tuple[str, Hashable]) -> str:
    return key[0]


class _PartFinder(Generic[PartKey]):
    def __init__(self, parts: Mapping[PartKey, Tensor], alignment: int, is_padded_with_zeros: bool) -> None:
        self._parts, self._alignment, self._is_padded_with_zeros = parts, alignment, is_padded_with_zeros
        #: The parts by their dtype and the length of their prefix, and then by the prefix's bytes.
        self._by_prefix: dict[tuple[str, int], dict[bytes, list[PartKey]]] = {}
        for key, tensor in parts.items():
            length = min(_PREFIX_LENGTH, tensor.size)
            prefixes = self._by_prefix.setdefault((tensor.dtype, length), {})
            prefixes.setdefault(tensor.read(0, length).tobytes(), []).append(key)

    def scan(self, buffer: ParameterState) -> Iterator[tuple[int, list[PartKey]]]:
        """Yield each index in a buffer at which a part starts, with the largest parts that have the values there."""
        master = buffer.master_weights
        start, aligned_from, previous_name = 0, 0, ""
        while start < master.size:
            misalignment = (start - aligned_from) % self._alignment
            keys = list(self._find_at(master, start))
            if misalignment and not self._is_padded_with_zeros:
                # Padding that was never set can hold anything, even a stale copy of another weight.
                keys = [key for key in keys if _weight_name(key) == previous_name]
            if not keys:
                stop = min(master.size, start + self._alignment - misalignment)
                if not misalignment:
                    _require_zeros(buffer, start, stop)
                start, previous_name = stop, ""
                continue
            size = max(self._parts[key].size for key in keys)
            keys = [key for key in keys if self._parts[key].size == size]
            yield start, keys
            if misalignment and _weight_name(keys[0]) != previous_name:
                aligned_from = start
            start, previous_name = start + size, _weight_name(keys[0])

    def _find_at(self, master: Tensor, start: int) -> Iterator[PartKey]:
        """Yield the parts whose values are a rounding of the master weights from index `start` on."""
        import numpy as np

        for (dtype, length), prefixes in self._by_prefix.items():
            with np.errstate(invalid="ignore"):  # padding that was never set can hold a NaN
                prefix = master.cast(dtype).read(start, min(master.size, start + length)).tobytes()
            for key in prefixes.get(prefix, ()):
                part = self._parts[key]
                if start + part.size <= master.size and matching.find_precision(master.part(start, part.shape), part):
                    yield key


def _require_zeros(buffer: ParameterState, start: int, stop: int) -> None:
    """Raise if a range of the buffer that matches no weight holds anything but zeros."""
    if _are_remainders(buffer.master_weights.part(start, (stop - start,))):
        raise only_remainders(buffer.name)
    if any(tensor.read(start, stop).any() for tensor in buffer.all_tensors()):
        raise IncompleteError(
            f"The master weights from index {start} on match no weight of the model.",
            "Copy the checkpoint again.",
            path=buffer.name,
        )


def _are_remainders(master: Tensor) -> bool:
    """Return whether the values are a precision-aware optimizer's 16-bit integers, copied into a buffer of floats."""
    values = tensors.decoded(master.read(0, master.size), master.dtype)
    return bool((values == values.round()).all() and 1 < abs(values).max() <= 1 << 15)


def _have_equal_tensors(one: ParameterState, other: ParameterState) -> bool:
    return all(map(tensors.are_equal, one.all_tensors(), other.all_tensors()))
