"""Joins ZeRO's shards, of which each data-parallel rank saves one."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from lrshim.errors import CheckpointError
from lrshim.formats import tensors
from lrshim.formats.scalars import as_count
from lrshim.formats.tensors import Shape, Tensor
from lrshim.formats.torchfile.file import TorchFile
from lrshim.formats.torchfile.nodes import Opaque, at, view
from lrshim.formats.torchfile.storages import size_of
from lrshim.frameworks.deepspeed.settings import SavedConfig
from lrshim.optimizer import state_dict
from lrshim.optimizer.incomplete import IncompleteError
from lrshim.optimizer.kinds import MOMENTUM_BUFFER, MUON
from lrshim.optimizer.names import strip_wrappers
from lrshim.optimizer.state import OptimizerState, ParameterState, join_shards

INNER = "optimizer_state_dict"
Shapes = dict[str, Shape]
_Item = TypeVar("_Item")


class Joined(NamedTuple):
    optimizer: OptimizerState
    #: The first rank's file, and the state of the engine's optimizer wrapper in that file.
    file: TorchFile
    wrapper: Mapping[Any, Any]


class _Shard(NamedTuple):
    """One rank's file, with a flat slice for each group; at stage 3, for each part of a group."""

    file: TorchFile
    top: Mapping[Any, Any]
    optimizer: OptimizerState
    masters: list[Tensor | None]


def listed_shapes(model: TorchFile) -> list[Shapes]:
    """Return the parameters that a model file lists for each group or, at stage 3, for each part of a group."""
    listed = at(model.root, ["param_shapes"])
    shapes = [{str(k): size_of(v) for k, v in view(part).items()} for part in listed] if type(listed) is list else []
    if not shapes or any(None in part.values() for part in shapes):
        raise CheckpointError(
            "The file does not list its parameters.", "Save it with a later DeepSpeed.", path=model.label
        )
    return shapes  # type: ignore[return-value]


def by_groups(
    parts: Sequence[Sequence[_Item]], counts: Sequence[int], model: TorchFile, counted_in: Path
) -> list[list[_Item]]:
    """Return the items of the parts that a model file lists, in groups of as many parts as another file counts."""
    if sum(counts) != len(parts):
        raise IncompleteError(
            f"The file is not of the same run as {counted_in.name}.", "Copy both again.", path=model.label
        )
    each = iter(parts)
    return [[item for _ in range(count) for item in next(each)] for count in counts]


def join(paths: Sequence[Path], model: TorchFile) -> Joined:
    """Return the state of the parameters that a model file lists, from the shards in the order of their ranks."""
    if not paths:
        raise IncompleteError("This rank has no optimizer state.", "Copy the checkpoint again.", path=model.label)
    shards, all_shapes = [_shard(path) for path in paths], listed_shapes(model)
    lead = shards[0]
    _require_one_whole_save(shards, len(all_shapes))
    split = _interleaved if "fp32_flat_groups" in lead.top else _by_mappings
    if "zero_stage" in lead.top and split is _by_mappings and not SavedConfig.of(model).offloads_the_optimizer:
        shards = _with_muons_partitions(shards, all_shapes)
    parts = [list(split(shards, index, shapes)) for index, shapes in enumerate(all_shapes)]
    own = by_groups(parts, [len(group.parameters) for group in lead.optimizer.groups], model, paths[0])
    groups = tuple(replace(g, parameters=tuple(named)) for g, named in zip(lead.optimizer.groups, own, strict=True))
    listed = {name for shapes in all_shapes for name in shapes}
    unread = tuple(dict.fromkeys(name for shard in shards for name in _unread(shard, listed)))
    return Joined(
        replace(lead.optimizer, label=str(paths[0].parent), groups=groups, unread=unread), lead.file, lead.top
    )


def _require_one_whole_save(shards: Sequence[_Shard], group_count: int) -> None:
    for file, top, optimizer, masters in shards:
        counts = file.plain(top.get("partition_count"))
        has_each_part = len(masters) == group_count == len(list(optimizer.parameters))
        is_alike = optimizer.step == shards[0].optimizer.step and has_each_part
        if not (is_alike and all(masters) and set(counts if type(counts) is list else [counts]) == {len(shards)}):
            raise mismatched(file)
        if optimizer.step and not all(flat.has_state for flat in optimizer.parameters):
            raise IncompleteError(
                "A slice of this shard has no moments, as partial offload saved it in earlier releases.",
                "Use a checkpoint that has all of the optimizer's state.",
                path=file.label,
            )


