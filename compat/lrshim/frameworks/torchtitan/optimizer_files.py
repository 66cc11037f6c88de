"""The weights and the optimizer's state in torchtitan's distributed checkpoint."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path

from lrshim.formats.dcp_items import Items
from lrshim.formats.plan import KeyPath
from lrshim.formats.tensors import Tensor
from lrshim.formats.weights import Weights
from lrshim.frameworks.torch.optimizer import DistributedFiles
from lrshim.models.layout import Concatenate
from lrshim.run.saved_run import SchedulerEntry

_OF_THE_LOOP = ("optimizer.", "lr_scheduler.", "dataloader.", "train_state.", "ema.")
#: torchtitan 0.1 saves the rotary embedding's table, which every model computes anew.
ROTARY_TABLE = "freqs_cis"
_SAVED_APART = re.compile(r"optimizer\.state\.(.+\.)wqkv(\.\w+)\.step")


def saved_weights(items: Items) -> Weights:
    """Return the model's weights as the files have them. torchtitan 0.1 has them under `model`."""
    folder, own = items.index.folder, (name for name in items.names if not name.startswith(_OF_THE_LOOP))
    names = {name.removeprefix("model."): name for name in own if items.is_tensor(name)}
    names.pop(ROTARY_TABLE, None)
    places = {own: KeyPath(folder, keys=items.index.paths.get(name) or (name,)) for own, name in names.items()}
    return Weights(str(folder), {own: items.tensor(name) for own, name in names.items()}, places=places)


class TitanFiles(DistributedFiles):
    def __init__(self, entry: SchedulerEntry, root: Path, query_groups: Callable[[Mapping[str, Tensor]], int]) -> None:
        """`query_groups` gives the number of key-value heads of the model that has some weights."""
        super().__init__(entry, root)
        self._query_groups = query_groups

    @property
    def needs_a_new_checkpoint(self) -> bool:
        """True for a dense model from before 0.4, which is the release that lrshim writes for."""
        return "layers.0.feed_forward.w1.weight" in self._items.names

    @cached_property
    def weights(self) -> Weights:
        """The weights under the names of the optimizer's parameters.

        torchtitan 0.3 trains one matrix for queries, keys and values. It saves that matrix's moments as they are, and
        its weights as three matrices.
        """
        saved = saved_weights(self._items)
        fused = (found for found in map(_SAVED_APART.fullmatch, self._items.names) if found)
        parts = {f"{found[1]}wqkv{found[2]}": [f"{found[1]}w{n}{found[2]}" for n in "qkv"] for found in fused}
        parts = {name: three for name, three in parts.items() if saved.tensors.keys() >= set(three)}
        if not parts:
            return saved
        held, groups = dict(saved.tensors), self._query_groups(saved.tensors)
        for name, three in parts.items():
            matrices = [held.pop(part) for part in three]
            fuse = Concatenate(name, tuple(three), tuple(matrix.shape for matrix in matrices), groups)
            held[name] = fuse.move_weights(matrices)
        return Weights(saved.label, held)
