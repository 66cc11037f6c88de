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
#: Binary operators by precedence, lowest first.
_LEVELS = (",", "=", "?", "||", "&&", "|", "^", "&", "== !=", "< > <= >=", "<< >>", "+ -", "* / %", "**")
_PRECEDENCE = {symbol: level for level, symbols in enumerate(_LEVELS) for symbol in symbols.split()}
_PRECEDENCE |= dict.fromkeys(_ASSIGNMENTS, _PRECEDENCE["="])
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
    def __init__(self, text: str) -> None:
        #: The part of the expression that has an unknown in it.
        self.text = text


def evaluate(expression: str, memory: Memory) -> str:
    """Return the value of an already expanded expression, or an unknown. Assignments in it change `memory`."""
    try:
        return str(_evaluate_text(expression, memory))
    except _NotKnownError as error:
        read = (memory.text(name) or "" for name in re.findall(r"(?<![\w#])[A-Za-z_]\w*(?!\w|\s*=[^=])", expression))
        result = memory.unknowns.derive("".join([error.text, expression, *read]), ())
    except (ValueError, IndexError, ZeroDivisionError):
        cause = f"the arithmetic `{memory.unknowns.shown(expression).strip():.60}`, which lrshim cannot work out"
        result = memory.unknowns.derive(memory.unknowns.from_cause(cause), ())
    for before, after in _ASSIGNED.findall(expression[:2000]):
        memory[before or after] = result
    return result


def _evaluate_text(expression: str, memory: Memory) -> int:
    memory.charge_work(10 + 2 * len(expression))
    if not is_known(expression):
        raise _NotKnownError(expression)
    tokens = _TOKEN.findall(expression)[::-1]
    tree = _parse(tokens, 0) if tokens else "0"
    if tokens:
        raise ValueError
    return _evaluate_tree(tree, memory)


def _parse(tokens: list[str], least: int) -> Any:
    """Parse operators of precedence `least` or higher, popping from `tokens`, which is in reverse order.

    The result is a single token, or a tuple of an operator and its operands.
    """
    left = _parse_operand(tokens)
    while tokens and (precedence := _PRECEDENCE.get(tokens[-1], -1)) >= least:
        symbol = tokens.pop()
        if symbol == "?":
            left = (symbol, left, _parse_until(tokens, ":"), _parse(tokens, precedence))
        else:
            from_the_right = symbol in _ASSIGNMENTS or symbol == "**"
            left = (symbol, left, _parse(tokens, precedence if from_the_right else precedence + 1))
    return left


def _parse_until(tokens: list[str], closer: str) -> Any:
    inner = _parse(tokens, 0)
    if tokens.pop() != closer:
        raise ValueError
    return inner


def _parse_operand(tokens: list[str]) -> Any:
    token = tokens.pop()
    if token == "(":
        return _parse_until(tokens, ")")
    if token in _UNARY:
        return (token, _parse_operand(tokens))
    if token in ("++", "--"):
        return (token[0] + "=", tokens.pop(), "1")
    if tokens and tokens[-1] in ("++", "--"):
        sign = tokens.pop()[0]
        return ("-", (sign + "=", token, "1"), (sign, "1"))
    return token


def _evaluate_tree(tree: Any, memory: Memory) -> int:
    if isinstance(tree, str):
        return _wrap_to_int64(
            _evaluate_text(memory.text(tree) or "", memory) if tree.isidentifier() else _parse_integer(tree)
        )
    symbol, first, *rest = tree
    if symbol in _ASSIGNMENTS:
        if not (isinstance(first, str) and first.isidentifier()):
            raise ValueError
        value = _evaluate_tree(rest[0] if symbol == "=" else (symbol[:-1], first, rest[0]), memory)
        memory[first] = str(value)
        return value
    left = _evaluate_tree(first, memory)
    if symbol == "?":
        if_true, if_false = rest
        return _evaluate_tree(if_true if left else if_false, memory)
    if symbol == "&&":
        return int(bool(left and _evaluate_tree(rest[0], memory)))
    if symbol == "||":
        return int(bool(left or _evaluate_tree(rest[0], memory)))
    return _wrap_to_int64(_BINARY[symbol](left, _evaluate_tree(rest[0], memory)) if rest else _UNARY[symbol](left))


def _parse_integer(token: str) -> int:
    if "_" in token or not token.isascii():
        raise ValueError
    base, _, digits = token.rpartition("#")
    if base:
        return int(digits, int(base))
    if digits[:2].lower() == "0x":
        return int(digits, 16)
    return int(digits, 8 if digits[0] == "0" else 10)


def _wrap_to_int64(value: int) -> int:
    """Return an integer wrapped around to the signed 64-bit range."""
    return (value + _WIDTH // 2) % _WIDTH - _WIDTH // 2
