"""How a pickle holds a tensor: as a call that rebuilds it from a storage, an offset, a shape and strides."""

from __future__ import annotations

import math
from collections import OrderedDict
from functools import lru_cache
from typing import Any, NamedTuple

from lrshim.formats import tensors
from lrshim.formats.tensors import Shape, Tensor
from lrshim.formats.torchfile.nodes import STORAGE, Global, Opaque
from lrshim.formats.torchfile.pickler import Encoded, encode

DTYPES = {"Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool"}
DTYPES |= {"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"}
_KINDS = {dtype: f"{kind}Storage" for kind, dtype in DTYPES.items()}


class View(NamedTuple):
    """A tensor, as a view of a storage."""

    key: str
    dtype: str
    #: The number of elements in the storage.
    stored: int
    offset: int
    shape: Shape
    strides: Shape

    @property
    def is_whole(self) -> bool:
        return (self.offset, self.strides) == (0, tensors.contiguous_strides(self.shape)) and self.reach == self.stored

    @property
    def reach(self) -> int:
        """The storage index just after the last element that the view uses."""
        steps = zip(self.shape, self.strides, strict=True)
        return self.offset + sum((length - 1) * stride for length, stride in steps) + 1 if all(self.shape) else 0


def view_of(node: Any) -> View | None:
    """Return the View that a pickle node describes, unwrapping Parameters and subclasses; None for a non-tensor."""
    for _ in range(4):
        match node:
            case Opaque(name="_rebuild_parameter" | "_rebuild_parameter_with_state", args=(inner, *_)):
                node = inner
            case Opaque(name="_rebuild_from_type_v2", args=(function, _, arguments, *_)):
                node = Opaque(function, arguments)
            case Opaque(name="_rebuild_tensor_v2", args=(Opaque() as storage, int(offset), size, stride, *_)):
                return _view(storage, offset, tensors.as_shape(size), tensors.as_shape(stride))
    return None


def _view(storage: Opaque, offset: int, shape: Shape | None, strides: Shape | None) -> View | None:
    match storage.args:
        case (_, Global(name=kind), str(key), _, int(count), *_) if storage.callee is STORAGE and offset >= 0:
            dtype = DTYPES.get(kind.removesuffix("Storage"))
            if dtype and shape is not None and strides is not None and len(shape) == len(strides):
                found = View(key, dtype, count, offset, shape, strides)
                return found if found.reach <= count else None
    return None


def call_for(tensor: Tensor, key: str) -> Encoded:
    """Return the pickle call that rebuilds a contiguous tensor from the storage with this key."""
    before, after = _call_around_the_key(tensor.dtype, tensor.shape)
    return Encoded(before + encode(key) + after)


@lru_cache(1024)
def _call_around_the_key(dtype: str, shape: Shape) -> list[bytes]:
    storage = Opaque(STORAGE, ("storage", Global("torch", _KINDS[dtype]), "KEY", "cpu", math.prod(shape)))
    arguments: tuple[Any, ...] = (storage, 0, shape, tensors.contiguous_strides(shape), False, OrderedDict())
    return encode(Opaque(Global("torch._utils", "_rebuild_tensor_v2"), arguments)).split(encode("KEY"), 1)


def size_of(node: Any) -> Shape | None:
    """Return a pickled torch.Size, tuple or list as a shape, or None if it is not a valid shape."""
    match node:
        case Opaque(name="Size", args=(lengths,)):
            return tensors.as_shape(lengths)
    return tensors.as_shape(node)


def as_size(shape: Shape) -> Opaque:
    return Opaque(Global("torch", "Size"), (shape,))
