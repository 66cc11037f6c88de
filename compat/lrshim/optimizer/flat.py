"""Finds whole weights in a flat buffer of masters, whose order nothing records."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TypeVar

from lrshim.errors import CheckpointError
from lrshim.formats import tensors
from lrshim.formats.tensors import Tensor
from lrshim.optimizer import matching
from lrshim.optimizer.kinds import IncompleteError, only_remainders
from lrshim.optimizer.state import ParameterState

#: A weight's name, and which part of it this is.
Part = TypeVar("Part", bound=tuple[str, Hashable])
_HEAD = 4


def found_in(
    flats: Iterable[ParameterState], parts: Mapping[Part, Tensor], alignment: int, is_padded_with_zeros: bool
) -> dict[Part, ParameterState]:
    """Each weight starts at a multiple of `alignment`, and its parts follow each other. One may be in several flats."""
    import numpy as np

    by_head: dict[tuple[str, int], dict[bytes, list[Part]]] = {}
    for key, tensor in parts.items():
        count = min(_HEAD, tensor.size)
        by_head.setdefault((tensor.dtype, count), {}).setdefault(tensor.read(0, count).tobytes(), []).append(key)

    def at(master: Tensor, start: int) -> Iterator[Part]:
        for (dtype, count), heads in by_head.items():
            with np.errstate(invalid="ignore"):  # padding that was never set can hold a NaN
                head = master.cast(dtype).read(start, min(master.size, start + count)).tobytes()
            for key in (key for key in heads.get(head, ()) if start + parts[key].size <= master.size):
                if matching.precision_of(master.part(start, parts[key].shape), parts[key]):
                    yield key

    found: dict[Part, ParameterState] = {}
    for flat in flats:
        master, start, base, last = flat.master_weights, 0, 0, ""
        while start < master.size:
            is_aligned = (start - base) % alignment == 0
            # Padding that was never set can hold anything, a stale copy of a weight too.
            keys = [key for key in at(master, start) if is_aligned or is_padded_with_zeros or key[0] == last]
            if not keys:
                stop = min(master.size, start + alignment - (start - base) % alignment)
                if is_aligned and _are_remainders(master.part(start, (stop - start,))):
                    raise only_remainders(flat.name)
                if is_aligned and any(tensor.read(start, stop).any() for tensor in flat.all_tensors()):
                    raise IncompleteError(
                        f"{flat.name}: The master weights from index {start} on match no weight of the model. "
                        "Copy the checkpoint again."
                    )
                start, last = stop, ""
                continue
            keys = [key for key in keys if parts[key].size == max(parts[other].size for other in keys)]
            for key in keys:
                piece = replace(flat.part(start, parts[key].shape), name=key[0])
                if len(keys) > 1 and key in found and not are_equal(found[key], piece):
                    raise CheckpointError(
                        f"{flat.name}: {keys[0][0]} has the same values as another weight, so nothing shows whose "
                        "moments are whose. Convert a later checkpoint, or one that has them by name."
                    )
                found.setdefault(key, piece)
            base = start if not is_aligned and keys[0][0] != last else base
            start, last = start + parts[keys[0]].size, keys[0][0]
    return found


def _are_remainders(masters: Tensor) -> bool:
    """Whether these are the 16-bit integers of a precision-aware optimizer, copied into a buffer of floats."""
    values = tensors.decoded(masters.read(0, masters.size), masters.dtype)
    return bool((values == values.round()).all() and 1 < abs(values).max() <= 1 << 15)


def are_equal(one: ParameterState, other: ParameterState) -> bool:
    return all(map(tensors.are_equal, one.all_tensors(), other.all_tensors()))
