"""Adam's state in Megatron's `torch_dist` format: under the weights' names, or in flat buffers."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

from lrshim.errors import CheckpointError
from lrshim.formats import tensors
from lrshim.formats.dcp_items import Items
from lrshim.formats.tensors import Shape, Tensor
from lrshim.formats.torchfile.file import TorchFile
from lrshim.formats.torchfile.nodes import at, view
from lrshim.frameworks.megatron import rank_files, stacks
from lrshim.optimizer import flat, kinds, matching
from lrshim.optimizer.adam import Parameter
from lrshim.optimizer.kinds import FIRST, SECOND, IncompleteError

_OPTIMIZER = re.compile(r"(?:chained_\d+\.)*optimizer\.")
_NAMED = re.compile(r"((?:chained_\d+\.)*)optimizer\.state\.(exp_avg|exp_avg_sq|param|fp32_param)\.(.+)")
_BUCKET = re.compile(rf"(.*optimizer\.distributed\..*bucket_idx_\d+)\.({FIRST}|{SECOND}|param)")
#: `dp_zero_gather_scatter` saves what the `torch` format has in distrib_optim.pt, as one object for each model rank.
_GATHERED = re.compile(r".*optimizer\.distributed\.dp_group_idx_\d+\.param_state/.*")
_BUCKET_SIZES = re.compile(r".*optimizer\.distributed\.dp_group_idx_\d+\.per_bucket_numel_unpadded/.*")


class State(NamedTuple):
    parameters: list[Parameter]
    unread: tuple[str, ...]
    #: Whether the checkpoint shows that no trained parameter is left out.
    is_whole: bool


def has_moments(items: Items) -> bool:
    return any(_GATHERED.fullmatch(name) for name in items.names) or bool(_state_tensors(items))


def has_masters(items: Items) -> bool:
    return any(found[2].endswith("param") for found in map(_NAMED.fullmatch, items.names) if found)


def _state_tensors(items: Items) -> list[str]:
    return [name for name in items.names if _OPTIMIZER.match(name) and items.is_tensor(name)]


def require_both_moments(items: Items) -> None:
    moments = (name for name in _state_tensors(items) if _NAMED.fullmatch(name) or _BUCKET.fullmatch(name))
    for name in moments:
        for slot in (FIRST, SECOND):
            needed = re.sub(rf"(?<=\.)({FIRST}|{SECOND}|param|fp32_param)(?![^.])", slot, name, count=1)
            if not items.is_tensor(needed):
                raise IncompleteError(f"{items.index.folder}: The index lacks {needed}. Copy the checkpoint again.")


def by_name(items: Items) -> State:
    """Read `fully_reshardable`, `fully_sharded_model_space`, and the state of an optimizer that is not distributed."""
    named: dict[str, dict[str, str]] = {}
    # A conversion in place leaves the earlier items in the index. The new ones have no prefix, and call the master
    # weights `param`, so they come last in this order and replace the others.
    found = sorted(filter(None, map(_NAMED.fullmatch, items.names)), key=lambda m: (not m[1], m[2] == "param"))
    for match in found:
        named.setdefault(match[3], {})[match[2].removeprefix("fp32_")] = match[0]
    parameters: list[Parameter] = []
    for name in filter(named.__contains__, stacks.weight_names(items)):
        own, weight = named.pop(name), items.tensor(name)
        if lacking := next((slot for slot in (FIRST, SECOND) if slot not in own), None):
            raise IncompleteError(f"{items.index.folder}: {name} has no {lacking}. Copy the folder again.")
        held = [_in_shape(items, item, weight.shape) for item in (own[FIRST], own[SECOND], own.get("param", name))]
        if _are_remainders(held[2], weight):
            raise kinds.only_remainders(items.index.folder)
        parameters += _by_layer(name, held)
    others = (name for name in _state_tensors(items) if not (_NAMED.fullmatch(name) or _BUCKET.fullmatch(name)))
    return State(parameters, (*(item for own in named.values() for item in own.values()), *others), is_whole=False)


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
            f"{items.index.folder}: {name} has the shape {saved.shape}, and its weight has {shape}. Use another copy "
            "of the checkpoint."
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


def _by_layer(name: str, held: Sequence[Tensor]) -> Iterator[Parameter]:
    for (own, first), (_, second), (_, master) in zip(*(stacks.layers(name, tensor) for tensor in held), strict=True):
        yield Parameter(own, first, second, master)


def in_buckets(items: Items) -> State:
    """Read the flat forms. The index has each rank's part of each weight, and a buffer has some of those in a row."""
    gathered = [_gathered(items, name) for name in items.names if _GATHERED.fullmatch(name)]
    flats = [buffer for buffers in gathered for buffer in buffers.flats] or list(_buckets(items))
    chunks = {name: items.chunks(name) for name in stacks.weight_names(items) if not stacks.is_buffer(name)}
    parts = {(name, corner): tile for name, own in chunks.items() for corner, tile in own}
    found = flat.found_in(flats, parts, rank_files.ALIGNMENT, is_padded_with_zeros=bool(gathered))
    parameters: list[Parameter] = []
    for name, own in chunks.items():
        pieces = [(corner, found[name, corner].whole) for corner, _ in own if (name, corner) in found]
        if not pieces:
            continue
        if len(pieces) < len(own):
            raise IncompleteError(f"{items.index.folder}: A part of {name} has no moments. Copy the folder again.")
        shape = items.tensor(name).shape
        held = [tensors.tiled(shape, [(corner, whole[slot]) for corner, whole in pieces]) for slot in range(3)]
        parameters += _by_layer(name, held)
    others = (name for name in _state_tensors(items) if not _BUCKET.fullmatch(name))
    listed = sum(_total(items.value(name)) for name in items.names if _BUCKET_SIZES.fullmatch(name))
    is_whole = bool(gathered) or listed == sum(buffer.whole[2].size for buffer in flats)
    return State(parameters, (*others, *(name for buffers in gathered for name in buffers.unread)), is_whole)


def _buckets(items: Items) -> Iterator[Parameter]:
    for bucket in dict.fromkeys(found[1] for found in map(_BUCKET.fullmatch, items.names) if found):
        names = [f"{bucket}.{slot}" for slot in (FIRST, SECOND, "param")]
        if absent := next((name for name in names if not items.is_tensor(name)), None):
            raise IncompleteError(f"{items.index.folder}: The index lacks {absent}. Copy the checkpoint again.")
        first, second, master = map(items.tensor, names)
        if not master.is_floating:
            raise kinds.only_remainders(items.index.folder)
        yield Parameter(f"{items.index.folder}/{bucket}", first, second, master)


def _gathered(items: Items, name: str) -> rank_files.Buffers:
    file = TorchFile(*items.index.place(items.index.places.get(name)), with_tensors=True)
    if not view(state := at(file.root, [0])):
        raise CheckpointError(f"{items.index.folder}: {name} holds no buffers. Use another copy of the checkpoint.")
    return rank_files.buffers_in(file, state)


def _total(sizes: Any) -> int:
    """Add up the integers in nested lists and dicts."""
    if isinstance(sizes, (list, dict)):
        return sum(map(_total, sizes.values() if isinstance(sizes, dict) else sizes))
    return sizes if type(sizes) is int else 0
