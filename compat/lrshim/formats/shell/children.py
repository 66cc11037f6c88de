"""Finds the script that a command hands to another shell, as `srun bash -c` and `sbatch FILE` do."""

from __future__ import annotations

import re
from functools import partial
from itertools import dropwhile, pairwise

from lrshim.formats.shell import cluster
from lrshim.formats.shell.context import Context
from lrshim.formats.shell.flow import Action
from lrshim.formats.shell.memory import EXPORTED, Indexed
from lrshim.formats.shell.unknowns import ARGUMENTS, MARK, Status

_SHELLS = ("bash", "sh", "zsh", "dash")
_STARTERS = ("srun", "mpirun", "env", "nice", "timeout", "singularity", "apptainer")
_SETTING = re.compile(r"(?:^|,|^--export=|^--env=)([A-Za-z_]\w*)=([^,]*)")


def find_child_script(shell: Context, words: list[str]) -> Action | None:
    """Return an action that runs the child script of this command, or None if there is no readable script."""
    names = [word.rpartition("/")[2] for word in words]
    starts = (
        name in (*_SHELLS, "sbatch") or (name.endswith(".sh") and names[0] in (name, *_STARTERS)) for name in names
    )
    at = next((index for index, is_start in enumerate(starts) if is_start), None)
    action = _script_at(shell, words, names, at)
    return action and partial(
        _run_with_variables, shell, [word for word in words[: at or 0] if word != words[0]], action
    )


def _run_with_variables(shell: Context, words: list[str], action: Action) -> Status:
    """Run `action` with the variables that `env`, `srun --export` or `docker run -e` sets for the child."""
    for before, word in pairwise(["", *words]):
        for name, value in [(word, None)] if before == "-u" else _SETTING.findall(word):
            shell.memory.layers.update({name: value, EXPORTED + name: True})
    return action()


def _script_at(shell: Context, words: list[str], names: list[str], at: int | None) -> Action | None:
    """Return the action for a child script. `at` is the index of the shell, `sbatch` or `.sh` file in `words`."""
    if at is not None and any(name.endswith(".py") for name in names[:at]):
        at = None  # that word is only an argument of a Python program
    if at is not None and names[at].endswith(".sh"):
        return _script_file(shell, words[at], words[at + 1 :])
    if names[0] in ("ssh", "pdsh") or any(word.startswith("--wrap") for word in words):
        text = next((word.removeprefix("--wrap=") for word in words if " --" in word), None)
        return None if text is None else partial(_run_child, shell, text, shell.place, [])
    if at is None:
        return None
    if names[at] == "sbatch":
        return _sbatch_script(shell, words[at + 1 :])
    return _shell_script(shell, words[at + 1 :])


def _sbatch_script(shell: Context, words: list[str]) -> Action | None:
    """Return the action for the job that `sbatch WORDS` submits, from a file or from standard input."""
    asked, count = cluster.options(words)
    script, *arguments = words[count:] or [""]
    text = shell.disk.read(script) if script else shell.streams.stdin()
    job = _script_file(shell, script, arguments) if script else partial(_run_child, shell, text, shell.place, [])
    return job and partial(_run_as_job, shell, cluster.job_variables(text, asked), job)


def _shell_script(shell: Context, words: list[str]) -> Action | None:
    """Return the action for the script that `bash WORDS` runs: standard input, the text after `-c`, or a file."""
    operands = list(dropwhile(lambda word: word.startswith("-"), words))
    if not operands:
        return partial(_run_child, shell, shell.streams.stdin(), shell.place, [])
    if any(re.fullmatch(r"-\w*c", word) for word in words):
        return partial(_run_child, shell, operands[0], shell.place, operands[2:], *operands[1:2])
    return _script_file(shell, operands[0], operands[1:])


def _run_as_job(shell: Context, variables: dict[str, str], action: Action) -> Status:
    export_for_job(shell, variables)
    return action()


def export_for_job(shell: Context, variables: dict[str, str]) -> None:
    """Export a Slurm job's variables, except those given with --env: the user may run sbatch with other options."""
    for name, value in variables.items():
        if name not in shell.memory.environment:
            shell.memory.layers.update({name: value, EXPORTED + name: True})


def _script_file(shell: Context, path: str, arguments: list[str]) -> Action | None:
    text = shell.disk.read(path)
    return None if MARK.fullmatch(text) else partial(_run_child, shell, text, shell.lines_of(path), arguments, path)


def _run_child(shell: Context, text: str, name: str, arguments: list[str], path: str = "bash") -> Status:
    """Run a script as a child shell does, seeing only exported variables. `name` is how messages cite its lines."""
    exported = shell.exported()
    for variable in shell.memory.variables():
        if variable != "PWD" and variable not in exported and not shell.memory[EXPORTED + variable]:
            # A variable that came from the environment stays exported without an `export`.
            value, inherited = shell.memory[variable], shell.memory.inherited(variable)
            stays = variable in shell.memory.environment and variable != "IFS"
            shell.memory.layers[variable] = value if stays else inherited
    shell.memory.layers.update({ARGUMENTS: Indexed.of(arguments), "0": path, "BASH_SOURCE": path})
    return shell.run_text(text, name)
