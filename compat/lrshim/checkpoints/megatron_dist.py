"""Where Megatron's distributed formats keep what is not a tensor."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from lrshim.checkpoints import dcp, files
from lrshim.checkpoints.checkpoint import Edit, Editable
from lrshim.checkpoints.contents import Contents
from lrshim.checkpoints.torchfile.file import TorchFile
from lrshim.translate.evidence import Evidence

if TYPE_CHECKING:
    from lrshim.checkpoints.output import Plan
    from lrshim.translate.export import Conversion

_COMMON_STATE = "common_state/shard_0_1"
#: Unless it is saved as fully reshardable, the distributed optimizer has its groups in items of their own.
_OPTIMIZER = re.compile(r".*optimizer\.distributed\.dp_group_idx_\d+\.optimizer/shard_[\d_.]+")


class Distributed:
    """The common state is `common.pt` if that exists, else one item, else one item for each of its values."""

    def __init__(self, folder: Path) -> None:
        self.folder, file = folder, folder / "common.pt"
        self.index = dcp.Index(folder) if files.is_there(folder / ".metadata") or not files.is_there(file) else None
        self.common: Editable
        if files.is_there(file) or not self.index:
            self.common = TorchFile(file)
        else:
            self.common = (
                self._object(_COMMON_STATE) if _COMMON_STATE in self.index.places else dcp.Flattened(self.index)
            )
        self._optimizers = [name for name in self.index.places if _OPTIMIZER.fullmatch(name)] if self.index else []

    def _object(self, name: str) -> TorchFile:
        """One of Megatron's ShardedObjects, which is saved as a list of one."""
        assert self.index
        item = self.index.item(name)
        item.root = item.root[0] if isinstance(item.root, list) and item.root else item.root
        item.label = f"{self.folder}/{name.partition('/')[0]}"
        return item

    def evidence(self) -> Evidence:
        evidence = Contents(self.common).evidence()
        for name in self._optimizers:
            # Expert and dense parameters have optimizers of their own, so these are not ranks that must agree.
            groups = Contents(self._object(name)).evidence().groups
            evidence.groups += [] if all(group in evidence.groups for group in groups) else groups
        return evidence

    def rewrite(self, plan: Plan, conversion: Conversion, more: Callable[[Edit], None]) -> None:
        common, index = self.common, self.index
        file = common.path if isinstance(common, TorchFile) and common.path.name == "common.pt" else None
        edit = Edit(plan, file or self.folder / ".metadata", common)
        edit.schedule(conversion)
        more(edit)
        if isinstance(common, TorchFile) and file:
            plan.writers[file] = common.write
        elif isinstance(common, TorchFile) and index:
            index.replace(_COMMON_STATE, common)
        if index:
            for name in self._optimizers:
                item = self._object(name)
                Edit(plan, index.file.path, item).schedule(conversion)
                index.replace(name, item)
            index.commit(plan)
