"""Turns the parts of a pickle that lrshim needs into plain values."""

from __future__ import annotations

import struct
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from lrshim.errors import CheckpointError
from lrshim.formats.torchfile.nodes import STORAGE, Global, Opaque, view

#: struct's code for each kind of storage that a learning rate or a counter is kept in.
FORMATS = {"FloatStorage": "<f", "DoubleStorage": "<d", "HalfStorage": "<e", "LongStorage": "<q"}
FORMATS |= {
    "IntStorage": "<i",
    "ShortStorage": "<h",
    "ByteStorage": "<B",
    "CharStorage": "<b",
    "BoolStorage": "<?",
}
_NUMPY = {"f4": "<f", "f8": "<d", "i4": "<i", "i8": "<q", "u4": "<I", "u8": "<Q", "b1": "<?"}
_MOST_DEPTH, _MOST_VALUES = 32, 200_000

#: A one-element tensor: its storage's key, struct's code for its type, and its index in the storage.
Scalar = tuple[str, str, int]


def scalar_of(node: Any) -> Scalar | None:
    """Return where a one-element tensor's value is stored, or None if the node is not such a tensor."""
    if not (isinstance(node, Opaque) and node.name.startswith("_rebuild_tensor")):
        return None
    match node.args:
        case (Opaque(args=(_, Global(name=kind), str(key), *_)) as storage, int(index), () | (1,), *_):
            if storage.callee is STORAGE and kind in FORMATS and index >= 0:
                return key, FORMATS[kind], index
    return None


def to_plain(root: Any, read_scalar: Callable[[Scalar], Any]) -> Any:
    """Return a pickle node as plain data.

    One-element tensors become numbers, enums become text and namespaces become dicts. Other objects stay Opaque.
    """
    budget = _MOST_VALUES

    def convert(node: Any, depth: int) -> Any:
        nonlocal budget
        budget -= 1
        if budget < 0 or depth > _MOST_DEPTH:
            raise CheckpointError(
                f"The file's scheduler state or arguments exceed {_MOST_VALUES:,} values or {_MOST_DEPTH} levels.",
                "Save the scheduler's state to a file of its own.",
            )
        if isinstance(node, dict) or (isinstance(node, Opaque) and (node.items or "Namespace" in node.name)):
            items = OrderedDict((key, convert(value, depth + 1)) for key, value in view(node).items())
            if not hasattr(node, "_metadata"):
                return dict(items)
            items._metadata = convert(node._metadata, depth + 1)  # type: ignore[attr-defined,union-attr]
            return items
        if type(node) in (list, tuple):
            return [convert(item, depth + 1) for item in node]
        return _unwrap_scalar(node, read_scalar) if isinstance(node, Opaque) else node

    return convert(root, 0)


def _unwrap_scalar(node: Opaque, read_scalar: Callable[[Scalar], Any]) -> Any:
    """Return a one-element tensor, a numpy scalar or an enum as its value, and any other node unchanged."""
    if scalar := scalar_of(node):
        return read_scalar(scalar)
    match node.name, node.args:
        case "scalar", (Opaque(args=(str(kind), *_)), raw) if kind in _NUMPY:
            if isinstance(raw, Opaque) and type(raw.args) is tuple and raw.args and isinstance(raw.args[0], str):
                raw = raw.args[0].encode("latin-1", "replace")  # protocol 2 spells bytes as a call of `encode`
            if isinstance(raw, bytes) and len(raw) == struct.calcsize(_NUMPY[kind]):
                return struct.unpack(_NUMPY[kind], raw)[0]
        case "getattr", (Global(), str(member)):
            return member.lower()  # how some Pythons pickle an enum
        case _, (str(value),) if node.state is None:
            return value  # how other Pythons pickle an enum
    return node
