"""Reads Adam's state from Megatron's checkpoints."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from lrshim.errors import CheckpointError
from lrshim.formats import dcp, tensors
from lrshim.formats.dcp_items import Items
from lrshim.formats.plan import Place
from lrshim.formats.scalars import as_count
from lrshim.formats.torchfile.file import TorchFile
from lrshim.formats.torchfile.nodes import at, view
from lrshim.formats.weights import Weights
from lrshim.frameworks.megatron import groups, rank_files, ranks, stacks
from lrshim.frameworks.megatron.checkpoint import Megatron
from lrshim.optimizer import flat, kinds
from lrshim.optimizer.adam import Adam, Group, LossScale, Parameter, Settings
from lrshim.optimizer.kinds import FIRST, SECOND, IncompleteError
from lrshim.run import facts
from lrshim.run.checkpoint import Checkpoint
from lrshim.run.store import Store
from lrshim.schedule.values import DECOUPLED, is_number

_NAMED = re.compile(r"(?:chained_\d+\.)*optimizer\.state\.(exp_avg|exp_avg_sq|param|fp32_param)\.(.+)")
_BUCKET = re.compile(rf"(.*optimizer\.distributed\..*bucket_idx_\d+)\.{FIRST}")
PADDING = (
    "Megatron's padded vocabulary rows take part in its softmax, so the loss differs from that of the other side. "
    "To avoid that, run Megatron and its converter with --make-vocab-size-divisible-by 1."
)


def opened(place: Place) -> tuple[TorchFile, Any]:
    file = dcp.Index(place.path).item(place.item) if place.item else TorchFile(place.path)
    return file, at(file.root, place.keys)


class Saved(Store):
    checkpoint: Megatron

    precedence = 40
    on_padding = PADDING

    @classmethod
    def holds(cls, checkpoint: Checkpoint) -> bool:
        return isinstance(checkpoint, Megatron)

    @property
    def _is_by_rank(self) -> bool:
        return self.checkpoint.tops[0].path.parent.name.startswith("mp_rank_")

    @property
    def _is_flat(self) -> bool:
        return any("dp_group_idx" in place.item for place in self.holders) or (
            self._is_by_rank and not super().has_moments
        )

    @property
    def layout(self) -> str:
        return f"Megatron's {'torch' if self._is_by_rank else 'torch_dist'} format" + ", flat" * self._is_flat

    @property
    def has_moments(self) -> bool:
        return not self._is_by_rank or super().has_moments or any(self.checkpoint.folder.glob(f"*/{rank_files.FLAT}"))

    @property
    def keeps_masters(self) -> bool:
        return self.holders[0].keys[-2:] == ("optimizer", "optimizer") or self._is_flat

    @cached_property
    def _items(self) -> Items:
        return Items(self.checkpoint.folder)

    @cached_property
    def _top(self) -> tuple[TorchFile, Mapping[Any, Any]]:
        top = self.checkpoint.tops[0]
        if top.path.is_dir() and not top.item:
            raise CheckpointError(
                f"{top.path}: lrshim reads Adam's state from the torch and torch_dist formats. Save it as one."
            )
        file, node = opened(top)
        return file, view(node)

    def _argument(self, name: str) -> Any:
        return self._top[0].plain(view(self._top[1].get("args")).get(name))

    @cached_property
    def _by_rank(self) -> rank_files.Joined:
        if (as_count(self._argument("expert_model_parallel_size")) or 1) > 1:
            raise CheckpointError(f"{self.checkpoint.folder}: Its experts are split over ranks. Save it as torch_dist.")
        return rank_files.joined(self.checkpoint.folder)

    @cached_property
    def weights(self) -> Weights:
        return self._by_rank.weights if self._is_by_rank else stacks.weights_in(self.checkpoint.folder, self._items)

    def examined(self) -> Adam | None:
        """Telling whose each moment is takes a pass over the values, so this only looks for the files and items."""
        folder, top = self.checkpoint.folder, self.checkpoint.tops[0]
        if self._is_by_rank:
            for rank in ranks.folders(folder) if self._is_flat else ():
                rank_files.flats_in(rank / rank_files.FLAT)
        elif top.item or not top.path.is_dir():
            stems = {name.replace(SECOND, FIRST) for name in self._items.names if FIRST in name}
            needed = (name for stem in stems for name in (stem, stem.replace(FIRST, SECOND)))
            if absent := next((name for name in needed if not self._items.is_tensor(name)), None):
                raise IncompleteError(f"{folder}: It lacks {absent}. Copy the checkpoint again.")
        return None

    def read(self) -> Adam:
        label = str(self.checkpoint.folder)
        if (kind := self._argument("optimizer") or "adam") != "adam" or self.kind not in kinds.ADAMS:
            raise kinds.not_adam(self.kind if kind == "adam" else str(kind), label)
        held = (
            self._by_rank.parameters if self._is_by_rank else self._in_buckets() if self._is_flat else self._by_name()
        )
        parameters = [replace(parameter, step=self._step()) for parameter in held]
        if not parameters or not all(tensor.is_floating for parameter in parameters for tensor in parameter.whole):
            raise CheckpointError(
                f"{label}: Its optimizer's state is in a form that lrshim does not read. Save it without the "
                "precision-aware optimizer, and with --dist-ckpt-optim-fully-reshardable."
            )
        clipping = self._argument("clip_grad")
        return Adam(
            label,
            self._grouped(parameters),
            self._argument("decoupled_weight_decay") is not False,
            self._scale(),
            clipping if is_number(clipping) else None,
        )

    def _step(self) -> int:
        step = self.checkpoint.progress.optimizer_steps
        if step is None:
            file, holder = opened(self.holders[0])
            step = as_count(file.plain(at(holder, ("state", "common_step"))))
        if step is None:
            raise IncompleteError(f"{self.checkpoint.folder}: It lacks Adam's step. Use another checkpoint.")
        return step

    def _scale(self) -> LossScale | None:
        file, node = self._top[0], at(self._top[1], ("optimizer", "grad_scaler"))
        if name := next(
            (name for name in ([] if self._is_by_rank else self._items.names) if ".grad_scaler/" in name), None
        ):
            file, node = opened(Place(self.checkpoint.folder, name, (0,))) if node is None else (file, node)
        scale = file.plain(view(node).get("scale"))
        return LossScale(float(scale)) if is_number(scale) else None

    def _by_name(self) -> Iterator[Parameter]:
        items, named = self._items, {}  # type: ignore[var-annotated]
        for found in filter(None, map(_NAMED.fullmatch, items.names)):
            named.setdefault(found[2], {})[found[1].removeprefix("fp32_")] = found[0]
        for name, own in named.items():
            if not (items.is_tensor(name) and FIRST in own and SECOND in own):
                raise IncompleteError(
                    f"{items.index.folder}: {name} lacks a moment or its weight. Copy the folder again."
                )
            held = [items.tensor(item) for item in (own[FIRST], own[SECOND], own.get("param", name))]
            if {tensor.shape for tensor in held} != {self._items.tensor(name).shape}:
                return
            for layer in zip(*(stacks.layers(name, tensor) for tensor in held), strict=True):
                yield Parameter(layer[0][0], layer[0][1], layer[1][1], layer[2][1])

    def _in_buckets(self) -> Iterator[Parameter]:
        """The index has each rank's part of each weight, and a bucket has some of those parts in a row."""
        items = self._items
        buckets = [found[1] for found in map(_BUCKET.fullmatch, items.names) if found]
        if not all(
            items.is_tensor(f"{bucket}.{key}") and items.tensor(f"{bucket}.{key}").is_floating
            for bucket in buckets
            for key in (SECOND, "param")
        ):
            return
        flats = []
        for bucket in buckets:
            first, second, master = (items.tensor(f"{bucket}.{key}") for key in (FIRST, SECOND, "param"))
            flats.append(Parameter(f"{items.index.folder}/{bucket}", first, second, master))
        chunks = {name: items.chunks(name) for name in stacks.weight_names(items) if not stacks.is_buffer(name)}
        parts = {(name, corner): tile for name, own in chunks.items() for corner, tile in own}
        found = flat.found_in(flats, parts, rank_files.ALIGNMENT, is_padded_with_zeros=False)
        for name, own in chunks.items():
            pieces = [(corner, found[name, corner].whole) for corner, _ in own if (name, corner) in found]
            if pieces and len(pieces) < len(own):
                raise IncompleteError(f"{items.index.folder}: A part of {name} has no moments. Copy the folder again.")
            shape = items.tensor(name).shape
            held = [
                tensors.tiled(shape, [(corner, whole[part]) for corner, whole in pieces]) for part in range(3) if pieces
            ]
            for layer in zip(*(stacks.layers(name, tensor) for tensor in held), strict=True):
                yield Parameter(layer[0][0], layer[0][1], layer[1][1], layer[2][1])

    def _grouped(self, parameters: Iterable[Parameter]) -> tuple[Group, ...]:
        """Few formats record a parameter's group, so it follows from Megatron's rule."""
        saved = groups.marked(self.checkpoint.slot.groups, facts.known(self.checkpoint.launch).get("decoupled"))
        homes: dict[tuple[bool, bool], int] = {}
        for index, group in enumerate(saved):
            home = saved[homes.setdefault((group.get("wd_mult") == 0, bool(group.get(DECOUPLED))), index)]
            if home != group or not {"beta1", "beta2", "eps"} <= group.keys():
                raise CheckpointError(
                    f"{self.checkpoint.folder}: It has groups of the script's own, and does not say what is in "
                    "them. Leave out --optimizer."
                )
        members: list[list[Parameter]] = [[] for _ in saved]
        decays_qk = stacks.decays_qk_norms(view(self._top[1].get("args")))
        for parameter in parameters:
            is_exempt = stacks.is_exempt_from_decay(parameter.key, parameter.whole[2].shape, decays_qk)
            wanted = ((is_exempt, stacks.is_embedding(parameter.key)), (is_exempt, False), (False, False))
            members[next((homes[kind] for kind in wanted if kind in homes), 0)].append(parameter)
        settings = (Settings(g["beta1"], g["beta2"], g["eps"], g.get("weight_decay", 0.0)) for g in saved)
        return tuple(Group(own, tuple(held)) for own, held in zip(settings, members, strict=True))
