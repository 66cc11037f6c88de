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

_BUFFERS = (".running_mean", ".running_var", ".inv_freq")


class OrderError(CheckpointError):
    """Nothing gives the order of a model's parameters. A list of their names would."""


@dataclass(frozen=True)
class Model:
    #: What may be a trainable parameter, in the model's order.
    shapes: Mapping[str, Shape | None]
    #: The names in each group, where the loop that builds the optimizer is known.
    groups: Sequence[Sequence[str]] = ()
    #: The other names of tied weights.
    ties: Mapping[str, str] = field(default_factory=dict)
    #: Whether the order is that of a user's list.
    is_stated: bool = False
    #: Gives its parameters' values, for a file whose keys are not their names. It holds them all in memory.
    load: Callable[[], Weights] | None = None
    #: For a model with an adapter: all of its parameters in their order, the frozen base's too.
    with_frozen: Mapping[str, Shape | None] = field(default_factory=dict)
    #: For such a model: gives the frozen base's weights, or none if they are not at hand.
    load_base: Callable[[], Mapping[str, Tensor]] | None = None

    @classmethod
    def of(cls, weights: Weights) -> Model:
        """In the order of the weights' keys. Two keys are tied if they name the same bytes."""
        firsts: dict[Any, str] = {}
        ties: dict[str, str] = {}
        for name, tensor in weights.tensors.items():
            first = firsts.setdefault((tensor.origin, tensor.shape) if tensor.origin and tensor.size else name, name)
            if first != name:
                ties[strip_wrappers(name)] = strip_wrappers(first)
        held = {strip_wrappers(name): weights.tensors[name] for name in firsts.values()}
        shapes = {
            name: tensor.shape if tensor.size else None
            for name, tensor in held.items()
            if tensor.is_floating and not name.endswith(_BUFFERS)
        }
        return cls(shapes, ties=ties)

    def is_in(self, weights: Weights) -> bool:
        """Whether the weights have each of its trainable parameters, under one of its names."""
        keys = {parameter_key(self.ties.get(strip_wrappers(name), name)) for name in weights.tensors}
        return keys >= set(map(parameter_key, self.shapes))


def having(keys: Iterable[str], models: Iterable[Model]) -> Model | None:
    """The first model that has them all."""
    wanted = set(keys)
    return next(
        (model for model in models if wanted <= set(map(parameter_key, model.with_frozen or model.shapes))), None
    )


def as_in(adam: OptimizerState, models: Iterable[Model]) -> OptimizerState:
    """Under the names that the live model has. Those of an adapter's weights lack the adapter's own."""
    if not any("lora_" in p.key and p.name == p.key for p in adam.parameters):
        return adam
    live = (model for model in models if any(name != parameter_key(name) for name in model.shapes))
    if (model := having((parameter.key for parameter in adam.parameters), live)) is None:
        raise OrderError(f"{adam.label}: The target loads by name, and an adapter's file has other names.")
    names = {parameter_key(name): name for name in model.with_frozen or model.shapes}
    return adam.with_parameters(replace(parameter, name=names[parameter.key]) for parameter in adam.parameters)


def cut_up(adam: OptimizerState, weights: Weights) -> OptimizerState:
    """Where each group is one flat tensor of whole parameters in the model's order, the masters show which."""
    flats = [group.parameters[0] for group in adam.groups]
    own: list[list[ParameterState]] = [[] for _ in flats]
    starts = [0] * len(flats)
    held = {strip_wrappers(name): tensor for name, tensor in weights.tensors.items()}
    for name in Model.of(weights).shapes:
        weight, fitting = held[name], []
        for index, flat in enumerate(flats):
            if flat.master and starts[index] + weight.size <= flat.master.size:
                fitting += (
                    [index] if matching.precision_of(flat.master.part(starts[index], weight.shape), weight) else []
                )
        if len(fitting) > 1:
            raise CheckpointError(
                f"{adam.label}: The values of {name} are in two of its groups. Use a later checkpoint."
            )
        for index in fitting:
            own[index].append(replace(flats[index].part(starts[index], weight.shape), name=name, is_flat=False))
            starts[index] += weight.size
    if starts != [flat.master.size if flat.master else -1 for flat in flats]:
        raise CheckpointError(f"{adam.label}: Its master weights are not its weights, in the model's order.")
    return replace(adam, groups=tuple(replace(g, parameters=tuple(p)) for g, p in zip(adam.groups, own, strict=True)))
