"""From a word as it is written to the words that a command gets."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from lrshim.formats.shell import arithmetic, lexing
from lrshim.formats.shell.lexing import BARE, QUOTED
from lrshim.formats.shell.memory import Associative, Indexed, Memory
from lrshim.formats.shell.patterns import Pattern
from lrshim.formats.shell.unknowns import ARGUMENTS, MARK, Loose, Status, is_known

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
    text: str
    quoted: bool
    #: Whether blanks in it separate words, and whether it begins a word as each item of "$@" does.
    splits: bool = False
    starts_word: bool = False


class Expander:
    def __init__(self, memory: Memory, output_of: Callable[[str], str]) -> None:
        self.memory, self.unknowns, self._output_of = memory, memory.unknowns, output_of

    def words(self, written: Iterable[str]) -> list[str]:
        return [word for one in written for each in self._braces(one) for word in self._split(self._parts(each))]

    def items(self, written: Iterable[str]) -> Iterator[str]:
        """The words of a list, where a pattern stands for any number of files."""
        for one in written:
            bare = "".join(piece.text for piece in lexing.pieces(one) if piece.kind == "plain")
            for word in self.words([one]):
                is_pattern = re.search(r"[*?]", word if one.startswith("$") else bare)
                files = is_pattern and self.unknowns.because(f"the files {self.unknowns.shown(word):.60}")
                yield Loose(self.unknowns.derived(files, ())) if files and not word.startswith("-") else word

    def text(self, written: str, context: str = BARE) -> str:
        """As in an assignment, where nothing is split."""
        return "".join(f" {part.text}" if part.starts_word else part.text for part in self._parts(written, context))

    def pattern(self, written: str) -> Pattern:
        return Pattern((part[:2] for part in self._parts(written)), self.memory.spend)

    def number(self, written: str) -> str:
        return arithmetic.evaluate(self.text(written.replace('"', ""), QUOTED), self.memory)

    def _not_understood(self, written: str) -> str:
        return self.unknowns.because(f"`{self.unknowns.shown(written):.60}`, which lrshim does not expand")

    def _braces(self, word: str) -> list[str]:
        if "{" not in word:
            return [word]
        self.memory.spend(len(word))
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
            options = [self.unknowns.derived(self._not_understood(word), ())]
        return [each for one in options for each in self._braces(word[: found.start()] + one + word[found.end() :])]

    def _split(self, parts: Iterable[Part]) -> Iterator[str]:
        separators = self.memory.text("IFS")
        separators = " \t\n" if separators is None else separators
        word: str | None = None
        loose = False
        for part in parts:
            texts = [part.text]
            if part.splits and not is_known(separators):
                texts = [self.unknowns.derived(separators + part.text, (part.text,))]
            elif part.splits and separators:
                texts = re.split(f"[{re.escape(separators)}]+", part.text)
            self.memory.spend(len(part.text) // 10 + len(texts))
            for index, text in enumerate(texts):
                if word is not None and (index or part.starts_word):
                    yield Loose(word) if loose else word
                    word, loose = None, False
                if text or part.quoted:
                    word = (word or "") + text
                    loose |= isinstance(part.text, Loose) or not (part.quoted or is_known(text))
        if word is not None:
            yield Loose(word) if loose else word

    def _parts(self, written: str, context: str = BARE, splits: bool = False) -> Iterator[Part]:
        self.memory.spend(len(written))
        quoted = context != BARE
        if not quoted and (written == "~" or written.startswith("~/")):
            written = '"$HOME"' + written[1:]
        for kind, text, _ in lexing.pieces(written, context):
            if kind == "plain":
                yield Part(text, quoted, splits and not quoted)
            elif kind == "single":
                yield Part(text, True)
            elif kind == "ansi":
                yield Part(escapes_applied(text), True)
            elif kind == "double":
                yield from self._parts(text, QUOTED) if text else [Part("", True)]
            elif kind == "parameter":
                yield from self._parameter(text, context)
            else:
                yield Part(self._output_of(text) if kind == "command" else self.number(text), quoted, not quoted)

    def _parameter(self, body: str, context: str) -> Iterator[Part]:
        quoted = context != BARE
        if not (found := _NAME.match(body)):
            yield Part(self._not_understood("${" + body + "}"), quoted)
            return
        (prefix, name), rest, index = found.groups(), body[found.end() :], None
        if rest.startswith("["):
            end = lexing.closing(rest, 1, "]")
            index, rest = rest[1:end], rest[end + 1 :]
        spread = index if index in ("@", "*") else name if name in ("@", "*") else None
        values = self._values(prefix, name, index, bool(spread))
        operator = _OPERATOR.match(rest)
        if operator and operator[0][-1:] in ("-", "=", "+", "?"):
            chosen = self._by_presence(name, operator[0], rest[operator.end() :], values, context)
            if chosen is not None:
                yield from chosen or [Part("", quoted)]
                return
        elif rest:
            changed = operator and self._changed(name, operator[0], rest[operator.end() :], values, bool(spread))
            values = [self._not_understood("${" + body + "}")] if changed is None else changed
        if spread == "*" and quoted:
            separators = self.memory.text("IFS")
            values = [(" " if separators is None else separators[:1]).join(values)]
        for position, value in enumerate(values if spread else values or [""]):
            self.memory.spend(1 + len(value) // 5000)
            yield Part(value, quoted, not quoted, starts_word=position > 0)

    def _values(self, prefix: str, name: str, index: str | None, spread: bool) -> list[str]:
        """None at all for what is not set."""
        if name == "#":
            return self._values("#", ARGUMENTS, None, spread=True)
        if name.isdigit() and name != "0":
            name, index = ARGUMENTS, f"{name}-1"
        value = self.memory[ARGUMENTS if name == "*" else name]
        if spread:
            values = list(value.values()) if isinstance(value, dict) else [] if value is None else [value]
            if isinstance(value, str) and not is_known(value):
                values = [Loose(value)]  # it may be an array that a file, not read, has set
            several = "".join(item for item in values if isinstance(item, Loose))
            if prefix and several:
                return [Loose(self.unknowns.derived(several, () if prefix == "#" else None))]
            keys = value if isinstance(value, dict) else range(len(values))
            return [str(len(values))] if prefix == "#" else list(map(str, keys)) if prefix else values
        text = self.memory.text(name) if index is None else self.item(name, index)
        if prefix and not is_known(text or ""):
            return [self.unknowns.derived(text or "", () if prefix == "#" else None)]
        if prefix == "!":
            return [self.text("${" + (text or "") + "}", QUOTED)]
        return [str(len(text or ""))] if prefix else [] if text is None else [text]

    def item(self, name: str, index: str) -> str | None:
        value = self.memory[name]
        if isinstance(value, Associative):
            self.memory.spend(len(value) // 10)
            key = self.text(index)
            return value.get(key) if is_known(keys := "".join([key, *value])) else self.unknowns.derived(keys)
        if isinstance(value, str) and not is_known(value):
            return self.unknowns.derived(value)
        items = value if isinstance(value, Indexed) else Indexed.of([] if value is None else [value])
        number = self.number(index)
        if not is_known(number):
            return self.unknowns.derived(number, tuple(items.values()))
        self.memory.spend(len(items) // 10)
        place = int(number) + (max(items, default=0) + 1 if int(number) < 0 else 0)
        shifting = [v for k, v in items.items() if isinstance(v, Loose) and (k <= place or int(number) < 0)]
        return self.unknowns.derived("".join(shifting)) if shifting else items.get(place)

    def is_set(self, values: list[str], and_not_empty: bool) -> Status:
        text = " ".join(values)
        return (
            text
            if text and not MARK.sub("", text).strip() and not is_known(text)
            else bool(text if and_not_empty else values)
        )

    def _by_presence(self, name: str, operator: str, word: str, values: list[str], context: str) -> list[Part] | None:
        """`${NAME:-word}` and its kind. None if the result is the variable's own value."""
        is_set, action = self.is_set(values, operator[0] == ":"), operator[-1]
        if action == "?" or is_set is (action != "+"):
            return [] if action == "+" else None
        if context == BARE:
            parts = list(self._parts(word, splits=True))
        else:
            parts = list(self._parts(word.replace('\\"', "\0").replace('"', "").replace("\0", '\\"'), QUOTED))
        text = "".join(f" {part.text}" if part.starts_word else part.text for part in parts)
        if isinstance(is_set, str):
            text = self.unknowns.one_of(is_set, "" if action == "+" else is_set, text)
            parts = [Part(text, context != BARE)]
        if action == "=":
            self.memory[name] = text
        return parts

    def _changed(self, name: str, operator: str, word: str, values: list[str], spread: bool) -> list[str] | None:
        """A slice, or each value with a pattern taken out or its case changed. None if it is not understood."""
        if operator == ":":
            return self._sliced(word, values, spread, first=int(name in ("@", "*")))
        if operator in _CASES:
            return None if word else [_CASES[operator](value) for value in values]
        written, replacement = lexing.partition(word, "/") if operator[0] == "/" else (word, None)
        pattern, new = self.pattern(written), self.text(replacement or "")
        if not (pattern.is_readable or not is_known(pattern.text)) or "&" in new:
            return None
        changed = []
        for value in values:
            if not is_known(value + pattern.text):
                changed.append(self._changed_unknown(value, pattern, new))
            elif not pattern.can_search(value):
                return None
            elif operator in ("/", "//"):
                changed.append(pattern.replaced(value, new, everywhere=operator == "//"))
            else:
                span = pattern.span_at_an_end(value, "#" in operator, longest=len(operator) == 2)
                changed.append(value[: span[0]] + new + value[span[1] :] if span else value)
        return changed

    def _changed_unknown(self, value: str, pattern: Pattern, new: str) -> str:
        return self.unknowns.derived(value + pattern.text + new, None if " " in value or len(value) < 2 else ())

    def _sliced(self, word: str, values: list[str], spread: bool, first: int) -> list[str] | None:
        start, count = (None if text is None else self.number(text) for text in lexing.partition(word, ":"))
        doubtful = [value for value in values if isinstance(value, Loose) or not spread]
        if not is_known(depends_on := "".join([start or "", count or "", *doubtful])):
            return [Loose(self.unknowns.derived(depends_on))]
        whole = values if spread else "".join(values)
        offset, length = int(start or 0), None if count is None else int(count)
        if (first and offset == 0) or -offset > len(whole):
            return None
        rest = whole[offset - first if offset > 0 else offset :][:length]
        return [rest] if isinstance(rest, str) else rest


def escapes_applied(text: str) -> str:
    """Backslashes as `$'...'`, `echo -e` and `printf` read them."""
    known = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\", "'": "'", '"': '"'}
    return re.sub(r"\\(.)", lambda found: known.get(found[1], "\ufffd"), text)
