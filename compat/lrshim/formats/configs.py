"""Reads JSON, Hjson or YAML as a dict."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lrshim.errors import CheckpointError, about
from lrshim.formats import files
from lrshim.formats.scalars import MOST_LEVELS, MOST_VALUES, too_many_values

YAML_SUFFIXES = (".yaml", ".yml")
SUFFIXES = (*YAML_SUFFIXES, ".json", ".hjson", ".toml")
#: The parsers of Hjson and TOML are slow, and people write those by hand.
_MOST_HJSON_KIB = 256


def load(path: Path) -> dict[Any, Any]:
    text = files.read_text(path, files.MOST_CONFIG_MIB)
    with about(path):
        return parse(text, path.suffix.lower())


def is_braced(text: str) -> bool:
    """Whether it opens as a JSON object does, and not as a group of shell commands."""
    return bool(re.match(r"""\{\s*(["'}]|[\w-]+\s*:)""", re.sub(r"(?m)^[ \t]*(#|//).*", "", text[:20_000]).lstrip()))


def parse(text: str, suffix: str = "") -> dict[Any, Any]:
    if suffix == ".toml":
        return _toml(text)
    if suffix in YAML_SUFFIXES or not (suffix in SUFFIXES or is_braced(text)):
        from lrshim.formats import yaml_text

        return yaml_text.parse(text.replace("\t", " ") if is_braced(text) else text)
    if text.count(",") + text.count("[") + text.count("{") > MOST_VALUES:
        raise too_many_values()
    try:
        data = json.loads(text, object_pairs_hook=_without_conflicts)
    except (ValueError, RecursionError) as error:
        data = _hjson(text, error)
    return data if isinstance(data, dict) else {}


def _toml(text: str) -> dict[str, Any]:
    import tomli

    if len(text) > _MOST_HJSON_KIB << 10:
        raise CheckpointError(
            f"TOML is read only up to {_MOST_HJSON_KIB} KiB.", "Cut it down to the part that matters."
        )
    try:
        return tomli.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"The file is not valid TOML ({error}).", "Correct that place.") from None


def _hjson(text: str, as_json: Exception) -> Any:
    import hjson

    if len(text) > _MOST_HJSON_KIB << 10:
        raise CheckpointError(
            f"The file is not valid JSON ({as_json}), and Hjson is read only up to {_MOST_HJSON_KIB} KiB.",
            "Correct that place.",
        )
    try:
        return hjson.loads(text, object_pairs_hook=_without_conflicts)
    except (ValueError, RecursionError, IndexError, OverflowError) as error:
        raise CheckpointError(
            f"The file is neither valid JSON nor valid Hjson ({error}).", "Correct that place."
        ) from None


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    for key, value in pairs if len(values) < len(pairs) else ():
        if value is not values[key] and value != values[key]:
            raise CheckpointError(
                f"The file gives {key!r:.60} twice, as {value!r:.40} and {values[key]!r:.40}.", "Keep one."
            )
    return values


def leaves(values: Mapping[Any, Any], above: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Each value that is not a section, with its dotted path."""
    for key, value in values.items():
        if isinstance(value, Mapping) and value and depth < MOST_LEVELS:
            yield from leaves(value, f"{above}{key}."[-200:], depth + 1)
        else:
            yield f"{above}{key}", value
