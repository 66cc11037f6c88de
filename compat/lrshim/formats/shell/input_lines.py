"""Bash's `read` and `mapfile`, which fill variables from standard input."""

from __future__ import annotations

import getopt
import re

from lrshim.formats.shell.context import Context
from lrshim.formats.shell.memory import Indexed
from lrshim.formats.shell.streams import INPUT
from lrshim.formats.shell.unknowns import MARK, Status, is_known

_BLANKS = " \t\n"


def make_unknown(shell: Context, arguments: list[str]) -> Status:
    """Handle a read that lrshim cannot evaluate: every variable among the arguments becomes unknown."""
    value = shell.unknowns.from_cause(f"what {shell.place} reads")
    shell.memory.update(dict.fromkeys([*filter(str.isidentifier, arguments), "REPLY", "OPTARG", "MAPFILE"], value))
    if shell.memory[INPUT] is not None:
        shell.memory[INPUT] = value
    return value


def _parse_options(arguments: list[str], understood: str) -> tuple[dict[str, str], list[str]] | None:
    try:
        options, names = getopt.getopt(arguments, understood)
    except getopt.GetoptError:
        return None
    return dict(options), names


def read(shell: Context, arguments: list[str]) -> Status:
    text, separators = shell.streams.stdin(), shell.memory.text("IFS")
    separators = _BLANKS if separators is None else separators
    options, names = _parse_options(arguments, "ra:d:") or ({}, [])
    targets = [options["-a"]] if "-a" in options else names
    delimiter = options.get("-d", "\n")[:1] or "\0"
    line, ends, rest = text.partition(delimiter)
    takes_all = delimiter == "\0" and len(names) == 1 and not MARK.fullmatch(text)
    has_escapes = "\\" in line and "-r" not in options
    if not (targets and all(map(str.isidentifier, targets))) or has_escapes or not is_known(separators + delimiter):
        return make_unknown(shell, arguments)
    if not (is_known(line) or takes_all):
        return make_unknown(shell, arguments)
    shell.memory.charge_work(len(text) // 100)
    shell.memory[INPUT] = rest
    if "-a" in options:
        shell.memory[options["-a"]] = Indexed.of(_split_fields(line, separators, len(line) + 1))
    else:
        shell.memory.update(
            dict.fromkeys(names, "") | dict(zip(names, _split_fields(line, separators, len(names)), strict=False))
        )
    return bool(ends)


def _split_fields(line: str, separators: str, most: int) -> list[str]:
    """Split a line into at most `most` fields, as `read` does. The last field takes the rest of the line."""
    blanks = "".join(blank for blank in _BLANKS if blank in separators)
    others = re.escape("".join(one for one in separators if one not in blanks))
    gaps = [f"[{blanks}\0]+"]
    if others:
        gaps.insert(0, f"[{blanks}\0]*[{others}][{blanks}\0]*")
    line = line.strip(blanks)
    fields = re.split("|".join(gaps), line)
    if not fields[-1]:
        fields.pop()
    if len(fields) <= most:
        return fields
    return re.split("|".join(gaps), line, maxsplit=most - 1) if most > 1 else [line]


def mapfile(shell: Context, arguments: list[str]) -> Status:
    text, (options, names) = shell.streams.stdin(), _parse_options(arguments, "t") or ({}, [])
    if len(names) != 1 or not names[0].isidentifier() or not is_known(text):
        return make_unknown(shell, arguments)
    lines = re.findall(r"[^\n]*\n|[^\n]+", text)
    shell.memory.charge_work(len(lines))
    shell.memory[names[0]] = Indexed.of(line.removesuffix("\n") if options else line for line in lines)
    shell.memory[INPUT] = ""
    return True
