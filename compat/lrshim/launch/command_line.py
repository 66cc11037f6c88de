"""Splits a command's words into its runner, its program and the flags of each."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from lrshim.formats.scalars import as_number, canonical_key
from lrshim.formats.shell import cluster
from lrshim.formats.shell.unknowns import ARGUMENTS, MARK, Unknowns, is_known

_FLAG = re.compile(r"--[a-zA-Z][\w.-]*|-[a-zA-Z]{1,2}")
_RUNNER_MODULE = re.compile(r"distributed|\.commands\.launch$|\.launcher\.runner$")
_OVERRIDE = re.compile(r"\+{0,2}([a-zA-Z_][\w.]*)=(.*)", re.DOTALL)
#: What a backslash or a comment leaves where it was meant to vanish.
_LEFTOVER = re.compile(r"\s+|\\|#.*| +#.*", re.DOTALL)
#: A variable after such a flag is its value. After any other flag, it may hold more flags.
_TAKES_A_PATH = re.compile(r"^(?!disable_)(\w+_)?(paths?|dir|file|folder|config|prefix)$")
_TAKES_A_VALUE = re.compile(
    r"^(?!(no|use|log|disable|enable|apply|auto|skip|allow|check|perform|overlap)_)(\w+_)?"
    r"(size|name|id|len|length|steps?|iters|samples|epochs|interval|seed|type|lr|rate|ratio|rank|port|addr|style|mins)$"
    r"|^(num|wandb)_|^(load|save|model|data|datasets?|split|template|weight_decay|resume_from_checkpoint)$"
)
#: A runner's flags that take no value. After any other flag, a Python file is a plugin and not the program.
_SWITCH = re.compile(r"(no|use|multi|force|bind|allow)_\w+|standalone|cpu|debug|exclusive|overlap|label|unbuffered|nv")
_MODULE_FLAGS = ("-m", "--module")
_BUNDLE = re.compile(r"ARG|OPT(?!IM)|FLAG|EXTRA|PARAM|CMD|@", re.IGNORECASE)
#: After one of these the program is complete, so an unknown word is its config file or holds flags.
_SUBCOMMANDS = ("train", "finetune", "pretrain", "pt", "sft", "rlhf")
_MOST_OPTIONS = 20_000


@dataclass
class CommandLine:
    #: The words before its first flag, a Python file's name among them, and the flags of what starts that.
    program: list[str] = field(default_factory=list)
    runner: list[str] = field(default_factory=list)
    runner_flags: dict[str, Any] = field(default_factory=dict)
    runner_unseen: list[str] = field(default_factory=list)
    flags: dict[str, Any] = field(default_factory=dict)
    #: The `key.path=value` words.
    overrides: dict[str, Any] = field(default_factory=dict)
    #: The unknown words that may hold any flags, and the words that are neither a flag nor a value.
    unseen: list[str] = field(default_factory=list)
    stray: list[str] = field(default_factory=list)


def parse(words: Sequence[str], unknowns: Unknowns) -> CommandLine:
    """Return a command's parts. Values stay text. As in argparse, the last value of a repeated flag counts."""
    start = _program_at(words)
    is_a_module = bool(start) and words[start - 1] in _MODULE_FLAGS
    needs_a_program = (bool(start) or is_known(words[0])) and not (is_a_module or words[start].endswith(".py"))
    line = _Parser(unknowns).parse(words[start:], needs_a_program)
    before = _Parser(unknowns).parse(words[:start], needs_a_program=False)
    line.runner, line.runner_flags, line.runner_unseen = [*words[:start]], before.flags, before.unseen
    return line


def _program_at(words: Sequence[str]) -> int:
    """Return the index of the program's own first word, which follows the words of a runner such as torchrun."""
    is_a_value = False
    for index, (before, word) in enumerate(pairwise(["", *words])):
        follows_a_flag = before.startswith("--") and _FLAG.fullmatch(before) and not _SWITCH.fullmatch(_key(before))
        is_a_value = bool(follows_a_flag) or (is_a_value and before.endswith(".py"))
        if word.endswith(".py") and not word.startswith("-") and not is_a_value and "=" not in word:
            return index
        if word in _MODULE_FLAGS and index + 1 < len(words) and not _RUNNER_MODULE.search(words[index + 1]):
            return index + 1
    if words[0].rpartition("/")[2] in ("srun", *cluster.MPI_RUNNERS):
        return min(1 + cluster.options(words[1:])[1], len(words) - 1)
    return 0


def _key(flag: str) -> str:
    return canonical_key(flag).lower()


