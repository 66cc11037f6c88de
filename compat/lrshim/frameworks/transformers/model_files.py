"""The files besides the weights that `from_pretrained` reads: the model's config, and its tokenizer."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path

from lrshim.formats import files
from lrshim.frameworks.transformers.file_names import ADAPTER_CONFIG, MODEL_CONFIG
from lrshim.models.layout import DeclaredModel

_PATTERNS: tuple[str, ...] = (
    MODEL_CONFIG,
    ADAPTER_CONFIG,
    "generation_config.json",
    "*processor_config.json",
    "chat_template.*",
)
_PATTERNS += ("tokenizer*", "vocab.*", "merges.txt", "special_tokens_map.json", "added_tokens.json")
_PATTERNS += ("spiece.model", "sentencepiece*.model", "*.tiktoken", "additional_chat_templates/*")


def find_folder(candidates: Iterable[Path]) -> Path | None:
    """Return the first folder that has a model's or an adapter's config."""
    return next(
        (one for one in candidates if any(files.is_there(one / n) for n in (MODEL_CONFIG, ADAPTER_CONFIG))), None
    )


def list_files(folder: Path | None, declared: DeclaredModel | None) -> dict[str, Path | str]:
    """Return each file to copy, or a new file's text, by its name. A declared model's config replaces the folder's."""
    found: dict[str, Path | str] = {}
    if folder:
        patterns: tuple[str, ...] = _PATTERNS
        configs = (folder / MODEL_CONFIG, folder / "tokenizer_config.json")
        if any("auto_map" in files.read_json(path) for path in configs if path.is_file()):
            patterns += ("*.py",)  # the model's own code, which is copied and never run
        paths = sorted(path for pattern in patterns for path in folder.glob(pattern) if not path.is_dir())
        found = {path.relative_to(folder).as_posix(): path for path in paths}
    if declared:
        found[MODEL_CONFIG] = json.dumps(dict(declared.settings), indent=2) + "\n"
    return found
