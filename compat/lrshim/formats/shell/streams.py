"""A command's input and output: pipes, redirections and subshells."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from lrshim.formats.shell.disk import Disk
from lrshim.formats.shell.flow import Action, Flow
from lrshim.formats.shell.memory import FILE, OUTPUT
from lrshim.formats.shell.unknowns import Status

INPUT = "input "


class Redirect(NamedTuple):
    operator: str
    #: A path, or the text of a here-document.
    target: str


class Captured(NamedTuple):
    status: Status
    text: str


class Streams:
    def __init__(self, flow: Flow, disk: Disk) -> None:
        self.flow, self.disk, self.memory, self.unknowns = flow, disk, flow.memory, flow.memory.unknowns

    def print(self, text: str) -> None:
        if self.memory[OUTPUT] is not None:
            self.memory.charge_work(len(text) // 10)
            self.memory[OUTPUT] += text

    def stdin(self) -> str:
        given: str | None = self.memory[INPUT]
        return self.unknowns.from_cause("the script's input") if given is None else given

    def pass_through(self) -> Status:
        """Copy the input to the output, for a redirection with no command, as in `$(< FILE)`."""
        self.print(self.memory[INPUT] or "")
        return True

    def capture_output(self, action: Action) -> Captured:
        outer, self.memory.layers[OUTPUT] = self.memory[OUTPUT], ""
        try:
            return Captured(action(), self.memory[OUTPUT])
        finally:
            self.memory.layers[OUTPUT] = outer

    def _run_with_input(self, text: str, action: Action) -> Status:
        outer, self.memory.layers[INPUT] = self.memory[INPUT], text
        try:
            return action()
        finally:
            self.memory.layers[INPUT] = outer

    def redirected(self, redirects: Sequence[Redirect], action: Action) -> Status:
        for operator, target in reversed(redirects):
            if operator in ("<", "<<", "<<<"):
                text = self.disk.read(target) if operator == "<" else target
                if operator == "<<<":
                    text += "\n"
                action = partial(self._run_with_input, text, action)
        outputs = [redirect for redirect in redirects if ">" in redirect.operator]
        if not outputs:
            return action()
        status, text = self.capture_output(action)
        if "&" not in outputs[-1].operator[1:]:
            self.disk.write(outputs[-1].target, text, append=">>" in outputs[-1].operator)
        return status

    def in_subshell(self, action: Action) -> Status:
        """Run an action in a subshell, from which only its output and the files that it writes survive."""
        status: Status = self.unknowns.from_cause("the status of a subshell")
        with self.memory.scratch_layer() as changes, self.flow.subshell():
            status = action()
        self.memory.update({key: value for key, value in changes.items() if key.startswith((FILE, OUTPUT))})
        return status

    def piped(self, stages: Sequence[Action]) -> Status:
        text = self.stdin()
        for stage in stages[:-1]:
            text = self.capture_output(partial(self.in_subshell, partial(self._run_with_input, text, stage))).text
        return self.in_subshell(partial(self._run_with_input, text, stages[-1]))