def _with_muons_partitions(shards: Sequence[_Shard], all_shapes: Sequence[Shapes]) -> list[_Shard]:
    """Cut each momentum buffer to its rank's partition.

    At stages 1 and 2, a rank keeps Muon's momentum for the whole of each matrix that its partition touches.
    """
    if shards[0].optimizer.kind is not MUON:
        return list(shards)
    taken: Counter[str] = Counter()
    cut = []
    for shard in shards:
        flats = list(shard.optimizer.parameters)
        for index, (flat, shapes) in enumerate(zip(flats, all_shapes, strict=True)):
            if not (buffer := flat.slots.get(MOMENTUM_BUFFER)):
                continue
            record = view(at(shard.top, ("param_slice_mappings", index)))
            spans = sorted((*_span(address), name) for name, address in record.items() if name in shapes)
            if buffer.size != sum(math.prod(shapes[name]) for *_, name in spans):
                raise mismatched(shard.file)
            pieces, first, end = [], 0, 0
            for start, count, name in spans:
                pieces += [
                    tensors.filled((start - end,)).cast(buffer.dtype),
                    buffer.part(first + taken[name], (count,)),
                ]
                first, end = first + math.prod(shapes[name]), start + count
                taken[name] += count
            flats[index] = replace(flat, slots={MOMENTUM_BUFFER: tensors.joined([p for p in pieces if p.size])})
        cut.append(shard._replace(optimizer=shard.optimizer.with_parameters(flats)))
    return cut


def by_rank(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: [int(number) for number in re.findall(r"\d{1,9}", path.name)])


def mismatched(file: TorchFile) -> IncompleteError:
    return IncompleteError(
        "This shard is not of the same run and step as the rest.", "Copy them again.", path=file.label
    )


def _shard(path: Path) -> _Shard:
    file = TorchFile(path, with_tensors=True)
    top = view(at(file.root, [INNER]))
    listed = top.get("fp32_flat_groups", top.get("single_partition_of_fp32_groups"))
    optimizer = state_dict.read(file, top.get("base_optimizer_state", top.get(INNER)))
    return _Shard(file, top, optimizer, [file.tensor(node) for node in listed] if type(listed) is list else [])


def _unread(shard: _Shard, listed: Collection[str]) -> Iterator[str]:
    """Yield the slots that Adam does not have, and the pieces of parameters that the model file does not list."""
    yield from shard.optimizer.unread
    for record in shard.top.get("param_slice_mappings") or ():
        yield from (str(name) for name in view(record) if name not in listed)


def _step(shards: Sequence[_Shard], index: int) -> int:
    return list(shards[0].optimizer.parameters)[index].step


def _piece(shard: _Shard, index: int, start: int, count: int) -> ParameterState:
    flat = ParameterState(slots=list(shard.optimizer.parameters)[index].slots, master=shard.masters[index])
    if any(start + count > tensor.size for tensor in flat.all_tensors()):
        raise mismatched(shard.file)
    return flat.part(start, (count,))


def _joined(name: str, shape: Shape, pieces: Sequence[ParameterState], step: int) -> ParameterState:
    if not pieces:
        return ParameterState(strip_wrappers(name), master=tensors.filled(shape), step=step)
    whole = join_shards(pieces, lambda parts: tensors.joined(parts).part(0, shape))
    return ParameterState(strip_wrappers(name), whole.slots, whole.master, step)


def _by_mappings(shards: Sequence[_Shard], index: int, shapes: Shapes) -> Iterator[ParameterState]:
    """Yield a group's parameters at stage 1 or 2, from each rank's record of its slices, which allows for padding."""
    records = [view(at(shard.top, ("param_slice_mappings", index))) for shard in shards]
    if not any(records):
        raise CheckpointError(
            "The file has no slice mappings.", "Save it with DeepSpeed 0.7 or later.", path=shards[0].file.label
        )
    for name, shape in shapes.items():
        spans = [(shard, _span(record[name])) for shard, record in zip(shards, records, strict=True) if name in record]
        if sum(count for _, (_, count) in spans) != math.prod(shape):
            raise mismatched((spans[-1][0] if spans else shards[-1]).file)
        yield _joined(name, shape, [_piece(shard, index, *span) for shard, span in spans], _step(shards, index))


def _span(address: Any) -> tuple[int, int]:
    fields = view(address) or dict(
        zip(("numel", "start"), address.args if type(address) is Opaque else (), strict=False)
    )
    return as_count(fields.get("start")) or 0, as_count(fields.get("numel")) or 0


def _interleaved(shards: Sequence[_Shard], index: int, shapes: Shapes) -> Iterator[ParameterState]:
    """Yield a group's parameters at stage 3, where each rank has an equal slice of every parameter."""
    counts = [-(-math.prod(shape) // len(shards)) for shape in shapes.values()]
    for shard in shards:
        if (master := shard.masters[index]) and master.size != sum(counts):
            raise mismatched(shard.file)
    start = 0
    for (name, shape), count in zip(shapes.items(), counts, strict=True):
        yield _joined(name, shape, [_piece(shard, index, start, count) for shard in shards], _step(shards, index))
        start += count
