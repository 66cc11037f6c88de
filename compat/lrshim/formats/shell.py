"""Arguments from a launch script or from a log's dump of them. Both are only parsed."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from lrshim.formats.scalars import UNSEEN, Unresolved, as_number, canonical_key

_DUMPED = re.compile(r"(?<![\w-])([a-z][\w-]{0,80}) +\.{3,200} +(\S[^\n]{0,500})")
_IN_NAMESPACE = re.compile(r"(?<!\w)(\w{1,80})=('[^'\n]{0,500}'|\[[^\]\n]{0,500}\]|[^,)\n]{1,500})")
_COMMENT = re.compile(r"(?:^|(?<=\s))#.*", re.MULTILINE)
_ASSIGNED = re.compile(r"(?:(?<![\w$-])(\w+)\+?=|\b(?:for|read) +(\w+))")
_PLAIN_ASSIGNMENT = re.compile(
    r"""^(?:export +)?(\w+)=(?:"([^"`\\\n]*)"|'([^'$\n]*)'|([\w.+:,${}-]*))[ \t;]*$""", re.MULTILINE
)
_VARIABLE = re.compile(r"\$(?:\{(\w+)\}|(\w+))")
_WORD = re.compile(r"""\$\([^\n)]{0,200}\)*|`[^`\n]{0,200}`|[^\s"'();\\]+|[\n;]""")
_BLOCK_COMMENT = re.compile(r"""^: *<<-? *['"]?(\w{1,40})['"]?\n.{0,20000}?^\1$""", re.MULTILINE | re.DOTALL)
_INNER_QUOTE = re.compile(r"""(?<=[\w.}])["']{1,2}(?=[\w.$])""")
_MORE_FLAGS = re.compile(r"\$\{?(\w{0,40}(?:ARG|OPT|FLAG|SCHED|PARAM)\w{0,40})(?:\[[@*]\])?\}?", re.IGNORECASE)
_FLAG = re.compile(r"--[a-zA-Z][\w-]*")
_PAIR = re.compile(r"[\w.]+:[\w.:,]+")


def dumped_arguments(text: str) -> dict[str, Any]:
    """`name ...... value` lines, or a printed Namespace."""
    pairs = _DUMPED.findall(text)
    if not pairs and "Namespace(" in text:
        pairs = _IN_NAMESPACE.findall(text.partition("Namespace(")[2])
    return {canonical_key(name): _printed(value.strip()) for name, value in pairs}


def _printed(text: str) -> Any:
    if text.startswith("[") and text.endswith("]"):
        return [as_number(item.strip(" '\"")) for item in text[1:-1].split(",") if item.strip()]
    return {"None": None, "True": True, "False": False}.get(text, as_number(text.strip("'")))


def flags(text: str) -> dict[str, Any]:
    """Every --flag in a shell script, wherever it stands: arguments are often gathered in variables first."""
    text = _substituted(_BLOCK_COMMENT.sub("", _COMMENT.sub("", text)))
    words = _WORD.findall(_INNER_QUOTE.sub("", re.sub(r"\\[ \t]*\n", " ", text)))
    uses = [
        (name, _value(name, [*attached, *words[index + 1 : index + 40]]), conditional)
        for index, conditional in enumerate(_conditions(words))
        for name, *attached in _as_flag(words[index])
    ]
    # A script that is one large `if` has nothing to launch without it.
    branches = not all(conditional for _, _, conditional in uses)
    found: dict[str, Any] = {}
    for name, value, conditional in uses:
        # Without running the script, there is no telling which branch it takes.
        value = Unresolved("a flag inside a condition") if conditional and branches else value
        found[name] = value if found.get(name, value) == value else Unresolved("more than one value")
    assigned = {a or b for a, b in _ASSIGNED.findall(text)}
    elsewhere = (word for word in words if (more := _MORE_FLAGS.fullmatch(word)) and more[1] not in assigned)
    values = {value.text for value in found.values() if isinstance(value, Unresolved)}
    if found and (unseen := next((word for word in elsewhere if word not in values), None)):
        found[UNSEEN] = unseen
    return found


def _as_flag(word: str) -> Iterator[list[str]]:
    """A word's flag and any value attached to it, as in --flag=value or NAME=--flag."""
    for candidate in (word, word.partition("=")[2]):
        flag, _, attached = candidate.partition("=")
        if _FLAG.fullmatch(flag):
            yield [canonical_key(flag), *filter(None, [attached])]
            return


def _conditions(words: list[str]) -> Iterator[bool]:
    """For each word, whether it is inside `if` or `case`, or follows a test on its line."""
    depth, tested = 0, False
    for before, word in zip(["\n", *words], words, strict=False):
        if before in ("\n", ";", "then", "else", "do"):
            depth = max(0, depth + (word in ("if", "case")) - (word in ("fi", "esac")))
        tested = word != "\n" and (tested or (word in ("&&", "||") and before.endswith("]")))
        yield bool(depth) or tested


def _value(name: str, following: list[str]) -> Any:
    values: list[str] = []
    for word in following:
        continues = not values or (len(values) < 3 if "rampup" in name else _PAIR.fullmatch(word))
        if word in "\n;" or _FLAG.match(word) or not continues:
            break
        values.append(word)
    text = " ".join(values)
    return Unresolved(text) if "$" in text or "`" in text or "{{" in text else as_number(text) if text else True


def _substituted(text: str) -> str:
    """Fill in each variable that is set once, outside any block, to a literal."""
    counts = Counter(a or b for a, b in _ASSIGNED.findall(text))
    known: dict[str, str] = {}

    def filled(value: str) -> str:
        return _VARIABLE.sub(lambda found: known.get(found[1] or found[2], found[0]), value)

    for found in _PLAIN_ASSIGNMENT.finditer(text):
        value = filled(found[2] or found[3] or found[4] or "")
        if (
            counts[found[1]] == 1
            and 0 < len(value) <= 100
            and "$" not in value
            and "--" not in value
            and not _in_block(text, found.start())
        ):
            known[found[1]] = value
    return filled(text)


def _in_block(text: str, at: int) -> bool:
    before = text[max(0, at - 20_000) : at]
    opened = re.findall(r"^\s{0,40}(?:if|case|for|while) ", before, re.MULTILINE)
    return len(opened) > len(re.findall(r"\b(?:fi|esac|done)\b", before))
