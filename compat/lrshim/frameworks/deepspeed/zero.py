"""Reads the optimizer's state from an engine's checkpoint: at any ZeRO stage, or universal."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from lrshim.checkpoint.optimizer_files import OptimizerFiles
from lrshim.errors import CheckpointError
from lrshim.formats import tensors
from lrshim.formats.scalars import as_count
from lrshim.formats.tensors import Shape, Tensor
from lrshim.formats.torchfile.file import TorchFile
from lrshim.formats.torchfile.nodes import Global, Instance, at, view
from lrshim.formats.torchfile.storages import size_of
from lrshim.formats.weights import Weights
from lrshim.frameworks.deepspeed import muon, shards
from lrshim.frameworks.deepspeed.files import (
    UNIVERSAL,
    is_engine_file,
    is_model_parallel,
    model_files,
    require_no_experts,
)
from lrshim.frameworks.deepspeed.settings import SavedConfig
from lrshim.frameworks.deepspeed.shards import INNER
from lrshim.optimizer import kinds, naming, recognition, state_dict
from lrshim.optimizer.incomplete import IncompleteError, as_incomplete
from lrshim.optimizer.kinds import OptimizerKind
from lrshim.optimizer.names import parameter_key, strip_wrappers
from lrshim.optimizer.state import OptimizerState, ParameterState
from lrshim.run.saved_run import SchedulerEntry

MASTER = "fp32"
#: In a run's loop state: the `slicing_entries` method of the source's files, which is called only if tensors move.
SLICING = "slicing"
_SUB_PARAMETERS = Global("deepspeed.checkpoint.universal_checkpoint", "SubparamShape")


class EngineFiles(OptimizerFiles):
    @classmethod
    def holds(cls, entry: SchedulerEntry) -> bool:
        return is_engine_file(entry.groups_at[0][0].place.path)

    @cached_property
    def _paths(self) -> list[Path]:
        """The optimizer's files, by rank. If the step was saved in two forms, these are the first form's."""
        paths = list(dict.fromkeys(place.path for place in self.places))
        return shards.by_rank(path for path in paths if path.parent == paths[0].parent)

    @property
    def _is_universal(self) -> bool:
        return self._paths[0].match(UNIVERSAL)

    @property
    def _is_sharded(self) -> bool:
        return self._paths[0].name.endswith("_optim_states.pt")

    @property
    def is_tied_to_its_ranks(self) -> bool:
        """A moved Muon would load only without ZeRO, and only Adam's state loads at stage 3 once it has moved."""
        is_stage_3 = self._is_sharded and model_files(self.tag)[0].name.startswith("zero_pp")
        return self._is_sharded and (self.kind in recognition.ADAMS or not (is_stage_3 or self.kind == kinds.MUON.name))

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
        if not self._is_universal:
            return super().has_moments
        return any(any(self.tag.glob(f"zero/*/{slot}.pt")) for slot in (kinds.EXP_AVG, kinds.MOMENTUM_BUFFER))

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
        if self._is_universal and not all(held.keys() >= part.keys() for part in shards.listed_shapes(self.model)):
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
        ranks = [TorchFile(path, with_tensors=True) for path in shards.by_rank(model_files(self.tag))]
        found = {}
        for name, size in shapes.items():
            pieces = [file.tensor(at(file.root, ("frozen_param_fragments", name))) for file in ranks]
            whole, shape = tensors.joined([piece for piece in pieces if piece] or [tensors.filled((0,))]), size_of(size)
            if shape is None or whole.size < math.prod(shape):
                raise shards.mismatched(ranks[-1])
            found[str(name)] = whole.part(0, shape)
        return found

    def read(self) -> OptimizerState:
        require_no_experts(self.tag)
        if is_model_parallel(self.tag):
            raise CheckpointError(
                "The model is split by tensor or pipeline parallelism, which lrshim joins only for an engine that no "
                "other loop runs.",
                path=self.tag,
            )
        self._saved_config.require_movable(self.tag)
        if self._is_universal:
            return self._universal()
        return self._sharded() if self._is_sharded else self._unsharded()

    def _with_settings(self, optimizer: OptimizerState, file: TorchFile, wrapper: Mapping[Any, Any]) -> OptimizerState:
        """`wrapper` is the state of the engine's optimizer wrapper, which is in `file`."""
        config = self._saved_config
        optimizer = replace(
            optimizer,
            is_decoupled=config.is_decoupled if optimizer.is_decoupled is None else optimizer.is_decoupled,
            loss_scale=config.loss_scale(file, wrapper),
            clipping=config.clipping(wrapper),
            precision=config.precision,
        )
        return muon.with_the_engines_rule(optimizer, config.values, "zero_stage" in wrapper)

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
        if optimizer.kind is kinds.MUON:
            optimizer = muon.in_the_models_order(optimizer, self.weights)
        return self._with_settings(optimizer, self.model, outer)

    def _sharded(self) -> OptimizerState:
        return self._with_settings(*shards.join(self._paths, self.model))

    def _universal(self) -> OptimizerState:
        file, zero = TorchFile(self._paths[0]), self.tag / "zero"
        groups = state_dict.groups_in(file, file.root)
        # Stage 3 saves one step for all, and a fused Adam that counts in its groups leaves no step.pt.
        counts = (file.plain(at(file.root, (INNER, "state", 0, "step"))), groups[0].get("step"))
        step = next((count for count in map(as_count, counts) if count), None)
        listed = self._listed(groups)
        if (kind := recognition.declared((), groups[0], self.tag)) not in kinds.ELEMENTWISE:
            cause = f"lrshim does not read the state of {kind.name} from a universal checkpoint."
            raise CheckpointError(cause, "Give the ZeRO checkpoint that this one was made from.", path=self.tag)
        own = [
            [_whole(zero, *item, kind, step if kind.counts_steps else 0) for item in shapes.items()]
            for shapes in listed
        ]
        slots = (*kind.slots, *kind.scratch, MASTER, "step")
        read = {zero / name / f"{slot}.pt" for shapes in listed for name in shapes for slot in slots}
        unread = tuple(path.relative_to(self.tag).as_posix() for path in sorted({*zero.glob("*/*.pt")} - read))
        optimizer = replace(state_dict.assembled(str(self.tag), groups, own), unread=unread)
        return self._with_settings(optimizer, file, view(file.root))

    def _listed(self, groups: Sequence[Mapping[str, Any]]) -> Sequence[Mapping[str, Shape | None]]:
        """Return the parameters in each of a universal checkpoint's groups, with their shapes where those are known."""
        parts = [list(shapes.items()) for shapes in shards.listed_shapes(self.model)]
        counts = [len(state_dict.members(group, self._paths[0].name)) for group in groups]
        return list(map(dict, shards.by_groups(parts, counts, self.model, self._paths[0])))

    def slicing_entries(self) -> dict[str, dict[str, Any]]:
        """Return, by parameter, the entries of a universal checkpoint's files that say how a loader slices it."""
        paths = self.tag.glob(f"zero/*/{MASTER}.pt")
        return {path.parent.name: entries for path in paths if (entries := _slicing_entries(TorchFile(path)))}


