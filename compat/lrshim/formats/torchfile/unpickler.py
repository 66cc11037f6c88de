"""A pickle reader that imports nothing and calls nothing.

The standard unpickler can be told not to import, but a few bytes can still make it exhaust the memory or
the C stack, and it does not say where in the stream each dict was filled, which rewriting needs.
"""

from __future__ import annotations

import re
import struct
from collections import Counter, OrderedDict
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lrshim.errors import CheckpointError, DamagedFileError
from lrshim.formats.torchfile import opcodes
from lrshim.formats.torchfile.nodes import STORAGE, Global, Opaque

#: A checkpoint's pickle takes about 130 bytes a tensor, and nests about 10 deep.
MOST_BYTES = 256 << 20
MOST_DEPTH = 200

_u32, _i32 = struct.Struct("<I").unpack_from, struct.Struct("<i").unpack_from
#: Opcodes that are followed by a length and that many bytes: the length's own size, and what to make of them.
_SIZED = {
    opcodes.SHORT_BINUNICODE: (1, "text"),
    opcodes.BINUNICODE8: (8, "text"),
    opcodes.SHORT_BINSTRING: (1, "latin"),
    opcodes.BINSTRING: (4, "latin"),
}
_SIZED |= {
    opcodes.SHORT_BINBYTES: (1, "bytes"),
    opcodes.BINBYTES: (4, "bytes"),
    opcodes.BINBYTES8: (8, "bytes"),
    opcodes.BYTEARRAY8: (8, "bytes"),
}
_SIZED |= {opcodes.LONG1: (1, "int"), opcodes.LONG4: (4, "int")}
_CONSTANTS = {opcodes.NONE: None, opcodes.NEWTRUE: True, opcodes.NEWFALSE: False, opcodes.EMPTY_TUPLE: ()}
_SIMPLE_KEYS = (str, int, float, bool, bytes, type(None), Opaque, Global)
_ORDERED_DICT = Global("collections", "OrderedDict")


# Nearly all of a checkpoint's pickle is this one series of opcodes: the arguments of a tensor of several values.
_GET, _PUT, _INT = rb"(?:h.|j....)", rb"(?:q.|r....)", rb"(?:K.|M..|J....|\x8a\x05.....)"
_SHAPE = rb"(?:%b\x85|%b{2}\x86|%b{3}\x87|\(%b{4,8}t)%b" % (_INT, _INT, _INT, _INT, _PUT)
_TENSOR_ARGUMENTS = re.compile(
    rb"\(%b%b(?:X[\x01-\x09]\0\0\0\d{1,9}%b|%b)%b%bt%bQ%b(?!K\x01\x85)%b%b[\x88\x89]%b\)R%bt%b"
    % (_GET, _GET, _PUT, _GET, _GET, _INT, _PUT, _INT, _SHAPE, _SHAPE, _GET, _PUT, _PUT),
    re.DOTALL,
)


@dataclass
class Pickle:
    root: Any
    #: The offset after its last byte.
    end: int
    #: For the id of each dict: the offset at which it is on top of the stack with all its items.
    filled_at: dict[int, int]
    frames: list[int]
    #: Each storage that a tensor refers to.
    storages: list[Any]


def load(data: Any, start: int = 0, skip_tensors: bool = False) -> Pickle:
    """With `skip_tensors`, most tensors of several values are left without their arguments and storages."""
    try:
        if skip_tensors:
            # It fails if something refers to a part of a tensor that was skipped.
            with suppress(KeyError):
                return _run(data, start, True)
        return _run(data, start, False)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError, struct.error):
        raise DamagedFileError("Its pickle is truncated or damaged.", "Copy the file again.") from None


def too_large() -> CheckpointError:
    return CheckpointError(
        f"Its pickle is larger than the limit of {MOST_BYTES >> 20} MiB. Save the scheduler's state to a "
        "file of its own."
    )


def _too_deep() -> CheckpointError:
    return CheckpointError(
        f"Its pickle nests deeper than the limit of {MOST_DEPTH}. Save the scheduler's state to a file of its own."
    )


