"""Bash's word expansion: turns words as they are written into the arguments that a command receives."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from lrshim.formats.shell import arithmetic, lexing
from lrshim.formats.shell.lexing import BARE, QUOTED
from lrshim.formats.shell.memory import Associative, Indexed, Memory, Value
from lrshim.formats.shell.patterns import Pattern
from lrshim.formats.shell.unknowns import ARGUMENTS, MARK, Status, UnknownWords, is_known

_NAME = re.compile(r"([#!]?)([A-Za-z_]\w*|\d+|[@*#?$!-])", re.ASCII)
_OPERATOR = re.compile(r":?[-=+?]|##?|%%?|/[/#%]?|\^\^?|,,?|:|\Z")
_BRACES = re.compile(r"\{(?:(-?[1-9]\d{0,8}|0)\.\.(-?[1-9]\d{0,8}|0)|([^{}]*(?:,|\.\.)[^{}]*))\}")
_CASES: dict[str, Callable[[str], str]] = {
    "^^": str.upper,
    ",,": str.lower,
    "^": lambda text: text[:1].upper() + text[1:],
    ",": lambda text: text[:1].lower() + text[1:],
}
_MOST_COUNTED = 1000


class Part(NamedTuple):
    """An expanded piece of a word, before word splitting."""

    text: str
    quoted: bool
    #: True if blanks in the text separate words.
    splits: bool = False
    #: True if the text begins a new word, as each item of "$@" does.
    starts_word: bool = False


class Expander:
    def __init__(self, memory: Memory, output_of: Callable[[str], str]) -> None:
        self.memory, self.unknowns, self._output_of = memory, memory.unknowns, output_of

    def words(self, written: Iterable[str]) -> list[str]:
        return [
            word
            for one in written
            for each in self._expand_braces(one)
            for word in self._split_words(self._expand_parts(each))
        ]

    def items(self, written: Iterable[str]) -> Iterator[str]:
        """Yield the expanded items of an array or a `for` list. A glob becomes an unknown number of unknown files."""
        for one in written:
            bare = "".join(piece.text for piece in lexing.pieces(one) if piece.kind == "plain")
            for word in self.words([one]):
                is_pattern = re.search(r"[*?]", word if one.startswith("$") else bare)
                files = is_pattern and self.unknowns.from_cause(f"the files {self.unknowns.shown(word):.60}")
                yield UnknownWords(self.unknowns.derive(files, ())) if files and not word.startswith("-") else word

    def text(self, written: str, context: str = BARE) -> str:
        """Return a word expanded as on the right of an assignment, without word splitting."""
        return "".join(
            f" {part.text}" if part.starts_word else part.text for part in self._expand_parts(written, context)
        )

    def pattern(self, written: str) -> Pattern:
        return Pattern(((part.text, part.quoted) for part in self._expand_parts(written)), self.memory.charge_work)

    def number(self, written: str) -> str:
        """Return the value of an arithmetic expression that is not yet expanded."""
        return arithmetic.evaluate(self.text(written.replace('"', ""), QUOTED), self.memory)

    def _not_understood(self, written: str) -> str:
        return self.unknowns.from_cause(f"`{self.unknowns.shown(written):.60}`, which lrshim does not expand")

    def _expand_braces(self, word: str) -> list[str]:
        if "{" not in word:
            return [word]
        self.memory.charge_work(len(word))
        masked, at = "", 0
        for piece in lexing.pieces(word):
            masked, at = masked + (word[at : piece.end] if piece.kind == "plain" else "_" * (piece.end - at)), piece.end
        if len(masked) > _MOST_COUNTED or not (found := _BRACES.search(masked)):
            return [word]
        inner = word[found.start() + 1 : found.end() - 1]
        if found[1] and abs(int(found[1]) - int(found[2])) <= _MOST_COUNTED:
            step = 1 if int(found[1]) <= int(found[2]) else -1
            options = [str(number) for number in range(int(found[1]), int(found[2]) + step, step)]
        elif inner == found[3] and "," in inner:
            options = inner.split(",")
        else:
            options = [self.unknowns.derive(self._not_understood(word), ())]
        return [
            each for one in options for each in self._expand_braces(word[: found.start()] + one + word[found.end() :])
        ]

    def _split_words(self, parts: Iterable[Part]) -> Iterator[str]:
        """Join expanded parts into words, splitting unquoted expansions at the characters of IFS."""
        separators = self.memory.text("IFS")
        separators = " \t\n" if separators is None else separators
        word: str | None = None
        loose = False
        for part in parts:
            texts = [part.text]
            if part.splits and not is_known(separators):
                texts = [self.unknowns.derive(separators + part.text, (part.text,))]
            elif part.splits and separators:
                texts = re.split(f"[{re.escape(separators)}]+", part.text)
            self.memory.charge_work(len(part.text) // 10 + len(texts))
            for index, text in enumerate(texts):
                if word is not None and (index or part.starts_word):
                    yield UnknownWords(word) if loose else word
                    word, loose = None, False
                if text or part.quoted:
                    word = (word or "") + text
                    loose |= isinstance(part.text, UnknownWords) or not (part.quoted or is_known(text))
        if word is not None:
            yield UnknownWords(word) if loose else word

    def _expand_parts(self, written: str, context: str = BARE, splits: bool = False) -> Iterator[Part]:
        self.memory.charge_work(len(written))
        quoted = context != BARE
        if not quoted and (written == "~" or written.startswith("~/")):
            written = '"$HOME"' + written[1:]
        for kind, text, _ in lexing.pieces(written, context):
            if kind == "plain":
                yield Part(text, quoted, splits and not quoted)
            elif kind == "single":
                yield Part(text, True)
            elif kind == "ansi":
                yield Part(apply_escapes(text), True)
            elif kind == "double":
                yield from self._expand_parts(text, QUOTED) if text else [Part("", True)]
            elif kind == "parameter":
                yield from self._expand_parameter(text, context)
            else:
                yield Part(self._output_of(text) if kind == "command" else self.number(text), quoted, not quoted)

    def _expand_parameter(self, body: str, context: str) -> Iterator[Part]:
        """Expand `${body}`."""
        quoted = context != BARE
        if not (found := _NAME.match(body)):
            yield Part(self._not_understood("${" + body + "}"), quoted)
            return
        (prefix, name), rest, index = found.groups(), body[found.end() :], None
        if rest.startswith("["):
            end = lexing.closing(rest, 1, "]")
            index, rest = rest[1:end], rest[end + 1 :]
        # "@" or "*" if all the items of an array, or all the arguments, are wanted.
        spread = next((symbol for symbol in (index, name) if symbol in ("@", "*")), None)
        values = self._parameter_values(prefix, name, index, bool(spread))
        operator = _OPERATOR.match(rest)
        if operator and operator[0][-1:] in ("-", "=", "+", "?"):
            chosen = self._expand_default(name, operator[0], rest[operator.end() :], values, context)
            if chosen is not None:
                yield from chosen or [Part("", quoted)]
                return
        elif rest:
            changed = operator and self._apply_operator(name, operator[0], rest[operator.end() :], values, bool(spread))
            values = [self._not_understood("${" + body + "}")] if changed is None else changed
        if spread == "*" and quoted:
            separators = self.memory.text("IFS")
            values = [(" " if separators is None else separators[:1]).join(values)]
        for position, value in enumerate(values if spread else values or [""]):
            self.memory.charge_work(1 + len(value) // 5000)
            yield Part(value, quoted, not quoted, starts_word=position > 0)

    def _parameter_values(self, prefix: str, name: str, index: str | None, spread: bool) -> list[str]:
        """Return a parameter's values, or an empty list if it is not set. `prefix` is "", "#" or "!"."""
        if name == "#":
            return self._parameter_values("#", ARGUMENTS, None, spread=True)
        if name.isdigit() and name != "0":
            name, index = ARGUMENTS, f"{name}-1"
        value = self.memory[ARGUMENTS if name == "*" else name]
        if spread:
            return self._array_values(prefix, value)
        text = self.memory.text(name) if index is None else self.item(name, index)
        if not prefix:
            return [] if text is None else [text]
        text = text or ""
        if not is_known(text):
            return [self.unknowns.derive(text, () if prefix == "#" else None)]
        return [self.text("${" + text + "}", QUOTED) if prefix == "!" else str(len(text))]

    def _array_values(self, prefix: str, value: Value) -> list[str]:
        """Expand `${NAME[@]}` to the items, `${#NAME[@]}` to their number, or `${!NAME[@]}` to their keys."""
        if isinstance(value, dict):
            values = list(value.values())
        elif value is None:
            values = []
        else:
            # An unknown value may be a whole array, set by a file that could not be read.
            values = [value if is_known(value) else UnknownWords(value)]
        if not prefix:
            return values
        if uncounted := "".join(item for item in values if isinstance(item, UnknownWords)):
            return [UnknownWords(self.unknowns.derive(uncounted, () if prefix == "#" else None))]
        if prefix == "#":
            return [str(len(values))]
        return list(map(str, value if isinstance(value, dict) else range(len(values))))

    def item(self, name: str, index: str) -> str | None:
        value = self.memory[name]
        if isinstance(value, Associative):
            self.memory.charge_work(len(value) // 10)
            key = self.text(index)
            return value.get(key) if is_known(keys := "".join([key, *value])) else self.unknowns.derive(keys)
        if isinstance(value, str) and not is_known(value):
            return self.unknowns.derive(value)
        items = value if isinstance(value, Indexed) else Indexed.of([] if value is None else [value])
        number = self.number(index)
        if not is_known(number):
            return self.unknowns.derive(number, tuple(items.values()))
        self.memory.charge_work(len(items) // 10)
        place = int(number) + (max(items, default=0) + 1 if int(number) < 0 else 0)
        shifting = [v for k, v in items.items() if isinstance(v, UnknownWords) and (k <= place or int(number) < 0)]
        return self.unknowns.derive("".join(shifting)) if shifting else items.get(place)

    def is_set(self, values: list[str], and_not_empty: bool) -> Status:
        """Return whether a parameter with these values is set. The status is unknown if they are only unknowns."""
        text = " ".join(values)
        if not is_known(text) and not MARK.sub("", text).strip():
            return text
        return bool(text if and_not_empty else values)

    def _expand_default(
        self, name: str, operator: str, word: str, values: list[str], context: str
    ) -> list[Part] | None:
        """Expand `${NAME:-word}` and its `=`, `+` and `?` forms. Return None if the result is the variable's value."""
        is_set, action = self.is_set(values, operator[0] == ":"), operator[-1]
        if action == "?" or is_set is (action != "+"):
            return [] if action == "+" else None
        if context == BARE:
            parts = list(self._expand_parts(word, splits=True))
        else:
            parts = list(self._expand_parts(word.replace('\\"', "\0").replace('"', "").replace("\0", '\\"'), QUOTED))
        text = "".join(f" {part.text}" if part.starts_word else part.text for part in parts)
        if isinstance(is_set, str):
            text = self.unknowns.one_of(is_set, "" if action == "+" else is_set, text)
            parts = [Part(text, context != BARE)]
        if action == "=":
            self.memory[name] = text
        return parts

    def _apply_operator(self, name: str, operator: str, word: str, values: list[str], spread: bool) -> list[str] | None:
        """Apply a slice, a change of case, or a pattern's removal or replacement.

        Return None if it is not supported.
        """
        if operator == ":":
            return self._slice(word, values, spread, first=int(name in ("@", "*")))
        if operator in _CASES:
            return None if word else [_CASES[operator](value) for value in values]
        written, replacement = lexing.partition(word, "/") if operator[0] == "/" else (word, None)
        pattern, new = self.pattern(written), self.text(replacement or "")
        if not (pattern.is_readable or not is_known(pattern.text)) or "&" in new:
            return None
        changed = []
        for value in values:
            if not is_known(value + pattern.text):
                changed.append(self._edit_unknown(value, pattern, new))
            elif not pattern.can_search(value):
                return None
            elif operator in ("/", "//"):
                changed.append(pattern.replaced(value, new, everywhere=operator == "//"))
            else:
                span = pattern.span_at_an_end(value, "#" in operator, longest=len(operator) == 2)
                changed.append(value[: span[0]] + new + value[span[1] :] if span else value)
        return changed

    def _edit_unknown(self, value: str, pattern: Pattern, new: str) -> str:
        return self.unknowns.derive(value + pattern.text + new, None if " " in value or len(value) < 2 else ())

    def _slice(self, word: str, values: list[str], spread: bool, first: int) -> list[str] | None:
        start, count = (None if text is None else self.number(text) for text in lexing.partition(word, ":"))
        doubtful = [value for value in values if isinstance(value, UnknownWords) or not spread]
        if not is_known(depends_on := "".join([start or "", count or "", *doubtful])):
            return [UnknownWords(self.unknowns.derive(depends_on))]
        whole = values if spread else "".join(values)
        offset, length = int(start or 0), None if count is None else int(count)
        if (first and offset == 0) or -offset > len(whole):
            return None
        rest = whole[offset - first if offset > 0 else offset :][:length]
        return [rest] if isinstance(rest, str) else rest


def apply_escapes(text: str) -> str:
    """Return text with its backslash escapes applied, as `$'...'`, `echo -e` and `printf` do."""
    known = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\", "'": "'", '"': '"'}
    return re.sub(r"\\(.)", lambda found: known.get(found[1], "\ufffd"), text)
