"""Finds the weights in a checkpoint's folder, and any other sets of weights that a loader might take there."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

from lrshim import registry
from lrshim.errors import CheckpointError
from lrshim.formats import dcp, files, flat_safetensors, safetensors, weights
from lrshim.formats.weights import NOT_WEIGHTS, Weights

#: Names under which a script is likely to load its model's weights.
_SCRIPT_FILES = tuple(stem + suffix for stem in ("model", "weights") for suffix in (".pt", ".pth", ".bin"))
_SHARD = re.compile(r"(pytorch_)?model-\d+(-of-\d+)?\.(safetensors|bin)")
_SUFFIXES = ("", ".pt", ".pth", ".bin", ".ckpt", ".tar", safetensors.SUFFIX)


@cache
def usual_names() -> tuple[str, ...]:
    """Return the names under which frameworks save weights, in the order that a resume prefers."""
    return tuple(name for entry in registry.WEIGHT_FILES for name in registry.load(entry))


def find(path: Path) -> Weights:
    """Return the weights in a folder or a file. The result has no tensors if there are none."""
    if not path.is_dir() or dcp.is_distributed(path):
        return weights.read(path)
    if usual := next(filter(files.is_there, (path / name for name in usual_names())), None):
        return _entry(usual)
    others = (one for one in sorted(path.iterdir()) if not NOT_WEIGHTS.search(one.name) and _may_hold_weights(one))
    found = [held for held in map(_entry, others) if held.tensors]
    if len(found) > 1:
        raise CheckpointError(
            f"Both {found[0].label} and {found[1].label} hold weights.",
            "Give a folder that has only the trained model's; links to its files will do.",
            path=path,
        )
    return found[0] if found else Weights(str(path), {})


def _entry(path: Path) -> Weights:
    return replace(find(path), entry=path)


def entries_in(folder: Path) -> list[Path]:
    """Return the sets of weights in a folder that a loader might take."""
    return [path for name in (*usual_names(), *_SCRIPT_FILES) if files.is_there(path := folder / name)]


def other_sets(chosen: Weights) -> Iterator[Weights]:
    """Yield the other sets of weights beside the chosen set."""
    for path in entries_in(chosen.entry.parent) if chosen.entry else ():
        if path not in chosen.files and (found := _entry(path)).tensors:
            yield found


def equal_forms(chosen: Weights) -> list[Weights]:
    """Return the same weights in the other forms that their framework saves side by side, such as whole and sharded."""
    forms = registry.load(registry.WEIGHT_FORMS)
    if not (chosen.entry and chosen.entry.name in forms):
        return []
    from lrshim.optimizer import matching

    paths = (chosen.entry.with_name(name) for name in forms if name != chosen.entry.name)
    found = (find(path) for path in paths if path.exists())
    return [other for other in found if not matching.first_difference(other, chosen)]


def files_of_other_sets(folder: Path, chosen: Weights) -> frozenset[Path]:
    """Return the files of the other sets of weights in a folder, and shards that no longer have an index."""
    if not folder.is_dir():
        return frozenset()
    shards = {path for path in folder.iterdir() if _SHARD.fullmatch(path.name)}
    # A script's file under such a name can hold its optimizer too, or something that is no weights at all.
    entries = {path for path in entries_in(folder) if path.name in usual_names() or _has_only_weights(path)}
    return frozenset(entries | shards) - chosen.files


def _has_only_weights(path: Path) -> bool:
    if files.is_placeholder(path):
        return False
    places = weights.read(path).places.values()
    return bool(places) and all(len(place.keys) == 1 for place in places)


def _may_hold_weights(path: Path) -> bool:
    if path.is_dir():
        return bool(re.search("model|weight", path.name)) or dcp.is_distributed(path)
    if path.suffix == safetensors.SUFFIX:
        return not flat_safetensors.is_optimizer(path)
    if path.suffix:
        return path.suffix in _SUFFIXES
    with files.opened_as_it_is(path) as file:
        return file.read(2) == b"PK"
