"""Reads a model's weights from a torch file, from safetensors or from a distributed checkpoint."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lrshim.errors import CheckpointError, DamagedFileError
from lrshim.formats import dcp_items, files, safetensors, tensors
from lrshim.formats.plan import Edit, KeyPath, MakeFile, PutItems, Replace, WriteText
from lrshim.formats.tensors import Tensor
from lrshim.formats.torchfile import storages
from lrshim.formats.torchfile.file import TorchFile
from lrshim.formats.torchfile.nodes import view

_USUAL_KEYS = ("model", "state_dict", "module", "model_state_dict", "weights")
NOT_WEIGHTS = re.compile(r"(?<!model_and_)optim|sched|rng|random|scaler|args|^\.|^[A-Z]+$")
_OF_THE_LOOP = re.compile(r"^(optim|ema|dataloader|train_state)|sched|(^|\.)state\.|param_groups\.")
_OF_A_MODEL = re.compile(r"(?:.*?\.)??(?:model|state_dict|module)\.(.+)")


@dataclass(frozen=True)
class Weights:
    label: str
    tensors: Mapping[str, Tensor]
    #: Whether the checkpoint shows that the keys are in the model's order. A converter's file may have any order.
    is_ordered: bool = False
    #: Where each weight is, if it can be replaced there.
    places: Mapping[str, KeyPath] = field(default_factory=dict)
    #: For weights that no file has in this form: the file to write them to.
    home: Path | None = None
    #: The file, index or subfolder of a checkpoint's folder in which the weights were found.
    entry: Path | None = None

    @property
    def files(self) -> frozenset[Path]:
        """The files and folders that hold the weights."""
        paths = {place.path for place in self.places.values()}
        return frozenset(paths | {self.entry} if self.entry else paths)

    def replacing(self, new: Mapping[str, Tensor], change: str) -> Iterator[Edit]:
        """Yield the edits that give some weights new values. `change` describes that to the user."""
        if self.home:
            whole = {**self.tensors, **new}
            change = "the weights, under the names and in the file that a resume loads"
            if self.home.suffix == ".json":
                yield from _new_shards(self.home, whole, change)
            elif self.home.suffix == safetensors.SUFFIX:
                yield MakeFile(self.home, safetensors.new_content(whole), change)
            else:
                yield Replace(KeyPath(self.home), whole, change)
            return
        by_file: dict[Path, dict[Any, Tensor]] = {}
        for name, tensor in new.items():
            by_file.setdefault(self.places[name].path, {})[self.places[name].keys] = tensor
        for path, own in by_file.items():
            if path.is_dir():
                yield PutItems(path, own, change)
            elif path.suffix == safetensors.SUFFIX:
                held, metadata = safetensors.read(path)
                held |= {keys[0]: tensor for keys, tensor in own.items()}
                yield MakeFile(path, safetensors.new_content(held, metadata), change)
            else:
                yield from (Replace(KeyPath(path, keys=keys), tensor, change) for keys, tensor in own.items())


NO_WEIGHTS = Weights("", {})


def _new_shards(index: Path, held: Mapping[str, Tensor], change: str) -> Iterator[Edit]:
    shards = files.split_by_size({name: tensors.bytes_in(tensor) for name, tensor in held.items()})
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        path = index.with_name(f"model-{number:05d}-of-{len(shards):05d}{safetensors.SUFFIX}")
        own = {name: held[name] for name in names}
        weight_map |= dict.fromkeys(names, path.name)
        yield MakeFile(path, safetensors.new_content(own), change)
    listed = {"metadata": {"total_size": tensors.bytes_in(dict(held))}, "weight_map": weight_map}
    yield WriteText(index, json.dumps(listed, indent=2) + "\n")


def read(path: Path) -> Weights:
    """Return the weights in one file, in the shards that an index lists, or in a distributed checkpoint."""
    if path.is_dir():
        items = dcp_items.Items(path)
        named = ((_OF_A_MODEL.fullmatch(name), name) for name in items.names if ".state." not in f".{name}")
        names = {found[1]: name for found, name in named if found and items.is_tensor(name)}
        # Some loops put the model's own keys at the top.
        bare = (name for name in items.names if items.is_tensor(name) and not _OF_THE_LOOP.search(name))
        names = names or {name: name for name in bare}
        places = {own: KeyPath(path, keys=items.index.paths.get(name) or (name,)) for own, name in names.items()}
        return Weights(str(path), {own: items.tensor(name) for own, name in names.items()}, places=places)
    if path.suffix == ".json":
        return _in_shards(path)
    if path.suffix == safetensors.SUFFIX:
        held = safetensors.read(path)[0]
        return Weights(str(path), held, places={name: KeyPath(path, keys=(name,)) for name in held})
    return _in_torch_file(TorchFile(path, with_tensors=True))


def shard_paths(index: Path) -> dict[str, Path]:
    """Return the file of each tensor that an index lists."""
    listed = view(files.read_json(index).get("weight_map"))
    return {str(name): index.with_name(Path(str(shard)).name or "_") for name, shard in listed.items()}


def _in_shards(index: Path) -> Weights:
    listed = shard_paths(index)
    shards = {path: read(path) for path in dict.fromkeys(listed.values())}
    for name, path in listed.items():
        if name not in shards[path].tensors and not name.endswith("_extra_state"):
            raise DamagedFileError(
                f"The shard lacks {name}, which {index.name} lists.", "Copy the folder again.", path=path
            )
    held = {name: tensor for shard in shards.values() for name, tensor in shard.tensors.items()}
    places = {name: place for shard in shards.values() for name, place in shard.places.items()}
    return Weights(str(index), held, places=places)


def _in_torch_file(file: TorchFile) -> Weights:
    def is_a_state_dict(node: Any) -> bool:
        entries = [value for key, value in view(node).items() if not str(key).endswith("_extra_state")]
        return bool(entries) and all(map(storages.view_of, entries))

    top = view(file.root)
    found = [key for key in top if is_a_state_dict(top[key]) and not NOT_WEIGHTS.search(str(key))]
    found = [key for key in _USUAL_KEYS if key in found][:1] or found
    if len(found) > 1:
        raise CheckpointError(
            f"Both {found[0]} and {found[1]} hold weights.", "Save the model's as `model`.", path=file.label
        )
    entries = view(top[found[0]]) if found else top if is_a_state_dict(top) else {}
    held = {str(name): tensor for name, node in entries.items() if (tensor := file.tensor(node))}
    places = {name: KeyPath(file.path, keys=(*found, name)) for name in held}
    return Weights(file.label, held, _follows_its_modules(entries), places)


def _follows_its_modules(state: Mapping[Any, Any]) -> bool:
    """True if a state dict still has the order that `state_dict()` gave it.

    torch lists the model's modules in the dict's `_metadata`. A dict that a converter built has no such list, and one
    that it reordered disagrees with the list.
    """
    positions = {name: position for position, name in enumerate(view(getattr(state, "_metadata", None)))}
    if not positions:
        return False
    reached, seen = 0, set()
    for key in map(str, state):
        module, _, attribute = key.rpartition(".")
        if attribute == "weight" and (module, "bias") in seen and list(state) == sorted(state, key=str):
            return False
        seen.add((module, attribute))
        while module and module not in positions:
            module = module.rpartition(".")[0]
        if positions.get(module, -1) < reached:
            return False
        reached = positions[module]
    return True
