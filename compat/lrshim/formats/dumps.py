"""Reads the arguments that a training program has printed in its log."""

from __future__ import annotations

import re
from typing import Any

from lrshim.formats.scalars import as_number, canonical_key

_DOTTED = re.compile(r"(?<![\w-])([a-z][\w-]{0,80}) +\.{3,200} +(\S[^\n]{0,500})")
_IN_NAMESPACE = re.compile(r"(?<!\w)(\w{1,80})=('[^'\n]{0,500}'|\[[^\]\n]{0,500}\]|[^,)\n]{1,500})")
_HEADING, _END = "- arguments -", "- end of arguments -"
#: Comments, `echo` commands and quoted prose can contain dots too, and are not printed arguments.
_NOT_PRINTED = re.compile(r"\s*(#|echo\b|printf\b)|.*[\"'].* \.\.\. ")
_LEAST_LINES = 3


def arguments(text: str) -> dict[str, Any]:
    """Return the arguments in `name ...... value` lines or in a printed Namespace, from the log's last launch."""
    block = text.rpartition(_HEADING)[2].partition(_END)[0]
    lines = (line for line in block.splitlines() if " ..." in line and not _NOT_PRINTED.match(line[:300]))
    # Reversed so that a name's first value wins: an engine may print its own settings later, under the same names.
    pairs = [pair for line in lines for pair in _DOTTED.findall(line)][::-1]
    if len(pairs) < _LEAST_LINES:
        _, found, namespace = text.rpartition("Namespace(")
        pairs = _IN_NAMESPACE.findall(namespace.partition("\n")[0]) if found else []
    return {canonical_key(name): _parse_value(value.strip()) for name, value in pairs}


def _parse_value(text: str) -> Any:
    if text.startswith("[") and text.endswith("]"):
        return [as_number(item.strip(" '\"")) for item in text[1:-1].split(",") if item.strip()]
    return {"None": None, "True": True, "False": False}.get(text, as_number(text.strip("'")))
