"""Where Megatron's distributed formats keep what is not a tensor."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from lrshim.formats import dcp, files
from lrshim.formats.plan import Place
from lrshim.run import assembly, contents
from lrshim.run.contents import Contents
from lrshim.run.snapshot import Snapshot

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


def read(folder: Path) -> tuple[Snapshot, Place]:
    """The snapshot, and the common state's place: `common.pt` if that exists, else one item, else all of them."""
    has_file = files.is_there(folder / COMMON_FILE)
    index = dcp.Index(folder) if not has_file or files.is_there(folder / dcp.METADATA) else None
    if has_file or not index:
        top, common = Place(folder / COMMON_FILE), contents.of_file(folder / COMMON_FILE)
    elif _COMMON_STATE in index.places:
        top, common = Place(folder, _COMMON_STATE, (0,)), _sharded_object(index, _COMMON_STATE)
    else:
        top, common = Place(folder), contents.scan(dcp.Flattened(index), Place(folder))
    snapshot = assembly.of_one(common)
    # With groups in the common state, any such items are left from before a conversion.
    for name in filter(_OPTIMIZER.fullmatch, index.places if index and not snapshot.slot.groups else ()):
        assert index
        # Expert and dense parameters have optimizers of their own, so these are not ranks that must agree.
        own, slot = assembly.of_one(_sharded_object(index, name)), snapshot.slot
        added = () if all(group in slot.groups for group in own.slot.groups) else own.slot.groups
        slot = replace(
            slot,
            groups=slot.groups + added,
            groups_at=slot.groups_at + own.slot.groups_at,
            holdings=slot.holdings + own.slot.holdings,
        )
        snapshot = replace(snapshot, slot=slot, progress=snapshot.progress.completed_by(own.progress))
    return snapshot, top


def _sharded_object(index: dcp.Index, name: str) -> Contents:
    """Such an object is saved as a list of one."""
    item = index.item(name)
    item.label = f"{index.folder}/{name.partition('/')[0]}"
    return contents.scan(item, Place(index.folder, name, (0,)))
