"""Settings as lines of shell, Python or JSON."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Mapping
from typing import Any


def shell(flags: Mapping[str, Any]) -> list[str]:
    def words(value: Any) -> list[str]:
        if isinstance(value, dict):
            return [json.dumps(value, indent=None if len(json.dumps(value)) < 50 else 2)]
        if value is True:
            return []
        return [str(item) for item in value] if isinstance(value, list) else [str(value)]

    return " \\\n".join(shlex.join([flag, *words(value)]) for flag, value in flags.items()).splitlines()


def keywords(values: Mapping[str, Any], indent: str = "") -> list[str]:
    lines = []
    for key, value in values.items():
        if isinstance(value, dict) and value:
            lines += [f"{indent}{key}={{", *(f"{indent}    {k!r}: {v!r}," for k, v in value.items()), f"{indent}}},"]
        elif (
            isinstance(value, list) and value and all(isinstance(item, dict) and "scheduler" in item for item in value)
        ):
            lines += [f"{indent}{key}=[", *(f"{indent}    {_call(item)}," for item in value), f"{indent}],"]
        else:
            lines.append(f"{indent}{key}={value!r},".replace("=namespace(", "=types.SimpleNamespace("))
    return lines


def _call(member: Mapping[str, Any]) -> str:
    """A scheduler inside another."""
    settings = "".join(f", {name}={value!r}" for name, value in member.items() if name != "scheduler")
    return f"{member['scheduler'].rpartition('.')[2]}(optimizer{settings})"


def config(values: Mapping[str, Any]) -> list[str]:
    # YAML 1.1 reads 1e-05 as text, and 1.0e-05 as a number.
    return re.sub(r"(?<![\d.])(\d+)(e[-+]\d+)", r"\1.0\2", json.dumps(values, indent=2)).splitlines()
