"""Reads the common state of Megatron's distributed formats: the scheduler, the groups and the saved arguments."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lrshim.checkpoint import assembly, contents
from lrshim.checkpoint.contents import Contents
from lrshim.formats import dcp, files
from lrshim.formats.plan import KeyPath
from lrshim.formats.torchfile.file import TorchFile
from lrshim.formats.torchfile.nodes import at, view
from lrshim.run.saved_run import SavedRun

COMMON_FILE = "common.pt"
_COMMON_STATE = "common_state/shard_0_1"
#: Unless it is saved as fully reshardable, the distributed optimizer has its groups in items of their own.
_OPTIMIZER = re.compile(r".*optimizer\.distributed\.dp_group_idx_\d+\.optimizer/shard_[\d_.]+")


def is_megatrons(folder: Path) -> bool:
    """Any script can save a distributed checkpoint, so that alone shows nothing."""
    if files.is_there(folder / COMMON_FILE):
        return True
    if not dcp.is_distributed(folder):
        return False
    if files.is_there(folder / "metadata.json") and "sharded_backend" in files.read_json(folder / "metadata.json"):
        return True
    names = dcp.Index(folder).places
    return _COMMON_STATE in names or ("iteration" in names and "opt_param_scheduler.num_steps" in names)


def read(folder: Path) -> tuple[SavedRun, KeyPath]:
    """Return the saved run, and the place of its common state: `common.pt`, or else one item, or else all items."""
    has_file = files.is_there(folder / COMMON_FILE)
    index = dcp.Index(folder) if not has_file or files.is_there(folder / dcp.METADATA) else None
    if has_file or not index:
        top, common = KeyPath(folder / COMMON_FILE), contents.read(folder / COMMON_FILE)
    elif _COMMON_STATE in index.places:
        top, common = KeyPath(folder, _COMMON_STATE, (0,)), _sharded_object(index, _COMMON_STATE)
    else:
        top, common = KeyPath(folder), contents.scan(dcp.Flattened(index), KeyPath(folder))
    saved = assembly.from_file(common)
    # With groups in the common state, any such items are left from before a conversion.
    # But Muon's groups are always there, even where the Adam beside it is distributed.
    lacks_groups = all("momentum" in group and "dampening" not in group for group in saved.scheduler.groups)
    for name in filter(_OPTIMIZER.fullmatch, index.places if index and lacks_groups else ()):
        assert index
        # Expert and dense parameters have optimizers of their own, so these are not ranks that must agree.
        own, entry = assembly.from_file(_sharded_object(index, name)), saved.scheduler
        added = () if all(group in entry.groups for group in own.scheduler.groups) else own.scheduler.groups
        saved = saved.with_scheduler(
            groups=entry.groups + added,
            groups_at=entry.groups_at + own.scheduler.groups_at,
            optimizers=entry.optimizers + own.scheduler.optimizers,
        )._replace(progress=saved.progress.completed_by(own.progress))
    return saved, top


def opened(place: KeyPath) -> tuple[TorchFile, Any]:
    """Return the file or item that a key path is in, and the node that its keys lead to."""
    file = dcp.Index(place.path).item(place.item) if place.item else TorchFile(place.path)
    return file, at(file.root, place.keys)


def lacks_common_state(top: KeyPath) -> bool:
    """True for a converter's checkpoint that has nothing but the weights' items."""
    return top.path.is_dir() and not top.item


def saved(top: KeyPath, key: str) -> Mapping[str, Any]:
    """Return one dict or object of the common state, such as "args", as plain data."""
    if lacks_common_state(top):
        return {}
    file, node = opened(top)
    return view(file.plain(view(node).get(key)))


def _sharded_object(index: dcp.Index, name: str) -> Contents:
    """A sharded object is saved as a list of one."""
    item = index.item(name)
    item.label = f"{index.folder}/{name.partition('/')[0]}"
    return contents.scan(item, KeyPath(index.folder, name, (0,)))
