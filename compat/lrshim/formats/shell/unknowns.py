"""Text with parts that only running the script would reveal, such as an unset variable or a program's output.

Each such part, an "unknown", is written as one private-use character, its "mark". Joining, splitting and `eval` then
work on plain strings.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import NamedTuple, TypeVar

from lrshim.errors import CheckpointError
from lrshim.formats.scalars import Unresolved

MARK = re.compile("[\U000f0000-\U0010fffd]")
#: The variable that stands for the script's own arguments.
ARGUMENTS = "@"
_FIRST, _MOST, _MOST_CAUSES = 0xF0000, 130_000, 12
_T = TypeVar("_T")

#: A command's status: True for success, False for failure, or the unknown text that the status depends on.
Status = bool | str


class Unknown(NamedTuple):
    #: Why the value is unknown: `$NAME` for an environment variable, and a phrase for anything else.
    causes: tuple[str, ...]
    #: The texts that the value can be. None if it can be anything, and empty if it is some number or name.
    options: tuple[str, ...] | None = None


class UnknownWords(str):
    """A word with an unquoted unknown in it, which may therefore expand to any number of words."""


def is_known(text: str) -> bool:
    return text.isascii() or not MARK.search(text)


def common_ends(a: Sequence[_T], b: Sequence[_T]) -> tuple[int, int]:
    """Return how many items two sequences share at the start, and how many more they share at the end."""

    def shared(pairs: Iterable[tuple[_T, _T]]) -> int:
        return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))

    start = shared(zip(a, b, strict=False))
    return start, shared(zip(reversed(a[start:]), reversed(b[start:]), strict=False))


class Unknowns:
    """The table of a script's unknowns. It hands out their marks, and explains them in messages."""

    def __init__(self) -> None:
        self._marks: dict[Unknown, str] = {}
        self._all: list[Unknown] = []

    def __getitem__(self, mark: str) -> Unknown:
        return self._all[ord(mark) - _FIRST]

    def _mark(self, unknown: Unknown) -> str:
        if unknown not in self._marks:
            if len(self._all) == _MOST:
                raise CheckpointError(
                    f"The script has over {_MOST:,} values that are known only when it runs.", "Cut it down."
                )
            self._marks[unknown] = chr(_FIRST + len(self._all))
            self._all.append(unknown)
        return self._marks[unknown]

    def from_cause(self, cause: str) -> str:
        """Return the mark of an unknown with this cause, which is a phrase for messages."""
        return self._mark(Unknown((cause,)))

    def variable(self, name: str) -> str:
        return self.from_cause("$" + name)

    def causes(self, text: str) -> tuple[str, ...]:
        found = dict.fromkeys(cause for mark in dict.fromkeys(MARK.findall(text)) for cause in self[mark].causes)
        return tuple(found)[:_MOST_CAUSES]

    def derive(self, text: str, options: tuple[str, ...] | None = None) -> str:
        """Return the mark of a value that is computed from unknown text, and so has the same causes."""
        return self._mark(Unknown(self.causes(text), options))

    def one_of(self, condition: str, a: str, b: str) -> str:
        """Return the mark of a value that is either `a` or `b`, depending on an unknown condition."""
        return self.derive(condition + a + b, (a, b))

    def either(self, condition: str, a: str, b: str) -> str:
        """Return text that stands for `a` or `b`: the words that they share at both ends, around one unknown."""
        if a == b:
            return a
        if b.startswith(a + " ") or a.startswith(b + " "):
            shorter, longer = sorted((a, b), key=len)
            return f"{shorter} {self.one_of(condition, '', longer[len(shorter) :])}".lstrip(" ")
        one, other = a.split(), b.split()
        start, end = common_ends(one, other)
        middles = (" ".join(words[start : len(words) - end]) for words in (one, other))
        return " ".join([*one[:start], self.one_of(condition, *middles), *one[len(one) - end :]])

    def unresolved(self, text: str) -> Unresolved:
        causes = self.causes(text)
        return Unresolved(" and ".join(causes), tuple(cause[1:] for cause in causes if cause.startswith("$")))

    def shown(self, text: str) -> str:
        """Return text for a message, with each mark shown as its `$NAME` or as `$(...)`."""
        return MARK.sub(lambda found: next((c for c in self[found[0]].causes if c[0] == "$"), "$(...)"), text)