class _Parser:
    def __init__(self, unknowns: Unknowns) -> None:
        self.unknowns, self.line = unknowns, CommandLine()
        self._seen: set[tuple[str, str]] = set()

    def parse(self, words: Sequence[str], needs_a_program: bool) -> CommandLine:
        line, flag = self.line, ""
        values: list[str] = []
        for word in words:
            name, equals, attached = word.partition("=")
            first_value_of = flag if flag and not values else ""
            if _FLAG.fullmatch(name):
                flag, values = name, [attached] if equals else []
                self._set(flag, values)
                self._glued(attached)
            elif _LEFTOVER.fullmatch(word):
                flag = ""
                line.stray.append(word)
            elif (MARK.match(word) and not MARK.sub("", word)) or (word.startswith("--") and not is_known(name)):
                if self._is_a_value(word, first_value_of, needs_a_program and not first_value_of):
                    values.append(word)
                    if flag:
                        self._set(flag, values)
                    else:
                        line.program.append(word)
                    needs_a_program &= bool(first_value_of)
                else:
                    flag = "" if values else flag
            elif not first_value_of and (override := _OVERRIDE.fullmatch(word)):
                line.overrides[override[1]] = override[2]
            else:
                values.append(word)
                if flag:
                    self._set(flag, values)
                elif line.flags:
                    line.stray.append(word)
                else:
                    line.program.append(word)
                self._glued(word)
                needs_a_program &= bool(flag) or word not in _SUBCOMMANDS
        return line

    def _set(self, flag: str, values: list[str]) -> None:
        name = flag.lstrip("-")
        self.line.flags.pop(name, None)
        # No setting has more values than this, and a list of data files can have thousands.
        self.line.flags[name] = " ".join(values[:64]) if values else True

    def _glued(self, word: str) -> None:
        for mark in MARK.findall(word):
            if self.unknowns[mark].options:
                self._options(mark, mark, "path")

    def _is_a_value(self, word: str, flag: str, may_be_the_program: bool) -> bool:
        """Record the flags that an unknown word may hold, and return whether the word can be the value of `flag`."""
        if word.startswith("--"):
            self.line.unseen.append(word)
            return False
        after = "path" if may_be_the_program and not self._is_bundle(word) else _key(flag)
        return any([self._options(mark, mark, after) for mark in word])  # noqa: C419

    def _is_bundle(self, word: str) -> bool:
        return any(cause[0] == "$" and _BUNDLE.search(cause) for cause in self.unknowns.causes(word))

    def _options(self, mark: str, outer: str, after: str) -> bool:
        """Record the flags in each text that an unknown `mark` may stand for. `outer` is the word that has the mark.

        Return whether the mark can be the value of the flag `after`.
        """
        options = self.unknowns[mark].options
        if options is None:
            if not self._takes(after, mark):
                self.line.unseen.append(mark if mark == self.unknowns.variable(ARGUMENTS) else mark + outer)
            return True
        if (mark, after) in self._seen or len(self._seen) > _MOST_OPTIONS:
            self.line.unseen += [mark] if (mark, after) not in self._seen else []
            return True
        self._seen.add((mark, after))
        return any([*(self._option(option, outer, after) for option in options), not options])

    def _option(self, text: str, outer: str, after: str) -> bool:
        words = [word.strip("\"'") for word in text.split()]
        for word in words:
            name, equals, attached = word.partition("=")
            if _FLAG.fullmatch(name) or (equals and not after and _OVERRIDE.fullmatch(word)):
                self._set(name, [outer])
                after, word = ("path", attached) if equals else (_key(name), "")
            elif word.startswith("--") and not is_known(name):
                self.line.unseen.append(word)
            for mark in MARK.findall(word):
                self._options(mark, outer, "path" if MARK.sub("", word) else after)
            after = "" if word else after
        return bool(words) and not words[0].startswith("--")

    def _takes(self, flag: str, mark: str) -> bool:
        if _TAKES_A_PATH.search(flag):
            return True
        names = {_key(cause[1:]) for cause in self.unknowns.causes(mark) if cause[0] == "$"}
        is_namesake = bool(flag) and any(name in flag or flag in name for name in names if len(name) > 1)
        is_a_path = bool(flag and names) and all(map(_TAKES_A_PATH.search, names))
        return not self._is_bundle(mark) and bool(is_namesake or is_a_path or _TAKES_A_VALUE.search(flag))


def typed(text: Any, unknowns: Unknowns) -> Any:
    if isinstance(text, str) and not is_known(text):
        return unknowns.unresolved(text)
    return as_number(text)
