"""Text of which some parts are not known.

Each such part is one private-use character, so that joining, splitting and `eval` work on plain strings.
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

#: Success, failure, or unknown text that it depends on.
Status = bool | str


class Unknown(NamedTuple):
    #: `$NAME` for a variable of the environment, and a phrase for anything else.
    causes: tuple[str, ...]
    #: It is one of these texts. None if it can be anything, and empty if it is a number or a name.
    options: tuple[str, ...] | None = None


class Loose(str):
    """A word with an unquoted unknown in it, which may be any number of words."""


def is_known(text: str) -> bool:
    return text.isascii() or not MARK.search(text)


def differences(a: Sequence[_T], b: Sequence[_T]) -> tuple[int, int]:
    """How many items two sequences share at the start, and how many more at the end."""

    def shared(pairs: Iterable[tuple[_T, _T]]) -> int:
        return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))

    start = shared(zip(a, b, strict=False))
    return start, shared(zip(reversed(a[start:]), reversed(b[start:]), strict=False))


class Unknowns:
    def __init__(self) -> None:
        self._marks: dict[Unknown, str] = {}
        self._all: list[Unknown] = []

    def __getitem__(self, mark: str) -> Unknown:
        return self._all[ord(mark) - _FIRST]

    def _mark(self, unknown: Unknown) -> str:
        if unknown not in self._marks:
            if len(self._all) == _MOST:
                raise CheckpointError(f"It has over {_MOST:,} values that only running it would tell. Cut it down.")
            self._marks[unknown] = chr(_FIRST + len(self._all))
            self._all.append(unknown)
        return self._marks[unknown]

    def because(self, cause: str) -> str:
        return self._mark(Unknown((cause,)))

    def variable(self, name: str) -> str:
        return self.because("$" + name)

    def causes(self, text: str) -> tuple[str, ...]:
        found = dict.fromkeys(cause for mark in dict.fromkeys(MARK.findall(text)) for cause in self[mark].causes)
        return tuple(found)[:_MOST_CAUSES]

    def derived(self, text: str, options: tuple[str, ...] | None = None) -> str:
        """What is worked out from unknown text."""
        return self._mark(Unknown(self.causes(text), options))

    def one_of(self, condition: str, a: str, b: str) -> str:
        return self.derived(condition + a + b, (a, b))

    def either(self, condition: str, a: str, b: str) -> str:
        """The words that two texts share at both ends, around one unknown for the rest."""
        if a == b:
            return a
        if b.startswith(a + " ") or a.startswith(b + " "):
            shorter, longer = sorted((a, b), key=len)
            return f"{shorter} {self.one_of(condition, '', longer[len(shorter) :])}".lstrip(" ")
        one, other = a.split(), b.split()
        start, end = differences(one, other)
        middles = (" ".join(words[start : len(words) - end]) for words in (one, other))
        return " ".join([*one[:start], self.one_of(condition, *middles), *one[len(one) - end :]])

    def unresolved(self, text: str) -> Unresolved:
        causes = self.causes(text)
        return Unresolved(" and ".join(causes), tuple(cause[1:] for cause in causes if cause.startswith("$")))

    def shown(self, text: str) -> str:
        return MARK.sub(lambda found: next((c for c in self[found[0]].causes if c[0] == "$"), "$(...)"), text)
