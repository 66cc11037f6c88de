"""`read` and `mapfile`, which fill variables from their input."""

from __future__ import annotations

import getopt
import re
from typing import TYPE_CHECKING

from lrshim.formats.shell.memory import Indexed
from lrshim.formats.shell.streams import INPUT
from lrshim.formats.shell.unknowns import MARK, Status, is_known

if TYPE_CHECKING:
    from lrshim.formats.shell.commands import Commands

_BLANKS = " \t\n"


def unfollowed(shell: Commands, arguments: list[str]) -> Status:
    """Any variable among the arguments may now hold anything."""
    value = shell.unknowns.because(f"what {shell.place} reads")
    shell.memory.keep(dict.fromkeys([*filter(str.isidentifier, arguments), "REPLY", "OPTARG", "MAPFILE"], value))
    if shell.memory[INPUT] is not None:
        shell.memory[INPUT] = value
    return value


def _options(arguments: list[str], understood: str) -> tuple[dict[str, str], list[str]] | None:
    try:
        options, names = getopt.getopt(arguments, understood)
    except getopt.GetoptError:
        return None
    return dict(options), names


def read(shell: Commands, arguments: list[str]) -> Status:
    text, separators = shell.streams.stdin(), shell.memory.text("IFS")
    separators = _BLANKS if separators is None else separators
    options, names = _options(arguments, "ra:d:") or ({}, [])
    targets = [options["-a"]] if "-a" in options else names
    delimiter = options.get("-d", "\n")[:1] or "\0"
    line, ends, rest = text.partition(delimiter)
    takes_all = delimiter == "\0" and len(names) == 1 and not MARK.fullmatch(text)
    has_escapes = "\\" in line and "-r" not in options
    if not (targets and all(map(str.isidentifier, targets))) or has_escapes or not is_known(separators + delimiter):
        return unfollowed(shell, arguments)
    if not (is_known(line) or takes_all):
        return unfollowed(shell, arguments)
    shell.memory.spend(len(text) // 100)
    shell.memory[INPUT] = rest
    if "-a" in options:
        shell.memory[options["-a"]] = Indexed.of(_fields(line, separators, len(line) + 1))
    else:
        shell.memory.keep(
            dict.fromkeys(names, "") | dict(zip(names, _fields(line, separators, len(names)), strict=False))
        )
    return bool(ends)


def _fields(line: str, separators: str, most: int) -> list[str]:
    """The last one takes the rest of the line."""
    blanks = "".join(blank for blank in _BLANKS if blank in separators)
    others = re.escape("".join(one for one in separators if one not in blanks))
    gaps = [*([f"[{blanks}\0]*[{others}][{blanks}\0]*"] if others else []), f"[{blanks}\0]+"]
    line = line.strip(blanks)
    fields = re.split("|".join(gaps), line)
    if len(fields) - (not fields[-1]) <= most:
        return fields if fields[-1] else fields[:-1]
    return re.split("|".join(gaps), line, maxsplit=most - 1) if most > 1 else [line]


def mapfile(shell: Commands, arguments: list[str]) -> Status:
    text, (options, names) = shell.streams.stdin(), _options(arguments, "t") or ({}, [])
    if len(names) != 1 or not names[0].isidentifier() or not is_known(text):
        return unfollowed(shell, arguments)
    lines = re.findall(r"[^\n]*\n|[^\n]+", text)
    shell.memory.spend(len(lines))
    shell.memory[names[0]] = Indexed.of(line.removesuffix("\n") if options else line for line in lines)
    shell.memory[INPUT] = ""
    return True
