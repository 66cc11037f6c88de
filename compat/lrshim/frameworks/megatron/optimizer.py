"""Reads Adam's state from Megatron's checkpoints."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from lrshim.checkpoint.optimizer_files import OptimizerFiles
from lrshim.errors import CheckpointError
from lrshim.formats import dcp
from lrshim.formats.dcp_items import Items
from lrshim.formats.plan import KeyPath
from lrshim.formats.scalars import as_count
from lrshim.formats.torchfile.file import TorchFile
from lrshim.formats.torchfile.nodes import at, view
from lrshim.formats.weights import Weights
from lrshim.frameworks.megatron import groups, rank_files, ranks, stacks, torch_dist
from lrshim.optimizer import kinds
from lrshim.optimizer.kinds import IncompleteError
from lrshim.optimizer.state import Hyperparameters, LossScale, OptimizerState, ParameterGroup, ParameterState
from lrshim.run.saved_run import SavedRun
from lrshim.schedule.values import DECOUPLED, is_number

PADDING = (
    "Megatron's padded vocabulary rows take part in its softmax, so the loss differs from that of the other side. "
    "To avoid that, run Megatron and its converter with --make-vocab-size-divisible-by 1."
)


def opened(place: KeyPath) -> tuple[TorchFile, Any]:
    file = dcp.Index(place.path).item(place.item) if place.item else TorchFile(place.path)
    return file, at(file.root, place.keys)


class MegatronFiles(OptimizerFiles):
    padding_effect = PADDING
    # Telling which parameter each moment belongs to takes a pass over the values.
    is_quick_to_read = False

    def __init__(self, saved: SavedRun, folder: Path, top: KeyPath) -> None:
        """`folder` is the iteration's folder, and `top` is the dict that has `args`."""
        super().__init__(saved.scheduler, folder)
        self._embedding_lr, self._top_place = saved.config.embedding_lr.value, top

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
        # The torch format cannot be written anew in place, and the new form has no group for the embeddings.
        return self._is_flat and not self._is_by_rank and not self._embedding_lr

    @property
    def layout(self) -> str:
        name = f"Megatron's {'torch' if self._is_by_rank else 'torch_dist'} format"
        return f"{name}, flat" if self._is_flat else name

    @property
    def has_moments(self) -> bool:
        if self._is_by_rank:
            return super().has_moments or any(self.root.glob(f"*/{rank_files.FLAT}"))
        if not dcp.is_distributed(self.root):
            return any(self.root.glob(f"*optimizer.state.{kinds.EXP_AVG}.*"))  # zarr has a folder a tensor
        return torch_dist.has_moments(self._items)

    @property
    def keeps_master_weights(self) -> bool:
        if self._is_by_rank:
            return self.places[0].keys.count("optimizer") > 1 or self._is_flat
        return self._is_flat or (dcp.is_distributed(self.root) and torch_dist.has_master_weights(self._items))

    @property
    def buffers(self) -> frozenset[str]:
        """The tensors among the weights that Megatron is known not to train."""
        return frozenset(filter(stacks.is_buffer, self.weights.tensors))

    @cached_property
    def _items(self) -> Items:
        return Items(self.root)

    @cached_property
    def _top(self) -> tuple[TorchFile, Mapping[Any, Any]]:
        top = self._top_place
        if (top.path.is_dir() and not top.item) or not (self._is_by_rank or dcp.is_distributed(self.root)):
            raise CheckpointError(
                "lrshim reads Adam's state only from the torch and torch_dist formats.",
                "Resume the run in Megatron, and save it with --ckpt-format torch_dist.",
                path=self.root,
            )
        file, node = opened(top)
        return file, view(node)

    def _argument(self, name: str) -> Any:
        return self._top[0].plain(view(self._top[1].get("args")).get(name))

    @cached_property
    def _by_rank(self) -> rank_files.Joined:
        if (as_count(self._argument("expert_model_parallel_size")) or 1) > 1:
            raise CheckpointError("The model's experts are split over ranks.", "Save it as torch_dist.", path=self.root)
        return rank_files.joined(self.root)

    @cached_property
    def weights(self) -> Weights:
        return self._by_rank.weights if self._is_by_rank else stacks.weights_in(self.root, self._items)

    def require_complete(self) -> None:
        folder, top = self.root, self._top_place
        if self._is_by_rank:
            for rank in ranks.folders(folder) if self._is_flat else ():
                rank_files.buffers_at(rank / rank_files.FLAT)
        elif dcp.is_distributed(folder) and (top.item or not top.path.is_dir()):
            torch_dist.require_both_moments(self._items)

    def read(self) -> OptimizerState:
        label = str(self.root)
        if (kind := self._argument("optimizer") or "adam") != "adam" or self.kind not in kinds.ADAMS:
            raise kinds.not_adam(self.kind if kind == "adam" else str(kind), label)
        if self._is_by_rank:
            # Each rank's one file has every parameter that the rank trains.
            state = torch_dist.State(self._by_rank.parameters, self._by_rank.unread, is_whole=True)
        else:
            state = torch_dist.in_buckets(self._items) if self._is_flat else torch_dist.by_name(self._items)
        step = self._step() if state.parameters else 0
        clipping = self._argument("clip_grad")
        return OptimizerState(
            label,
            self._grouped(replace(parameter, step=step) for parameter in state.parameters),
            is_decoupled=self._argument("decoupled_weight_decay") is not False,
            loss_scale=self._loss_scale(),
            clipping=clipping if is_number(clipping) else None,
            precision=self._precision(),
            unread=state.unread,
            lists_members=state.is_whole,
        )

    def _precision(self) -> str | None:
        flags = {name: self._argument(name) for name in ("bf16", "fp16")}
        if enabled := next((name for name, flag in flags.items() if flag is True), None):
            return enabled
        return "fp32" if all(flag is False for flag in flags.values()) else None

    def _step(self) -> int:
        """A fused Adam counts in its groups. For torch's, Megatron saves one step beside the state."""
        # The loop's own count will not do in its place, since that includes the steps that a loss scaler skipped.
        for file, holder in map(opened, self.places):
            state = view(at(holder, ["state"]))
            nodes = [*at(holder, ["param_groups"]), *islice(state.values(), 1)]
            saved = (state.get("common_step"), *(view(node).get("step") for node in nodes))
            if counts := [count for count in map(as_count, map(file.plain, saved)) if count is not None]:
                return max(counts)
        raise IncompleteError("The checkpoint lacks Adam's step.", "Use another one.", path=self.root)

    def _loss_scale(self) -> LossScale | None:
        if is_number(constant := self._argument("loss_scale")) and constant and self._precision() != "fp32":
            return LossScale(float(constant), is_dynamic=False)
        # The scaler is saved beside the groups: in the same dict, or in the next item.
        holder = self.places[0]
        place = holder._replace(keys=(*holder.keys[:-1], "grad_scaler"))
        if "dp_group_idx" in holder.item:
            item = holder.item.replace(".optimizer/", ".grad_scaler/")
            if item not in self._items.names:
                return None
            place = holder._replace(item=item)
        file, node = opened(place)
        state = view(file.plain(node))
        if (scale := state.get("scale")) is None or not is_number(scale):
            return None
        window, count = as_count(self._argument("loss_scale_window")), as_count(state.get("growth_tracker"))
        return LossScale(float(scale), True, window, 2.0, 0.5, count or 0)  # Megatron has no flags for the factors

    def _grouped(self, parameters: Iterable[ParameterState]) -> tuple[ParameterGroup, ...]:
        """Few formats record a parameter's group, so it follows from Megatron's rule."""
        saved = groups.marked(self.entry.groups, self._embedding_lr)
        homes: dict[tuple[bool, bool], int] = {}
        for index, group in enumerate(saved):
            home = saved[homes.setdefault((group.get("wd_mult") == 0, bool(group.get(DECOUPLED))), index)]
            if home != group or not {"beta1", "beta2", "eps"} <= group.keys():
                raise CheckpointError(
                    "The optimizer has groups of the script's own. The checkpoint does not say which parameters are in "
                    "them.",
                    path=self.root,
                )
        members: list[list[ParameterState]] = [[] for _ in saved]
        decays_qk = stacks.decays_qk_norms(view(self._top[1].get("args")))
        for parameter in parameters:
            is_exempt = stacks.is_exempt_from_decay(parameter.key, parameter.master_weights.shape, decays_qk)
            wanted = ((is_exempt, stacks.is_embedding(parameter.key)), (is_exempt, False), (False, False))
            members[next((homes[kind] for kind in wanted if kind in homes), 0)].append(parameter)
        settings = (Hyperparameters(g["beta1"], g["beta2"], g["eps"], g.get("weight_decay", 0.0)) for g in saved)
        return tuple(ParameterGroup(own, tuple(held)) for own, held in zip(settings, members, strict=True))
