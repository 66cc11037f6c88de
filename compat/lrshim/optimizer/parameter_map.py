"""Says how each of a target model's parameters is made from a source model's.

A map is plain data that can be pickled. It knows nothing of any optimizer, so the same map moves the master weights
and every slot. A map is declared for an architecture, or is inferred from two sets of weights by their names or values.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from lrshim.errors import CheckpointError
from lrshim.formats.tensors import Tensor, are_equal
from lrshim.optimizer.state import OptimizerState, ParameterState
from lrshim.schedule.values import FrozenMap


class Operation(Protocol):
    """Makes one of the target's parameters. Each method takes a tensor for each of `sources`, in that order."""

    @property
    def name(self) -> str:
        """The name of the target's parameter."""

    @property
    def sources(self) -> tuple[str, ...]:
        """The keys of the source's parameters. They must be in one group, and have had as many optimizer steps."""

    def move_weights(self, weights: Sequence[Tensor]) -> Tensor: ...

    def move_slot(self, slots: Sequence[Tensor]) -> Tensor: ...


class Copy(NamedTuple):
    """The operation that takes one of the source's parameters as it is, perhaps under another name."""

    name: str
    source: str

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.source,)

    def move_weights(self, weights: Sequence[Tensor]) -> Tensor:
        return weights[0]

    def move_slot(self, slots: Sequence[Tensor]) -> Tensor:
        return slots[0]


def _require_unchanged(operation: Operation, source: ParameterState, moved: Tensor, optimizer: OptimizerState) -> None:
    own = source.master_weights
    if moved is not own and not (len(operation.sources) == 1 and moved.shape == own.shape and are_equal(moved, own)):
        raise CheckpointError(
            f"The target's {operation.name} is {source.key} split, fused or reordered. Adafactor keeps only the means "
            "of a matrix's rows and columns, which cannot follow that.",
            "Give a target whose parameters have the source's shapes.",
            path=optimizer.label,
        )


class SavedWeight(NamedTuple):
    """How a weight in the target's file relates to one of the target's parameters."""

    parameter: str
    #: The dtype to which the parameter's master weights must be rounded to equal the weight.
    precision: str


class ParameterMap(NamedTuple):
    #: One operation for each of the target's trained parameters.
    operations: tuple[Operation, ...]
    #: The trained weights, by their names in the target's file. Tied weights share a parameter.
    saved_weights: Mapping[str, SavedWeight] = FrozenMap()
    #: By a weight's name in the target, how many rows of padding are at its end that the source lacks.
    added_rows: Mapping[str, int] = FrozenMap()
    #: By a parameter's key in the source, how many rows are at its end that the target lacks.
    dropped_rows: Mapping[str, int] = FrozenMap()

    def apply(self, optimizer: OptimizerState) -> OptimizerState:
        """Return the state of the target's parameters, each in the group of its sources. No tensor is read.

        Every parameter of `optimizer` must have its name and its master weights.
        """
        by_key = {p.key: (index, p) for index, group in enumerate(optimizer.groups) for p in group.parameters}
        members: list[list[ParameterState]] = [[] for _ in optimizer.groups]
        for operation in self.operations:
            group_index, first = by_key[operation.sources[0]]
            sources = [by_key[key][1] for key in operation.sources]
            slots = {slot: operation.move_slot([p.slot_or_zeros(slot) for p in sources]) for slot in first.slots}
            master = operation.move_weights([p.master_weights for p in sources])
            if any(p.factors for p in sources):
                _require_unchanged(operation, first, master, optimizer)
            members[group_index].append(
                ParameterState(operation.name, slots, master, first.step, factors=first.factors)
            )
        pairs = zip(optimizer.groups, members, strict=True)
        return replace(optimizer, groups=tuple(replace(group, parameters=tuple(moved)) for group, moved in pairs))

    def for_the_parameters_of(self, optimizer: OptimizerState) -> ParameterMap:
        """Return a declared map without the frozen weights. Raise if it fuses parameters that are trained apart."""
        training = {p.key: (index, p.step) for index, group in enumerate(optimizer.groups) for p in group.parameters}
        for operation in self.operations:
            first, *others = operation.sources
            if other := next((key for key in others if training.get(key) != training.get(first)), None):
                raise CheckpointError(
                    f"The target has {first} and {other} in one parameter, {operation.name}. The source has them in "
                    "different groups, at different step counts, or with one frozen.",
                    "The updates would differ, so choose another target.",
                    path=optimizer.label,
                )
        return self._replace(operations=tuple(own for own in self.operations if own.sources[0] in training))

    def find_rounded_weights(self, moved: OptimizerState) -> dict[str, Tensor]:
        """Return the master weights of each saved weight that is only a rounding of them, by the weight's name.

        `moved` is what `apply` returned.
        """
        masters = {parameter.name: parameter.master_weights for parameter in moved.parameters}
        return {
            name: masters[weight.parameter]
            for name, weight in self.saved_weights.items()
            if masters[weight.parameter].dtype != weight.precision
        }

    def describe_padding(self) -> tuple[str, ...]:
        """Return a sentence for each weight that has rows of padding on one side only."""
        added = (f"{name} has {n} rows of padding that the source lacks." for name, n in self.added_rows.items())
        dropped = (f"The target lacks the last {n} rows of the source's {key}." for key, n in self.dropped_rows.items())
        return (*added, *dropped)
