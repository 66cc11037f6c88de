"""Reads a config file of any kind as a dict."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from lrshim.errors import about
from lrshim.formats import files, shell

_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.){0,2000}")|(?<![:\w/])//[^\n]*|/\*.{0,2000}?\*/', re.DOTALL)


def load(path: Path) -> dict[Any, Any]:
    text = files.read_text(path, files.MOST_CONFIG_MIB)
    with about(path):
        return parse(text, path.suffix.lower())


def parse(text: str, suffix: str = "") -> dict[Any, Any]:
    braced = re.match(r"\s*\{", re.sub(r"(?m)^[ \t]*(#|//).*", "", text))
    if braced or suffix == ".json":
        # Some frameworks read Hjson, so a config may have comments and trailing commas. YAML takes the commas.
        text = _STRING_OR_COMMENT.sub(lambda found: found[1] or "", text).replace("\t", " ")
        try:
            data = json.loads(text)
        except (ValueError, RecursionError):
            data = None
        if isinstance(data, dict):
            return data
    elif suffix not in (".yaml", ".yml") and (found := shell.dumped_arguments(text) or shell.flags(text)):
        return found
    from lrshim.formats import yaml_text

    return yaml_text.parse(text)  # type: ignore[no-any-return]
