"""A pickle reader that imports nothing and calls nothing.

The standard unpickler can be told not to import, but a few bytes can still make it exhaust the memory or
the C stack, and it does not say where in the stream each dict was filled, which rewriting needs.
"""

from __future__ import annotations

import re
import struct
from collections import Counter, OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lrshim.errors import CheckpointError, DamagedFileError
from lrshim.formats.torchfile import opcodes
from lrshim.formats.torchfile.nodes import STORAGE, Global, Opaque
from lrshim.formats.torchfile.opcodes import BINGET, BININT1, BINPERSID, BINUNICODE, LONG_BINPUT, MARK, TUPLE

#: A checkpoint's pickle takes about 130 bytes a tensor, and nests about 10 deep.
MOST_BYTES = 256 << 20
MOST_DEPTH = 200

_u32, _i32, _f64 = (struct.Struct(code).unpack_from for code in ("<I", "<i", ">d"))
#: For each opcode that is followed by a length and that many bytes: the size of the length, and the type or encoding.
_SIZED = {
    opcodes.SHORT_BINUNICODE: (1, "utf-8"),
    opcodes.BINUNICODE8: (8, "utf-8"),
    opcodes.SHORT_BINSTRING: (1, "latin-1"),
    opcodes.BINSTRING: (4, "latin-1"),
}
_SIZED |= {
    opcodes.SHORT_BINBYTES: (1, "bytes"),
    opcodes.BINBYTES: (4, "bytes"),
    opcodes.BINBYTES8: (8, "bytes"),
    opcodes.BYTEARRAY8: (8, "bytes"),
}
_SIZED |= {opcodes.LONG1: (1, "int"), opcodes.LONG4: (4, "int")}
_CONSTANTS = {opcodes.NONE: None, opcodes.NEWTRUE: True, opcodes.NEWFALSE: False, opcodes.EMPTY_TUPLE: ()}
_CALLS = {opcodes.REDUCE, opcodes.NEWOBJ}
_CLOSE_A_MARK = {opcodes.SETITEMS, opcodes.APPENDS, opcodes.ADDITEMS, opcodes.FROZENSET, opcodes.POP_MARK}
_SIMPLE_KEYS = (str, int, float, bool, bytes, type(None), Opaque, Global)
_ORDERED_DICT = Global("collections", "OrderedDict")


# Nearly all of a checkpoint's pickle is one series of opcodes: the arguments of a tensor with several elements.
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
    #: The offset after the pickle's last byte.
    end: int
    #: For the id of each dict: the offset at which that dict is on top of the stack with all its items.
    filled_at: dict[int, int]
    #: The offset of each FRAME opcode.
    frames: list[int]
    #: Each storage that a tensor refers to.
    storages: list[Any]


def load(data: Any, start: int = 0, skip_tensors: bool = False) -> Pickle:
    """Parse the pickle at offset `start`.

    `skip_tensors` is faster: it leaves out the arguments and storages of most tensors that have several elements.
    """
    try:
        if skip_tensors:
            # A KeyError means that the pickle refers to a part of a skipped tensor, so parse it again in full.
            with suppress(KeyError):
                return _Parser(data).parse(start, skip_tensors=True)
        return _Parser(data).parse(start, skip_tensors=False)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError, struct.error):
        raise DamagedFileError("The file's pickle is truncated or damaged.", "Copy the file again.") from None


def too_large() -> CheckpointError:
    return CheckpointError(
        f"The file's pickle is larger than the limit of {MOST_BYTES >> 20} MiB.",
        "Save the scheduler's state to a file of its own.",
    )


def _too_deep() -> CheckpointError:
    return CheckpointError(
        f"The file's pickle nests deeper than the limit of {MOST_DEPTH}.",
        "Save the scheduler's state to a file of its own.",
    )


