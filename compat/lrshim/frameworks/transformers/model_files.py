"""The files besides the weights that `from_pretrained` reads: the model's config, and its tokenizer."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lrshim.formats import files
from lrshim.formats.plan import Edit, WriteText
from lrshim.formats.torchfile.nodes import view
from lrshim.frameworks.transformers.file_names import ADAPTER_CONFIG, MODEL_CONFIG
from lrshim.models.layout import DeclaredModel

if TYPE_CHECKING:
    from lrshim.run.run import Run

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


def config_edits(root: Path, run: Run, for_a_resume: bool = False) -> Iterator[Edit]:
    """Yield the edit with which the config builds the run's model. `for_a_resume` is for a new Trainer checkpoint."""
    path = root / MODEL_CONFIG
    content = run.model_files.get(MODEL_CONFIG, path)
    if not isinstance(content, str):
        config = files.read_json(content) if content.is_file() and (run.master_weights or for_a_resume) else {}
    else:
        config = json.loads(content)
    # `from_pretrained` would round the master weights to the dtype that the config names.
    narrow = [key for key in ("dtype", "torch_dtype") if config.get(key) in ("bfloat16", "float16")]
    changed: dict[str, Any] = dict.fromkeys(narrow if run.master_weights else (), "float32")
    if for_a_resume and view(config.get("rope_scaling")) and config.get("rope_theta"):
        # A resume in transformers 5 fails on a config with both keys. With null here, transformers 4 fails to
        # build the model, where it would otherwise take a default base.
        changed |= {"rope_scaling": {"rope_theta": config["rope_theta"], **config["rope_scaling"]}, "rope_theta": None}
    if changed:
        listed = tuple(f"{key}: {config[key]} -> {value}" for key, value in changed.items())
        yield WriteText(path, json.dumps({**config, **changed}, indent=2) + "\n", listed)
