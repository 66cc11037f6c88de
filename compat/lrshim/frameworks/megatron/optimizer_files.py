"""The files that hold Megatron's optimizer, and what they show before any tensor is read."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lrshim.checkpoint.optimizer_files import OptimizerFiles
from lrshim.errors import CheckpointError
from lrshim.formats import dcp
from lrshim.formats.plan import KeyPath
from lrshim.frameworks.megatron import ranks
from lrshim.frameworks.megatron.model_provider import OWN_GROUPS
from lrshim.optimizer import kinds, recognition
from lrshim.run.saved_run import SavedRun

if TYPE_CHECKING:
    from lrshim.formats.dcp_items import Items
    from lrshim.formats.weights import Weights
    from lrshim.frameworks.megatron.rank_files import Joined
    from lrshim.optimizer.state import OptimizerState

PADDING = (
    "Megatron's padded vocabulary rows take part in its softmax, so the loss differs from that of the other side. "
    "To avoid that, run Megatron and its converter with --make-vocab-size-divisible-by 1."
)


class MegatronFiles(OptimizerFiles):
    padding_effect = PADDING
    # Telling which parameter each moment belongs to takes a pass over the values.
    is_quick_to_read = False

    def __init__(self, saved: SavedRun, folder: Path, top: KeyPath, arguments: Callable[[], Mapping[str, Any]]) -> None:
        """`folder` is the iteration's folder, `top` is the loop's own state, and `arguments` returns the run's."""
        super().__init__(saved.scheduler, folder)
        self._arguments = arguments
        self._embedding_lr, self._top_place = saved.config.embedding_lr.value, top

    @cached_property
    def kind(self) -> str:
        """Only the arguments tell Megatron's Muon from the other optimizers that have a momentum."""
        if all(summary.kind in recognition.ADAMS for summary in self.entry.optimizers):
            return self.summary.kind
        arguments = self._arguments()
        name = str(arguments.get("optimizer") or "adam").removeprefix("dist_")
        if name == "muon" and arguments.get("muon_scalar_optimizer", "adam") == "adam":
            return kinds.MUON.name
        return (
            self.summary.kind if name in ("adam", "sgd") else f"Megatron's {name:.40}, with another optimizer beside it"
        )

    @property
    def _is_by_rank(self) -> bool:
        return self._top_place.path.parent.name.startswith("mp_rank_")

    @property
    def _is_flat(self) -> bool:
        return any("dp_group_idx" in place.item for place in self.places) or (
            self._is_by_rank and not super().has_moments
        )

    @property
    def is_tied_to_its_ranks(self) -> bool:
        return self._is_flat and not self._is_by_rank

    @property
    def needs_a_new_checkpoint(self) -> bool:
        return self._is_by_rank or (self._is_flat and self.kind == kinds.MUON.name)

    @property
    def layout(self) -> str:
        name = f"Megatron's {'torch' if self._is_by_rank else 'torch_dist'} format"
        return f"{name}, flat" if self._is_flat else name

    @property
    def has_moments(self) -> bool:
        if self._is_by_rank:
            return super().has_moments or any(self.root.glob(f"*/{ranks.FLAT}"))
        if not dcp.is_distributed(self.root):
            return any(self.root.glob(f"*optimizer.state.{kinds.EXP_AVG}.*"))  # zarr has a folder a tensor
        from lrshim.frameworks.megatron import item_names

        return item_names.has_moments(self._items)

    @property
    def keeps_master_weights(self) -> bool:
        if self._is_by_rank:
            return self.places[0].keys.count("optimizer") > 1 or self._is_flat
        from lrshim.frameworks.megatron import item_names

        return self._is_flat or (dcp.is_distributed(self.root) and item_names.has_master_weights(self._items))

    @property
    def buffers(self) -> frozenset[str]:
        """The tensors among the weights that Megatron is known not to train."""
        from lrshim.frameworks.megatron import stacks

        return frozenset(filter(stacks.is_buffer, self.weights.tensors))

    @cached_property
    def _items(self) -> Items:
        from lrshim.formats.dcp_items import Items

        return Items(self.root)

    def _require_a_known_format(self) -> None:
        top = self._top_place
        if (top.path.is_dir() and not top.item) or not (self._is_by_rank or dcp.is_distributed(self.root)):
            raise CheckpointError(
                "lrshim reads the optimizer's state only from the torch and torch_dist formats.",
                ranks.SAVE_AS_TORCH_DIST,
                path=self.root,
            )

    @cached_property
    def _by_rank(self) -> Joined:
        from lrshim.frameworks.megatron import rank_files

        return rank_files.joined(self.root, self._arguments())

    @cached_property
    def weights(self) -> Weights:
        from lrshim.frameworks.megatron import stacks

        return self._by_rank.weights if self._is_by_rank else stacks.weights_in(self.root, self._items)

    def require_complete(self) -> None:
        from lrshim.frameworks.megatron import item_names, rank_files

        folder, top = self.root, self._top_place
        if self._is_by_rank:
            for rank in ranks.folders(folder) if self._is_flat else ():
                rank_files.buffers_at(rank / ranks.FLAT)
        elif dcp.is_distributed(folder) and (top.item or not top.path.is_dir()):
            item_names.require_both_moments(self._items)

    @property
    def _groups(self) -> Sequence[Mapping[str, Any]]:
        return self.entry.groups

    def read(self) -> OptimizerState:
        from lrshim.frameworks.megatron import groups, optimizer, torch_dist

        self._require_a_known_format()
        arguments = self._arguments()
        if rule := arguments.get(OWN_GROUPS):
            cause = f"The script's {rule:.200} chose the optimizer's groups, and nothing records their members."
            raise CheckpointError(cause, path=self.root)
        name, kind = str(arguments.get("optimizer") or "adam"), recognition.DECLARED.get(self.kind)
        if kind not in (kinds.ADAM_KIND, kinds.SGD, kinds.MUON) or (kind is kinds.ADAM_KIND and name != "adam"):
            raise recognition.not_movable(name if self.kind in recognition.ADAMS else self.kind, self.root)
        if self._is_by_rank and kind is not kinds.ADAM_KIND:
            cause = f"lrshim reads the state of Megatron's {self.kind} only from the torch_dist format."
            raise CheckpointError(cause, ranks.SAVE_AS_TORCH_DIST, path=self.root)
        if self._is_by_rank:
            # Each rank's one file has every parameter that the rank trains.
            state = torch_dist.SavedState(self._by_rank.parameters, self._by_rank.unread, is_whole=True)
        else:
            state = (
                torch_dist.in_buckets(self._items, kind is kinds.MUON)
                if self._is_flat
                else torch_dist.by_name(self._items)
            )
        saved_groups = groups.marked(self._groups, self._embedding_lr)
        return optimizer.assemble(self.root, state, saved_groups, self.places, arguments, kind)
