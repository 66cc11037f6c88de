"""Runs simple commands: bash's own are evaluated, and external programs are recorded as started."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path

from lrshim.formats.shell import children
from lrshim.formats.shell.assignments import ASSIGNMENT, DECLARATIONS
from lrshim.formats.shell.builtins import BUILTINS
from lrshim.formats.shell.context import Context
from lrshim.formats.shell.flow import JUMPS, Action, Jump
from lrshim.formats.shell.lexing import UnreadableError
from lrshim.formats.shell.memory import EXPORTED, FUNCTION, Indexed, Memory
from lrshim.formats.shell.unknowns import ARGUMENTS, Status, UnknownWords, is_known
from lrshim.formats.shell.utilities import UTILITIES

#: Commands that are assumed to succeed, since nothing would be launched otherwise.
_HOUSEKEEPING = (":", "true", "mkdir", "touch", "ulimit", "umask", "shopt", "trap", "wait", "sleep", "module", "conda")
#: Commands that only run the command in their arguments.
_WRAPPERS = ("exec", "time", "command", "builtin", "nohup")
_CHANGE_FILES = ("cp", "mv", "ln", "rm", "sed", "perl", "rsync", "yq")


@dataclass
class Command:
    """A program that the script starts."""

    words: list[str]
    place: str
    #: The variables exported to the program, the files that the script has written by then, and its working folder.
    exported: Mapping[str, str]
    written: Mapping[str, str]
    folder: str
    #: The words of each command that started a shell around the program, such as `srun bash -c`, outermost first.
    parents: Sequence[Sequence[str]] = ()
    #: The line at which a broken `\` continuation cuts the command short, and the words that it therefore loses.
    cut_at: str = ""
    left_behind: list[str] = field(default_factory=list)


class Commands(Context):
    """A simulated shell that runs simple commands, and lists the external programs in `started`."""

    def __init__(
        self, memory: Memory, folders: Iterable[Path], run_text: Callable[[Commands, str, str], Status]
    ) -> None:
        """`run_text` receives this shell, a script's text, and the name by which messages cite the script's lines."""
        super().__init__(memory, folders, partial(run_text, self), self._output_of)
        self.started: list[Command] = []
        #: The last program and its last line, while the next command could be its lost continuation.
        self._last: tuple[Command, str] | None = None
        #: True if the next command is certainly that continuation.
        self._continues = False
        self._parents: list[list[str]] = []

    def set_status(self, status: Status) -> None:
        """Set `$?` from a command's status."""
        self.memory.layers["?"] = "0" if status is True else self.unknowns.derive(status or self._failure, ())

    @property
    def _failure(self) -> str:
        return self.unknowns.from_cause("the status of a command that fails")

    def _output_of(self, script: str) -> str:
        before = self._last, self._continues, self.place
        text = self.streams.capture_output(
            partial(self.streams.in_subshell, partial(self.run_text, script, self.place))
        ).text
        self._last, self._continues, self.place = before
        return text.rstrip("\n")

    def run(self, written: list[str], place: str, last_place: str, is_cut: bool) -> Status:
        """Run one simple command from its unexpanded words. `place` and `last_place` name its first and last lines.

        `is_cut` says that it ends in a backslash and a blank, which was meant to continue it but does not.
        """
        count = next((index for index, word in enumerate(written) if not ASSIGNMENT.fullmatch(word)), len(written))
        assignments, rest, self.place = written[:count], written[count:], place
        if rest and rest[0] in DECLARATIONS:
            self.variables.declare(rest[0], rest[1:])
            self._last = None
            return True
        words = self.expander.words(rest)
        if not words:
            for word in assignments:
                self.variables.assign(word)
            self._last = None if assignments else self._last
            substitutes = any(re.search(r"\$\((?!\()|`", word) for word in assignments)
            return self.unknowns.from_cause(f"whether {place} succeeds") if substitutes else True
        if self._last and (self._continues or words[0].startswith("--")):
            command, last_line = self._last
            command.cut_at = command.cut_at or last_line
            command.left_behind += words
            self._continues = is_cut
            return False
        self._last, self._continues, started = None, False, len(self.started)
        status = self._with_assignments(assignments, partial(self._dispatch, words))
        self._last = (self.started[-1], last_place) if len(self.started) > started else None
        if is_cut:
            self.cut_after(last_place)
        return status

    def cut_after(self, place: str) -> None:
        """Record that a broken continuation at this line cut the last program's arguments short."""
        if self._last:
            command, _ = self._last
            command.cut_at = command.cut_at or place
            self._continues = True

    def _with_assignments(self, assignments: list[str], action: Action) -> Status:
        """Run `action` with variables set for that command alone, as in `NAME=value command`."""
        names = [re.split(r"\W", word)[0] for word in assignments]
        outer = {key: self.memory[key] for name in names for key in (name, EXPORTED + name)}
        for word in assignments:
            self.memory.layers[EXPORTED + self.variables.assign(word)] = True
        try:
            return action()
        finally:
            self.memory.layers.update(outer)

    def _dispatch(self, words: list[str]) -> Status:
        name, *arguments = words
        if bodies := self.memory[FUNCTION + name]:
            return self._call_function(bodies, arguments)
        if name in _WRAPPERS and arguments and arguments[0][:1] != "-":
            status = self._dispatch(arguments)
            if name == "exec":
                raise Jump("exit")
            return status
        if name in JUMPS:
            raise self._jump(name, arguments)
        if name == "shopt" and {"nocasematch", "lastpipe"} & set(arguments):
            raise UnreadableError
        if (name in _HOUSEKEEPING and words[:2] != ["conda", "run"]) or name == "false":
            return name != "false"
        if builtin := BUILTINS.get(name):
            return builtin(self, arguments)
        if name == "printf" and arguments[:1] == ["-v"] and len(arguments) > 2:
            self.memory[arguments[1]] = self.streams.capture_output(
                partial(self._dispatch, [name, *arguments[2:]])
            ).text
            return True
        if name in UTILITIES:
            return self._run_utility(words)
        return self._start_program(words)

    def _jump(self, name: str, arguments: list[str]) -> Jump:
        if name in ("break", "continue") and arguments not in ([], ["1"]):
            raise UnreadableError
        code = arguments[0] if arguments else self.memory["?"]
        return Jump(name, code == "0" if is_known(code) else code)

    def _run_utility(self, words: list[str]) -> Status:
        name, *arguments = words
        text = UTILITIES[name](arguments, self.streams.stdin(), self.disk)
        self.streams.print(self._unknown_result(words) if text is None else text)
        if name in ("echo", "printf", "pwd") or (text is not None and is_known(text)):
            return True
        return self._unknown_result(words)

    def _unknown_result(self, words: list[str]) -> str:
        return self.unknowns.from_cause(
            f"the result of `{self.unknowns.shown(' '.join(words[:6])):.50}` on {self.place}"
        )

    def _call_function(self, bodies: Sequence[Action], arguments: list[str]) -> Status:
        """Call a shell function. It has several `bodies` if an unknown condition decides which definition applies."""
        if len(bodies) > 1:
            which = self.unknowns.from_cause(f"which definition {self.place} calls")
            return self.flow.branch(
                which, *(partial(self._call_function, some, arguments) for some in (bodies[:1], bodies[1:]))
            )
        self.variables.hidden.append({ARGUMENTS: self.memory[ARGUMENTS]})
        self.memory.layers[ARGUMENTS] = Indexed.of(arguments)
        try:
            return self.flow.catch_jump("return", bodies[0]).status
        finally:
            self.memory.layers.update(self.variables.hidden.pop())

    def _environment(self) -> dict[str, str]:
        """Return a program's environment: the exported variables, and those that the script itself inherited."""
        given = {name: self.memory[name] for name in self.memory.environment if name.isidentifier()}
        return {**{name: text for name, text in given.items() if text and isinstance(text, str)}, **self.exported()}

    def _start_program(self, words: list[str]) -> Status:
        """Handle an external program: evaluate the child script that it runs, or else record it in `started`."""
        names = [word.rpartition("/")[2] for word in words]
        if (nested := children.find_child_script(self, words)) is not None:
            self._parents.append(words)
            try:
                return self.streams.in_subshell(nested)
            finally:
                self._parents.pop()
        if names[0] == "tee":
            for path in (word for word in words[1:] if not word.startswith("-")):
                self.disk.write(path, self.streams.stdin(), append="-a" in words)
            self.streams.print(self.streams.stdin())
            return True
        changed = _files_changed_by(names[0], words)
        if names[0] not in _CHANGE_FILES and (len(words) > 1 or not is_known(words[0])):
            more = []
            if "xargs" in names:
                more.append(UnknownWords(self.unknowns.from_cause(f"the words that xargs adds on {self.place}")))
            folder = self.memory.text("PWD") or ""
            self.started.append(
                Command([*words, *more], self.place, self._environment(), self.disk.written(), folder, [*self._parents])
            )
        for path in changed:
            self.disk.write(path, self._unknown_result(words))
        self.streams.print(self._unknown_result(words))
        return self._unknown_result(words)


def _files_changed_by(program: str, words: list[str]) -> list[str]:
    if program in ("cp", "ln", "rsync", "mv"):
        return [words[-1], *(f"{words[-1]}/{word.rpartition('/')[2]}" for word in words[1:-1])]
    if program in _CHANGE_FILES:
        return words[1:] if program == "rm" or any(re.match(r"-\w*i|--in-", word) for word in words) else []
    return [path for flag, path in pairwise(words) if re.fullmatch(r"-o|--out(put)?([-_](file|path|config))?", flag)]
