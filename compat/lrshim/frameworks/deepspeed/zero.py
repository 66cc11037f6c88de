"""Reads Adam's state from an engine's checkpoint: at any ZeRO stage, or universal."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from lrshim.checkpoint.optimizer_files import OptimizerFiles
from lrshim.errors import CheckpointError
from lrshim.formats import tensors
from lrshim.formats.scalars import as_count
from lrshim.formats.tensors import Shape, Tensor
from lrshim.formats.torchfile.file import TorchFile
from lrshim.formats.torchfile.nodes import Opaque, at, view
from lrshim.formats.torchfile.storages import size_of
from lrshim.formats.weights import Weights
from lrshim.frameworks.deepspeed.files import UNIVERSAL, is_engine_file, model_files
from lrshim.frameworks.deepspeed.settings import SavedConfig
from lrshim.optimizer import naming, state_dict
from lrshim.optimizer.kinds import ADAM_KIND, EXP_AVG, IncompleteError, as_incomplete
from lrshim.optimizer.names import parameter_key, strip_wrappers
from lrshim.optimizer.state import OptimizerState, ParameterState, join_shards
from lrshim.run.saved_run import SchedulerEntry

INNER, MASTER = "optimizer_state_dict", "fp32"
_UNIVERSAL_SLOTS = (*ADAM_KIND.slots, MASTER, "step")
Shapes = dict[str, Shape]


class _Shard(NamedTuple):
    """One rank's file, with a flat slice for each group; at stage 3, for each part of a group."""

    file: TorchFile
    top: Mapping[Any, Any]
    optimizer: OptimizerState
    masters: list[Tensor | None]


