"""Simple commands: those that bash runs itself are followed, and the others are recorded."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path

from lrshim.formats.shell import children
from lrshim.formats.shell.assignments import ASSIGNMENT, DECLARATIONS, EXPORT_ALL, Variables
from lrshim.formats.shell.builtins import BUILTINS
from lrshim.formats.shell.disk import Disk
from lrshim.formats.shell.expansion import Expander
from lrshim.formats.shell.flow import JUMPS, Action, Flow, Jump
from lrshim.formats.shell.lexing import UnreadableError
from lrshim.formats.shell.memory import EXPORTED, FUNCTION, Indexed, Memory
from lrshim.formats.shell.streams import Streams
from lrshim.formats.shell.unknowns import ARGUMENTS, Loose, Status, is_known
from lrshim.formats.shell.utilities import UTILITIES

#: Where the number goes, in the name for a line of some script.
LINE = "\0"
#: Taken to succeed, since nothing would be launched otherwise.
_HOUSEKEEPING = (":", "true", "mkdir", "touch", "ulimit", "umask", "shopt", "trap", "wait", "sleep", "module", "conda")
_CHANGE_FILES = ("cp", "mv", "ln", "rm", "sed", "perl", "rsync", "yq")


@dataclass
class Command:
    """A program that the script starts."""

    words: list[str]
    place: str
    #: The variables that the script exports to it, the files that it has written by then, and its folder.
    exported: Mapping[str, str]
    written: Mapping[str, str]
    folder: str
    #: The words of each command that started a shell around it, such as `srun bash -c`, outermost first.
    parents: Sequence[Sequence[str]] = ()
    #: Where a broken continuation ends it, and the words that are left behind.
    cut_at: str = ""
    left_behind: list[str] = field(default_factory=list)


class Commands:
    def __init__(
        self, memory: Memory, folders: Iterable[Path], run_text: Callable[[Commands, str, str], Status]
    ) -> None:
        """`run_text` is given a script, and what to call a line of it."""
        self.memory, self.unknowns, self.run_text = memory, memory.unknowns, partial(run_text, self)
        self.expander, self.disk, self.flow = Expander(memory, self._output_of), Disk(memory, folders), Flow(memory)
        self.variables, self.streams = Variables(self.expander), Streams(self.flow, self.disk)
        self.started: list[Command] = []
        #: The last command and its last line, while the next may be meant to go on with it; and whether it must.
        self._last: tuple[Command, str] | None = None
        self._continues = False
        self.place = ""
        self._parents: list[list[str]] = []

    def note_status(self, status: Status) -> None:
        self.memory.layers["?"] = "0" if status is True else self.unknowns.derived(status or self._failure, ())

    @property
    def _failure(self) -> str:
        return self.unknowns.because("the status of a command that fails")

    def _output_of(self, script: str) -> str:
        before = self._last, self._continues, self.place
        text = self.streams.captured(partial(self.streams.in_subshell, partial(self.run_text, script, self.place)))[1]
        self._last, self._continues, self.place = before
        return text.rstrip("\n")

    def lines_of(self, path: str) -> str:
        return f"line {LINE} of {self.unknowns.shown(path)}"

    def run(self, written: list[str], place: str, last_place: str, is_cut: bool) -> Status:
        """`is_cut` if it ends in a backslash and a blank, which was meant to continue it."""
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
            return self.unknowns.because(f"whether {place} succeeds") if substitutes else True
        if self._last and (self._continues or words[0].startswith("--")):
            command, command.cut_at = self._last[0], self._last[0].cut_at or self._last[1]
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
        if self._last:
            self._last[0].cut_at, self._continues = self._last[0].cut_at or place, True

    def _with_assignments(self, assignments: list[str], action: Action) -> Status:
        """`NAME=value command` sets it for that command alone."""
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
            return self._call(bodies, arguments)
        if name in ("exec", "time", "command", "builtin", "nohup") and arguments and arguments[0][:1] != "-":
            status = self._dispatch(arguments)
            if name == "exec":
                raise Jump("exit")
            return status
        if name in JUMPS:
            if name in ("break", "continue") and arguments not in ([], ["1"]):
                raise UnreadableError
            code = arguments[0] if arguments else self.memory["?"]
            raise Jump(name, code == "0" if is_known(code) else code)
        if name == "shopt" and {"nocasematch", "lastpipe"} & set(arguments):
            raise UnreadableError
        if (name in _HOUSEKEEPING and words[:2] != ["conda", "run"]) or name == "false":
            return name != "false"
        if builtin := BUILTINS.get(name):
            return builtin(self, arguments)
        if name == "printf" and arguments[:1] == ["-v"] and len(arguments) > 2:
            self.memory[arguments[1]] = self.streams.captured(partial(self._dispatch, [name, *arguments[2:]]))[1]
            return True
        if name in UTILITIES:
            text = UTILITIES[name](arguments, self.streams.stdin(), self.disk)
            self.streams.print(self._unseen_output(words) if text is None else text)
            return (
                name in ("echo", "printf", "pwd") or (text is not None and is_known(text)) or self._unseen_output(words)
            )
        return self._start(words)

    def _unseen_output(self, words: list[str]) -> str:
        return self.unknowns.because(f"the result of `{self.unknowns.shown(' '.join(words[:6])):.50}` on {self.place}")

    def _call(self, bodies: Sequence[Action], arguments: list[str]) -> Status:
        if len(bodies) > 1:
            which = self.unknowns.because(f"which definition {self.place} calls")
            return self.flow.branch(which, *(partial(self._call, some, arguments) for some in (bodies[:1], bodies[1:])))
        self.variables.hidden.append({ARGUMENTS: self.memory[ARGUMENTS]})
        self.memory.layers[ARGUMENTS] = Indexed.of(arguments)
        try:
            return self.flow.catching("return", bodies[0])[0]
        finally:
            self.memory.layers.update(self.variables.hidden.pop())

    def exported(self) -> dict[str, str]:
        everything = self.memory[EXPORT_ALL]
        names = (name for name in self.memory.variables() if everything or self.memory[EXPORTED + name])
        return {name: value for name in names if isinstance(value := self.memory[name], str)}

    def _environment(self) -> dict[str, str]:
        """What the script was itself given stays exported."""
        given = {name: self.memory[name] for name in self.memory.environment if name.isidentifier()}
        return {**{name: text for name, text in given.items() if text and isinstance(text, str)}, **self.exported()}

    def _start(self, words: list[str]) -> Status:
        names = [word.rpartition("/")[2] for word in words]
        if (nested := children.script_in(self, words)) is not None:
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
            more = (
                [Loose(self.unknowns.because(f"the words that xargs adds on {self.place}"))] if "xargs" in names else []
            )
            folder = self.memory.text("PWD") or ""
            self.started.append(
                Command([*words, *more], self.place, self._environment(), self.disk.written(), folder, [*self._parents])
            )
        for path in changed:
            self.disk.write(path, self._unseen_output(words))
        self.streams.print(self._unseen_output(words))
        return self._unseen_output(words)


def _files_changed_by(program: str, words: list[str]) -> list[str]:
    if program in ("cp", "ln", "rsync", "mv"):
        return [words[-1], *(f"{words[-1]}/{word.rpartition('/')[2]}" for word in words[1:-1])]
    if program in _CHANGE_FILES:
        return words[1:] if program == "rm" or any(re.match(r"-\w*i|--in-", word) for word in words) else []
    return [path for flag, path in pairwise(words) if re.fullmatch(r"-o|--out(put)?([-_](file|path|config))?", flag)]
