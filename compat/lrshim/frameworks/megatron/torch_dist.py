"""Reads the optimizer's state in Megatron's `torch_dist` format: under the weights' names, or in flat buffers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

from lrshim.errors import CheckpointError
from lrshim.formats import tensors
from lrshim.formats.dcp_items import Items
from lrshim.formats.tensors import Shape, Tensor
from lrshim.formats.torchfile.file import TorchFile
from lrshim.formats.torchfile.nodes import at, view
from lrshim.frameworks.megatron import rank_files, stacks
from lrshim.frameworks.megatron.item_names import BUCKET, BUCKET_SIZES, GATHERED, NAMED, state_tensors
from lrshim.optimizer import flat, incomplete, matching
from lrshim.optimizer.incomplete import IncompleteError
from lrshim.optimizer.kinds import ADAM_KIND, MOMENTUM_BUFFER
from lrshim.optimizer.state import ParameterState, join_shards


class SavedState(NamedTuple):
    parameters: list[ParameterState]
    unread: tuple[str, ...]
    #: Whether the checkpoint shows that no trained parameter is left out.
    is_whole: bool


def by_name(items: Items) -> SavedState:
    """Read `fully_reshardable`, `fully_sharded_model_space`, and the state of an optimizer that is not distributed."""
    named: dict[str, dict[str, str]] = {}
    # A conversion in place leaves the earlier items in the index. The new ones have no prefix, and call the master
    # weights `param`, so they come last in this order and replace the others.
    found = sorted(filter(None, map(NAMED.fullmatch, items.names)), key=lambda m: (not m[1], m[2] == "param"))
    copies = stacks.copies(items)
    for match in (match for match in found if match[3] not in copies):
        named.setdefault(match[3], {})[match[2].removeprefix("fp32_")] = match[0]
    parameters: list[ParameterState] = []
    for name in filter(named.__contains__, stacks.weight_names(items)):
        own, weight = named.pop(name), items.tensor(name)
        needed = (MOMENTUM_BUFFER,) if MOMENTUM_BUFFER in own else ADAM_KIND.slots
        if lacking := next((slot for slot in needed if slot not in own), None):
            raise IncompleteError(f"{name} has no {lacking}.", "Copy the folder again.", path=items.index.folder)
        slots = {slot: _in_shape(items, own[slot], weight.shape) for slot in needed}
        master = _in_shape(items, own.get("param", name), weight.shape)
        if _are_remainders(master, weight):
            raise incomplete.only_remainders(items.index.folder)
        parameters += _by_layer(name, ParameterState(name, slots, master))
    others = (name for name in state_tensors(items) if not (NAMED.fullmatch(name) or BUCKET.fullmatch(name)))
    return SavedState(parameters, (*(item for own in named.values() for item in own.values()), *others), is_whole=False)


def _in_shape(items: Items, name: str, shape: Shape) -> Tensor:
    """Return a slot in its weight's shape.

    `fully_sharded_model_space` cuts the weight into a grid of equal blocks, by layer and by parallel rank, and
    flattens each block. The saved shape is that of the grid, and then the size of a block.
    """
    saved = items.tensor(name)
    if saved.shape == shape:
        return saved
    grid = saved.shape[:-1]
    is_grid = len(grid) == len(shape) and all(n and length % n == 0 for length, n in zip(shape, grid, strict=True))
    if not is_grid or saved.size != math.prod(shape):
        raise IncompleteError(
            f"{name} has the shape {saved.shape}, and its weight has {shape}.",
            "Use another copy of the checkpoint.",
            path=items.index.folder,
        )
    block = tuple(length // n for length, n in zip(shape, grid, strict=True))
    corners = product(*(range(0, length, step) for length, step in zip(shape, block, strict=True)))
    return tensors.tiled(shape, [(corner, saved.part(n * saved.shape[-1], block)) for n, corner in enumerate(corners)])


def _are_remainders(master: Tensor, weight: Tensor) -> bool:
    """Remainders are 16-bit integers, which `fully_reshardable` copies into a tensor of floats."""
    if not master.is_floating:
        return True
    head = tensors.decoded(master.read(0, min(master.size, 64)), master.dtype)
    return (
        weight.dtype == "bfloat16" and bool((head == head.round()).all()) and not matching.begin_alike(master, weight)
    )


def _by_layer(name: str, stacked: ParameterState) -> Iterator[ParameterState]:
    slots = {slot: dict(stacks.layers(name, tensor)) for slot, tensor in stacked.slots.items()}
    for layer, master in stacks.layers(name, stacked.master_weights):
        yield ParameterState(layer, {slot: layers[layer] for slot, layers in slots.items()}, master)


def _join_tiles(shape: Shape, tiles: Mapping[Shape, ParameterState]) -> ParameterState:
    """Return a parameter's state from its tiles, which are keyed by the index of their corner."""
    return join_shards(list(tiles.values()), lambda parts: tensors.tiled(shape, list(zip(tiles, parts, strict=True))))


