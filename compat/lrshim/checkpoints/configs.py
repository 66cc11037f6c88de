"""Reads the file given as --config."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lrshim.checkpoints import files, scripts
from lrshim.errors import CheckpointError, about
from lrshim.translate.evidence import Found, launch_facts

_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.){0,2000}")|(?<![:\w/])//[^\n]*|/\*.{0,2000}?\*/', re.DOTALL)


def facts_in(path: Path, steps_per_epoch: int | None, implied: Mapping[str, Any] | None = None) -> dict[str, Found]:
    """A folder stands for all the YAML in it, as GPT-NeoX merges its files."""
    paths = sorted([*path.glob("*.y*ml"), *path.glob("*.json")]) if path.is_dir() else [path]
    with about(path):
        values = {key: value for part in paths for key, value in load(part).items()}
        found = launch_facts({**(implied or {}), **values}, path.name, steps_per_epoch)
        if not found and not path.is_dir():
            raise CheckpointError(
                "It has no learning-rate settings that lrshim knows. Give a DeepSpeed JSON, a GPT-NeoX or LLM Studio "
                "YAML, or a Megatron or CPM launch script or argument dump; or give the settings with --set."
            )
    return found


def load(path: Path) -> dict[Any, Any]:
    text = files.read_text(path, files.MOST_CONFIG_MIB)
    with about(path):
        return parse(text, path.suffix.lower())


def parse(text: str, suffix: str = "") -> dict[Any, Any]:
    braced = re.match(r"\s*\{", re.sub(r"(?m)^[ \t]*(#|//).*", "", text))
    if braced or suffix == ".json":
        # DeepSpeed reads Hjson, so its configs may have comments and trailing commas. YAML takes the commas.
        text = _STRING_OR_COMMENT.sub(lambda found: found[1] or "", text).replace("\t", " ")
        try:
            data = json.loads(text)
        except (ValueError, RecursionError):
            data = None
        if isinstance(data, dict):
            return data
    elif suffix not in (".yaml", ".yml") and (found := scripts.dumped_arguments(text) or scripts.flags(text)):
        return found
    from lrshim.checkpoints import yaml_text

    return yaml_text.parse(text)  # type: ignore[no-any-return]
