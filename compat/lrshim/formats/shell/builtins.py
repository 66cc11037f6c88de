"""The bash builtins that affect what a script goes on to do, such as `source`, `eval`, `shift` and `cd`."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial

from lrshim.formats.shell import arithmetic, input_lines
from lrshim.formats.shell.assignments import EXPORT_ALL
from lrshim.formats.shell.conditions import Test
from lrshim.formats.shell.context import Context
from lrshim.formats.shell.memory import FUNCTION, Indexed
from lrshim.formats.shell.unknowns import ARGUMENTS, MARK, Status, UnknownWords, is_known

#: Scripts that set up Python or a login shell. They are assumed to leave the launch script's variables alone.
_SETUP = re.compile(
    r"\b(activate|conda|mamba|micromamba|pyenv|ssh-agent|bashrc|bash_profile|profile|set_env|setvars)\b"
)


def _source(shell: Context, arguments: list[str]) -> Status:
    if not arguments or _SETUP.search(arguments[0].rpartition("/")[2]) or arguments[0].startswith("/etc/"):
        return True
    text = shell.disk.read(arguments[0])
    if MARK.fullmatch(text) or arguments[0].startswith("<("):
        shell.variables.make_all_unknown(text)
        return True
    inner: dict[str, object] = {"BASH_SOURCE": arguments[0]}
    if len(arguments) > 1:
        inner[ARGUMENTS] = Indexed.of(arguments[1:])
    outer = {key: shell.memory[key] for key in inner}
    shell.memory.layers.update(inner)
    try:
        return shell.flow.catch_jump("return", partial(shell.run_text, text, shell.lines_of(arguments[0]))).status
    finally:
        shell.memory.layers.update(outer)


def _eval(shell: Context, arguments: list[str]) -> Status:
    text = " ".join(arguments)
    status = shell.run_text(text, shell.place)
    hides_code = len(text.split()) == 1 and not is_known(text.partition("=")[0])
    if hides_code and not any(map(_SETUP.search, shell.unknowns.causes(text))):
        shell.variables.make_all_unknown(text)
    return status


def _let(shell: Context, arguments: list[str]) -> Status:
    *_, value = (arithmetic.evaluate(argument, shell.memory) for argument in arguments or ["0"])
    return value != "0" if is_known(value) else value


def _set(shell: Context, arguments: list[str]) -> Status:
    if "--" in arguments or (arguments and arguments[0][:1] not in "-+"):
        shell.memory[ARGUMENTS] = Indexed.of(arguments[arguments.index("--") + 1 :] if "--" in arguments else arguments)
    elif arguments and ("allexport" in arguments or "a" in arguments[0]):
        shell.memory[EXPORT_ALL] = arguments[0][0] == "-" or shell.memory[EXPORT_ALL]
    return True


def _shift(shell: Context, arguments: list[str]) -> Status:
    count, items = arithmetic.evaluate(" ".join(arguments) or "1", shell.memory), list(shell.memory[ARGUMENTS].values())
    if not is_known(count):
        items = [UnknownWords(shell.unknowns.derive(count))]
    elif any(isinstance(item, UnknownWords) for item in items[: int(count)]):
        items = [UnknownWords(shell.unknowns.derive("".join(items)))]
    elif 0 <= int(count) <= len(items):
        items = items[int(count) :]
    else:
        return False
    shell.memory[ARGUMENTS] = Indexed.of(items)
    return True


def _cd(shell: Context, arguments: list[str]) -> Status:
    path = next((word for word in arguments if not word.startswith("-")), None)
    shell.memory["PWD"] = (
        shell.disk.absolute(path) if path else shell.unknowns.from_cause(f"the folder after {shell.place}")
    )
    return True


def _getopts(shell: Context, arguments: list[str]) -> Status:
    """Run one call of `getopts`. Only known options that are each a word of their own are evaluated."""
    memory, at = shell.memory, shell.memory["OPTIND"] if "OPTIND" in shell.memory.layers else "1"
    if isinstance(at, str) and not is_known(at):
        return at
    if len(arguments) != 2 or not re.fullmatch(r"[1-9]\d{0,5}", str(at)):
        return input_lines.make_unknown(shell, [*arguments[1:], "OPTIND"])
    option, value, *_ = [*list(memory[ARGUMENTS].values())[int(at) - 1 :], "", ""]
    if not is_known(option):
        unknown = shell.unknowns.derive(option)
        memory.update(dict.fromkeys((arguments[1], "OPTARG", "OPTIND"), unknown))
        return unknown
    if not option.startswith("-"):
        memory["OPTIND"] = at
        return False
    if len(option) != 2 or option[1] not in arguments[0].replace(":", ""):
        return input_lines.make_unknown(shell, [arguments[1], "OPTIND"])
    takes_a_value = f"{option[1]}:" in arguments[0]
    memory.update({arguments[1]: option[1], "OPTARG": value if takes_a_value else None})
    memory["OPTIND"] = str(int(at) + 1 + takes_a_value)
    return True


def _unset(shell: Context, arguments: list[str]) -> Status:
    names = [word for word in arguments if not word.startswith("-")]
    shell.variables.unset([FUNCTION + name for name in names] if "-f" in arguments else names)
    return True


def _test(shell: Context, arguments: list[str]) -> Status:
    return Test(shell.expander, shell.disk, extended=False).status(arguments)


BUILTINS: dict[str, Callable[[Context, list[str]], Status]] = {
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
