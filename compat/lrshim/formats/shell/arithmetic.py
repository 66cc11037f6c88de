"""Bash's arithmetic, on 64-bit integers."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from typing import Any

from lrshim.formats.shell.memory import Memory
from lrshim.formats.shell.unknowns import is_known

_TOKEN = re.compile(r"[\w#]+|\+\+|--|\*\*|&&|\|\||(?:<<|>>|[-+*/%&|^<>=!])=|<<|>>|\S")
_ASSIGNED = re.compile(r"(\w+)\s*(?:\[[^\]]*\]\s*)?(?:(?:<<|>>|[-+*/%&|^])?=(?!=)|\+\+|--)|(?:\+\+|--)\s*(\w+)")
_ASSIGNMENTS = {symbol + "=" for symbol in ("", "+", "-", "*", "/", "%", "&", "|", "^", "<<", ">>")}
#: Loosest first.
_LEVELS = (",", "=", "?", "||", "&&", "|", "^", "&", "== !=", "< > <= >=", "<< >>", "+ -", "* / %", "**")
_BINDING = {symbol: level for level, symbols in enumerate(_LEVELS) for symbol in symbols.split()}
_BINDING |= dict.fromkeys(_ASSIGNMENTS, _BINDING["="])
_WIDTH = 1 << 64


def _quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _power(a: int, b: int) -> int:
    if b < 0:
        raise ValueError
    return pow(a, b, _WIDTH)


_BINARY: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _quotient,
    "**": _power,
    "%": lambda a, b: a - b * _quotient(a, b),
    "<<": lambda a, b: a << (b % 64),
    ">>": lambda a, b: a >> (b % 64),
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    ",": lambda a, b: b,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
    "<=": operator.le,
    ">=": operator.ge,
}
_UNARY: dict[str, Callable[[int], int]] = {
    "-": operator.neg,
    "+": operator.pos,
    "!": operator.not_,
    "~": operator.invert,
}


class _NotKnownError(Exception):
    pass


def evaluate(expression: str, memory: Memory) -> str:
    """The value of an expression that is already expanded."""
    try:
        return str(_value(expression, memory))
    except _NotKnownError as error:
        read = (memory.text(name) or "" for name in re.findall(r"(?<![\w#])[A-Za-z_]\w*(?!\w|\s*=[^=])", expression))
        result = memory.unknowns.derived("".join([error.args[0], expression, *read]), ())
    except (ValueError, IndexError, ZeroDivisionError):
        cause = f"the arithmetic `{memory.unknowns.shown(expression).strip():.60}`, which lrshim cannot work out"
        result = memory.unknowns.derived(memory.unknowns.because(cause), ())
    for before, after in _ASSIGNED.findall(expression[:2000]):
        memory[before or after] = result
    return result


def _value(expression: str, memory: Memory) -> int:
    memory.spend(10 + 2 * len(expression))
    if not is_known(expression):
        raise _NotKnownError(expression)
    tokens = _TOKEN.findall(expression)[::-1]
    tree = _parsed(tokens, 0) if tokens else "0"
    if tokens:
        raise ValueError
    return _run(tree, memory)


def _parsed(tokens: list[str], least: int) -> Any:
    """A token, or a tuple of an operator and its operands. `tokens` is a stack."""
    left = _operand(tokens)
    while tokens and (binding := _BINDING.get(tokens[-1], -1)) >= least:
        symbol = tokens.pop()
        if symbol == "?":
            left = (symbol, left, _enclosed(tokens, ":"), _parsed(tokens, binding))
        else:
            from_the_right = symbol in _ASSIGNMENTS or symbol == "**"
            left = (symbol, left, _parsed(tokens, binding if from_the_right else binding + 1))
    return left


def _enclosed(tokens: list[str], closer: str) -> Any:
    inner = _parsed(tokens, 0)
    if tokens.pop() != closer:
        raise ValueError
    return inner


def _operand(tokens: list[str]) -> Any:
    token = tokens.pop()
    if token == "(":
        return _enclosed(tokens, ")")
    if token in _UNARY:
        return (token, _operand(tokens))
    if token in ("++", "--"):
        return (token[0] + "=", tokens.pop(), "1")
    if tokens and tokens[-1] in ("++", "--"):
        sign = tokens.pop()[0]
        return ("-", (sign + "=", token, "1"), (sign, "1"))
    return token


def _run(tree: Any, memory: Memory) -> int:
    if isinstance(tree, str):
        return _wrapped(_value(memory.text(tree) or "", memory) if tree.isidentifier() else _number(tree))
    symbol, first, *rest = tree
    if symbol in _ASSIGNMENTS:
        if not (isinstance(first, str) and first.isidentifier()):
            raise ValueError
        value = _run(rest[0] if symbol == "=" else (symbol[:-1], first, rest[0]), memory)
        memory[first] = str(value)
        return value
    left = _run(first, memory)
    if symbol == "?":
        return _run(rest[0 if left else 1], memory)
    if symbol in ("&&", "||"):
        return int(bool(left if bool(left) == (symbol == "||") else _run(rest[0], memory)))
    return _wrapped(_BINARY[symbol](left, _run(rest[0], memory)) if rest else _UNARY[symbol](left))


def _number(token: str) -> int:
    if "_" in token or not token.isascii():
        raise ValueError
    base, _, digits = token.rpartition("#")
    return int(digits, int(base) if base else 16 if digits[:2].lower() == "0x" else 8 if digits[0] == "0" else 10)


def _wrapped(value: int) -> int:
    return (value + _WIDTH // 2) % _WIDTH - _WIDTH // 2
