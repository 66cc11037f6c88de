"""Formats settings as lines of shell, Python or JSON that a user can paste."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

_WIDTH = 76
#: Matches text up to a comma that is not inside quotes.
_ITEM = re.compile(r"""(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[^,])+,?""")


def shell(flags: Mapping[str, Any]) -> list[str]:
    """Return command-line flags as wrapped lines of shell, joined by backslashes."""
    return " \\\n".join(_wrap(shlex.join(words(flag, value)) for flag, value in flags.items())).splitlines()


def words(flag: str, value: Any) -> list[str]:
    """Return a flag and its value as the words of a command line."""
    if isinstance(value, dict):
        return [flag, json.dumps(value) if len(json.dumps(value)) < 50 else "\n".join(config(value))]
    if value is True:
        return [flag]
    return [flag, *map(str, value if isinstance(value, list) else [value])]


def keywords(values: Mapping[str, Any], indent: str = "") -> list[str]:
    """Return settings as wrapped lines of Python keyword arguments."""
    items: list[str] = []
    for key, value in values.items():
        if isinstance(value, list) and value and all(isinstance(item, dict) and "scheduler" in item for item in value):
            text = f"{key}=[{', '.join(map(_constructor_call, value))}],"
        else:
            text = f"{key}={value!r},".replace("=namespace(", "=types.SimpleNamespace(")
        items += [text] if len(indent + text) <= _WIDTH else _split_at_commas(text)
    return _wrap(items, indent, indent)


def _constructor_call(member: Mapping[str, Any]) -> str:
    """Return the Python call that constructs a scheduler nested inside another scheduler."""
    settings = "".join(f", {name}={value!r}" for name, value in member.items() if name != "scheduler")
    return f"{member['scheduler'].rpartition('.')[2]}(optimizer{settings})"


def config(values: Mapping[str, Any]) -> list[str]:
    """Return settings as wrapped lines of JSON that is valid YAML too. Each top-level key starts a line."""
    lines: list[str] = []
    for index, (key, value) in enumerate(values.items(), 1):
        text = json.dumps({key: value})[1:-1] + ("}" if index == len(values) else ",")
        # YAML 1.1 reads 1e-05 as text, and 1.0e-05 as a number.
        text = re.sub(r"(?<=[ \[])(\d+)(e[-+]\d+)(?=[,}\]])", r"\1.0\2", text)
        lines += _wrap(_split_at_commas(text), " " if lines else "{", "    ")
    return lines


def _split_at_commas(text: str) -> list[str]:
    return [item.strip() for item in _ITEM.findall(text)]


def _wrap(items: Iterable[str], first_lead: str = "", lead: str = "") -> list[str]:
    """Join items into lines that fit the width. The first line starts with `first_lead`, the others with `lead`."""
    lines: list[str] = []
    for item in items:
        if lines and len(lines[-1]) + len(item) < _WIDTH:
            lines[-1] += " " + item
        else:
            lines.append((lead if lines else first_lead) + item)
    return lines
