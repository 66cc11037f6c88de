"""Arguments from a launch script or from a log's dump of them. Both are only parsed."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any

from lrshim.dialects.arguments import Unresolved, as_number, canonical_key

_DUMPED = re.compile(r"(?<![\w-])([a-z][\w-]{0,80}) +\.{3,200} +(\S[^\n]{0,500})")
_IN_NAMESPACE = re.compile(r"(?<!\w)(\w{1,80})=('[^'\n]{0,500}'|\[[^\]\n]{0,500}\]|[^,)\n]{1,500})")
_COMMENT = re.compile(r"(?:^|(?<=\s))#.*", re.MULTILINE)
_ASSIGNED = re.compile(r"(?:(?<![\w$-])(\w+)\+?=|\b(?:for|read) +(\w+))")
_PLAIN_ASSIGNMENT = re.compile(
    r"""^(?:export +)?(\w+)=(?:"([^"`\\\n]*)"|'([^'$\n]*)'|([\w.+:,${}-]*))[ \t;]*$""", re.MULTILINE
)
_VARIABLE = re.compile(r"\$(?:\{(\w+)\}|(\w+))")
_WORD = re.compile(r"""\$\([^\n)]{0,200}\)*|`[^`\n]{0,200}`|[^\s"'();\\]+|[\n;]""")
_FLAG = re.compile(r"--[a-zA-Z][\w-]*")
_PAIR = re.compile(r"[\w.]+:[\w.:,]+")


def dumped_arguments(text: str) -> dict[str, Any]:
    """Megatron's `name ...... value` lines, or a printed Namespace."""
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
    text = _COMMENT.sub("", text)
    words = _WORD.findall(re.sub(r"\\[ \t]*\n", " ", _substituted(text)))
    found: dict[str, Any] = {}
    for index, word in enumerate(words):
        flag, _, attached = word.partition("=")
        if not _FLAG.fullmatch(flag):
            # NAME=--flag, without quotes
            flag, _, attached = attached.partition("=")
            if not _FLAG.fullmatch(flag):
                continue
        name = canonical_key(flag)
        value = _value(name, ([attached] if attached else []) + words[index + 1 : index + 40])
        # Without running the script, there is no telling which of two branches it takes.
        found[name] = value if found.get(name, value) == value else Unresolved("more than one value")
    return found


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