def _run(data: Any, at: int, skip_tensors: bool) -> Pickle:
    # One loop with the commonest opcodes first, since this is all of `inspect`'s time on a large checkpoint.
    stack: list[Any] = []
    below: list[list[Any]] = []
    memo: dict[int, Any] = {}
    filled_at: dict[int, int] = {}
    frames: list[int] = []
    storages: list[Any] = []
    innermost, chain = None, 0
    while True:
        op = data[at]
        at += 1
        if op == opcodes.LONG_BINPUT:
            memo[_u32(data, at)[0]] = stack[-1]
            at += 4
        elif op == opcodes.BINGET:
            stack.append(memo[data[at]])
            at += 1
        elif op == opcodes.BININT1:
            stack.append(data[at])
            at += 1
        elif op == opcodes.BINUNICODE:
            stop = at + 4 + _u32(data, at)[0]
            stack.append(data[at + 4 : stop].decode("utf-8", "surrogatepass"))
            at = stop
        elif op == opcodes.MARK:
            if skip_tensors and (tensor := _TENSOR_ARGUMENTS.match(data, at)):
                stack.append(())
                at = tensor.end()
                continue
            below.append(stack)
            stack = []
            if len(below) > MOST_DEPTH:
                raise _too_deep()
        elif op == opcodes.TUPLE:
            items, stack = stack, below.pop()
            stack.append(tuple(items))
        elif op == opcodes.REDUCE or op == opcodes.NEWOBJ:
            args, callee = stack.pop(), stack[-1]
            if type(callee) is Global and callee.module == "collections":
                made = stack[-1] = _collection(callee, args)
                filled_at[id(made)] = at
            else:
                stack[-1] = Opaque(callee, args)
        elif op in _CONSTANTS:
            stack.append(_CONSTANTS[op])
        elif op == opcodes.BININT2:
            stack.append(data[at] | data[at + 1] << 8)
            at += 2
        elif op == opcodes.BININT:
            stack.append(_i32(data, at)[0])
            at += 4
        elif op == opcodes.BINPERSID:
            storages.append(stack[-1])
            stack[-1] = Opaque(STORAGE, stack[-1])
        elif opcodes.TUPLE1 <= op <= opcodes.TUPLE3 or op == opcodes.APPEND or op == opcodes.SETITEM:
            # These nest without a MARK, so their depth is the length of the chain.
            chain = chain + 1 if stack[-1] is innermost else 1
            if chain > MOST_DEPTH:
                raise _too_deep()
            if op == opcodes.APPEND:
                _extend(stack[-2], [stack.pop()])
            elif op == opcodes.SETITEM:
                filled_at[id(_fill(stack[-3], stack[-2:]))] = at
                del stack[-2:]
            else:
                start = opcodes.TUPLE1 - op - 1
                stack[start:] = [tuple(stack[start:])]
            innermost = stack[-1]
        elif op == opcodes.BINPUT:
            memo[data[at]] = stack[-1]
            at += 1
        elif op == opcodes.LONG_BINGET:
            stack.append(memo[_u32(data, at)[0]])
            at += 4
        elif op == opcodes.MEMOIZE:
            memo[len(memo)] = stack[-1]
        elif op == opcodes.EMPTY_DICT:
            stack.append({})
            filled_at[id(stack[-1])] = at
        elif op == opcodes.SETITEMS:
            items, stack = stack, below.pop()
            filled_at[id(_fill(stack[-1], items))] = at
        elif op == opcodes.EMPTY_LIST or op == opcodes.EMPTY_SET:
            stack.append([])
        elif op == opcodes.APPENDS or op == opcodes.ADDITEMS:
            items, stack = stack, below.pop()
            _extend(stack[-1], items)
        elif op == opcodes.FROZENSET or op == opcodes.POP_MARK:
            items, stack = stack, below.pop()
            stack += [items] if op == opcodes.FROZENSET else []
        elif op == opcodes.FRAME:
            frames.append(at - 1)
            at += 8
        elif op == opcodes.STOP:
            return Pickle(stack.pop(), at, filled_at, frames, storages)
        else:
            at = _rare(op, data, at, stack)


def _rare(op: int, data: Any, at: int, stack: list[Any]) -> int:
    if op in _SIZED:
        width, kind = _SIZED[op]
        stop = at + width + int.from_bytes(data[at : at + width], "little")
        raw = bytes(data[at + width : stop])
        if kind == "int":
            stack.append(int.from_bytes(raw, "little", signed=True) if len(raw) <= 64 else Opaque(None, raw))
        else:
            stack.append(raw if kind == "bytes" else raw.decode("utf-8" if kind == "text" else "latin-1", "replace"))
        return stop
    if op == opcodes.BINFLOAT:
        stack.append(struct.unpack_from(">d", data, at)[0])
        return at + 8
    if op == opcodes.GLOBAL:
        module, name, _ = bytes(data[at : at + 1024]).split(b"\n", 2)
        stack.append(Global(module.decode(), name.decode()))
        return at + len(module) + len(name) + 2
    if op == opcodes.PROTO:
        return at + 1
    if op == opcodes.STACK_GLOBAL:
        stack[-2:] = [Global(stack[-2].strip(), stack[-1].strip())]
    elif op == opcodes.NEWOBJ_EX:
        stack[-3:] = [Opaque(stack[-3], stack[-2])]
    elif op == opcodes.BUILD:
        state, target = stack.pop(), stack[-1]
        if isinstance(target, Opaque):
            target.state = state
        elif isinstance(target, OrderedDict) and isinstance(state, dict) and "_metadata" in state:
            target._metadata = state["_metadata"]  # type: ignore[attr-defined]
    elif op == opcodes.POP:
        stack.pop()
    elif op == opcodes.DUP:
        stack.append(stack[-1])
    else:
        raise CheckpointError(
            f"It is not a pickle of protocol 2 or later (byte {op:#04x} at offset {at - 1}). Check that the file is "
            "whole and was written by torch.save."
        )
    return at


def _collection(callee: Global, args: Any) -> Any:
    if callee == _ORDERED_DICT:
        made: dict[Any, Any] = OrderedDict()
        for pair in args[0] if args else ():
            _fill(made, pair)
        return made
    if callee.name == "Counter" and args and isinstance(args[0], dict) and len(args[0]) <= 10_000:
        return Counter(args[0])
    return {} if callee.name == "defaultdict" else Opaque(callee, args)


def _extend(target: Any, items: list[Any]) -> None:
    if not isinstance(target, Opaque):
        target.extend(items)


def _fill(target: Any, items: list[Any]) -> Any:
    if isinstance(target, Opaque):
        target.items = target.items or {}
        target = target.items
    if not isinstance(target, dict):
        raise TypeError
    for key, value in zip(items[::2], items[1::2], strict=True):
        # Hashing a nested tuple can take exponential time, and no key that matters is a tuple.
        target[key if type(key) in _SIMPLE_KEYS else Opaque(None, key)] = value
    return target
