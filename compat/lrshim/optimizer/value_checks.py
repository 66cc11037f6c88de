"""Refuses values that would spoil a run. A block is checked when it is read to be written, so a move reads it once."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from lrshim.errors import UnusableValueError
from lrshim.formats import tensors
from lrshim.formats.tensors import Tensor, Values
from lrshim.formats.weights import Weights
from lrshim.optimizer import matching
from lrshim.optimizer.names import parameter_key
from lrshim.optimizer.state import Factors, OptimizerState, ParameterState

_USE_EARLIER = "Convert an earlier checkpoint."


def with_checked_values(optimizer: OptimizerState) -> OptimizerState:
    """Return the state with tensors that raise when they are read, if they have a value such as a NaN."""

    squared = {slot for group in optimizer.groups for slot in (*group.kind.second_moments, *group.kind.factors)}

    def checked_factors(parameter: ParameterState, factors: Factors) -> Factors:
        return factors._replace(tensors={slot: checked(parameter, slot, own) for slot, own in factors.tensors.items()})

    def checked(parameter: ParameterState, slot: str, tensor: Tensor) -> Tensor:
        is_squared = slot in squared
        must_be_zero = is_squared and not parameter.step
        what = f"The {slot} of {parameter.name}"
        return replace(tensor, read=_Bounded(tensor, what, optimizer.label, is_squared, must_be_zero))

    return optimizer.with_parameters(
        replace(
            parameter,
            slots={slot: checked(parameter, slot, tensor) for slot, tensor in parameter.slots.items()},
            master=parameter.master and checked(parameter, "weight", parameter.master),
            factors=parameter.factors and checked_factors(parameter, parameter.factors),
        )
        for parameter in optimizer.parameters
    )


@dataclass(eq=False, repr=False, slots=True)
class _Bounded:
    source: Tensor
    #: The tensor and its checkpoint, as an error names them.
    what: str
    label: str
    is_squared: bool = False
    must_be_zero: bool = False

    def __call__(self, start: int, stop: int) -> Values:
        raw = self.source.read(start, stop)
        if start < stop:
            values = tensors.decoded(raw, self.source.dtype)
            self._require_bounds(float(values.min()), float(values.max()))
        return raw

    def _require_bounds(self, low: float, high: float) -> None:
        if math.isnan(low):
            fault = "a NaN"
        elif math.isinf(low) or math.isinf(high):
            fault = "an infinite value"
        elif low < 0 and self.is_squared:
            fault = "a negative value"
        elif high > 0 and self.must_be_zero:
            fault = "values at a step count of 0, so the next optimizer step's bias correction would be wrong"
        else:
            return
        raise UnusableValueError(f"{self.what} has {fault}.", _USE_EARLIER, path=self.label)


def require_finite_weight(weights: Weights, name: str) -> None:
    """Raise if the named weight has a NaN or an infinity.

    A NaN equals nothing, so without this check the weight would be reported as being of another optimizer step.
    """
    if tensor := matching.by_key(weights).get(parameter_key(name)):
        for _ in replace(tensor, read=_Bounded(tensor, f"The weight {name}", weights.label)).blocks():
            pass


def with_compared_masters(optimizer: OptimizerState, weights: Weights) -> OptimizerState:
    """Return the state with master weights that raise when they are read, if a weight is not a rounding of them."""
    names = matching.weights_names(optimizer, weights)
    return optimizer.with_parameters(
        replace(p, master=_compared_with(p.master_weights, weights.tensors[names[p.key]], names[p.key], weights.label))
        for p in optimizer.parameters
    )


def _compared_with(master: Tensor, weight: Tensor, name: str, label: str) -> Tensor:
    if master.origin and (master.origin, master.dtype) == (weight.origin, weight.dtype):
        return master
    return replace(master, read=_Compared(master, weight, name, label))


@dataclass(eq=False, repr=False, slots=True)
class _Compared:
    master: Tensor
    weight: Tensor
    name: str
    label: str

    def __call__(self, start: int, stop: int) -> Values:
        raw, shape = self.master.read(start, stop), (stop - start,)
        weight = self.weight.part(start, shape)
        if not matching.find_precision(tensors.in_memory(self.master.dtype, shape, raw), weight):
            require_finite_weight(Weights(self.label, {self.name: weight}), self.name)
            raise UnusableValueError(
                f"The weight {self.name} is not a rounding of its master weights, so the two are of different steps.",
                "Give a checkpoint whose files were all saved at one step.",
                path=self.label,
            )
        return raw