class _Parser:
    """Pickle's stack machine.

    `parse` handles the commonest opcodes itself, since it is all of `inspect`'s time on a large checkpoint. Each other
    opcode has a method in `_HANDLERS`, which takes the offset after the opcode and returns the next opcode's offset.
    """

    def __init__(self, data: Any) -> None:
        self.data = data
        self.memo: dict[int, Any] = {}
        self.filled_at: dict[int, int] = {}
        self.frames: list[int] = []
        #: The container that was last nested without a MARK, and how deeply it is nested.
        self.last_nested: Any = None
        self.nesting = 0

    def parse(self, at: int, skip_tensors: bool) -> Pickle:
        data, memo, handlers = self.data, self.memo, _HANDLERS
        # `stack` holds the items since the last MARK, and `below` the stacks that earlier MARKs put aside.
        stack: list[Any] = []
        below: list[list[Any]] = []
        storages: list[Any] = []
        while True:
            op = data[at]
            at += 1
            if op == LONG_BINPUT:
                memo[_u32(data, at)[0]] = stack[-1]
                at += 4
            elif op == BINGET:
                stack.append(memo[data[at]])
                at += 1
            elif op == BININT1:
                stack.append(data[at])
                at += 1
            elif op == BINUNICODE:
                stop = at + 4 + _u32(data, at)[0]
                stack.append(data[at + 4 : stop].decode("utf-8", "surrogatepass"))
                at = stop
            elif op == MARK:
                if skip_tensors and (tensor := _TENSOR_ARGUMENTS.match(data, at)):
                    stack.append(())
                    at = tensor.end()
                    continue
                below.append(stack)
                stack = []
                if len(below) > MOST_DEPTH:
                    raise _too_deep()
            elif op == TUPLE:
                items, stack = stack, below.pop()
                stack.append(tuple(items))
            elif op in _CALLS:
                args, callee = stack.pop(), stack[-1]
                if type(callee) is Global and callee.module == "collections":
                    made = stack[-1] = _build_collection(callee, args)
                    self.filled_at[id(made)] = at
                else:
                    stack[-1] = Opaque(callee, args)
            elif op in handlers:
                at = handlers[op](self, op, stack, at)
            elif op in _CONSTANTS:
                stack.append(_CONSTANTS[op])
            elif op == BINPERSID:
                storages.append(stack[-1])
                stack[-1] = Opaque(STORAGE, stack[-1])
            elif op in _CLOSE_A_MARK:
                items, stack = stack, below.pop()
                self.use_marked_items(op, items, stack, at)
            elif op == opcodes.STOP:
                return Pickle(stack.pop(), at, self.filled_at, self.frames, storages)
            else:
                at = self.run_rare_opcode(op, stack, at)

    def use_marked_items(self, op: int, items: list[Any], stack: list[Any], at: int) -> None:
        """Run an opcode that consumes the items since the last MARK. POP_MARK only drops them."""
        if op == opcodes.SETITEMS:
            self.filled_at[id(_set_items(stack[-1], items))] = at
        elif op == opcodes.FROZENSET:
            stack.append(items)
        elif op != opcodes.POP_MARK:
            _extend(stack[-1], items)

    def nest(self, op: int, stack: list[Any], at: int) -> int:
        """Run an opcode that puts the top items in a container without a MARK, and limit how deep that nests."""
        self.nesting = self.nesting + 1 if stack[-1] is self.last_nested else 1
        if self.nesting > MOST_DEPTH:
            raise _too_deep()
        if op == opcodes.APPEND:
            _extend(stack[-2], [stack.pop()])
        elif op == opcodes.SETITEM:
            self.filled_at[id(_set_items(stack[-3], stack[-2:]))] = at
            del stack[-2:]
        else:
            start = opcodes.TUPLE1 - op - 1  # -1, -2 or -3, for TUPLE1, TUPLE2 or TUPLE3
            stack[start:] = [tuple(stack[start:])]
        self.last_nested = stack[-1]
        return at

    def push_uint16(self, op: int, stack: list[Any], at: int) -> int:
        stack.append(self.data[at] | self.data[at + 1] << 8)
        return at + 2

    def push_int32(self, op: int, stack: list[Any], at: int) -> int:
        stack.append(_i32(self.data, at)[0])
        return at + 4

    def push_float(self, op: int, stack: list[Any], at: int) -> int:
        stack.append(_f64(self.data, at)[0])
        return at + 8

    def push_sized(self, op: int, stack: list[Any], at: int) -> int:
        """Push the text, bytes or long integer that follows its own length."""
        width, kind = _SIZED[op]
        stop = at + width + int.from_bytes(self.data[at : at + width], "little")
        raw = bytes(self.data[at + width : stop])
        if kind == "int":
            stack.append(int.from_bytes(raw, "little", signed=True) if len(raw) <= 64 else Opaque(None, raw))
        else:
            stack.append(raw if kind == "bytes" else raw.decode(kind, "replace"))
        return stop

    def push_dict(self, op: int, stack: list[Any], at: int) -> int:
        stack.append({})
        self.filled_at[id(stack[-1])] = at
        return at

    def push_list(self, op: int, stack: list[Any], at: int) -> int:
        stack.append([])
        return at

    def push_from_memo(self, op: int, stack: list[Any], at: int) -> int:
        stack.append(self.memo[_u32(self.data, at)[0]])
        return at + 4

    def memoize_at_index(self, op: int, stack: list[Any], at: int) -> int:
        self.memo[self.data[at]] = stack[-1]
        return at + 1

    def memoize_next(self, op: int, stack: list[Any], at: int) -> int:
        self.memo[len(self.memo)] = stack[-1]
        return at

    def set_state(self, op: int, stack: list[Any], at: int) -> int:
        state, target = stack.pop(), stack[-1]
        if isinstance(target, Opaque):
            target.state = state
        elif isinstance(target, OrderedDict) and isinstance(state, dict) and "_metadata" in state:
            target._metadata = state["_metadata"]  # type: ignore[attr-defined]
        return at

    def run_rare_opcode(self, op: int, stack: list[Any], at: int) -> int:
        if op == opcodes.GLOBAL:
            module, name, _ = bytes(self.data[at : at + 1024]).split(b"\n", 2)
            stack.append(Global(module.decode(), name.decode()))
            return at + len(module) + len(name) + 2
        if op == opcodes.PROTO:
            return at + 1
        if op == opcodes.FRAME:
            self.frames.append(at - 1)
            return at + 8
        if op == opcodes.STACK_GLOBAL:
            stack[-2:] = [Global(stack[-2].strip(), stack[-1].strip())]
        elif op == opcodes.NEWOBJ_EX:
            stack[-3:] = [Opaque(stack[-3], stack[-2])]
        elif op == opcodes.POP:
            stack.pop()
        elif op == opcodes.DUP:
            stack.append(stack[-1])
        else:
            raise CheckpointError(
                f"The file is not a pickle of protocol 2 or later (byte {op:#04x} at offset {at - 1}).",
                "Check that the file is whole and was written by torch.save.",
            )
        return at


