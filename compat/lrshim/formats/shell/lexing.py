"""The words of a simple command, and the quoted and expanded pieces of a word."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

#: Where a piece is read: in a bare word, between double quotes, or in a here-document.
BARE, QUOTED, DOCUMENT = "bare", "quoted", "document"

_PLAIN = {
    BARE: re.compile(r"""[^\\$`'"\s(){}\[\]/:#]+|\s|.""", re.DOTALL | re.ASCII),
    QUOTED: re.compile(r'[^\\$`"]+|.', re.DOTALL),
    DOCUMENT: re.compile(r"[^\\$`]+|.", re.DOTALL),
}
_ESCAPABLE = {QUOTED: '$`"\\', DOCUMENT: "$`\\"}
_VARIABLE = re.compile(r"\$([A-Za-z_]\w*|[\d@*#?$!-])", re.ASCII)
_ENCLOSED = {
    "'": ("single", re.compile(r"'([^']*)'")),
    "$'": ("ansi", re.compile(r"\$'([^'\\]*(?:\\.[^'\\]*)*)'", re.DOTALL)),
    "`": ("command", re.compile(r"`([^`\\]*(?:\\.[^`\\]*)*)`", re.DOTALL)),
}
_NESTING = {"${": ("parameter", "}"), "$(": ("command", ")"), "$[": ("arithmetic", "]")}
_BLANKS = (" ", "\t", "\n")


class UnreadableError(Exception):
    """Text that is not bash, or is bash that is not understood here."""


class Piece(NamedTuple):
    kind: str
    text: str
    end: int


def piece_at(text: str, at: int, context: str) -> Piece:
    first, pair = text[at], text[at : at + 2]
    if first == "\\" and len(pair) == 2:
        if pair == "\\\n":
            return Piece("plain", "", at + 2)
        return Piece("single", pair[1] if context == BARE or pair[1] in _ESCAPABLE[context] else pair, at + 2)
    if first == "`" or (context == BARE and (first == "'" or pair == "$'")):
        kind, pattern = _ENCLOSED.get(pair) or _ENCLOSED[first]
        if not (found := pattern.match(text, at)):
            raise UnreadableError
        return Piece(kind, re.sub(r"\\([`$\\])", r"\1", found[1]) if first == "`" else found[1], found.end())
    if context == BARE and (first == '"' or pair == '$"'):
        start = text.index('"', at) + 1
        end = closing(text, start, '"', QUOTED)
        return Piece("double", text[start:end], end + 1)
    if pair in _NESTING:
        kind, closer = _NESTING[pair]
        end = closing(text, at + 2, closer)
        if text.startswith("$((", at) and text[end - 1] == ")":
            return Piece("arithmetic", text[at + 3 : end - 1], end + 1)
        return Piece(kind, text[at + 2 : end], end + 1)
    if first == "$" and (found := _VARIABLE.match(text, at)):
        return Piece("parameter", found[1], found.end())
    found = _PLAIN[context].match(text, at)
    assert found
    return Piece("plain", found[0], found.end())


def pieces(text: str, context: str = BARE) -> Iterator[Piece]:
    at = 0
    while at < len(text):
        piece = piece_at(text, at, context)
        at = piece.end
        yield piece


def closing(text: str, at: int, closer: str, context: str = BARE) -> int:
    """Where the bracket or quote closes that was opened just before `at`."""
    opener, depth = {")": "(", "]": "["}.get(closer), 0
    while at < len(text):
        if text[at] == closer and not depth:
            return at
        if closer == ")" and text[at] == "#" and text[at - 1] in (*_BLANKS, "("):
            at = _line_end(text, at)
            continue
        depth += (text[at] == opener) - (text[at] == closer)
        at = piece_at(text, at, context).end
    raise UnreadableError


def _line_end(text: str, at: int) -> int:
    end = text.find("\n", at)
    return len(text) if end < 0 else end


def partition(text: str, separator: str) -> tuple[str, str | None]:
    """The text before and after the first separator that is not quoted or nested."""
    for piece in pieces(text):
        if (piece.kind, piece.text) == ("plain", separator):
            return text[: piece.end - 1], text[piece.end :]
    return text, None


def lines(text: str, brackets_nest: bool = True) -> list[list[str]]:
    """The words of each line, still quoted. An array's `(...)` stays in its assignment's word."""
    found: list[list[str]] = [[]]
    word, at = "", 0
    while at < len(text):
        if text[at] == "#" and not word:
            at = _line_end(text, at)
            continue
        nests = brackets_nest and text[at] == "("
        end = closing(text, at + 1, ")") + 1 if nests else piece_at(text, at, BARE).end
        piece, at = text[at:end], end
        if piece in _BLANKS:
            found[-1] += [word] if word else []
            found += [[]] if piece == "\n" else []
            word = ""
        elif piece != "\\\n":
            word += piece
    found[-1] += [word] if word else []
    return [line for line in found if line]


def words(text: str, brackets_nest: bool = True) -> list[str]:
    return [word for line in lines(text, brackets_nest) for word in line]
