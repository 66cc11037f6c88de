"""Checks that a checkpoint's file is complete, without reading its tensors."""

from __future__ import annotations

from pathlib import Path

from lrshim.errors import DamagedFileError
from lrshim.formats import dcp, files, safetensors, weights
from lrshim.formats.torchfile.file import TorchFile

_COPY_AGAIN = "Copy the checkpoint again, or resume from an earlier one."


def require_whole(path: Path) -> None:
    """Raise an error if the input is missing, truncated or damaged.

    `path` is a torch, safetensors or JSON file, an index of shards, or a distributed checkpoint's folder.
    """
    if not files.is_there(path):
        raise DamagedFileError("The file is missing.", _COPY_AGAIN, path=path)
    if path.is_dir():
        require_whole(path / dcp.METADATA)
        dcp.Index(path)
        for shard in filter(files.is_placeholder, path.glob("*.distcp")):
            TorchFile(shard)  # raises an error that says which kind of placeholder it is
    elif path.name.endswith(".index.json"):
        _require_shards(path)
    elif path.suffix == ".json":
        files.read_json(path)
    elif path.suffix == safetensors.SUFFIX:
        safetensors.stored_names(path)
    else:
        TorchFile(path)


def _require_shards(index: Path) -> None:
    names_by_shard: dict[Path, set[str]] = {}
    for name, shard in weights.shard_paths(index).items():
        names_by_shard.setdefault(shard, set()).add(name)
    for shard, names in names_by_shard.items():
        require_whole(shard)
        if shard.suffix == safetensors.SUFFIX and (absent := names - set(safetensors.stored_names(shard))):
            raise DamagedFileError(f"The shard lacks {min(absent)}, which {index.name} lists.", _COPY_AGAIN, path=shard)
