"""The commands of bash's own that change what a script goes on to do."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from lrshim.formats.shell import arithmetic, input_lines
from lrshim.formats.shell.assignments import EXPORT_ALL
from lrshim.formats.shell.conditions import Test
from lrshim.formats.shell.memory import FUNCTION, Indexed
from lrshim.formats.shell.unknowns import ARGUMENTS, MARK, Loose, Status, is_known

if TYPE_CHECKING:
    from lrshim.formats.shell.commands import Commands

#: What sets up Python or a login, and is taken to leave the script's own variables alone.
_SETUP = re.compile(
    r"\b(activate|conda|mamba|micromamba|pyenv|ssh-agent|bashrc|bash_profile|profile|set_env|setvars)\b"
)


def _source(shell: Commands, arguments: list[str]) -> Status:
    if not arguments or _SETUP.search(arguments[0].rpartition("/")[2]) or arguments[0].startswith("/etc/"):
        return True
    text = shell.disk.read(arguments[0])
    if MARK.fullmatch(text) or arguments[0].startswith("<("):
        shell.variables.forget(text)
        return True
    outer = {key: shell.memory[key] for key in ("BASH_SOURCE", *([ARGUMENTS] if arguments[1:] else []))}
    shell.memory.layers.update(dict(zip(outer, (arguments[0], Indexed.of(arguments[1:])), strict=False)))
    try:
        return shell.flow.catching("return", partial(shell.run_text, text, shell.lines_of(arguments[0])))[0]
    finally:
        shell.memory.layers.update(outer)


def _eval(shell: Commands, arguments: list[str]) -> Status:
    text = " ".join(arguments)
    status = shell.run_text(text, shell.place)
    hides_code = len(text.split()) == 1 and not is_known(text.partition("=")[0])
    if hides_code and not any(map(_SETUP.search, shell.unknowns.causes(text))):
        shell.variables.forget(text)
    return status


def _let(shell: Commands, arguments: list[str]) -> Status:
    value = [arithmetic.evaluate(argument, shell.memory) for argument in arguments or ["0"]][-1]
    return value != "0" if is_known(value) else value


def _set(shell: Commands, arguments: list[str]) -> Status:
    if "--" in arguments or (arguments and arguments[0][:1] not in "-+"):
        shell.memory[ARGUMENTS] = Indexed.of(arguments[arguments.index("--") + 1 :] if "--" in arguments else arguments)
    elif arguments and ("allexport" in arguments or "a" in arguments[0]):
        shell.memory[EXPORT_ALL] = arguments[0][0] == "-" or shell.memory[EXPORT_ALL]
    return True


def _shift(shell: Commands, arguments: list[str]) -> Status:
    count, items = arithmetic.evaluate(" ".join(arguments) or "1", shell.memory), list(shell.memory[ARGUMENTS].values())
    if not is_known(count):
        items = [Loose(shell.unknowns.derived(count))]
    elif any(isinstance(item, Loose) for item in items[: int(count)]):
        items = [Loose(shell.unknowns.derived("".join(items)))]
    elif 0 <= int(count) <= len(items):
        items = items[int(count) :]
    else:
        return False
    shell.memory[ARGUMENTS] = Indexed.of(items)
    return True


def _cd(shell: Commands, arguments: list[str]) -> Status:
    path = next((word for word in arguments if not word.startswith("-")), None)
    shell.memory["PWD"] = (
        shell.disk.absolute(path) if path else shell.unknowns.because(f"the folder after {shell.place}")
    )
    return True


def _getopts(shell: Commands, arguments: list[str]) -> Status:
    """Options are followed as long as they are known, and each is a word of its own."""
    memory, at = shell.memory, shell.memory["OPTIND"] if "OPTIND" in shell.memory.layers else "1"
    if isinstance(at, str) and not is_known(at):
        return at
    if len(arguments) != 2 or not re.fullmatch(r"[1-9]\d{0,5}", str(at)):
        return input_lines.unfollowed(shell, [*arguments[1:], "OPTIND"])
    option, value, *_ = [*list(memory[ARGUMENTS].values())[int(at) - 1 :], "", ""]
    if not is_known(option):
        unknown = shell.unknowns.derived(option)
        memory.keep(dict.fromkeys((arguments[1], "OPTARG", "OPTIND"), unknown))
        return unknown
    if not option.startswith("-"):
        memory["OPTIND"] = at
        return False
    if len(option) != 2 or option[1] not in arguments[0].replace(":", ""):
        return input_lines.unfollowed(shell, [arguments[1], "OPTIND"])
    takes_a_value = f"{option[1]}:" in arguments[0]
    memory.keep({arguments[1]: option[1], "OPTARG": value if takes_a_value else None})
    memory["OPTIND"] = str(int(at) + 1 + takes_a_value)
    return True


def _unset(shell: Commands, arguments: list[str]) -> Status:
    names = [word for word in arguments if not word.startswith("-")]
    shell.variables.unset([FUNCTION + name for name in names] if "-f" in arguments else names)
    return True


def _test(shell: Commands, arguments: list[str]) -> Status:
    return Test(shell.expander, shell.disk, extended=False).status(arguments)


BUILTINS: dict[str, Callable[[Commands, list[str]], Status]] = {
    **dict.fromkeys(("source", "."), _source),
    **dict.fromkeys(("cd", "pushd", "popd"), _cd),
    **dict.fromkeys(("mapfile", "readarray"), input_lines.mapfile),
    "read": input_lines.read,
    "eval": _eval,
    "let": _let,
    "set": _set,
    "shift": _shift,
    "getopts": _getopts,
    "unset": _unset,
    "test": _test,
    "[": lambda shell, arguments: _test(shell, arguments[:-1]),
}
