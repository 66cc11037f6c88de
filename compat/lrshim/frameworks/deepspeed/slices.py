"""Joins the slices that the tensor-parallel ranks have of each weight, from a pipeline's layers or the model files."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from lrshim.checkpoint import assembly
from lrshim.errors import CheckpointError, DamagedFileError
from lrshim.formats import configs, tensors
from lrshim.formats.scalars import as_count
from lrshim.formats.tensors import Shape, Tensor, Values
from lrshim.formats.torchfile.file import TorchFile
from lrshim.formats.torchfile.nodes import at, view
from lrshim.formats.torchfile.storages import size_of
from lrshim.formats.weights import Weights
from lrshim.frameworks.deepspeed import files, splits
from lrshim.frameworks.deepspeed.splits import BY_ROWS, NEOX, REPLICATED, Split, Splits
from lrshim.optimizer import matching
from lrshim.optimizer.state import ParameterState, join_shards

REPLICAS_DIFFER, SUMMED_BIASES = "replicas-differ", "summed-biases"
TIED = "tied_modules."
#: Copies that got the same gradients can still differ by the order of a sum, by this share of their largest value.
_ROUNDING = 1e-5
_MOST_LEVELS = 4
#: Returns the first tensor-parallel rank's master weights of a parameter.
MasterOf = Callable[[str], Tensor | None]


class Slices:
    """The weights of a tag, as its tensor-parallel ranks have them. `accepted` has the codes of --ignore."""

    def __init__(self, tag: Path, accepted: Collection[str]) -> None:
        self._tag, self._accepted = tag, accepted
        self._models = sorted(files.model_files(tag), key=files.model_parallel_rank)
        self._first = TorchFile(self._models[0])

    @cached_property
    def size(self) -> int:
        """The number of tensor-parallel ranks."""
        layers = files.layer_files(self._tag)
        saved = as_count(at(self._first.root, ("checkpoint_parallel_dimensions", "tp_degree")))
        size = saved or (max(rank for _, rank in layers) + 1 if layers else len(self._models))
        if len(self._models) % size:
            cause = f"There are {len(self._models)} model files for {size} tensor-parallel ranks."
            raise DamagedFileError(cause, "Copy the checkpoint again.", path=self._tag)
        return size

    @property
    def stages(self) -> list[list[Path]]:
        """The model files of each pipeline stage, by tensor-parallel rank."""
        return [self._models[start : start + self.size] for start in range(0, len(self._models), self.size)]

    @cached_property
    def trained(self) -> dict[str, Shape]:
        """The shape of each trained parameter on one rank."""
        listed = (at(TorchFile(stage[0]).root, ["param_shapes"]) for stage in self.stages)
        groups = (view(group) for own in listed if type(own) is list for group in own)
        return {str(name): size_of(size) or () for group in groups for name, size in group.items()}

    @cached_property
    def splits(self) -> Splits:
        info, arguments = (view(at(self._first.root, [key])) for key in ("universal_checkpoint_info", "args"))
        return Splits(info, arguments, self.trained)

    def weights(self, master_of: MasterOf = lambda name: None) -> Weights:
        """Return the whole weights, under the names that the engine has for the parameters."""
        files.require_no_experts(self._tag)
        held = self._in_layers(master_of) if files.layer_files(self._tag) else self._in_model_files()
        if absent := next((name for name in self.trained if name not in held), None):
            raise DamagedFileError(f"No file has the weight {absent}.", "Copy the checkpoint again.", path=self._tag)
        known = self.splits._replace(shapes={name: own[0].shape for name, own in held.items()})
        whole = {name: self._join(name, [ParameterState(master=t) for t in own], known) for name, own in held.items()}
        return Weights(str(self._tag), {name: state.master_weights for name, state in whole.items()}, is_ordered=True)

    def join(self, name: str, slices: Sequence[ParameterState]) -> ParameterState:
        """Return a parameter's state from that of each tensor-parallel rank."""
        return self._join(name, slices, self.splits)

    def slicing_entries(self) -> dict[str, dict[str, Any]]:
        default = BY_ROWS if self.splits.lists_the_exceptions else None
        return {name: split.entries() for name in self.trained if (split := self.splits.of(name) or default)}

    def _join(self, name: str, slices: Sequence[ParameterState], known: Splits) -> ParameterState:
        if self.size == 1:
            return slices[0]
        split = known.of(name) or self._unlisted(name, slices)
        if len(slices) != self.size or not split.fits([own.master_weights.shape for own in slices]):
            cause = f"The tensor-parallel ranks do not have equal slices of {name}."
            raise CheckpointError(
                cause, "Copy the checkpoint again, or join it with ds_to_universal.py.", path=self._tag
            )
        if split != REPLICATED:
            return join_shards(slices, split.join)
        whole = slices[0] if all(are_copies(slices[0], other) for other in slices[1:]) else self._mean(name, slices)
        if not (splits.OUTPUT_BIAS.fullmatch(name) and self._sums_its_biases):
            return whole
        return replace(whole, master=whole.master_weights.cast(whole.master_weights.dtype, self.size))

    def _unlisted(self, name: str, slices: Sequence[ParameterState]) -> Split:
        # Slices that are equal on every rank are copies that the record forgot, and no slices of rows.
        if self.splits.lists_the_exceptions and not are_copies(slices[0], slices[-1]):
            return BY_ROWS
        why = "has no pattern for it" if self.splits.is_readable else "has rules that lrshim does not read"
        raise CheckpointError(
            f"Nothing shows how the tensor-parallel ranks slice {name}. The checkpoint's universal_checkpoint_info "
            f"{why}, and it is no parameter of Megatron-DeepSpeed or GPT-NeoX whose slices are known.",
            "Save the run with its patterns in client_state['universal_checkpoint_info'], or convert a universal "
            "checkpoint that you have made of it.",
            path=self._tag,
        )

    def _mean(self, name: str, slices: Sequence[ParameterState]) -> ParameterState:
        if REPLICAS_DIFFER not in self._accepted:
            raise CheckpointError(
                f"The tensor-parallel ranks have different copies of {name}, as BLOOM's had of its norms, so no one "
                "model is the run's.",
                f"To go on from the mean of the copies, give --ignore {REPLICAS_DIFFER}.",
                path=self._tag,
            )
        return join_shards(slices, _mean_of)

    def portable_arguments(self) -> dict[str, Any] | None:
        """Return GPT-NeoX's saved `args` for a universal checkpoint, or None for any other loop."""
        if splits.fork_of(self.splits.arguments) != NEOX:
            return None
        kept = {name: value for name, value in self.splits.arguments.items() if name != "model_parallel_size"}
        # The vocabulary's padded size stays, and this setting is the way to keep that size.
        kept.pop("make_vocab_size_divisible_by", None)
        may_sum = self._has_a_parallel_residual is not False and any(map(splits.OUTPUT_BIAS.fullmatch, self.trained))
        return {**kept, "model_parallel_size": 1} if may_sum else kept

    @cached_property
    def _has_a_parallel_residual(self) -> bool | None:
        """GPT-NeoX copies its launch files into the checkpoint. None if they are not there."""
        paths = [path for path in sorted(self._tag.glob("configs/*")) if path.suffix in configs.SUFFIXES]
        settings = {str(key).replace("-", "_"): value for path in paths for key, value in configs.load(path).items()}
        return bool(settings.get("gpt_j_residual")) if paths else None

    @cached_property
    def _sums_its_biases(self) -> bool:
        if splits.fork_of(self.splits.arguments) != NEOX:
            return False
        if self._has_a_parallel_residual is None:
            raise CheckpointError(
                "With gpt_j_residual, GPT-NeoX adds up its ranks' output biases, and nothing shows if this run did.",
                "Copy the run's YAML files into this folder.",
                path=self._tag / "configs",
            )
        if self._has_a_parallel_residual and SUMMED_BIASES not in self._accepted:
            raise CheckpointError(
                f"With gpt_j_residual, GPT-NeoX adds up its {self.size} ranks' copies of the attention's and the MLP's "
                f"output biases. One bias with their sum gives the same loss, but takes steps {self.size} times "
                "smaller.",
                f"To accept that, give --ignore {SUMMED_BIASES}. The output is then for a model_parallel_size of 1, or "
                "for another framework.",
                path=self._tag,
            )
        return self._has_a_parallel_residual

    def _in_model_files(self) -> dict[str, list[Tensor]]:
        return _by_name([_tensors_in(path, ["module"]) for path in self._models])

    def _in_layers(self, master_of: MasterOf) -> dict[str, list[Tensor]]:
        paths = files.layer_files(self._tag)
        indexes = list(dict.fromkeys(index for index, _ in paths))
        if absent := next(((i, rank) for i in indexes for rank in range(self.size) if (i, rank) not in paths), None):
            name = f"layer_{absent[0]:02d}-model_{absent[1]:02d}-model_states.pt"
            raise assembly.missing_rank(self._tag / name, len(indexes) * self.size)
        numbered = {name.partition(".")[0] for name in self.trained}
        layers = {index: _by_name([_tensors_in(paths[index, rank]) for rank in range(self.size)]) for index in indexes}
        others = {index: layer for index, layer in layers.items() if str(index) not in numbered}
        prefixes = self._tied_prefixes(others, master_of)
        held: dict[str, list[Tensor]] = {}
        for index, layer in layers.items():
            for key, own in layer.items():
                held.setdefault(prefixes.get(index, f"{index}.") + key, own)
        return held

    def _tied_prefixes(self, layers: Mapping[int, Mapping[str, list[Tensor]]], master_of: MasterOf) -> dict[int, str]:
        """Return the tied module that each layer is. A layer's file has only its index, and frozen layers are alike."""
        modules: dict[str, dict[str, Shape]] = {}
        for name, shape in self.trained.items():
            if name.startswith(TIED):
                module, _, key = name.removeprefix(TIED).partition(".")
                modules.setdefault(f"{TIED}{module}.", {})[key] = shape
        prefixes: dict[int, str] = {}
        for prefix, shapes in modules.items():
            alike = [i for i, own in layers.items() if all(k in own and own[k][0].shape == shapes[k] for k in shapes)]
            if len(alike) > 1:
                key = next(iter(shapes))
                values = master_of(prefix + key) or layers[alike[0]][key][0]
                alike = [index for index in alike if matching.begin_alike(values, layers[index][key][0])]
            prefixes |= dict.fromkeys(alike, prefix)
        return prefixes


