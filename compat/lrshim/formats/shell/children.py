"""The script that a command hands to another shell, as `srun bash -c` and `sbatch FILE` do."""

from __future__ import annotations

import re
from functools import partial
from typing import TYPE_CHECKING

from lrshim.formats.shell.flow import Action
from lrshim.formats.shell.memory import Indexed
from lrshim.formats.shell.unknowns import ARGUMENTS, MARK, Status

if TYPE_CHECKING:
    from lrshim.formats.shell.commands import Commands

_SHELLS = ("bash", "sh", "zsh", "dash")


def script_in(shell: Commands, words: list[str]) -> Action | None:
    names = [word.rpartition("/")[2] for word in words]
    at = next((index for index, name in enumerate(names) if name in (*_SHELLS, "sbatch")), None)
    if names[0].endswith(".sh"):
        return _script_file(shell, words[0], words[1:])
    if names[0] in ("ssh", "pdsh") or any(word.startswith("--wrap") for word in words):
        text = next((word.removeprefix("--wrap=") for word in words if " --" in word), None)
        return None if text is None else partial(_child, shell, text, shell.place, [])
    if at is None or any(name.endswith(".py") for name in names[:at]):
        return None
    options = [word for word in words[at + 1 :] if word.startswith("-")]
    operands = next((words[i:] for i in range(at + 1, len(words)) if not words[i].startswith("-")), [])
    if not operands:
        return partial(_child, shell, shell.streams.stdin(), shell.place, [])
    if names[at] in _SHELLS and any(re.fullmatch(r"-\w*c", option) for option in options):
        return partial(_child, shell, operands[0], shell.place, operands[2:], *operands[1:2])
    return _script_file(shell, operands[0], operands[1:])


def _script_file(shell: Commands, path: str, arguments: list[str]) -> Action | None:
    text = shell.disk.read(path)
    return None if MARK.fullmatch(text) else partial(_child, shell, text, shell.lines_of(path), arguments, path)


def _child(shell: Commands, text: str, name: str, arguments: list[str], path: str = "bash") -> Status:
    exported = shell.exported()
    for variable in shell.memory.variables():
        if variable != "PWD" and variable not in exported:
            # A variable that came from the environment is exported without being told to.
            value, inherited = shell.memory[variable], shell.memory.inherited(variable)
            stays = variable in shell.memory.environment and variable != "IFS"
            shell.memory.layers[variable] = value if stays else inherited
    shell.memory.layers.update({ARGUMENTS: Indexed.of(arguments), "0": path, "BASH_SOURCE": path})
    return shell.run_text(text, name)
