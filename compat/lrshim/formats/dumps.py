"""The arguments that a program has printed in its log."""

from __future__ import annotations

import re
from typing import Any

from lrshim.formats.scalars import as_number, canonical_key

_DOTTED = re.compile(r"(?<![\w-])([a-z][\w-]{0,80}) +\.{3,200} +(\S[^\n]{0,500})")
_IN_NAMESPACE = re.compile(r"(?<!\w)(\w{1,80})=('[^'\n]{0,500}'|\[[^\]\n]{0,500}\]|[^,)\n]{1,500})")
_HEADING, _END = "- arguments -", "- end of arguments -"
#: Prose and shell have dots too.
_NOT_PRINTED = re.compile(r"\s*(#|echo\b|printf\b)|.*[\"'].* \.\.\. ")
_LEAST_LINES = 3


def arguments(text: str) -> dict[str, Any]:
    """From `name ...... value` lines, or a printed Namespace. Of several launches in one log, the last counts."""
    block = text.rpartition(_HEADING)[2].partition(_END)[0]
    lines = (line for line in block.splitlines() if " ..." in line and not _NOT_PRINTED.match(line[:300]))
    # An engine may print settings of its own further down, under some of the same names.
    pairs = [pair for line in lines for pair in _DOTTED.findall(line)][::-1]
    if len(pairs) < _LEAST_LINES:
        pairs = (
            _IN_NAMESPACE.findall(text.rpartition("Namespace(")[2].partition("\n")[0]) if "Namespace(" in text else []
        )
    return {canonical_key(name): _printed(value.strip()) for name, value in pairs}


def _printed(text: str) -> Any:
    if text.startswith("[") and text.endswith("]"):
        return [as_number(item.strip(" '\"")) for item in text[1:-1].split(",") if item.strip()]
    return {"None": None, "True": True, "False": False}.get(text, as_number(text.strip("'")))