def are_copies(one: ParameterState, other: ParameterState) -> bool:
    """True if two ranks have the same values for a parameter."""
    for ours, theirs in zip(one.all_tensors(), other.all_tensors(), strict=False):
        if ours.shape != theirs.shape:
            return False
        for a, b in zip(ours.blocks(), theirs.blocks(), strict=True):
            if a.tobytes() != b.tobytes():
                a, b = tensors.decoded(a, ours.dtype), tensors.decoded(b, theirs.dtype)
                if not ours.is_floating or not abs(a - b).max() <= _ROUNDING * abs(a).max():
                    return False
    return True


def _mean_of(copies: Sequence[Tensor]) -> Tensor:
    return Tensor(copies[0].dtype, copies[0].shape, _Mean(tuple(copies)))


@dataclass(eq=False, repr=False)
class _Mean:
    copies: tuple[Tensor, ...]

    def __call__(self, start: int, stop: int) -> Values:
        first, *others = (tensors.decoded(copy.read(start, stop), copy.dtype) for copy in self.copies)
        return tensors.encoded(sum(others, first) / len(self.copies), self.copies[0].dtype)


def _by_name(ranks: Sequence[Mapping[str, Tensor]]) -> dict[str, list[Tensor]]:
    names = dict.fromkeys(name for rank in ranks for name in rank)
    return {name: [rank[name] for rank in ranks if name in rank] for name in names}


def _tensors_in(path: Path, keys: Sequence[str] = ()) -> dict[str, Tensor]:
    file = TorchFile(path, with_tensors=True)

    def walk(node: Any, above: tuple[str, ...]) -> Iterator[tuple[str, Tensor]]:
        # Without a pipeline, Megatron-DeepSpeed saves nested dicts.
        for key, inner in node.items() if isinstance(node, dict) and len(above) < _MOST_LEVELS else ():
            if tensor := file.tensor(inner):
                yield ".".join((*above, str(key))), tensor
            else:
                yield from walk(inner, (*above, str(key)))

    return dict(walk(at(file.root, keys), ()))