class EngineFiles(OptimizerFiles):
    @classmethod
    def holds(cls, entry: SchedulerEntry) -> bool:
        return is_engine_file(entry.groups_at[0][0].place.path)

    @cached_property
    def _paths(self) -> list[Path]:
        """The optimizer's files, by rank. If the step was saved in two forms, these are the first form's."""
        paths = list(dict.fromkeys(place.path for place in self.places))
        return _by_rank(path for path in paths if path.parent == paths[0].parent)

    @property
    def _is_universal(self) -> bool:
        return self._paths[0].match(UNIVERSAL)

    @property
    def _is_sharded(self) -> bool:
        return self._paths[0].name.endswith("_optim_states.pt")

    @property
    def is_tied_to_its_ranks(self) -> bool:
        return self._is_sharded

    @property
    def tag(self) -> Path:
        return self._paths[0].parents[1 if self._is_universal else 0]

    @property
    def layout(self) -> str:
        if self._is_sharded:
            return f"ZeRO's shards, for {len(self._paths)} rank{'s' if len(self._paths) > 1 else ''}"
        return "a universal checkpoint" if self._is_universal else "the engine's model file"

    @property
    def has_moments(self) -> bool:
        return any(self.tag.glob(f"zero/*/{EXP_AVG}.pt")) if self._is_universal else super().has_moments

    @property
    def keeps_master_weights(self) -> bool:
        return self._is_universal or self._is_sharded or INNER in self.places[0].keys

    @cached_property
    def model(self) -> TorchFile:
        return TorchFile(model_files(self.tag)[0], with_tensors=True)

    @cached_property
    def _saved_config(self) -> SavedConfig:
        return SavedConfig.of(self.model)

    @property
    def config(self) -> Mapping[str, Any]:
        return self._saved_config.values

    @cached_property
    def weights(self) -> Weights:
        """The model file's weights. At stage 3 the trained weights are empty, and show only the model's order."""
        module = view(at(self.model.root, ["module"]))
        held = {str(name): tensor for name, node in module.items() if (tensor := self.model.tensor(node))}
        return Weights(self.model.label, {**held, **self._frozen()}, is_ordered=True)

    def whole_weights(self) -> Weights:
        """Stage 3 and a universal checkpoint have a trained weight only as its master weights."""
        from lrshim.checkpoint import weight_files

        held, ties = dict(self.weights.tensors), view(self.model.plain(at(self.model.root, ["shared_params"])))
        if self._is_universal and not held.keys() >= {name for shapes in self._shapes for name in shapes}:
            held = {**weight_files.find(self.tag.parent).tensors, **held}  # the frozen weights are beside it
        elif all(tensor.size for tensor in held.values()):
            return self.weights
        held |= self._masters_for(held)
        for alias, name in ties.items():
            # Either name of the two may be the one that the optimizer has.
            if tied := next((held[own] for own in (name, alias) if own in held and held[own].size), None):
                held |= {alias: tied, name: tied}
        if empty := next((name for name, tensor in held.items() if tensor.is_floating and not tensor.size), None):
            cause = f"No shard has the values of {empty}."
            raise CheckpointError(cause, "Save the run without exclude_frozen_parameters.", path=self.tag)
        return Weights(self.model.label, held, is_ordered=held.keys() == self.weights.tensors.keys())

    def _masters_for(self, held: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the master weights, in the model's dtype, of each parameter that has no values in `held`."""
        dtype = self.state.dtype
        saved = {parameter_key(name): name for name in held}
        masters = {saved.get(p.key, str(p.name)): p.master for p in self.state.parameters if p.master}
        return {name: master.cast(dtype) for name, master in masters.items() if name not in held or not held[name].size}

    def _frozen(self) -> dict[str, Tensor]:
        """Return the frozen weights of stage 3, of which every rank's model file has one slice."""
        shapes = view(at(self.model.root, ["frozen_param_shapes"]))
        if not (shapes and self.model.path.name.startswith("zero_pp")):
            return {}
        ranks = [TorchFile(path, with_tensors=True) for path in _by_rank(model_files(self.tag))]
        found = {}
        for name, size in shapes.items():
            pieces = [file.tensor(at(file.root, ("frozen_param_fragments", name))) for file in ranks]
            whole, shape = tensors.joined([piece for piece in pieces if piece] or [tensors.filled((0,))]), size_of(size)
            if shape is None or whole.size < math.prod(shape):
                raise _mismatched(ranks[-1])
            found[str(name)] = whole.part(0, shape)
        return found

    def read(self) -> OptimizerState:
        is_split = len({re.sub(r".*mp_rank_", "", path.name) for path in model_files(self.tag)}) > 1
        if is_split or any(self.tag.glob("layer_*")) or any(self.tag.glob("expp_rank_*")):
            raise CheckpointError(
                "The model is split by tensor, pipeline or expert parallelism. lrshim joins only ZeRO's shards.",
                path=self.tag,
            )
        self._saved_config.require_movable(self.tag)
        if self._is_universal:
            return self._universal()
        return self._sharded() if self._is_sharded else self._unsharded()

    def _with_settings(self, optimizer: OptimizerState, file: TorchFile, wrapper: Mapping[Any, Any]) -> OptimizerState:
        """`wrapper` is the state of the engine's optimizer wrapper, which is in `file`."""
        config = self._saved_config
        return replace(
            optimizer,
            is_decoupled=config.is_decoupled if optimizer.is_decoupled is None else optimizer.is_decoupled,
            loss_scale=config.loss_scale(file, wrapper),
            clipping=config.clipping(wrapper),
            precision=config.precision,
        )

    @cached_property
    def _shapes(self) -> list[Shapes]:
        listed = at(self.model.root, ["param_shapes"])
        shapes = (
            [{str(k): size_of(v) for k, v in view(part).items()} for part in listed] if type(listed) is list else []
        )
        if not shapes or any(None in part.values() for part in shapes):
            raise CheckpointError(
                "The file does not list its parameters.", "Save it with a later DeepSpeed.", path=self.model.label
            )
        return shapes  # type: ignore[return-value]

    def _by_groups(
        self, parts: Sequence[Sequence[ParameterState]], counts: Sequence[int]
    ) -> list[list[ParameterState]]:
        if sum(counts) != len(parts):
            raise IncompleteError(
                f"The file is not of the same run as {self._paths[0].name}.", "Copy both again.", path=self.model.label
            )
        each = iter(parts)
        return [[parameter for _ in range(count) for parameter in next(each)] for count in counts]

    def _unsharded(self) -> OptimizerState:
        keys = self.places[0].keys
        optimizer, outer = state_dict.read(self.model, at(self.model.root, keys)), view(at(self.model.root, keys[:-1]))
        if listed := outer.get("fp32_groups") or [[node] for node in outer.get("fp32_groups_flat", ())]:
            masters = [self.model.tensor(node) for nodes in listed for node in nodes]
            if len(masters) != len(list(optimizer.parameters)) or not all(masters):
                raise IncompleteError(
                    "The master weights are not one for each parameter of the optimizer.",
                    "Use another copy of the checkpoint.",
                    path=self.model.label,
                )
            optimizer = optimizer.with_parameters(
                replace(p, master=m) for p, m in zip(optimizer.parameters, masters, strict=True)
            )
        optimizer = naming.split_flat_buffers(optimizer, self.weights) if "fp32_groups_flat" in outer else optimizer
        return self._with_settings(optimizer, self.model, outer)

    def _sharded(self) -> OptimizerState:
        shards = [_shard(path) for path in self._paths]
        lead = shards[0]
        for file, top, optimizer, masters in shards:
            counts = file.plain(top.get("partition_count"))
            is_alike = optimizer.step == lead.optimizer.step and len(masters) == len(self._shapes) == len(
                list(optimizer.parameters)
            )
            if not (is_alike and all(masters) and set(counts if type(counts) is list else [counts]) == {len(shards)}):
                raise _mismatched(file)
            if optimizer.step and not all(flat.has_state for flat in optimizer.parameters):
                raise IncompleteError(
                    "A slice of this shard has no moments, as partial offload saved it in earlier releases.",
                    "Use a checkpoint that has all of the optimizer's state.",
                    path=file.label,
                )
        split = _interleaved if "fp32_flat_groups" in lead.top else _by_mappings
        parts = [list(split(shards, index, shapes)) for index, shapes in enumerate(self._shapes)]
        own = self._by_groups(parts, [len(group.parameters) for group in lead.optimizer.groups])
        groups = tuple(replace(g, parameters=tuple(named)) for g, named in zip(lead.optimizer.groups, own, strict=True))
        listed = {name for shapes in self._shapes for name in shapes}
        unread = tuple(dict.fromkeys(name for shard in shards for name in _unread(shard, listed)))
        optimizer = replace(lead.optimizer, label=str(self.tag), groups=groups, unread=unread)
        return self._with_settings(optimizer, lead.file, lead.top)

    def _universal(self) -> OptimizerState:
        file, zero = TorchFile(self._paths[0]), self.tag / "zero"
        groups = state_dict.groups_in(file, file.root)
        # Stage 3 saves one step for all, and a fused Adam that counts in its groups leaves no step.pt.
        counts = (file.plain(at(file.root, (INNER, "state", 0, "step"))), groups[0].get("step"))
        step = next((count for count in map(as_count, counts) if count), None)
        parts = [[_whole(zero, *item, step) for item in shapes.items()] for shapes in self._shapes]
        own = self._by_groups(parts, [len(state_dict.members(group, file.label)) for group in groups])
        read = {zero / name / f"{slot}.pt" for shapes in self._shapes for name in shapes for slot in _UNIVERSAL_SLOTS}
        unread = tuple(path.relative_to(self.tag).as_posix() for path in sorted({*zero.glob("*/*.pt")} - read))
        optimizer = replace(state_dict.assembled(str(self.tag), groups, own), unread=unread)
        return self._with_settings(optimizer, file, view(file.root))


def folder_name(parameter: str) -> str:
    """Return the name of a parameter's folder in a universal checkpoint."""
    if Path(parameter).name != parameter or parameter in ("", "..") or not parameter.isprintable():
        cause = f"The parameter {parameter!r:.100} cannot be the name of a folder."
        raise CheckpointError(cause, "Choose another layout.")
    return parameter


def _by_rank(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: [int(number) for number in re.findall(r"\d{1,9}", path.name)])


def _mismatched(file: TorchFile) -> IncompleteError:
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
        raise _mismatched(shard.file)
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
            raise _mismatched((spans[-1][0] if spans else shards[-1]).file)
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
            raise _mismatched(shard.file)
    start = 0
    for (name, shape), count in zip(shapes.items(), counts, strict=True):
        yield _joined(name, shape, [_piece(shard, index, start, count) for shard in shards], _step(shards, index))
        start += count


def _whole(zero: Path, name: str, shape: Shape, step: int | None) -> ParameterState:
    folder = zero / folder_name(name)

    def tensor(key: str) -> Tensor:
        file = TorchFile(folder / f"{key}.pt", with_tensors=True)
        held = file.tensor(view(file.root).get("param", file.root))
        if not held or held.size != math.prod(shape):
            raise _mismatched(file)
        return held.shaped(shape)

    with as_incomplete():
        if step is None or (folder / "step.pt").exists():
            file = TorchFile(folder / "step.pt")
            if (step := as_count(file.plain(file.root))) is None:
                raise _mismatched(file)
        return ParameterState(
            strip_wrappers(name), {slot: tensor(slot) for slot in ADAM_KIND.slots}, tensor(MASTER), step
        )
