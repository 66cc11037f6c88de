"""Splits a simple command into words, and a word into its quoted pieces and expansions."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

#: The contexts in which text is read: in a bare word, between double quotes, or in a here-document.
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
    """Raised for text that is not bash, or is bash that lrshim does not support."""


class Piece(NamedTuple):
    #: plain, single (quoted or escaped), double, ansi (`$'...'`), parameter, command or arithmetic.
    kind: str
    #: The contents, without the quotes or brackets.
    text: str
    #: The offset just after the piece.
    end: int


def piece_at(text: str, at: int, context: str) -> Piece:
    """Return the piece of a word that starts at offset `at`."""
    first, pair = text[at], text[at : at + 2]
    if first == "\\" and len(pair) == 2:
        if pair == "\\\n":
            return Piece("plain", "", at + 2)
        return Piece("single", pair[1] if context == BARE or pair[1] in _ESCAPABLE[context] else pair, at + 2)
    if first == "`" or (context == BARE and (first == "'" or pair == "$'")):
        return _enclosed_piece(text, at)
    if context == BARE and (first == '"' or pair == '$"'):
        start = text.index('"', at) + 1
        end = closing(text, start, '"', QUOTED)
        return Piece("double", text[start:end], end + 1)
    if pair in _NESTING:
        return _nested_piece(text, at)
    if first == "$" and (found := _VARIABLE.match(text, at)):
        return Piece("parameter", found[1], found.end())
    found = _PLAIN[context].match(text, at)
    assert found
    return Piece("plain", found[0], found.end())


def _enclosed_piece(text: str, at: int) -> Piece:
    """Return the piece in single quotes, `$'...'` or backticks that starts at offset `at`."""
    kind, pattern = _ENCLOSED.get(text[at : at + 2]) or _ENCLOSED[text[at]]
    if not (found := pattern.match(text, at)):
        raise UnreadableError
    contents = re.sub(r"\\([`$\\])", r"\1", found[1]) if kind == "command" else found[1]
    return Piece(kind, contents, found.end())


def _nested_piece(text: str, at: int) -> Piece:
    """Return the `${...}`, `$(...)`, `$((...))` or `$[...]` that starts at offset `at`."""
    kind, closer = _NESTING[text[at : at + 2]]
    end = closing(text, at + 2, closer)
    if text.startswith("$((", at) and text[end - 1] == ")":
        return Piece("arithmetic", text[at + 3 : end - 1], end + 1)
    return Piece(kind, text[at + 2 : end], end + 1)


def pieces(text: str, context: str = BARE) -> Iterator[Piece]:
    at = 0
    while at < len(text):
        piece = piece_at(text, at, context)
        at = piece.end
        yield piece


def closing(text: str, at: int, closer: str, context: str = BARE) -> int:
    """Return the offset of the `closer` that matches the bracket or quote opened just before offset `at`."""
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
    """Return the text before and after the first separator that is not quoted or nested; None after, if none."""
    for piece in pieces(text):
        if (piece.kind, piece.text) == ("plain", separator):
            return text[: piece.end - 1], text[piece.end :]
    return text, None


def lines(text: str, brackets_nest: bool = True) -> list[list[str]]:
    """Return the words of each line, still quoted. An array's `(...)` stays in its assignment's word."""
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
            if word:
                found[-1].append(word)
            if piece == "\n":
                found.append([])
            word = ""
        elif piece != "\\\n":
            word += piece
    if word:
        found[-1].append(word)
    return [line for line in found if line]


def words(text: str, brackets_nest: bool = True) -> list[str]:
    return [word for line in lines(text, brackets_nest) for word in line]
