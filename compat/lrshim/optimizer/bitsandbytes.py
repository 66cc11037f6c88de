"""Reads the state of bitsandbytes' optimizers as that of the plain optimizer, and writes its 32-bit form."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lrshim.formats.tensors import Tensor, Values
from lrshim.optimizer.incomplete import IncompleteError
from lrshim.optimizer.kinds import OptimizerKind

#: The block sizes of later releases and of earlier ones. No file says which it has, but the number of blocks does.
_BLOCK_SIZES = (256, 2048)
_CODES = 256


def is_quantised(entry: Mapping[Any, Any]) -> bool:
    return "absmax1" in entry


def as_plain(entry: Mapping[Any, Any], kind: OptimizerKind, label: str, member: object) -> dict[Any, Any]:
    """Return a parameter's entry with `state1` and `state2` as the plain optimizer's slots, in float32."""
    plain = dict(entry)
    for number, slot in enumerate(kind.slots, 1):
        state = plain.pop(f"state{number}", None)
        if isinstance(state, Tensor) and state.dtype == "uint8" and f"max{number}" not in plain:
            table, scales = plain.pop(f"qmap{number}", None), plain.pop(f"absmax{number}", None)
            state = _dequantised(state, table, scales)
            if state is None:
                cause = f"Parameter {member} lacks the qmap{number} or the absmax{number} of its 8-bit state."
                raise IncompleteError(cause, "Use another copy of the checkpoint.", path=label)
        plain[slot] = state
    return plain


def from_plain(entry: Mapping[str, Any], kind: OptimizerKind, step: int) -> dict[str, Any]:
    """Return a plain entry in the 32-bit form, which every release of bitsandbytes loads."""
    return {"step": step, **{f"state{n}": entry[slot].cast("float32") for n, slot in enumerate(kind.slots, 1)}}


def _dequantised(codes: Tensor, table: Any, scales: Any) -> Tensor | None:
    if not (isinstance(table, Tensor) and isinstance(scales, Tensor) and table.size == _CODES):
        return None
    block = next((size for size in _BLOCK_SIZES if -(-codes.size // size) == scales.size), None)
    if block is None:
        return None
    return Tensor("float32", codes.shape, _Dequantised(codes, table.cast("float32"), scales.cast("float32"), block))


@dataclass(eq=False, repr=False, slots=True)
class _Dequantised:
    """value = table[code] x the scale of the value's block."""

    codes: Tensor
    table: Tensor
    scales: Tensor
    block: int

    def __call__(self, start: int, stop: int) -> Values:
        first = start // self.block
        scales = self.scales.read(first, -(-stop // self.block)).repeat(self.block)[start - first * self.block :]
        values: Values = self.table.read(0, _CODES)[self.codes.read(start, stop)] * scales[: stop - start]
        return values
