"""An optimizer's state dict, flattened into one safetensors file.

The keys are `state.INDEX.SLOT` and `param_groups`. A value that is not a tensor is pickled into a tensor of bytes, and
the file's metadata lists those keys.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lrshim.errors import CheckpointError, about
from lrshim.formats import files, safetensors, tensors
from lrshim.formats.plan import MakeFile
from lrshim.formats.tensors import Tensor
from lrshim.formats.torchfile import pickler, unpickler, values

_GROUPS, _PICKLED = "param_groups", "non_tensor_keys"
_SLOT = re.compile(r"state\.(\d{1,18})\.([^.]+)")
_MOST_HEADER_BYTES = 100 << 20


class FlatSafetensors:
    """An optimizer's flattened safetensors file, with the interface of a TorchFile whose root is the state dict."""

    def __init__(self, path: Path) -> None:
        self.path, self.label = path, str(path)
        held, metadata = safetensors.read(path)
        listed = metadata.get(_PICKLED) if isinstance(metadata, dict) else None
        self.root: dict[str, Any] = {"state": {}}
        with about(path):
            pickled = files.parse_json(f'{{"keys": {listed or "[]"}}}')["keys"]
            for name, tensor in held.items():
                value = _unpickled(tensor) if isinstance(pickled, list) and name in pickled else tensor
                if name == _GROUPS:
                    self.root[name] = value
                elif slot := _SLOT.fullmatch(name):
                    self.root["state"].setdefault(int(slot[1]), {})[slot[2]] = value
                else:
                    # No group lists this name, so a reader reports the tensor as unread.
                    self.root["state"][name] = {"": value}

    def plain(self, node: Any) -> Any:
        if isinstance(node, Tensor):
            return tensors.decoded(node.read(0, 1), node.dtype).item() if node.size == 1 else node
        with about(self.label):
            return values.to_plain(node, lambda scalar: None)

    def tensor(self, node: Any) -> Tensor | None:
        return node if isinstance(node, Tensor) else None


def is_optimizer(path: Path) -> bool:
    """Return True if the file holds an optimizer's state and `param_groups`, and not weights.

    The header is searched and not parsed, because a weights file may have dtypes that lrshim cannot read.
    """
    if path.suffix != safetensors.SUFFIX or not path.is_file():
        return False
    if path.stem == "optimizer":
        return True  # by its name, so that a damaged file is refused and not passed over
    with files.opened_as_it_is(path) as file:
        length = int.from_bytes(file.read(8), "little")
        return length <= _MOST_HEADER_BYTES and f'"{_GROUPS}"'.encode() in file.read(length)


def new_shard(path: Path, state: Mapping[Any, Mapping[str, Any]], change: str) -> MakeFile:
    """Return the edit that writes some entries of an optimizer's `state` to a new file, without `param_groups`."""
    flat = {f"state.{index}.{slot}": value for index, entry in state.items() for slot, value in entry.items()}
    pickled = [name for name, value in flat.items() if not isinstance(value, Tensor)]
    held = {**flat, **{name: _pickled(flat[name]) for name in pickled}}
    metadata = {"format": "pt", _PICKLED: json.dumps(pickled)}
    return MakeFile(path, safetensors.new_content(held, metadata), change)


def _unpickled(tensor: Tensor) -> Any:
    if tensor.size * tensor.width > unpickler.MOST_BYTES:
        raise CheckpointError("A pickled value in the file is too large to be a setting.", "Copy the file again.")
    return unpickler.load(tensor.read(0, tensor.size).tobytes()).root


def _pickled(value: Any) -> Tensor:
    import numpy as np

    data = pickler.dumps(value)
    return tensors.in_memory("uint8", (len(data),), np.frombuffer(data, "u1"))
