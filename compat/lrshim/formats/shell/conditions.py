"""Evaluates bash's `test`, `[ ]` and `[[ ]]`."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable

from lrshim.formats.shell import arithmetic
from lrshim.formats.shell.disk import Disk
from lrshim.formats.shell.expansion import Expander
from lrshim.formats.shell.patterns import Pattern
from lrshim.formats.shell.unknowns import Status, is_known

_NUMERIC: dict[str, Callable[[int, int], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_BINARY = (*_NUMERIC, "=", "==", "!=", "=~", "<", ">")
_INTEGER = re.compile(r"\s*[-+]?\d{1,18}\s*", re.ASCII)


class _NotUnderstoodError(Exception):
    pass


def negated(status: Status) -> Status:
    return status if isinstance(status, str) else not status


def any_of(statuses: list[Status]) -> Status:
    """Return the OR of statuses: True if any is True, else the unknowns among them, else False."""
    return True in statuses or "".join(status for status in statuses if isinstance(status, str)) or False


def match_status(text: str, pattern: Pattern, expander: Expander) -> Status:
    if pattern.takes_all:
        return True
    if not is_known(text + pattern.text):
        return text + pattern.text
    if not pattern.is_readable:
        return expander.unknowns.from_cause(f"a match with the pattern `{pattern.text:.40}`")
    return pattern.matches(text)


class Test:
    def __init__(self, expander: Expander, disk: Disk, extended: bool) -> None:
        """`extended` means `[[ ]]`, whose words are passed unexpanded. The words of `test` and `[ ]` are expanded."""
        self.expander, self.disk, self.extended = expander, disk, extended
        self._or, self._and = ("||", "&&") if extended else ("-o", "-a")

    def status(self, words: list[str]) -> Status:
        stack = words[::-1]
        try:
            status = self._parse_or(stack) if stack else False
            if not stack:
                return status
        except (_NotUnderstoodError, IndexError):
            pass
        if not self.extended and len(words) == 2 and words[0] in _BINARY and is_known(words[1]):
            return False  # an unquoted empty variable, which bash reports and treats as false
        written = " ".join(words)
        unknowns = self.expander.unknowns
        return written if not is_known(written) else unknowns.from_cause(f"the test `{written:.60}`")

    def _parse_or(self, stack: list[str]) -> Status:
        statuses = [self._parse_and(stack)]
        while stack and stack[-1] == self._or:
            stack.pop()
            statuses.append(self._parse_and(stack))
        return any_of(statuses)

    def _parse_and(self, stack: list[str]) -> Status:
        statuses = [self._parse_term(stack)]
        while stack and stack[-1] == self._and:
            stack.pop()
            statuses.append(self._parse_term(stack))
        return negated(any_of([negated(status) for status in statuses]))

    def _parse_term(self, stack: list[str]) -> Status:
        word = stack.pop()
        if len(stack) >= 2 and stack[-1] in _BINARY:
            return self._compare(self._text(word), stack.pop(), stack.pop())
        if word == "!" and stack:
            return negated(self._parse_term(stack))
        if word == "(":
            status = self._parse_or(stack)
            if stack.pop() != ")":
                raise _NotUnderstoodError
            return status
        if re.fullmatch("-[a-zA-Z]", word) and stack:
            return self._unary(word, self._text(stack.pop()))
        if self.extended and (word[0] in "(!" or any(symbol in word for symbol in ("&&", "||"))):
            raise _NotUnderstoodError
        return self._unary("-n", self._text(word))

    def _text(self, word: str) -> str:
        return self.expander.text(word) if self.extended else word

    def _unary(self, option: str, text: str) -> Status:
        if option in ("-n", "-z"):
            status = self.expander.is_set([text], and_not_empty=True)
            return status if option == "-n" else negated(status)
        if option == "-v" and text.isidentifier():
            value = self.expander.memory.text(text)
            return self.expander.is_set([] if value is None else [value], and_not_empty=False)
        return self.disk.test_file(option, text)

    def _compare(self, left: str, symbol: str, written: str) -> Status:
        memory = self.expander.memory
        if symbol in ("=", "==", "!="):
            pattern = (
                self.expander.pattern(written) if self.extended else Pattern([(written, True)], memory.charge_work)
            )
            status = match_status(left, pattern, self.expander)
            return negated(status) if symbol == "!=" else status
        right = self._text(written)
        if self.extended and symbol in _NUMERIC:
            left, right = (arithmetic.evaluate(side, memory) for side in (left, right))
        if not is_known(left + right):
            return left + right
        if symbol not in _NUMERIC or not (_INTEGER.fullmatch(left) and _INTEGER.fullmatch(right)):
            raise _NotUnderstoodError
        return _NUMERIC[symbol](int(left), int(right))
