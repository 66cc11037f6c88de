"""What is known of a model's parameters: their names, shapes, order and ties."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lrshim.errors import CheckpointError
from lrshim.formats.tensors import Shape, Tensor
from lrshim.formats.weights import Weights
from lrshim.optimizer import matching
from lrshim.optimizer.names import parameter_key, strip_wrappers
from lrshim.optimizer.state import OptimizerState, ParameterState

#: The endings of names that are known to be buffers, and so are never trained.
_BUFFER_SUFFIXES = (".running_mean", ".running_var", ".inv_freq")
WITHOUT_THE_BASE = (
    "The adapter's base weights are not on this machine, so the output has only the adapter's. Build the model on its "
    "base, and load with strict=False."
)


class OrderError(CheckpointError):
    """Nothing gives the order of a model's parameters. A list of their names would."""


@dataclass(frozen=True)
class Model:
    """A description of a model's parameters. It comes from a file of weights, a built model or a user's list."""

    #: The shape of each weight that may be a trainable parameter, in the model's order. None for an unknown shape.
    shapes: Mapping[str, Shape | None]
    #: The names in each of the optimizer's groups, if the training loop that builds the optimizer is known.
    groups: Sequence[Sequence[str]] = ()
    #: For each further name of a tied weight, the name that `shapes` has for that weight.
    ties: Mapping[str, str] = field(default_factory=dict)
    #: Whether the order comes from a user's list.
    is_stated: bool = False
    #: Loads all of the parameters' values into memory, for a file whose keys are not the parameters' names.
    load: Callable[[], Weights] | None = None
    #: For a model with an adapter: all parameters in the model's order, including those of the frozen base model.
    with_frozen: Mapping[str, Shape | None] = field(default_factory=dict)
    #: For a model with an adapter: loads the base model's weights. The result is empty if they are not at hand.
    load_base: Callable[[], Mapping[str, Tensor]] | None = None

    @classmethod
    def of(cls, weights: Weights) -> Model:
        """Describe a model by its saved weights, in the file's order. Two names are tied if they share their bytes."""
        first_names: dict[Any, str] = {}
        ties: dict[str, str] = {}
        for name, tensor in weights.tensors.items():
            storage = (tensor.origin, tensor.shape) if tensor.origin and tensor.size else tensor
            first_name = first_names.setdefault(storage, name)
            if first_name != name:
                ties[strip_wrappers(name)] = strip_wrappers(first_name)
        distinct = {strip_wrappers(name): weights.tensors[name] for name in first_names.values()}
        shapes = {
            name: tensor.shape if tensor.size else None
            for name, tensor in distinct.items()
            if tensor.is_floating and not name.endswith(_BUFFER_SUFFIXES)
        }
        return cls(shapes, ties=ties)

    @property
    def all_shapes(self) -> Mapping[str, Shape | None]:
        """The shapes of all parameters, including those of an adapter's frozen base model."""
        return self.with_frozen or self.shapes

    def is_in(self, weights: Weights) -> bool:
        """Return whether the weights have every trainable parameter of the model, under one of its tied names."""
        keys = {parameter_key(self.ties.get(strip_wrappers(name), name)) for name in weights.tensors}
        return keys >= set(map(parameter_key, self.shapes))


def first_with(keys: Iterable[str], models: Iterable[Model]) -> Model | None:
    """Return the first model that has a parameter for each of the keys, or None."""
    wanted = set(keys)
    return next((model for model in models if wanted <= set(map(parameter_key, model.all_shapes))), None)


def with_live_names(optimizer: OptimizerState, models: Iterable[Model]) -> OptimizerState:
    """Return the optimizer with the parameter names that the model has while it trains.

    Those names differ only for LoRA, because an adapter's file leaves the adapter's name out of each weight's name.
    """
    if not any("lora_" in p.key and p.name == p.key for p in optimizer.parameters):
        return optimizer
    with_adapter_names = (model for model in models if any(name != parameter_key(name) for name in model.shapes))
    model = first_with((parameter.key for parameter in optimizer.parameters), with_adapter_names)
    if model is None:
        raise OrderError("The target loads by name, and an adapter's file has other names.", path=optimizer.label)
    names = {parameter_key(name): name for name in model.all_shapes}
    return optimizer.with_parameters(replace(p, name=names[p.key]) for p in optimizer.parameters)


def with_base_weights(adapter: Weights, optimizer: OptimizerState, models: Iterable[Model]) -> Weights:
    """Return the adapted model's whole state. An adapter's file has neither the base's weights nor the live names."""
    live = {parameter.key: str(parameter.name) for parameter in optimizer.parameters}
    own = {live.get(parameter_key(name), name): tensor for name, tensor in adapter.tensors.items()}
    if not lacks_the_base(adapter):
        return replace(adapter, tensors=own)
    load_base = next((model.load_base for model in models if model.load_base), dict)
    return replace(adapter, tensors={**load_base(), **own})


def lacks_the_base(weights: Weights) -> bool:
    return not any(".base_layer." in name for name in weights.tensors)


def split_flat_buffers(optimizer: OptimizerState, weights: Weights) -> OptimizerState:
    """Return the optimizer with each group's one flat buffer split into named parameters.

    A buffer holds whole parameters in the model's order. Its master weights show which parameters those are.
    """
    buffers = [group.parameters[0] for group in optimizer.groups]
    members: list[list[ParameterState]] = [[] for _ in buffers]
    starts = [0] * len(buffers)
    by_name = {strip_wrappers(name): tensor for name, tensor in weights.tensors.items()}
    for name in Model.of(weights).shapes:
        weight = by_name[name]
        holders = [index for index, buffer in enumerate(buffers) if _has_weight_at(buffer, starts[index], weight)]
        if len(holders) > 1:
            raise CheckpointError(
                f"The values of {name} are in two of the optimizer's groups.",
                "Use a later checkpoint.",
                path=optimizer.label,
            )
        if holders:
            index = holders[0]
            members[index].append(replace(buffers[index].part(starts[index], weight.shape), name=name, is_flat=False))
            starts[index] += weight.size
    if not all(buffer.master and buffer.master.size == end for buffer, end in zip(buffers, starts, strict=True)):
        raise CheckpointError(
            "The optimizer's master weights are not the model's weights, in the model's order.", path=optimizer.label
        )
    pairs = zip(optimizer.groups, members, strict=True)
    return replace(optimizer, groups=tuple(replace(group, parameters=tuple(named)) for group, named in pairs))


def _has_weight_at(buffer: ParameterState, start: int, weight: Tensor) -> bool:
    """Return whether the weight is a rounding of the buffer's master weights from index `start` on."""
    if not buffer.master or start + weight.size > buffer.master.size:
        return False
    return matching.find_precision(buffer.master.part(start, weight.shape), weight) is not None
