"""Bash's `NAME=value`, and the commands that declare and unset variables."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from lrshim.formats.shell import arithmetic, lexing
from lrshim.formats.shell.expansion import Expander
from lrshim.formats.shell.lexing import UnreadableError
from lrshim.formats.shell.memory import EXPORTED, Associative, Indexed
from lrshim.formats.shell.unknowns import UnknownWords, is_known

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(?:\[(.{1,200}?)\])?(\+?)=(.*)", re.DOTALL | re.ASCII)
DECLARATIONS = ("export", "declare", "typeset", "local", "readonly")
EXPORT_ALL = EXPORTED + "*"
_KEYED = re.compile(r"\[(.{1,200}?)\]=(.*)", re.DOTALL)
_INTEGER, _READ_ONLY = "export integer ", "export readonly "


class Variables:
    def __init__(self, expander: Expander) -> None:
        self.expander, self.memory = expander, expander.memory
        #: For each running function, the outer values that its local variables hide.
        self.hidden: list[dict[str, Any]] = []

    def assign(self, word: str, value: str | None = None) -> str:
        """Carry out an assignment word, and return the variable's name.

        `value` is its right side, if already expanded.
        """
        found = ASSIGNMENT.fullmatch(word)
        assert found
        name, index, appends, written = found.groups()
        if self.memory[_READ_ONLY + name]:
            return name
        if index is None and _is_array(written):
            self._assign_array(name, lexing.words(written[1:-1]), bool(appends))
            return name
        text = self.expander.text(written) if value is None else value
        if index is None and not isinstance(self.memory[name], dict):
            old = (self.memory[name] or "") if appends else ""
            is_integer = self.memory[_INTEGER + name]
            self.memory.charge_work(len(old) // 5000)
            self.memory[name] = (
                arithmetic.evaluate(f"{old or 0}+({text or 0})", self.memory) if is_integer else old + text
            )
        else:
            old = (self.expander.item(name, index or "0") or "") if appends else ""
            self._set_item(name, index or "0", old + text)
        return name

    def _assign_array(self, name: str, written: list[str], appends: bool) -> None:
        is_associative = isinstance(self.memory[name], Associative)
        keyed = [_KEYED.fullmatch(word) for word in written]
        if not all(keyed) and (is_associative or any(keyed)):
            raise UnreadableError
        pairs = [(found[1], self.expander.text(found[2])) for found in keyed if found]
        items = [] if pairs else list(self.expander.items(written))
        if not appends:
            self.memory[name] = Associative() if is_associative else Indexed()
        with self.memory.array(name) as array:
            if items:
                array.update(enumerate(items, next(reversed(array), -1) + 1))
        for index, text in pairs:
            self._set_item(name, index, text)

    def _set_item(self, name: str, index: str, text: str | None) -> None:
        """Set one item of an array, or remove the item if `text` is None."""
        is_associative = isinstance(self.memory[name], Associative)
        key = self.expander.text(index) if is_associative else self.expander.number(index)
        with self.memory.array(name) as array:
            self.memory.charge_work(len(array) // 10)
            shifting = "".join(item for item in array.values() if isinstance(item, UnknownWords))
            if not is_associative and (shifting or not is_known(key) or int(key) < 0):
                cause = self.memory.unknowns.from_cause(f"an item of {name} at a place that is not certain")
                array.clear()
                array[0] = UnknownWords(self.memory.unknowns.derive(key + shifting + cause))
                return
            items = {**array, key if is_associative else int(key): text}
            array.clear()
            array.update((k, items[k]) for k in (items if is_associative else sorted(items)) if items[k] is not None)

    def declare(self, command: str, written: Iterable[str]) -> None:
        """Run `export`, `declare`, `typeset`, `local` or `readonly` on words that are not yet expanded."""
        options = {"export": "x", "readonly": "r"}.get(command, "")
        words = [each for w in written for each in ([w] if ASSIGNMENT.fullmatch(w) else self._expand_to_assignments(w))]
        # Bash expands all the values before it assigns any.
        found = map(ASSIGNMENT.fullmatch, words)
        values = [self.expander.text(one[4]) if one and not _is_array(one[4]) else None for one in found]
        for word, value in zip(words, values, strict=True):
            assignment = ASSIGNMENT.fullmatch(word)
            name = assignment[1] if assignment else word
            if word.startswith(("-", "+")):
                options += word[1:]
                if word[0] == "+" or set(options) - set("aAgirxfp"):
                    raise UnreadableError
            elif not is_known(name):
                self.make_all_unknown(name)
            elif name.isidentifier() and not set(options) & set("fp"):
                self._declare(name, options, is_local=command not in ("export", "readonly") and "g" not in options)
                if assignment:
                    self.assign(word, value)
                if "r" in options and not self.hidden:
                    self.memory[_READ_ONLY + name] = True

    def _expand_to_assignments(self, word: str) -> list[str]:
        """Expand a word into quoted assignment words, since `export $PAIRS` assigns whatever the expansion spells."""
        pairs = (expanded.partition("=") for expanded in self.expander.words([word]))
        return [
            name + equals + ("'{}'".format(text.replace("'", "'\\''")) if equals else "")
            for name, equals, text in pairs
        ]

    def _declare(self, name: str, options: str, is_local: bool) -> None:
        if is_local and self.hidden and name not in self.hidden[-1]:
            for key in (name, _INTEGER + name):
                self.hidden[-1][key] = self.memory[key]
                self.memory.layers[key] = None
        if set(options) & set("aA") and not isinstance(self.memory[name], dict):
            self.memory.layers[name] = Associative() if "A" in options else Indexed()
        for option, prefix in (("x", EXPORTED), ("i", _INTEGER)):
            if option in options:
                self.memory[prefix + name] = True

    def unset(self, names: Iterable[str]) -> None:
        for word in names:
            name, bracket, index = word.partition("[")
            if not is_known(name):
                self.make_all_unknown(name)
            elif bracket:
                self._set_item(name, index[:-1], None)
            else:
                self.memory.update(dict.fromkeys((name, EXPORTED + name, _INTEGER + name)))

    def make_all_unknown(self, unknown: str) -> None:
        """Make every variable depend on `unknown`, because code that lrshim could not read may have set any of them."""
        for name in self.memory.variables():
            if name not in ("IFS", "PWD", "BASH_SOURCE") and not self.memory[_READ_ONLY + name]:
                value = self.memory[name]
                self.memory[name] = self.memory.unknowns.derive(
                    unknown, (value, unknown) if isinstance(value, str) else None
                )


def _is_array(written: str) -> bool:
    return written.startswith("(") and written.endswith(")")
