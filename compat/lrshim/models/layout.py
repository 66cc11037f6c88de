"""Declares how a framework stores the canonical parameters. One declaration gives the map in each direction."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lrshim.errors import Problem
from lrshim.formats import tensors
from lrshim.formats.tensors import Shape, Tensor
from lrshim.models.config import ModelConfig
from lrshim.optimizer.naming import Model
from lrshim.optimizer.parameter_map import ParameterMap
from lrshim.schedule.values import FrozenMap

#: The canonical modules whose rows the rotary embedding pairs.
_ROTATED = ("q", "k", "q_norm", "k_norm")


class Module(NamedTuple):
    """One of a framework's modules. Its weight and its bias are the rows of some canonical modules, concatenated."""

    #: The name of its weight and of its bias, with {kind} for "weight" or "bias" and {layer} for the layer's index.
    name: str
    parts: tuple[str, ...]
    #: True if the rows alternate by query group: each group's queries, then its keys, then its values.
    is_interleaved: bool = False
    #: True if the weight has a column for each output.
    is_transposed: bool = False
    #: True if the parts, which have one shape, lie along a new first axis.
    is_stacked: bool = False


def module(name: str, *parts: str, **arrangement: bool) -> Module:
    return Module(name if "{kind}" in name else f"{name}.{{kind}}", parts, **arrangement)


class Layout(NamedTuple):
    """A framework's modules, in the order of its model. Those that a config does not have are skipped."""

    before: Sequence[Module]
    layer: Sequence[Module]
    after: Sequence[Module]
    #: True if the rotary embedding turns a head's channels 2i and 2i + 1 together, as a complex number. The canonical
    #: queries and keys turn channel i with channel i + head_size / 2.
    rotates_neighbours: bool = False

    def parameters(self, config: ModelConfig) -> list[Concatenate]:
        shapes, found = config.shapes(), []
        placed = [(layer, own) for layer in range(config.layers) for own in self.layer]
        for layer, own in (*((None, m) for m in self.before), *placed, *((None, m) for m in self.after)):
            for kind in ("weight", "bias"):
                named = (f"{part}.{kind}" if layer is None else f"{layer}.{part}.{kind}" for part in own.parts)
                if sources := tuple(name for name in named if name in shapes):
                    groups = config.key_value_heads if own.is_interleaved else 1
                    name, is_transposed = own.name.format(layer=layer, kind=kind), own.is_transposed and kind != "bias"
                    sizes = tuple(map(shapes.__getitem__, sources))
                    head_size = config.head_size if self.rotates_neighbours else 0
                    found.append(Concatenate(name, sources, sizes, groups, is_transposed, own.is_stacked, head_size))
        return found


class Concatenate(NamedTuple):
    """The operation that makes one of a framework's parameters from canonical parameters."""

    name: str
    sources: tuple[str, ...]
    shapes: tuple[Shape, ...]
    #: Each source's rows are cut into this many blocks, and the sources' blocks take turns.
    groups: int = 1
    is_transposed: bool = False
    is_stacked: bool = False
    #: The size of a head, if the queries' and keys' rows are in the order of `Layout.rotates_neighbours`. Otherwise 0.
    rotated_head_size: int = 0

    @property
    def shape(self) -> Shape:
        if self.is_stacked:
            return (len(self.shapes), *self.shapes[0])
        shape = (sum(shape[0] for shape in self.shapes), *self.shapes[0][1:])
        return shape[::-1] if self.is_transposed else shape

    def reorder_channels(self, source: str, tensor: Tensor, to_canonical: bool) -> Tensor:
        """Return one source with each head's rows in the other rotary order, if that order applies to the source."""
        if not (self.rotated_head_size and source.split(".")[-2] in _ROTATED):
            return tensor
        import numpy as np

        from lrshim.formats.rearranged import gathered

        count, half = tensor.shape[0], self.rotated_head_size // 2
        rows = np.arange(count).reshape(-1, *((half, 2) if to_canonical else (2, half))).swapaxes(1, 2).ravel()
        return gathered([tensor.shaped((count, tensor.size // count))], np.zeros_like(rows), rows).shaped(tensor.shape)

    def move_weights(self, weights: Sequence[Tensor]) -> Tensor:
        pairs = zip(self.sources, weights, strict=True)
        weights = [self.reorder_channels(source, weight, to_canonical=False) for source, weight in pairs]
        if len(weights) == 1:
            return _transposed_if(self.is_transposed, weights[0])
        dtype = max(weights, key=lambda weight: weight.width).dtype
        blocks = [
            weight.cast(dtype).part(group * (weight.size // self.groups), (weight.size // self.groups,))
            for group in range(self.groups)
            for weight in weights
        ]
        shape = self.shape[::-1] if self.is_transposed else self.shape
        return _transposed_if(self.is_transposed, tensors.joined(blocks).shaped(shape))

    def move_slot(self, slots: Sequence[Tensor]) -> Tensor:
        return self.move_weights(slots)

    def reversed(self) -> list[Split]:
        return [Split(name, self, position) for position, name in enumerate(self.sources)]


class Split(NamedTuple):
    """The operation that takes one canonical parameter back out of a concatenation."""

    name: str
    whole: Concatenate
    position: int

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.whole.name,)

    def move_weights(self, weights: Sequence[Tensor]) -> Tensor:
        whole = _transposed_if(self.whole.is_transposed, weights[0])
        sizes = [tensors.filled(shape).size // self.whole.groups for shape in self.whole.shapes]
        starts = range(sum(sizes[: self.position]), whole.size, sum(sizes))
        blocks = [whole.part(start, (sizes[self.position],)) for start in starts]
        part = tensors.joined(blocks).shaped(self.whole.shapes[self.position])
        return self.whole.reorder_channels(self.name, part, to_canonical=True)

    def move_slot(self, slots: Sequence[Tensor]) -> Tensor:
        return self.move_weights(slots)


def _transposed_if(is_transposed: bool, tensor: Tensor) -> Tensor:
    if not is_transposed:
        return tensor
    from lrshim.formats.rearranged import transposed

    return transposed(tensor)


class DeclaredModel(NamedTuple):
    """A model as one framework has it."""

    #: The name of the model's class.
    name: str
    config: ModelConfig
    layout: Layout
    #: The config in the framework's own spelling.
    settings: Mapping[str, Any] = FrozenMap()
    #: What the other framework cannot do in the same way, and the user has to accept.
    differences: tuple[Problem, ...] = ()
    notes: tuple[str, ...] = ()
    #: For each further name of a tied weight, the name that the layout has.
    ties: Mapping[str, str] = FrozenMap()

    def shapes(self) -> dict[str, Shape]:
        return {parameter.name: parameter.shape for parameter in self.layout.parameters(self.config)}

    def as_model(self) -> Model:
        """Return the parameters in their order, with the matrices in one group and the vectors in another."""
        shapes = self.shapes()
        groups = [[name for name, shape in shapes.items() if (len(shape) > 1) == decays] for decays in (True, False)]
        return Model(shapes, groups, self.ties)

    def from_canonical(self) -> ParameterMap:
        return ParameterMap(tuple(self.layout.parameters(self.config)))

    def to_canonical(self) -> ParameterMap:
        return ParameterMap(tuple(part for whole in self.layout.parameters(self.config) for part in whole.reversed()))
