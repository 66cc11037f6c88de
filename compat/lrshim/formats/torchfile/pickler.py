"""Writes plain values as pickle opcodes, and splices changes into an existing pickle."""

from __future__ import annotations

import pickle
import struct
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

from lrshim.formats.torchfile.nodes import STORAGE, Global, Instance, Opaque

_CONSTANTS = {None: pickle.NONE, True: pickle.NEWTRUE, False: pickle.NEWFALSE}
_FRAME_BYTES = 9


class Encoded(bytes):
    """A value's opcodes, which take far less memory than the nodes that they were made from."""


def encode(value: Any) -> bytes:
    """Return the opcodes that push a value. They all belong to protocol 2, and leave the memo alone."""
    if type(value) is Encoded:
        return value
    if value is None or isinstance(value, bool):
        return _CONSTANTS[value]
    if isinstance(value, int):
        if -(2**31) <= value < 2**31:
            return pickle.BININT + struct.pack("<i", value)
        size = value.bit_length() // 8 + 1
        return pickle.LONG1 + bytes([size]) + value.to_bytes(size, "little", signed=True)
    if isinstance(value, float):
        return pickle.BINFLOAT + struct.pack(">d", value)
    if isinstance(value, str):
        raw = value.encode("utf-8", "surrogatepass")
        return pickle.BINUNICODE + struct.pack("<I", len(raw)) + raw
    if isinstance(value, Global):
        return pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode()
    if isinstance(value, Instance):
        made = encode(value.kind) + pickle.EMPTY_TUPLE + pickle.NEWOBJ
        return made + encode(value.state) + pickle.BUILD if value.state else made
    if isinstance(value, Opaque) and value.callee is STORAGE:
        return encode(value.args) + pickle.BINPERSID
    if isinstance(value, Opaque):
        return encode(value.callee) + encode(value.args) + pickle.REDUCE
    if isinstance(value, (list, tuple)):
        items = pickle.MARK + b"".join(map(encode, value))
        return items + pickle.TUPLE if isinstance(value, tuple) else pickle.EMPTY_LIST + items + pickle.APPENDS
    if isinstance(value, Counter):
        return encode(Opaque(Global("collections", "Counter"), (dict(value),)))
    if isinstance(value, OrderedDict):
        attributes = encode(vars(value)) + pickle.BUILD if vars(value) else b""
        return encode(Opaque(Global("collections", "OrderedDict"), ())) + _set_items(value) + attributes
    if isinstance(value, Mapping):
        return pickle.EMPTY_DICT + _set_items(value)
    raise TypeError(f"{type(value).__name__} is not plain data")


def _set_items(items: Mapping[Any, Any]) -> bytes:
    pairs = b"".join(encode(key) + encode(value) for key, value in items.items())
    return pickle.MARK + pairs + pickle.SETITEMS if items else b""


def dumps(value: Any) -> bytes:
    return pickle.PROTO + bytes([2]) + encode(value) + pickle.STOP


def splice(data: bytes, changes: Mapping[int, Mapping[Any, Any]], frames: Iterable[int]) -> bytes:
    """Return a pickle with items set in some of its dicts. `changes` is keyed by the offset where a dict is complete.

    The new values go in after the old values, which stay in the stream because later opcodes may fetch them from
    the memo. Frames are dropped, since they are optional and their lengths would no longer hold.
    """
    edits = [(offset, 0, _set_items(items)) for offset, items in changes.items()]
    if changes:
        edits += [(offset, _FRAME_BYTES, b"") for offset in frames]
    pieces, done = [], 0
    for offset, dropped, inserted in sorted(edits):
        pieces += [data[done:offset], inserted]
        done = offset + dropped
    return b"".join([*pieces, data[done:]])