def in_buckets(items: Items, has_muon: bool = False) -> SavedState:
    """Read the flat forms. The index has each rank's part of each weight, and a buffer has some of those in a row."""
    if has_muon:  # Muon's own state is never flat
        named = by_name(items)
        flat_state = _in_buckets(items, {found[3] for found in map(NAMED.fullmatch, items.names) if found})
        unread = tuple(name for name in (*named.unread, *flat_state.unread) if not NAMED.fullmatch(name))
        return SavedState([*named.parameters, *flat_state.parameters], unread, is_whole=False)
    return _in_buckets(items, set())


def _in_buckets(items: Items, skipped: set[str]) -> SavedState:
    gathered = [_gathered(items, name) for name in items.names if GATHERED.fullmatch(name)]
    flats = [buffer for buffers in gathered for buffer in buffers.flats] or list(_buckets(items))
    chunks = {
        name: items.chunks(name)
        for name in stacks.weight_names(items)
        if not (stacks.is_buffer(name) or name in skipped)
    }
    parts = {(name, corner): tile for name, own in chunks.items() for corner, tile in own}
    found = flat.split_buffers(
        flats,
        parts,
        rank_files.ALIGNMENT,
        bool(gathered),
        lambda part: stacks.position_in_a_buffer(part[0], part[1][0]),
    )
    parameters = list(_whole_parameters(items, chunks, found))
    others = (name for name in state_tensors(items) if not BUCKET.fullmatch(name))
    listed = sum(_total(items.value(name)) for name in items.names if BUCKET_SIZES.fullmatch(name))
    is_whole = bool(gathered) or listed == sum(buffer.master_weights.size for buffer in flats)
    return SavedState(parameters, (*others, *(name for buffers in gathered for name in buffers.unread)), is_whole)


def _whole_parameters(
    items: Items, chunks: Mapping[str, list[tuple[Shape, Tensor]]], found: Mapping[tuple[str, Shape], ParameterState]
) -> Iterator[ParameterState]:
    """Join the state that was found for each chunk of a weight. A weight with no state at all is skipped."""
    for name, own in chunks.items():
        pieces = {corner: found[name, corner] for corner, _ in own if (name, corner) in found}
        if not pieces:
            continue
        if any(corner not in pieces for corner, _ in own):
            raise IncompleteError(
                f"A part of {name} has no moments.", "Copy the folder again.", path=items.index.folder
            )
        yield from _by_layer(name, _join_tiles(items.tensor(name).shape, pieces))


def _buckets(items: Items) -> Iterator[ParameterState]:
    for bucket in dict.fromkeys(found[1] for found in map(BUCKET.fullmatch, items.names) if found):
        names = [f"{bucket}.{slot}" for slot in (*ADAM_KIND.slots, "param")]
        if absent := next((name for name in names if not items.is_tensor(name)), None):
            raise IncompleteError(f"The index lacks {absent}.", "Copy the checkpoint again.", path=items.index.folder)
        slots = {slot: items.tensor(f"{bucket}.{slot}") for slot in ADAM_KIND.slots}
        master = items.tensor(f"{bucket}.param")
        if not master.is_floating:
            raise incomplete.only_remainders(items.index.folder)
        yield ParameterState(f"{items.index.folder}/{bucket}", slots, master)


def _gathered(items: Items, name: str) -> rank_files.Buffers:
    file = TorchFile(*items.index.place(items.index.places.get(name)), with_tensors=True)
    if not view(state := at(file.root, [0])):
        raise CheckpointError(
            f"{name} holds no buffers.", "Use another copy of the checkpoint.", path=items.index.folder
        )
    return rank_files.buffers_in(file, state)


def _total(sizes: Any) -> int:
    """Add up the integers in nested lists and dicts."""
    if isinstance(sizes, (list, dict)):
        return sum(map(_total, sizes.values() if isinstance(sizes, dict) else sizes))
    return sizes if type(sizes) is int else 0
