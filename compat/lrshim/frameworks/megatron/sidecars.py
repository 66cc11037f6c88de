"""The files that recent Megatron and Megatron-Bridge keep beside a checkpoint. They outrank what is in it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from lrshim.errors import CheckpointError, about
from lrshim.formats import files
from lrshim.formats.plan import Assign, DeriveText, Edit, KeyPath, WriteText
from lrshim.formats.scalars import as_count
from lrshim.formats.torchfile.file import TorchFile
from lrshim.formats.torchfile.nodes import view
from lrshim.frameworks.megatron.lengths import section
from lrshim.frameworks.megatron.model_provider import Provider, target_of
from lrshim.run.saved_run import SavedRun
from lrshim.scheduler import Setup

_TRAIN_STATE, _LATEST = "train_state.pt", "latest_train_state.pt"
_RUN_CONFIG, _INTEGRITY = "run_config.yaml", "integrity.json"
_DERIVED = ("lr_warmup_steps", "lr_decay_steps", "wsd_decay_steps", "wd_incr_steps")
#: Bridge's other providers add layers, or change the model after they have built it.
_STOCK_MODEL = re.compile(
    r"megatron\.(bridge|training)\.models\.[\w.]+\.(GPTModelProvider|MistralModelProvider|GPTModelConfig)"
)
_STOCK_GROUPS = "megatron.bridge.training.config.OptimizerConfigOverrideProvider"


def _train_state(path: Path) -> Mapping[Any, Any]:
    file = TorchFile(path)
    return view(file.plain(file.root))


def latest(root: Path) -> str | None:
    """Return the name of the folder that latest_train_state.pt points to."""
    if not files.is_there(root / _LATEST):
        return None
    state = _train_state(root / _LATEST)
    return "release" if state.get("release") is True else f"iter_{as_count(state.get('step')) or 0:07d}"


def read(folder: Path, saved: SavedRun) -> SavedRun:
    if files.is_there(folder / _TRAIN_STATE):
        state = _train_state(folder / _TRAIN_STATE)
        step, samples = (as_count(state.get(key)) for key in ("step", "consumed_train_samples"))
        saved = saved._replace(progress=saved.progress.with_counters(_TRAIN_STATE, iteration=step, samples=samples))
    # Whole saved arguments say everything that run_config.yaml says.
    if not saved.config.releases.is_set and files.is_there(folder / _RUN_CONFIG):
        from lrshim.formats import configs
        from lrshim.launch.kinds import read_saved_arguments

        with about(folder / _RUN_CONFIG):
            config = read_saved_arguments(configs.load(folder / _RUN_CONFIG), _RUN_CONFIG)
        saved = saved.with_config(config)._replace(has_stock_loop=True)
    return saved


def provider(folder: Path) -> Provider | None:
    """Return the configs in Megatron-Bridge's run_config.yaml, or None if there is no such file."""
    if not files.is_there(folder / _RUN_CONFIG):
        return None
    from lrshim.formats import configs

    config = configs.load(folder / _RUN_CONFIG)
    model, optimizer = view(config.get("model")), view(config.get("optimizer"))
    if not model:
        return None
    kind, rule = target_of(model), target_of(config.get("optimizer_config_override_provider"))
    others = {key: value for name in ("dataset", "scheduler", "train") for key, value in view(config.get(name)).items()}
    return Provider(
        {**view(model.get("transformer")), **model},
        {**others, **optimizer},
        other_class=None if _STOCK_MODEL.fullmatch(kind) else kind or "unknown",
        own_groups=None if rule in ("", _STOCK_GROUPS) else rule,
    )


def edits(root: Path, folder: Path, setup: Setup, arguments: dict[str, Any]) -> Iterator[Edit]:
    counters = {"step": arguments["iteration"], "consumed_train_samples": arguments["consumed_train_samples"]}
    for path in filter(files.is_there, (folder / _TRAIN_STATE, root / _LATEST)):
        yield Assign(KeyPath(path), {**counters, "release": False})
    if files.is_there(path := folder / _RUN_CONFIG):
        from lrshim.formats import yaml_text

        values = {**arguments, **{name: setup.settings[name] for name in _DERIVED if name in setup.settings}}
        placed = {(section(name), name): value for name, value in values.items()}
        yield WriteText(path, yaml_text.edited(path, placed), ("the same settings as the flags",))
    if files.is_there(path := folder / _INTEGRITY):
        manifest = files.read_json(path)
        if manifest.get("algorithm") != "sha256" or not isinstance(manifest.get("files"), dict):
            raise CheckpointError("The file does not list SHA-256 hashes.", "Work on a copy without it.", path=path)
        yield DeriveText(path, partial(_rehashed, manifest, folder), "the hashes of the changed files")


def _rehashed(manifest: dict[str, Any], original: Path, copy: Path, written: set[str]) -> str:
    names = sorted(name for name in written if name in manifest["files"] or not (original / name).exists())
    hashes = {name: _sha256(copy / name) for name in names}
    return json.dumps({**manifest, "files": {**manifest["files"], **hashes}}, indent=2)


def _sha256(path: Path) -> str:
    import hashlib

    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()