def folder_name(parameter: str) -> str:
    """Return the name of a parameter's folder in a universal checkpoint."""
    if Path(parameter).name != parameter or parameter in ("", "..") or not parameter.isprintable():
        cause = f"The parameter {parameter!r:.100} cannot be the name of a folder."
        raise CheckpointError(cause, "Choose another layout.")
    return parameter


def _slicing_entries(file: TorchFile) -> dict[str, Any]:
    saved = view(file.root)
    entries = {key: file.plain(saved[key]) for key in ("cat_dim", "param_n_sub_params", "vocab_tensor") if key in saved}
    if parts := view(saved.get("sub_param_shape")):
        state = {key: parts.get(key) for key in ("patterns", "shape", "partition_dim")}
        entries["sub_param_shape"] = Instance(_SUB_PARAMETERS, state)
    return entries


def _whole(zero: Path, name: str, shape: Shape | None, kind: OptimizerKind, step: int | None) -> ParameterState:
    folder = zero / folder_name(name)

    def tensor(key: str) -> Tensor:
        file = TorchFile(folder / f"{key}.pt", with_tensors=True)
        held = file.tensor(view(file.root).get("param", file.root))
        if not held or (shape is not None and held.size != math.prod(shape)):
            raise shards.mismatched(file)
        return held if shape is None else held.shaped(shape)

    with as_incomplete():
        if kind.counts_steps and (step is None or (folder / "step.pt").exists()):
            file = TorchFile(folder / "step.pt")
            if (step := as_count(file.plain(file.root))) is None:
                raise shards.mismatched(file)
        return ParameterState(
            strip_wrappers(name), {slot: tensor(slot) for slot in kind.slots}, tensor(MASTER), step or 0
        )
