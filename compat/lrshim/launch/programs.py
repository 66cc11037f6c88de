"""The programs that a launch starts, each with its arguments: from a config, a log, a script or a command's words."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import pairwise, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from lrshim.errors import CheckpointError, about
from lrshim.formats import configs, dumps, files
from lrshim.formats.scalars import MOST_LEVELS, Unresolved, canonical_key
from lrshim.formats.shell import cluster
from lrshim.formats.shell.unknowns import ARGUMENTS, MARK, Unknowns, is_known
from lrshim.launch import command_line
from lrshim.schedule.values import FrozenMap

if TYPE_CHECKING:
    from lrshim.formats.shell.commands import Command
    from lrshim.formats.shell.disk import Disk

SCRIPT_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch", ".pbs")
#: The flags with which a program is given the rest of its arguments in a file.
_FILE_FLAG = re.compile(
    r"c|((job|train|training|run|exp|experiment|yaml|json)[._])?"
    r"(configs?|cfg|conf|args|arguments|hparams|recipe|yaml)(_(file|path|yaml|json))?"
)
#: Under any other of those flags the file may be a model's, so --ignore can answer for one that is not here.
_SURE_FILE_FLAGS = ("config", "config_file", "job.config_file")
#: The flags whose first value is a folder, and whose other values are config files in that folder.
_FOLDER_FLAGS = ("d", "conf_dir")
#: A word without a flag that names settings in a form which lrshim does not read, or whose file type is unknown.
_OTHER_CONFIG = re.compile(rf"@.+|.*\.(gin|cfg|ini|jsonnet)|.*(conf|cfg).*(\.py|{MARK.pattern})")
#: Programs that can quote a launch's flags, or name its config, without being one.
_TOOLS = re.compile("grep|awk|jq|envsubst|head|tail|diff|ls|chmod|scp|git|logger|mail|curl|wandb")


#: Programs that are given a script to run, and words that only run the command that follows them.
_SHELLS = re.compile(r"(ba|z|da)?sh|sbatch|ssh|pdsh|.*\.sh")
_PREFIXES = ("exec", "time", "command", "builtin", "nohup")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)


class Program(NamedTuple):
    """One program and its arguments."""

    values: Mapping[Any, Any]
    #: Opens a config file that the arguments name. It returns a dict, or why the file's content is not known.
    open_config: Callable[[str], Mapping[Any, Any] | Unresolved]
    # The other fields are set only for a command, and not for a config file.
    #: The flags as they are written. `values` has each as a number or as Unresolved.
    flags: Mapping[str, Any] = FrozenMap()
    #: Where the command is, such as "line 12".
    place: str = ""
    #: The words before the program's first flag.
    name: str = ""
    #: What starts the program, such as torchrun. Its values include the environment variables.
    runner: Program | None = None
    exported: Mapping[str, str] = FrozenMap()
    #: An unknown word that may hold more flags: counting the script's own arguments, and not counting them.
    unseen: Unresolved | None = None
    unseen_but_arguments: Unresolved | None = None
    #: The words that are neither a flag nor a flag's value.
    stray: Sequence[str] = ()
    #: Where a broken line continuation ends the command, and the program as it would be without that break.
    cut_at: str = ""
    mended: Program | None = None
    #: Each config that the command names and that is not in `values`, by its flag or, without one, by its own name.
    unread: Mapping[str, Unresolved] = FrozenMap()
    #: The flags whose config files are in `values`.
    read_flags: Sequence[str] = ()
    #: The words before the program's flags, and the programs that started a shell around the command.
    starters: Sequence[str] = ()
    parents: Sequence[str] = ()
    #: The options of the srun or mpirun that starts the command, if one does.
    tasks: Mapping[str, Any] | None = None


def from_path(path: Path, environment: Mapping[str, str]) -> list[Program]:
    """Return each program that a script starts, or the one program of a config. A folder is all its YAML and JSON."""
    beside = partial(_config_beside, path if path.is_dir() else path.parent)
    if path.is_dir():
        paths = sorted(part for part in path.iterdir() if part.suffix.lower() in configs.SUFFIXES)
        return [Program(_merged((part.name, configs.load(part)) for part in paths), beside)]
    text, suffix = files.read_text(path, files.MOST_CONFIG_MIB), path.suffix.lower()
    if not (suffix in SCRIPT_SUFFIXES or text.startswith("#!")):
        if suffix not in configs.SUFFIXES and (printed := dumps.arguments(files.without_colours(text))):
            return [Program(printed, beside)]
        if suffix in configs.SUFFIXES or configs.is_braced(text) or not re.search(r"(?m)^[^#\n]{0,2000}?--[a-z]", text):
            return [Program(configs.parse(text, suffix), beside)]
    if re.sub(r"(?m)^\s*#.*", "", text[:20_000]).lstrip().startswith("--"):
        return from_words(["program", *_listed_flags(text)], environment)
    return _from_script(text, path, environment)


def _listed_flags(text: str) -> list[str]:
    try:
        return shlex.split(text.replace("\\\n", " "), comments=True)
    except ValueError:
        raise CheckpointError("A quote among its flags is not closed. Close it.") from None


def from_words(words: Sequence[str], environment: Mapping[str, str]) -> list[Program]:
    """Return the program in a command that a shell has already split into words, so that nothing in it is expanded.

    Only a command that hands a script to another shell, as `bash train.sh` and `sbatch job.slurm` do, is interpreted.
    """
    from lrshim.formats.shell.commands import Command
    from lrshim.formats.shell.disk import Disk
    from lrshim.formats.shell.memory import Memory

    if _starts_a_shell(words):
        return _from_script(shlex.join(words), None, environment)
    rest, memory = [MARK.sub("\ufffd", word) for word in words], Memory(environment)
    exported = {name: value for name, value in memory.environment.items() if name.isidentifier() and value}
    while rest and ((assignment := _ASSIGNMENT.fullmatch(rest[0])) or rest[0] in _PREFIXES):
        if assignment:
            exported[assignment[1]] = assignment[2]
        del rest[0]
    if len(rest) < 2 or _is_a_tool(rest):
        return []
    command = Command(rest, "the command", exported, {}, "")
    return [_from_command(command, command.words, Disk(memory, [Path()]))]


def _starts_a_shell(words: Sequence[str]) -> bool:
    """True if a shell or a script comes before any Python file. After that file, such a word is only an argument."""
    before_python = takewhile(lambda word: not word.endswith(".py"), words)
    return any(_SHELLS.fullmatch(word.rpartition("/")[2]) for word in before_python)


def _from_script(text: str, path: Path | None, environment: Mapping[str, str]) -> list[Program]:
    from lrshim.formats.shell.statements import followed

    shell = followed(text, path, environment)
    started = (command for command in shell.started if not _is_a_tool(command.words))
    distinct = {(command.place, *command.words, *command.written.values()): command for command in started}
    try:
        return [_from_command(command, command.words, shell.disk) for command in distinct.values()]
    except RecursionError:
        raise CheckpointError(
            "The script's flags depend on more conditions than lrshim follows.", "Cut it down."
        ) from None


def _is_a_tool(words: list[str]) -> bool:
    names = [word.rpartition("/")[2] for word in words]
    return bool(_TOOLS.fullmatch(names[0])) or any(pair == ("lrshim", "check") for pair in pairwise(names))


def _from_command(command: Command, words: list[str], disk: Disk) -> Program:
    unknowns, line = disk.unknowns, command_line.parse(words, disk.unknowns)

    def opened(path: str) -> Mapping[Any, Any] | Unresolved:
        is_inline = path.lstrip().startswith("{")
        text = path if is_inline else disk.read_at(disk.absolute(path, command.folder), command.written)
        if MARK.fullmatch(text.strip()):
            return unknowns.unresolved(text)
        with about("The inline config" if is_inline else unknowns.shown(path)):
            return _typed(configs.parse(text, "" if is_inline else Path(path).suffix.lower()), unknowns)  # type: ignore[no-any-return]

    def unresolved(texts: Iterable[str]) -> Unresolved | None:
        return unknowns.unresolved(text) if (text := "".join(texts)) else None

    paths, read_flags, other_configs = _named_configs(line, unknowns, opened)
    # `env NAME=value` and `docker run -e NAME=value` set variables too.
    variables = {found[1]: found[2] for word in line.runner if (found := re.fullmatch(r"([A-Z_]+)=(.*)", word))}
    task_runner, tasks = _task_runner([*command.parents, words])
    parts = [(unknowns.shown(path), opened(path)) for path in paths]
    unread = [part for _, part in parts if isinstance(part, Unresolved)]
    values = _merged((name, part) for name, part in parts if not isinstance(part, Unresolved))
    for key, text in (*line.overrides.items(), *line.flags.items()):
        _override(values, key.split("."), _typed(text, unknowns))
    others = [word for word in line.unseen if word != unknowns.variable(ARGUMENTS)]
    is_mended = words is not command.words
    return Program(
        values,
        opened,
        line.flags,
        command.place,
        unknowns.shown(" ".join(word for word in line.program if word not in paths)),
        Program(
            _typed({**command.exported, **variables, **line.runner_flags}, unknowns),
            opened,
            line.runner_flags,
            name=unknowns.shown(" ".join(line.runner)),
            unseen=unresolved(line.runner_unseen),
        ),
        command.exported,
        next(iter(unread), unresolved(line.unseen)),
        next(iter(unread), unresolved(others)),
        line.stray,
        command.cut_at,
        _from_command(command, [*words, *command.left_behind], disk) if command.cut_at and not is_mended else None,
        unread=other_configs,
        read_flags=read_flags,
        starters=[*map(unknowns.shown, (*line.runner, *line.program)), *task_runner],
        parents=[unknowns.shown(parent[0]).rpartition("/")[2] for parent in command.parents],
        tasks=tasks and _typed(tasks, unknowns),
    )


def _named_configs(
    line: command_line.CommandLine, unknowns: Unknowns, opened: Callable[[str], object]
) -> tuple[list[str], list[str], dict[str, Unresolved]]:
    """Return the config files to read, the flags that name them, and the configs that cannot be read."""

    def is_readable(word: str) -> bool:
        return word.lower().endswith(configs.SUFFIXES)

    def unread(word: str) -> Unresolved:
        if is_known(word):
            return Unresolved(f"{word:.200}, which is not a JSON, YAML or TOML file")
        return unknowns.unresolved(word)

    loose = [*line.program, *line.stray]
    paths, flags = list(filter(is_readable, loose)), []
    script = next((word for word in line.program if word.endswith(".py")), None)
    others = {
        unknowns.shown(word): unread(word)
        for word in loose[1:]
        if word != script and not is_readable(word) and _OTHER_CONFIG.fullmatch(word[:1000])
    }
    for flag, text in line.flags.items():
        name, words = canonical_key(flag), text.split(" ") if isinstance(text, str) else []
        if name in _FOLDER_FLAGS and any(map(is_readable, words[1:])):
            words = [f"{words[0]}/{word}" for word in words[1:]]
        elif not _FILE_FLAG.fullmatch(name) or (name == "c" and not any(map(is_readable, words))):
            continue
        flags.append(flag)
        for word in words:
            if not is_readable(word):
                others[flag] = unread(word)
            elif name not in _SURE_FILE_FLAGS and isinstance(absent := opened(word), Unresolved):
                others[flag] = absent
            else:
                paths.append(word)
    return paths, flags, others


def _task_runner(commands: Sequence[Sequence[str]]) -> tuple[list[str], dict[str, str] | None]:
    """Return the name and the options of the innermost srun or mpirun in these nested commands."""
    for words in reversed(commands):
        for index, word in enumerate(words):
            if (name := word.rpartition("/")[2]) in ("srun", *cluster.MPI_RUNNERS):
                options, count = cluster.options(words[index + 1 :])
                # An unknown word in the place of the program may hold more options.
                after = "".join(words[index + 1 + count :][:1])
                return [name], {"ntasks": after, **options} if MARK.fullmatch(after) else options
            if word.endswith(".py"):
                break
    return [], None


def _typed(value: Any, unknowns: Unknowns, depth: int = 0) -> Any:
    if isinstance(value, Mapping) and depth < MOST_LEVELS:
        if not MARK.search(keys := "".join(map(str, value))):
            return {key: _typed(item, unknowns, depth + 1) for key, item in value.items()}
        return unknowns.unresolved(keys)
    return command_line.typed(str(value) if isinstance(value, list) and MARK.search(str(value)) else value, unknowns)


def _override(values: dict[Any, Any], path: list[str], value: Any) -> None:
    name = next((key for key in {path[0].replace("-", "_"), path[0].replace("_", "-")} if key in values), path[0])
    old = values.pop(name, None)
    if len(path) > 1:
        value, inner = dict(old) if isinstance(old, Mapping) else {}, value
        _override(value, path[1:], inner)
    values[path[0]] = value


def _merged(parts: Iterable[tuple[str, Mapping[Any, Any]]]) -> dict[Any, Any]:
    values: dict[Any, Any] = {}
    firsts: dict[str, tuple[str, Any]] = {}
    for name, part in parts:
        for key, value in part.items():
            first, held = firsts.setdefault(canonical_key(key), (name, value))
            if first != name and held != value:
                raise CheckpointError(
                    f"{first} and {name} disagree: {key} is {held!r:.60} in one and {value!r:.60} in the other.",
                    "Give only the files that the run was launched with.",
                )
        values.update(part)
    return values


def _config_beside(folder: Path, name: str) -> Mapping[Any, Any] | Unresolved:
    from lrshim.formats.shell.disk import Disk
    from lrshim.formats.shell.memory import Memory

    disk = Disk(Memory({}), [Path(), folder])
    text = name if name.lstrip().startswith("{") else disk.read(name)
    with about(name):
        return (
            disk.unknowns.unresolved(text) if MARK.fullmatch(text) else configs.parse(text, Path(name).suffix.lower())
        )
