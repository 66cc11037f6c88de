"""The script that a command hands to another shell, as `srun bash -c` and `sbatch FILE` do."""

from __future__ import annotations

import re
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING

from lrshim.formats.shell import cluster
from lrshim.formats.shell.flow import Action
from lrshim.formats.shell.memory import EXPORTED, Indexed
from lrshim.formats.shell.unknowns import ARGUMENTS, MARK, Status

if TYPE_CHECKING:
    from lrshim.formats.shell.commands import Commands

_SHELLS = ("bash", "sh", "zsh", "dash")
_STARTERS = ("srun", "mpirun", "env", "nice", "timeout", "singularity", "apptainer")
_SETTING = re.compile(r"(?:^|,|^--export=|^--env=)([A-Za-z_]\w*)=([^,]*)")


def script_in(shell: Commands, words: list[str]) -> Action | None:
    names = [word.rpartition("/")[2] for word in words]
    starts = (
        name in (*_SHELLS, "sbatch") or (name.endswith(".sh") and names[0] in (name, *_STARTERS)) for name in names
    )
    at = next((index for index, is_start in enumerate(starts) if is_start), None)
    action = _script_at(shell, words, names, at)
    return action and partial(_with_variables, shell, [word for word in words[: at or 0] if word != words[0]], action)


def _with_variables(shell: Commands, words: list[str], action: Action) -> Status:
    """What `env`, `srun --export` and `docker run -e` set for the child."""
    for before, word in pairwise(["", *words]):
        for name, value in [(word, None)] if before == "-u" else _SETTING.findall(word):
            shell.memory.layers.update({name: value, EXPORTED + name: True})
    return action()


def _script_at(shell: Commands, words: list[str], names: list[str], at: int | None) -> Action | None:
    if at is not None and names[at].endswith(".sh") and not any(name.endswith(".py") for name in names[:at]):
        return _script_file(shell, words[at], words[at + 1 :])
    if names[0] in ("ssh", "pdsh") or any(word.startswith("--wrap") for word in words):
        text = next((word.removeprefix("--wrap=") for word in words if " --" in word), None)
        return None if text is None else partial(_child, shell, text, shell.place, [])
    if at is None or any(name.endswith(".py") for name in names[:at]):
        return None
    if names[at] == "sbatch":
        asked, count = cluster.options(words[at + 1 :])
        script, *arguments = words[at + 1 + count :] or [""]
        text = shell.disk.read(script) if script else shell.streams.stdin()
        job = _script_file(shell, script, arguments) if script else partial(_child, shell, text, shell.place, [])
        return job and partial(_as_a_job, shell, cluster.job_variables(text, asked), job)
    options = [word for word in words[at + 1 :] if word.startswith("-")]
    operands = next((words[i:] for i in range(at + 1, len(words)) if not words[i].startswith("-")), [])
    if not operands:
        return partial(_child, shell, shell.streams.stdin(), shell.place, [])
    if names[at] in _SHELLS and any(re.fullmatch(r"-\w*c", option) for option in options):
        return partial(_child, shell, operands[0], shell.place, operands[2:], *operands[1:2])
    return _script_file(shell, operands[0], operands[1:])


def _as_a_job(shell: Commands, variables: dict[str, str], action: Action) -> Status:
    export_for_job(shell, variables)
    return action()


def export_for_job(shell: Commands, variables: dict[str, str]) -> None:
    """--env outranks a `#SBATCH` line, since the user may give sbatch other options."""
    for name, value in variables.items():
        if name not in shell.memory.environment:
            shell.memory.layers.update({name: value, EXPORTED + name: True})


def _script_file(shell: Commands, path: str, arguments: list[str]) -> Action | None:
    text = shell.disk.read(path)
    return None if MARK.fullmatch(text) else partial(_child, shell, text, shell.lines_of(path), arguments, path)


def _child(shell: Commands, text: str, name: str, arguments: list[str], path: str = "bash") -> Status:
    exported = shell.exported()
    for variable in shell.memory.variables():
        if variable != "PWD" and variable not in exported and not shell.memory[EXPORTED + variable]:
            # A variable that came from the environment is exported without being told to.
            value, inherited = shell.memory[variable], shell.memory.inherited(variable)
            stays = variable in shell.memory.environment and variable != "IFS"
            shell.memory.layers[variable] = value if stays else inherited
    shell.memory.layers.update({ARGUMENTS: Indexed.of(arguments), "0": path, "BASH_SOURCE": path})
    return shell.run_text(text, name)