_HANDLERS: dict[int, Callable[[_Parser, int, list[Any], int], int]] = {
    **dict.fromkeys((opcodes.TUPLE1, opcodes.TUPLE2, opcodes.TUPLE3, opcodes.APPEND, opcodes.SETITEM), _Parser.nest),
    **dict.fromkeys(_SIZED, _Parser.push_sized),
    opcodes.BININT2: _Parser.push_uint16,
    opcodes.BININT: _Parser.push_int32,
    opcodes.BINFLOAT: _Parser.push_float,
    opcodes.EMPTY_DICT: _Parser.push_dict,
    opcodes.EMPTY_LIST: _Parser.push_list,
    opcodes.EMPTY_SET: _Parser.push_list,
    opcodes.LONG_BINGET: _Parser.push_from_memo,
    opcodes.BINPUT: _Parser.memoize_at_index,
    opcodes.MEMOIZE: _Parser.memoize_next,
    opcodes.BUILD: _Parser.set_state,
}


def _build_collection(callee: Global, args: Any) -> Any:
    """Return a real dict for a call of OrderedDict, Counter or defaultdict, and an Opaque for any other call."""
    if callee == _ORDERED_DICT:
        made: dict[Any, Any] = OrderedDict()
        for pair in args[0] if args else ():
            _set_items(made, pair)
        return made
    if callee.name == "Counter" and args and isinstance(args[0], dict) and len(args[0]) <= 10_000:
        return Counter(args[0])
    return {} if callee.name == "defaultdict" else Opaque(callee, args)


def _extend(target: Any, items: list[Any]) -> None:
    if not isinstance(target, Opaque):
        target.extend(items)


def _set_items(target: Any, items: list[Any]) -> Any:
    """Set alternating keys and values in a dict or an Opaque's items, and return the dict that holds them."""
    if isinstance(target, Opaque):
        target.items = target.items or {}
        target = target.items
    if not isinstance(target, dict):
        raise TypeError
    for key, value in zip(items[::2], items[1::2], strict=True):
        # Hashing a nested tuple can take exponential time, and no key that matters is a tuple.
        target[key if type(key) in _SIMPLE_KEYS else Opaque(None, key)] = value
    return target
