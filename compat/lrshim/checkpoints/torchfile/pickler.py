"""Writes plain values as pickle opcodes, and splices changes into an existing pickle."""

from __future__ import annotations

import struct
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

from lrshim.checkpoints.torchfile.nodes import Global, Opaque

_CONSTANTS = {None: b"N", True: b"\x88", False: b"\x89"}


def encode(value: Any) -> bytes:
    """Opcodes that push a value. They are all of protocol 2, and leave the memo alone."""
    if value is None or isinstance(value, bool):
        return _CONSTANTS[value]
    if isinstance(value, int):
        if -(2**31) <= value < 2**31:
            return b"J" + struct.pack("<i", value)
        size = value.bit_length() // 8 + 1
        return b"\x8a" + bytes([size]) + value.to_bytes(size, "little", signed=True)
    if isinstance(value, float):
        return b"G" + struct.pack(">d", value)
    if isinstance(value, str):
        raw = value.encode("utf-8", "surrogatepass")
        return b"X" + struct.pack("<I", len(raw)) + raw
    if isinstance(value, Global):
        return f"c{value.module}\n{value.name}\n".encode()
    if isinstance(value, Opaque):
        return encode(value.callee) + encode(value.args) + b"R"
    if isinstance(value, (list, tuple)):
        items = b"(" + b"".join(map(encode, value))
        return items + b"t" if isinstance(value, tuple) else b"]" + items + b"e"
    if isinstance(value, Counter):
        return encode(Opaque(Global("collections", "Counter"), (dict(value),)))
    if isinstance(value, OrderedDict):
        attributes = encode(vars(value)) + b"b" if vars(value) else b""
        return encode(Opaque(Global("collections", "OrderedDict"), ())) + _set_items(value) + attributes
    if isinstance(value, Mapping):
        return b"}" + _set_items(value)
    raise TypeError(f"{type(value).__name__} is not plain data")


def _set_items(items: Mapping[Any, Any]) -> bytes:
    return b"(" + b"".join(encode(key) + encode(value) for key, value in items.items()) + b"u" if items else b""


def dumps(value: Any) -> bytes:
    return b"\x80\x02" + encode(value) + b"."


def splice(data: bytes, changes: Mapping[int, Mapping[Any, Any]], frames: Iterable[int]) -> bytes:
    """Set items in the dicts that are complete at the given offsets.

    The new values go in after the old ones, which stay in the stream: later opcodes may fetch those from
    the memo. Frames are dropped, since they are optional and their lengths would no longer hold.
    """
    edits = [(offset, 0, _set_items(items)) for offset, items in changes.items()]
    edits += [(offset, 9, b"") for offset in frames] if changes else []
    pieces, done = [], 0
    for offset, dropped, inserted in sorted(edits):
        pieces += [data[done:offset], inserted]
        done = offset + dropped
    return b"".join([*pieces, data[done:]])
