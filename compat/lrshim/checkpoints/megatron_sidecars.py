"""The files that recent Megatron and Megatron-Bridge keep beside a checkpoint. They outrank what is in it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from lrshim.checkpoints import files
from lrshim.checkpoints.checkpoint import Edit
from lrshim.checkpoints.contents import Contents
from lrshim.checkpoints.torchfile.file import TorchFile
from lrshim.dialects.megatron.lengths import section
from lrshim.dialects.scheduler import Setup
from lrshim.errors import CheckpointError, about
from lrshim.translate.evidence import Evidence, launch_facts

if TYPE_CHECKING:
    from lrshim.checkpoints.output import Plan

_TRAIN_STATE, _LATEST, _RUN_CONFIG, _INTEGRITY = (
    "train_state.pt",
    "latest_train_state.pt",
    "run_config.yaml",
    "integrity.json",
)
_DERIVED = ("lr_warmup_steps", "lr_decay_steps", "wsd_decay_steps", "wd_incr_steps")


def latest(root: Path) -> str | None:
    """The folder that latest_train_state.pt names."""
    if not files.is_there(root / _LATEST):
        return None
    contents = Contents(TorchFile(root / _LATEST))
    return "release" if contents.value("release") is True else f"iter_{contents.count('step') or 0:07d}"


def read(folder: Path, evidence: Evidence) -> None:
    if files.is_there(folder / _TRAIN_STATE):
        contents = Contents(TorchFile(folder / _TRAIN_STATE))
        evidence.progress.iteration = contents.count("step")
        evidence.progress.samples = contents.count("consumed_train_samples")
    # Whole saved arguments say all that it does.
    if "release" not in evidence.found and files.is_there(folder / _RUN_CONFIG):
        from lrshim.checkpoints import configs

        with about(folder / _RUN_CONFIG):
            evidence.add(launch_facts(configs.load(folder / _RUN_CONFIG), _RUN_CONFIG))


def rewrite(plan: Plan, folder: Path, setup: Setup, arguments: dict[str, Any]) -> None:
    counters = {"step": arguments["iteration"], "consumed_train_samples": arguments["consumed_train_samples"]}

    def train_state(path: Path) -> None:
        document = TorchFile(path)
        Edit(plan, path, document).update(document.root, counters)
        plan.writers[path] = document.write

    for path in {folder / _TRAIN_STATE, plan.root / _LATEST}:
        if files.is_there(path):
            train_state(path)
    if files.is_there(folder / _RUN_CONFIG):
        from lrshim.checkpoints import yaml_text

        values = {
            **arguments,
            **{name: setup.settings.get(name) for name in _DERIVED if name in setup.settings},
        }
        placed = {(section(name), name): value for name, value in values.items()}
        plan.write_text(folder / _RUN_CONFIG, yaml_text.edited(folder / _RUN_CONFIG, placed))
        plan.changed(folder / _RUN_CONFIG, "the same settings as the flags")
    if files.is_there(folder / _INTEGRITY):
        _rehash(plan, folder)


def _rehash(plan: Plan, folder: Path) -> None:
    manifest = files.read_json(folder / _INTEGRITY)
    if manifest.get("algorithm") != "sha256" or not isinstance(manifest.get("files"), dict):
        raise CheckpointError(f"{folder / _INTEGRITY}: It does not list SHA-256 hashes. Work on a copy without it.")
    plan.left_out.add(folder / _INTEGRITY)

    def write(copy: Path) -> None:
        for path in plan.writers:
            if path.parent == folder and (path.name in manifest["files"] or not path.exists()):
                with (copy / plan.placed(path)).open("rb") as file:
                    manifest["files"][path.name] = _sha256(file)
        (copy / plan.placed(folder / _INTEGRITY)).write_text(json.dumps(manifest, indent=2))

    plan.last_steps.append(write)
    plan.changed(folder / _INTEGRITY, "the hashes of the changed files")


def _sha256(file: BinaryIO) -> str:
    import hashlib

    digest = hashlib.sha256()
    while chunk := file.read(1 << 20):
        digest.update(chunk)
    return digest.hexdigest()
