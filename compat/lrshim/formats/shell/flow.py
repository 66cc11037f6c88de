"""Branches, loops and jumps, on conditions that may be unknown."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lrshim.formats.shell.memory import Memory
from lrshim.formats.shell.unknowns import Status

Action = Callable[[], Status]
#: From the nearest target to the farthest.
JUMPS = ("continue", "break", "return", "exit")
_MOST_ROUNDS = 2000


class Jump(Exception):
    def __init__(self, kind: str, status: Status = True) -> None:
        self.kind, self.status = kind, status


class Flow:
    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        #: The jumps that may have been made, each with the unknown text that decides it.
        self._doubts: dict[str, str] = {}

    def _doubt(self, doubts: dict[str, str]) -> None:
        self._doubts = doubts
        self.memory.doubt = "".join(doubts.values())

    def branch(self, condition: Status, then: Action, otherwise: Action) -> Status:
        if isinstance(condition, bool):
            return then() if condition else otherwise()
        condition, before = self.memory.unknowns.derived(condition), self._doubts
        sides, jumps = [], []
        doubts: dict[str, str] = {}
        for action in (then, otherwise):
            self._doubt(before)
            with self.memory.apart() as changes:
                try:
                    sides.append((changes, action()))
                except Jump as jump:
                    jumps.append(jump)
                    # Nothing is launched after an exit, so what led to it does not count.
                    sides += [] if jump.kind == "exit" and not self._doubts else [(changes, jump.status)]
            doubts |= self._doubts
        self._doubt(before)
        if len(sides) == 2:
            self.memory.merge(condition, sides[0][0], sides[1][0])
        elif sides:
            self.memory.keep(sides[0][0])
        self._doubt(doubts | {jump.kind: condition for jump in jumps if jump.kind != "exit"})
        status = sides[0][1] if len({status for _, status in sides}) == 1 else condition
        if len(jumps) == 2:
            raise Jump(min((jump.kind for jump in jumps), key=JUMPS.index), status)
        return status

    def catching(self, kind: str, action: Action) -> tuple[Status, Status]:
        """Run what a kind of jump leaves. Gives its status, and whether it jumped."""
        outer = self._doubts
        status: Status
        jumped: Status = False
        try:
            status = action()
        except Jump as jump:
            if jump.kind != kind and (kind not in self._doubts or (jump.kind == "exit" and kind in outer)):
                raise
            if jump.kind not in (kind, "exit"):
                self._doubt({**self._doubts, jump.kind: self._doubts[kind]})
            status, jumped = jump.status, True
        if (doubt := self._doubts.get(kind)) != outer.get(kind):
            status = doubt or status
            jumped = jumped or status
        self._doubt({k: v for k, v in self._doubts.items() if k != kind} | {k: outer[k] for k in outer if k == kind})
        return status, jumped

    @contextmanager
    def subshell(self) -> Iterator[None]:
        outer = self._doubts
        try:
            yield
        except Jump:
            pass
        finally:
            self._doubt(outer)

    def loop(self, goes_on: Action, body: Action) -> Status:
        def once() -> Status:
            """Whether it has broken out."""
            return self.catching("break", lambda: self.catching("continue", body)[0])[1]

        for _ in range(_MOST_ROUNDS):
            condition = goes_on()
            stops = once() if condition is True else condition or True
            if stops is True:
                return True
            if stops or self.memory.doubt:
                return self.any_number_of(stops or self.memory.doubt, lambda: once() or goes_on())
        return self.any_number_of(self.memory.unknowns.because("a loop that does not end"), once)

    def any_number_of(self, condition: str, action: Action) -> Status:
        """Repeat it until no more variables turn out to depend on how often it runs."""
        changed: set[str] | None = None
        while True:
            with self.memory.apart() as changes:
                self.branch(condition, action, lambda: True)
            touched = {key for key, value in changes.items() if value != self.memory[key]}
            self.memory.keep(changes)
            if changed is not None and touched <= changed:
                return condition
            changed = touched | (changed or set())
