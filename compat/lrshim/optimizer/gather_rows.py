"""The operation of a parameter map that puts a parameter together from rows of the source's parameters."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lrshim.formats import rearranged, tensors
from lrshim.formats.tensors import Tensor, Values
from lrshim.optimizer.rows import Slicing


@dataclass(frozen=True, eq=False)
class GatherRows:
    """Row i of the target's parameter is row `rows[i]` of the tensor that `slicings[which[i]]` slices.

    That covers splitting, concatenating, stacking, transposing and reordering parameters.
    """

    target: Slicing
    slicings: tuple[Slicing, ...]
    which: Values
    rows: Values
    #: The target's own values for the rows after the gathered ones, as a flat tensor. Their slots start at zero.
    padding: Tensor | None = None

    @property
    def name(self) -> str:
        return self.target.name

    @property
    def sources(self) -> tuple[str, ...]:
        return tuple(slicing.name for slicing in self.slicings)

    def move_weights(self, weights: Sequence[Tensor]) -> Tensor:
        pairs = zip(weights, self.slicings, strict=True)
        return self._gather([rearranged.shifted(weight, slicing.shift) for weight, slicing in pairs], self.padding)

    def move_slot(self, slots: Sequence[Tensor]) -> Tensor:
        """Gather a slot's rows. A constant that is added to the weights changes no gradient, so no slot is shifted."""
        return self._gather(slots, tensors.filled(self.padding.shape) if self.padding else None)

    def _gather(self, sources: Sequence[Tensor], padding: Tensor | None) -> Tensor:
        matrices = [slicing.to_rows(tensor) for slicing, tensor in zip(self.slicings, sources, strict=True)]
        gathered = rearranged.gathered(matrices, self.which, self.rows)
        return self.target.from_rows(tensors.joined([gathered, padding]) if padding else gathered)
