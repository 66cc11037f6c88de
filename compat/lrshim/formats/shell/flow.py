"""Bash's branches, loops and jumps (`break`, `continue`, `return`, `exit`), on conditions that may be unknown."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from lrshim.formats.shell.memory import Memory
from lrshim.formats.shell.unknowns import Status

Action = Callable[[], Status]
#: The kinds of jump, from the nearest target to the farthest.
JUMPS = ("continue", "break", "return", "exit")
_MOST_ROUNDS = 2000


class Jump(Exception):
    def __init__(self, kind: str, status: Status = True) -> None:
        self.kind, self.status = kind, status


class Outcome(NamedTuple):
    status: Status
    #: Whether the action ended in a jump, which may be unknown.
    jumped: Status


class Flow:
    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        #: The kinds of jump that may have been made, each with the unknown condition that decides it.
        self._pending_jumps: dict[str, str] = {}

    def _set_pending_jumps(self, pending: dict[str, str]) -> None:
        self._pending_jumps = pending
        self.memory.pending_jump = "".join(pending.values())

    def branch(self, condition: Status, then: Action, otherwise: Action) -> Status:
        """Run one of two actions. If the condition is unknown, run both and merge the variables that they set."""
        if isinstance(condition, bool):
            return then() if condition else otherwise()
        condition, before = self.memory.unknowns.derive(condition), self._pending_jumps
        sides, jumps = [], []
        pending: dict[str, str] = {}
        for action in (then, otherwise):
            self._set_pending_jumps(before)
            with self.memory.scratch_layer() as changes:
                try:
                    sides.append((changes, action()))
                except Jump as jump:
                    jumps.append(jump)
                    # Nothing is launched after an exit, so the changes that led to an exit do not count.
                    if jump.kind != "exit" or self._pending_jumps:
                        sides.append((changes, jump.status))
            pending |= self._pending_jumps
        self._set_pending_jumps(before)
        changed = [changes for changes, _ in sides]
        if len(changed) == 2:
            self.memory.merge(condition, *changed)
        elif changed:
            self.memory.update(changed[0])
        self._set_pending_jumps(pending | {jump.kind: condition for jump in jumps if jump.kind != "exit"})
        statuses = {status for _, status in sides}
        status = statuses.pop() if len(statuses) == 1 else condition
        if len(jumps) == 2:
            raise Jump(min((jump.kind for jump in jumps), key=JUMPS.index), status)
        return status

    def catch_jump(self, kind: str, action: Action) -> Outcome:
        """Run an action that this kind of jump may leave early, such as a function's body for `return`."""
        outer = self._pending_jumps
        status: Status
        jumped: Status = False
        try:
            status = action()
        except Jump as jump:
            if jump.kind != kind and (kind not in self._pending_jumps or (jump.kind == "exit" and kind in outer)):
                raise
            if jump.kind not in (kind, "exit"):
                self._set_pending_jumps({**self._pending_jumps, jump.kind: self._pending_jumps[kind]})
            status, jumped = jump.status, True
        if (jump_condition := self._pending_jumps.get(kind)) != outer.get(kind):
            status = jump_condition or status
            jumped = jumped or status
        self._set_pending_jumps(
            {k: v for k, v in self._pending_jumps.items() if k != kind} | {k: outer[k] for k in outer if k == kind}
        )
        return Outcome(status, jumped)

    @contextmanager
    def subshell(self) -> Iterator[None]:
        outer = self._pending_jumps
        try:
            yield
        except Jump:
            pass
        finally:
            self._set_pending_jumps(outer)

    def loop(self, goes_on: Action, body: Action) -> Status:
        def once() -> Status:
            """Run the body once, and return whether it broke out of the loop."""
            return self.catch_jump("break", lambda: self.catch_jump("continue", body).status).jumped

        for _ in range(_MOST_ROUNDS):
            condition = goes_on()
            stops = once() if condition is True else condition or True
            if stops is True:
                return True
            if stops or self.memory.pending_jump:
                return self.repeat_unknown_times(stops or self.memory.pending_jump, lambda: once() or goes_on())
        return self.repeat_unknown_times(self.memory.unknowns.from_cause("a loop that does not end"), once)

    def repeat_unknown_times(self, condition: str, action: Action) -> Status:
        """Model a loop that runs an unknown number of times: repeat `action` until no more variables become unknown."""
        changed: set[str] | None = None
        while True:
            with self.memory.scratch_layer() as changes:
                self.branch(condition, action, lambda: True)
            touched = {key for key, value in changes.items() if value != self.memory[key]}
            self.memory.update(changes)
            if changed is not None and touched <= changed:
                return condition
            changed = touched | (changed or set())
