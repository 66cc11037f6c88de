"""Reads Adam's state from an engine with tensor or pipeline parallelism, as Megatron-DeepSpeed and GPT-NeoX run it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from lrshim.errors import CheckpointError
from lrshim.formats import tensors
from lrshim.formats.tensors import BLOCK, Shape
from lrshim.formats.torchfile.file import TorchFile
from lrshim.formats.weights import Weights
from lrshim.frameworks.deepspeed import files, shards
from lrshim.frameworks.deepspeed.slices import REPLICAS_DIFFER, SUMMED_BIASES, TIED, Slices, are_copies
from lrshim.frameworks.deepspeed.splits import REPLICATED
from lrshim.frameworks.deepspeed.zero import EngineFiles
from lrshim.optimizer.incomplete import IncompleteError
from lrshim.optimizer.state import OptimizerState, ParameterState
from lrshim.run.saved_run import SchedulerEntry


class ModelParallelFiles(EngineFiles):
    padding_effect = "The rows that pad the vocabulary take part in the softmax."

    def __init__(self, entry: SchedulerEntry, root: Path, accepted: Collection[str]) -> None:
        super().__init__(entry, root)
        self._accepted = accepted

    @cached_property
    def _slices(self) -> Slices:
        return Slices(self.tag, self._accepted)

    @property
    def layout(self) -> str:
        if not self._is_sharded:
            return super().layout
        tensor, pipeline = self._slices.size, len(self._slices.stages)
        return f"{super().layout}, at tensor parallelism {tensor} and pipeline parallelism {pipeline}"

    @cached_property
    def weights(self) -> Weights:
        if self._is_universal:
            return self._universal_weights()
        joined = self._slices.weights(lambda name: self._by_name[name][0].master if self._is_sharded else None)
        if not (self._is_sharded and {REPLICAS_DIFFER, SUMMED_BIASES} & set(self._accepted)):
            return joined
        # A mean or a sum of rounded copies need not be a rounding of the master weights' mean or sum.
        copied = (p for p in self.state.parameters if self._slices.splits.of(str(p.name)) == REPLICATED)
        rounded = {str(p.name): p.master_weights.cast(joined.tensors[str(p.name)].dtype) for p in copied}
        return replace(joined, tensors={**joined.tensors, **rounded})

    def _universal_weights(self) -> Weights:
        """Only lrshim's model files have whole untrained weights. DeepSpeed copies each rank's file as it is."""
        trained = {str(p.name): p.master_weights.cast(self.state.dtype) for p in self.state.parameters}
        saved = super().weights.tensors
        untrained = {} if saved.keys() & trained.keys() else saved
        return Weights(str(self.tag), {**dict(sorted(trained.items(), key=_by_layer)), **untrained})

    def whole_weights(self) -> Weights:
        return self.weights

    def slicing_entries(self) -> dict[str, dict[str, Any]]:
        return super().slicing_entries() if self._is_universal else self._slices.slicing_entries()

    def portable_arguments(self) -> dict[str, Any] | None:
        return None if self._is_universal else self._slices.portable_arguments()

    def read(self) -> OptimizerState:
        files.require_no_experts(self.tag)
        self._saved_config.require_movable(self.tag)
        if self._is_universal:
            return self._universal()
        if files.form_of(self.tag) != "stage 1 or 2":
            raise CheckpointError(
                "With tensor or pipeline parallelism, lrshim joins the state of ZeRO stages 1 and 2 and of the bf16 "
                f"optimizer's shards. This checkpoint is of {files.form_of(self.tag)}.",
                path=self.tag,
            )
        lead = max((stage[0] for stage in self._stages), key=lambda rank: len(rank.optimizer.groups))
        members: list[dict[str, ParameterState]] = [{} for _ in lead.optimizer.groups]
        for first, *_ in self._stages:
            places = self._places(first.optimizer, lead.optimizer)
            for place, group in zip(places, first.optimizer.groups, strict=True):
                names = (str(p.name) for p in group.parameters if p.name not in members[place])
                members[place] |= {name: self._slices.join(name, self._by_name[name]) for name in names}
        pairs = zip(lead.optimizer.groups, members, strict=True)
        groups = tuple(replace(group, parameters=tuple(named.values())) for group, named in pairs)
        unread = tuple(dict.fromkeys(n for stage in self._stages for rank in stage for n in rank.optimizer.unread))
        return self._with_settings(replace(lead.optimizer, groups=groups, unread=unread), lead.file, lead.wrapper)

    @cached_property
    def _stages(self) -> list[list[shards.Joined]]:
        """The state of each tensor-parallel rank in each stage, joined over the data-parallel ranks."""
        paths: dict[int, list[Path]] = {}
        for path in self._paths:
            paths.setdefault(files.model_parallel_rank(path), []).append(path)
        stages = [
            [shards.join(paths.get(files.model_parallel_rank(path), ()), TorchFile(path)) for path in stage]
            for stage in self._slices.stages
        ]
        for stage in stages:
            for rank in stage:
                ours, theirs = ([group.keys for group in own.optimizer.groups] for own in (rank, stage[0]))
                if ours != theirs or rank.optimizer.step != stages[0][0].optimizer.step:
                    raise shards.mismatched(rank.file)
        return stages

    @cached_property
    def _by_name(self) -> dict[str, Sequence[ParameterState]]:
        """Each parameter's state on each tensor-parallel rank."""
        found: dict[str, Sequence[ParameterState]] = {}
        for stage in self._stages:
            for own in zip(*(rank.optimizer.parameters for rank in stage), strict=True):
                name = str(own[0].name)
                found[name] = self._one_of_tied(name, found[name], own) if name in found else own
        return found

    def _one_of_tied(
        self, name: str, earlier: Sequence[ParameterState], later: Sequence[ParameterState]
    ) -> Sequence[ParameterState]:
        """Each stage that uses a tied module has all of it, and the stages share the gradients of only some weights."""
        if not name.startswith(TIED):
            raise IncompleteError(f"Two pipeline stages have {name}.", "Copy the checkpoint again.", path=self.tag)
        head = (min(BLOCK, earlier[0].master_weights.size, later[0].master_weights.size),)
        if are_copies(earlier[0].part(0, head), later[0].part(0, head)) or not any(map(_has_had_a_gradient, later)):
            return earlier
        cause = f"Two pipeline stages have trained their copies of {name} apart, so no one model is the run's."
        raise CheckpointError(cause, "List that weight in its TiedLayerSpec's tied_weight_attr.", path=self.tag)

    def _places(self, stage: OptimizerState, lead: OptimizerState) -> list[int]:
        """Return the group that each of a stage's groups is a part of. A stage lacks a group that would be empty."""
        ours, all_groups = ([group.hyperparameters for group in own.groups] for own in (stage, lead))
        if ours == all_groups:
            return list(range(len(ours)))
        if all(all_groups.count(own) == 1 for own in ours):
            return list(map(all_groups.index, ours))
        raise CheckpointError("The pipeline's stages have groups that lrshim cannot pair.", path=self.tag)

    def _listed(self, groups: Sequence[Mapping[str, Any]]) -> Sequence[Mapping[str, Shape | None]]:
        """The model files have the shapes of slices. The loader gives group i of every stage the same settings."""
        members: list[dict[str, None]] = [{} for _ in groups]
        for path in shards.by_rank(files.model_files(self.tag)):
            listed = shards.listed_shapes(TorchFile(path))
            if len(listed) > len(members):
                raise CheckpointError("This stage has more groups than the universal checkpoint.", path=path)
            for own, shapes in zip(members, listed, strict=False):
                own |= dict.fromkeys(shapes)
        return members

    def require_the_same_groups(self) -> None:
        """Raise if a universal checkpoint, whose loader takes groups by index, would give a stage other settings."""
        for first, *_ in self._stages if self._is_sharded else ():
            places = self._places(first.optimizer, self.state)
            if places != list(range(len(places))):
                raise CheckpointError(
                    "This pipeline stage lacks one of the optimizer's groups, so it would load another group's "
                    "settings from a universal checkpoint.",
                    "Move the run to another framework.",
                    path=first.file.label,
                )


def _has_had_a_gradient(parameter: ParameterState) -> bool:
    return any(tensors.decoded(b, slot.dtype).any() for slot in parameter.slots.values() for b in slot.blocks())


def _by_layer(item: tuple[str, object]) -> int:
    index = item[0].partition(".")[0]
    return int(index) if index.isdecimal() else -1
