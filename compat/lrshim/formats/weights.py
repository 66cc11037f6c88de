"""A model's weights, wherever a checkpoint has them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from lrshim.errors import CheckpointError
from lrshim.formats import dcp, dcp_items, files, safetensors, tensors
from lrshim.formats.plan import Edit, Make, Place, PutItems, Replace
from lrshim.formats.tensors import Tensor
from lrshim.formats.torchfile import storages
from lrshim.formats.torchfile.file import TorchFile
from lrshim.formats.torchfile.nodes import view

#: In the order that loaders prefer them.
_USUAL_FILES = (
    *("pytorch_model_fsdp.bin", "pytorch_model_fsdp_0", "model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json", "adapter_model.safetensors", "adapter_model.bin"),
    "consolidated",
)
_USUAL_KEYS = ("model", "state_dict", "module", "model_state_dict", "weights")
_SUFFIXES = ("", ".pt", ".pth", ".bin", ".ckpt", ".tar", safetensors.SUFFIX)
_NOT_WEIGHTS = re.compile(r"(?<!model_and_)optim|sched|rng|random|scaler|args|^\.|^[A-Z]+$")
_OF_THE_LOOP = re.compile(r"^(optim|ema|dataloader|train_state)|sched|(^|\.)state\.|param_groups\.")
_OF_A_MODEL = re.compile(r"(?:.*?\.)??(?:model|state_dict|module)\.(.+)")


@dataclass(frozen=True)
class Weights:
    label: str
    tensors: Mapping[str, Tensor]
    #: Whether they are in the model's own order, as `torch.save` keeps a state dict.
    is_ordered: bool = False
    #: Where each is, if it can be replaced.
    places: Mapping[str, Place] = field(default_factory=dict)
    #: For weights that no file has as they are: the one to write them to.
    home: Path | None = None

    def replacing(self, new: Mapping[str, Tensor], change: str) -> Iterator[Edit]:
        if self.home:
            whole, change = (
                {**self.tensors, **new},
                "under the parameters' own names, which are all that a resume loads",
            )
            yield Make(self.home, partial(safetensors.write, whole, None), tensors.bytes_in(whole), change)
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
                yield Make(path, partial(safetensors.write, held, metadata), tensors.bytes_in(held), change)
            else:
                yield from (Replace(Place(path, keys=keys), tensor, change) for keys, tensor in own.items())


def at(path: Path) -> Weights:
    """Those of a folder or a file; none at all if it has none."""
    if not path.is_dir() or dcp.is_distributed(path):
        return _in_one(path)
    if usual := next(filter(files.is_there, (path / name for name in _USUAL_FILES)), None):
        return at(usual)
    others = (one for one in sorted(path.iterdir()) if not _NOT_WEIGHTS.search(one.name) and _may_hold_them(one))
    found = [weights for weights in map(at, others) if weights.tensors]
    if len(found) > 1:
        raise CheckpointError(
            f"{path}: Both {found[0].label} and {found[1].label} hold weights. Give a folder that has only the "
            "trained model's; links to its files will do."
        )
    return found[0] if found else Weights(str(path), {})


def _may_hold_them(path: Path) -> bool:
    if path.is_dir():
        return bool(re.search("model|weight", path.name)) or dcp.is_distributed(path)
    if path.suffix:
        return path.suffix in _SUFFIXES
    with files.opened_as_it_is(path) as file:
        return file.read(2) == b"PK"


def _in_one(path: Path) -> Weights:
    if path.is_dir():
        items = dcp_items.Items(path)
        named = ((_OF_A_MODEL.fullmatch(name), name) for name in items.names if ".state." not in f".{name}")
        names = {found[1]: name for found, name in named if found and items.is_tensor(name)}
        # Some loops put the model's own keys at the top.
        bare = (name for name in items.names if items.is_tensor(name) and not _OF_THE_LOOP.search(name))
        names = names or {name: name for name in bare}
        places = {own: Place(path, keys=items.index.paths.get(name) or (name,)) for own, name in names.items()}
        return Weights(str(path), {own: items.tensor(name) for own, name in names.items()}, places=places)
    if path.suffix == ".json":
        listed = view(files.read_json(path).get("weight_map"))
        shards = [_in_one(path.parent / Path(name).name) for name in dict.fromkeys(map(str, listed.values()))]
        held = {name: tensor for shard in shards for name, tensor in shard.tensors.items()}
        places = {name: place for shard in shards for name, place in shard.places.items()}
        return Weights(str(path), held, list(listed) == list(held) and all(s.is_ordered for s in shards), places)
    if path.suffix == safetensors.SUFFIX:
        held = safetensors.read(path)[0]
        return Weights(str(path), held, places={name: Place(path, keys=(name,)) for name in held})
    return in_file(TorchFile(path, with_tensors=True))


def in_file(file: TorchFile) -> Weights:
    def is_a_state_dict(node: Any) -> bool:
        entries = [value for key, value in view(node).items() if not str(key).endswith("_extra_state")]
        return bool(entries) and all(map(storages.view_of, entries))

    top = view(file.root)
    found = [key for key in top if is_a_state_dict(top[key]) and not _NOT_WEIGHTS.search(str(key))]
    found = [key for key in _USUAL_KEYS if key in found][:1] or found
    if len(found) > 1:
        raise CheckpointError(
            f"{file.label}: Both {found[0]} and {found[1]} hold weights. Save the model's as `model`."
        )
    entries = view(top[found[0]]) if found else top if is_a_state_dict(top) else {}
    held = {str(name): tensor for name, node in entries.items() if (tensor := file.tensor(node))}
    return Weights(file.label, held, True, {name: Place(file.path, keys=(*found, name)) for name in held})


def as_file_name(name: str) -> str:
    if Path(name).name != name or name in ("", "..") or not name.isprintable():
        raise CheckpointError(f"The parameter {name!r:.100} cannot be the name of a folder. Choose another layout.")
    return name
