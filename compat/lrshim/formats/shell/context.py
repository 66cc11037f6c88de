"""The state of a simulated shell, which builtins and child scripts work on."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path

from lrshim.formats.shell.assignments import EXPORT_ALL, Variables
from lrshim.formats.shell.disk import Disk
from lrshim.formats.shell.expansion import Expander
from lrshim.formats.shell.flow import Flow
from lrshim.formats.shell.memory import EXPORTED, Memory
from lrshim.formats.shell.streams import Streams
from lrshim.formats.shell.unknowns import Status

#: The placeholder for the line number in a name such as "line N of run.sh".
LINE = "\0"


class Context:
    """A shell's variables, files, streams and control flow. `commands.Commands` adds the running of commands."""

    def __init__(
        self,
        memory: Memory,
        folders: Iterable[Path],
        run_text: Callable[[str, str], Status],
        output_of: Callable[[str], str],
    ) -> None:
        self.memory, self.unknowns = memory, memory.unknowns
        #: Runs a script, given its text and the name by which messages cite its lines.
        self.run_text = run_text
        self.expander = Expander(memory, output_of)
        self.disk = Disk(memory, folders)
        self.flow = Flow(memory)
        self.variables = Variables(self.expander)
        self.streams = Streams(self.flow, self.disk)
        #: The line that is being run, as messages cite it.
        self.place = ""

    def lines_of(self, path: str) -> str:
        """Return the name by which messages cite a file's lines, with `LINE` in place of the number."""
        return f"line {LINE} of {self.unknowns.shown(path)}"

    def exported(self) -> dict[str, str]:
        """Return the variables that the script has exported, by `export` or under `set -a`."""
        everything = self.memory[EXPORT_ALL]
        names = (name for name in self.memory.variables() if everything or self.memory[EXPORTED + name])
        return {name: value for name in names if isinstance(value := self.memory[name], str)}
