"""Bash's patterns, as `case`, `[[ == ]]` and `${NAME#...}` use them."""

from __future__ import annotations

import glob
import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase

from lrshim.formats.shell.unknowns import is_known

#: A search tries every substring, so only texts and patterns up to this length are searched.
_MOST_SEARCHED = 400
_EXTENDED = re.compile(r"[?*+@!]\(|\[[:^]|\\")


class Pattern:
    def __init__(self, parts: Iterable[tuple[str, bool]], spend: Callable[[int], None]) -> None:
        """`parts` are the pattern's pieces, as (text, whether it is quoted). `spend` counts the work done."""
        listed, self._spend = list(parts), spend
        self.text = "".join(text for text, _ in listed)
        self._glob = "".join(glob.escape(text) if quoted else text for text, quoted in listed)
        bare = "".join(text for text, quoted in listed if not quoted)
        self.is_plain = not glob.has_magic(bare)
        self.is_readable = is_known(self.text) and not _EXTENDED.search(bare) and len(self.text) <= _MOST_SEARCHED
        self.takes_all = bare == self.text == "*"

    def matches(self, text: str) -> bool:
        self._spend(5 + len(text) // 10)
        return text == self.text if self.is_plain else fnmatchcase(text, self._glob)

    def can_search(self, text: str) -> bool:
        return self.is_readable and (self.is_plain or (is_known(text) and len(text) <= _MOST_SEARCHED))

    def span_at_an_end(self, text: str, at_start: bool, longest: bool) -> tuple[int, int] | None:
        """Return the (start, stop) of the shortest or longest match at the text's start or end, or None."""
        lengths = [min(len(self.text), len(text))] if self.is_plain else range(len(text) + 1)
        spans = ((0, n) if at_start else (len(text) - n, len(text)) for n in sorted(lengths, reverse=longest))
        return next((span for span in spans if self.matches(text[span[0] : span[1]])), None)

    def replaced(self, text: str, new: str, everywhere: bool) -> str:
        self._spend(len(text) * (1 + len(new)) // 20)
        if self.is_plain:
            return text.replace(self.text, new, -1 if everywhere else 1) if self.text else text
        done = ""
        while text:
            span = self.span_at_an_end(text, at_start=True, longest=True)
            length = span[1] if span else 0
            if not length:
                done, text = done + text[0], text[1:]
            elif everywhere:
                done, text = done + new, text[length:]
            else:
                return done + new + text[length:]
        return done
