"""Parses numbers and keys as people and programs spell them in text."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from lrshim.errors import CheckpointError
from lrshim.schedule.values import is_number, is_whole

MOST_VALUES, MOST_LEVELS = 200_000, 50

_NUMBER = re.compile(r"[-+]?(\d[\d_]{0,30}\.?\d{0,40}|\.\d{1,40})([eE][-+]?\d{1,3})?")


@dataclass(frozen=True)
class Unresolved:
    """A value that only running the file would reveal, such as a shell variable."""

    text: str
    #: The environment variables that the value depends on.
    variables: tuple[str, ...] = ()


def too_many_values() -> CheckpointError:
    return CheckpointError(f"The file expands to over {MOST_VALUES:,} values or {MOST_LEVELS} levels.", "Cut it down.")


def as_number(value: Any) -> Any:
    """Return the number that a string spells. Return any other value unchanged."""
    if isinstance(value, str) and _NUMBER.fullmatch(text := value.strip()):
        text = text.replace("_", "")
        return int(text) if text.lstrip("+-").isdigit() else float(text)
    return value


def as_count(value: Any) -> int | None:
    """Return a value as a whole number of 0 or more, or None if it is not such a number."""
    value = as_number(value)
    return int(value) if is_number(value) and is_whole(value) and value >= 0 else None


def canonical_key(key: object) -> str:
    return str(key).strip().lstrip("-").replace("-", "_")
