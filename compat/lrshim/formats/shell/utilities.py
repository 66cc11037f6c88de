"""Computes the output of the small commands with which scripts build values, such as `echo`, `dirname` and `expr`."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable

from lrshim.formats.shell import arithmetic
from lrshim.formats.shell.disk import Disk
from lrshim.formats.shell.expansion import apply_escapes
from lrshim.formats.shell.unknowns import is_known

#: A function from a command's arguments and input to its output, or to None if the arguments are not supported.
Utility = Callable[[list[str], str, Disk], str | None]

_CONVERSION = re.compile(r"%%|%[-.\d]{0,9}[a-zA-Z]")
_WHOLE = re.compile(r"-?(0|[1-9]\d{0,17})", re.ASCII)
_SUMS = re.compile(r"(?:(?:0|[1-9]\d{0,8})(?!\d)|[-+*/%() \n]){1,40}", re.ASCII)
_MOST_COUNTED = 1000


def _echo(arguments: list[str], stdin: str, disk: Disk) -> str:
    options = ""
    while arguments and re.fullmatch("-[neE]+", arguments[0]):
        options, arguments = options + arguments[0], arguments[1:]
    text = " ".join(arguments)
    return (apply_escapes(text) if "e" in options else text) + ("" if "n" in options else "\n")


def _printf(arguments: list[str], stdin: str, disk: Disk) -> str | None:
    form, *values = (arguments[1:] if arguments[:1] == ["--"] else arguments) or [""]
    slots = [slot for slot in _CONVERSION.findall(form) if slot != "%%"]
    disk.memory.charge_work(len(form) * (1 + len(values)))
    if form.startswith("-") and arguments[0] != "--":
        return None
    stack = values[::-1]

    def filled(found: re.Match[str]) -> str:
        if found[0] == "%%":
            return "%"
        value = stack.pop() if stack else ""
        if found[0] == "%s" or (found[0] == "%d" and _WHOLE.fullmatch(value)):
            return value
        cause = disk.unknowns.from_cause(f"what printf makes of {found[0]}")
        return disk.unknowns.derive(value + cause, None if found[0][-1] in "qbs" else ())

    rounds = max(1, -(-len(values) // len(slots))) if slots else 1
    return "".join(_CONVERSION.sub(filled, apply_escapes(form)) for _ in range(rounds))


def _cat(arguments: list[str], stdin: str, disk: Disk) -> str | None:
    if any(word.startswith("-") and word != "-" for word in arguments):
        return None
    return "".join(stdin if word == "-" else disk.read(word) for word in arguments or ["-"])


def _path_utility(function: Callable[[str, Disk], str]) -> Utility:
    def utility(arguments: list[str], stdin: str, disk: Disk) -> str | None:
        paths = [word for word in arguments if word not in ("--", "-f")]
        if len(paths) != 1:
            return None
        return function(paths[0], disk) + "\n" if is_known(paths[0]) else disk.unknowns.derive(paths[0], ())

    return utility


def _calculate(expression: str, disk: Disk) -> str | None:
    """Return the output of `expr` or `bc`, but only for integer arithmetic, on which they agree with bash."""
    if not is_known(expression):
        return disk.unknowns.derive(expression, ())
    plain = _SUMS.fullmatch(expression) and not re.search(r"\*\*|--|\+\+|\n.", expression)
    return arithmetic.evaluate(expression, disk.memory) + "\n" if plain else None


def _expr(arguments: list[str], stdin: str, disk: Disk) -> str | None:
    is_spaced = all(len(word) == 1 or _WHOLE.fullmatch(word) for word in arguments)
    return _calculate(" ".join(arguments), disk) if is_spaced else None


def _seq(arguments: list[str], stdin: str, disk: Disk) -> str | None:
    if len(arguments) not in (1, 2) or not all(map(_WHOLE.fullmatch, arguments)):
        return None
    first, last = map(int, ["1", *arguments][-2:])
    return "".join(f"{number}\n" for number in range(first, last + 1)) if last - first <= _MOST_COUNTED else None


UTILITIES: dict[str, Utility] = {
    "echo": _echo,
    "printf": _printf,
    "cat": _cat,
    "dirname": _path_utility(lambda path, disk: posixpath.dirname(path.rstrip("/")) or "."),
    "basename": _path_utility(lambda path, disk: posixpath.basename(path.rstrip("/"))),
    **dict.fromkeys(("realpath", "readlink"), _path_utility(lambda path, disk: disk.absolute(path))),
    "pwd": lambda arguments, stdin, disk: f"{disk.memory.text('PWD')}\n",
    "expr": _expr,
    "bc": lambda arguments, stdin, disk: None if arguments else _calculate(stdin, disk),
    "seq": _seq,
}
