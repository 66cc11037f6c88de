"""The state of bmtrain's Adams: flat pieces with no names, in a file for each rank or gathered in one."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

from lrshim.errors import CheckpointError
from lrshim.formats import tensors
from lrshim.formats.plan import Assign, Edit, Place, Plan, Replace
from lrshim.formats.torchfile.file import TorchFile
from lrshim.formats.torchfile.nodes import at, view
from lrshim.formats.weights import Weights
from lrshim.frameworks.torch import receivers, stores
from lrshim.optimizer import state_dict
from lrshim.optimizer.adam import Adam, LossScale, Parameter
from lrshim.optimizer.kinds import FIRST, SECOND, IncompleteError
from lrshim.optimizer.matching import Matched
from lrshim.run.checkpoint import Checkpoint
from lrshim.run.exported import Export
from lrshim.run.receiver import Models, Receiver
from lrshim.run.store import Store
from lrshim.schedule.values import is_number

_MASTER, _WHOLE, _FILE = "_param_fp32", "is_whole", "model.opt"


class _Rank(NamedTuple):
    place: Place
    adam: Adam
    is_whole: bool


class Pieces(Store):
    precedence = 50

    @classmethod
    def holds(cls, checkpoint: Checkpoint) -> bool:
        slot = checkpoint.slot
        is_marked = _WHOLE in slot.holdings[0].keys or any(_MASTER in held.state_keys for held in slot.holdings)
        is_managed = slot.groups_at[0][0].place.keys[:1] == ("optimizers",)
        return is_marked or ("num_iter" in (slot.state or {}) and (is_managed or len(slot.groups_at) > 1))

    @property
    def layout(self) -> str:
        return f"bmtrain's flat pieces, in {len(self.holders)} files" if len(self.holders) > 1 else "bmtrain's file"

    @property
    def keeps_masters(self) -> bool:
        return any(_MASTER in held.state_keys or _WHOLE in held.keys for held in self.checkpoint.slot.holdings)

    @cached_property
    def _ranks(self) -> list[_Rank]:
        places = sorted(self.holders, key=lambda place: [int(n) for n in re.findall(r"\d{1,9}", place.path.name)])
        if len({place.path for place in places}) < len(places):
            raise CheckpointError(f"{places[0].path}: It has several optimizers. Convert without --optimizer.")
        return [_rank(place) for place in places]

    @cached_property
    def _is_scaled(self) -> bool:
        """AdamOptimizer keeps an fp16 parameter's moments multiplied by the loss scale."""
        return any(p.first and p.first.dtype == "float16" for rank in self._ranks for p in rank.adam.parameters)

    def read(self) -> Adam:
        ranks = self._ranks[:1] if self._ranks[0].is_whole else self._ranks
        lead = ranks[0].adam
        for place, adam, _ in ranks:
            sizes = [[len(group.parameters) for group in one.groups] for one in (adam, lead)]
            if sizes[0] != sizes[1] or adam.step not in (0, lead.step):
                raise IncompleteError(
                    f"{place.path}: It is not of the same update as {lead.label}. Copy the run again."
                )
        if self._is_scaled and not lead.loss_scale:
            raise CheckpointError(
                f"{lead.label}: Its moments are multiplied by a loss scale, which it lacks. Save that beside the "
                "optimizer's state, as `loss_scale` with `loss_scale_enabled`."
            )
        whole = lead.with_each(map(self._joined, zip(*(rank.adam.parameters for rank in ranks), strict=True)))
        self._require_every_rank(whole)
        return replace(whole, is_decoupled=_is_decoupled(self.weights)) if lead.is_decoupled is None else whole

    def _joined(self, pieces: Sequence[Parameter]) -> Parameter:
        if not (held := [piece for piece in pieces if piece.first and piece.first.size]):
            return Parameter()
        first, second, master = (
            tensors.joined(parts) if all(parts) else None
            for parts in zip(*((piece.first, piece.second, piece.master) for piece in held), strict=True)
        )
        assert first
        assert second
        factor = 1 / (self._ranks[0].adam.loss_scale or LossScale(1)).scale if first.dtype == "float16" else 1
        return Parameter(
            None, first.cast("float32", factor), second.cast("float32", factor), master, held[0].step, is_flat=True
        )

    def _require_every_rank(self, adam: Adam) -> None:
        sizes, last = {tensor.size for tensor in self.weights.tensors.values()}, self._ranks[-1].place.path
        if sizes and any(p.first and p.first.size not in sizes for p in adam.parameters):
            following = re.sub(r"\d{1,9}(?=\D*$)", lambda number: str(int(number[0]) + 1), last.name)
            raise IncompleteError(
                f"{last.with_name(following)}: The pieces up to {last.name} do not add up to the weights in "
                f"{self.weights.label}, so this rank's file is missing, or the run had tensor or pipeline parallelism. "
                "Copy the checkpoint again."
            )

    def edits(self, adam: Adam) -> Iterator[Edit]:
        own = self._ranks[0].adam
        scale = (adam.loss_scale or own.loss_scale).scale if own.loss_scale else None
        sizes = [[p.first.size if p.first else 0 for p in rank.adam.parameters] for rank in self._ranks]
        wholes = [parameter.whole[2].size for parameter in adam.parameters]
        is_cut = [sum(column) for column in zip(*sizes, strict=True)] == wholes and not self._ranks[0].is_whole
        if not (is_cut or _WHOLE in self.holding.keys):
            raise CheckpointError(
                f"{own.label}: It does not show which rank has which piece. Give a checkpoint that the target saved "
                "after an update, with the source's weights in its model file."
            )
        starts = list(zip(*([0, *accumulate(column)] for column in zip(*sizes, strict=True)), strict=True))
        for rank, firsts, counts in zip(self._ranks, starts, sizes, strict=False):
            spans = zip(firsts, counts, strict=True) if is_cut else ((0, size) for size in wholes)
            state = _state(adam, list(spans), (scale or 1) if self._is_scaled else 1, self.keeps_masters)
            yield Replace(rank.place.below("state"), state, stores.MOVED)
            yield Assign(rank.place, {_WHOLE: not is_cut})
            yield Assign(Place(rank.place.path), {"loss_scale": scale} if scale else {})
        yield from stores.setting_edits(self, adam)


def _is_decoupled(weights: Weights) -> bool | None:
    """Both of its optimizers are torch's Adam for fp32 parameters, and AdamW for any others."""
    kinds = {t.dtype != "float32" for t in weights.tensors.values() if len(t.shape) > 1 and t.is_floating}
    if len(kinds) > 1:
        raise CheckpointError(
            f"{weights.label}: bmtrain adds weight decay to the gradient of its fp32 matrices, and decays the others "
            "apart. No one optimizer does both, so leave out --optimizer."
        )
    return next(iter(kinds), None)


def _rank(place: Place) -> _Rank:
    file = TorchFile(place.path, with_tensors=True)
    node, top = at(file.root, place.keys), view(file.root)
    scale = file.plain(top.get("loss_scale")) if top.get("loss_scale_enabled") is True else None
    adam = replace(state_dict.read(file, node, _MASTER), loss_scale=LossScale(scale) if is_number(scale) else None)
    return _Rank(place, adam, view(node).get(_WHOLE) is True)


def _state(adam: Adam, spans: Sequence[tuple[int, int]], scale: float, with_masters: bool) -> dict[int, Any]:
    state: dict[int, Any] = {}
    for index, (parameter, (start, count)) in enumerate(zip(adam.parameters, spans, strict=True)):
        first, second, master = (tensor.part(start, (count,)) for tensor in parameter.whole)
        entry = {"step": parameter.step, FIRST: first.cast("float32", scale), SECOND: second.cast("float32", scale)}
        state |= {index: {**entry, **({_MASTER: master.cast("float32")} if with_masters else {})}} if count else {}
    return state


class Gathered(Receiver):
    """What an OptimManager saves of an AdamOffloadOptimizer, in the form that loads on any number of ranks."""

    @property
    def is_decoupled(self) -> bool | None:
        return _is_decoupled(self.weights)

    def plan(self, export: Export, matched: Matched, models: Models) -> Plan:
        root, adam = receivers.folder_of(self), matched.adam
        groups = state_dict.new(adam, export.conversion.param_groups, None)["param_groups"]
        groups = [{key: group[key] for key in ("lr", "betas", "eps", "weight_decay", "params")} for group in groups]
        spans = [(0, parameter.whole[2].size) for parameter in adam.parameters]
        manager = {
            "optimizers": [{"state": _state(adam, spans, 1, with_masters=True), "param_groups": groups, _WHOLE: True}],
            "lr_schedulers": [export.conversion.state_dict],
            "loss_scale": adam.loss_scale.scale if adam.loss_scale else 1,
            "loss_scale_enabled": bool(adam.loss_scale),
        }
        how = receivers.how_to_build(adam, "AdamOffloadOptimizer")
        note = f"{how} On every rank, give {_FILE} to the OptimManager's load_state_dict."
        return Plan(root, (Replace(Place(root / _FILE), manager, receivers.NEW),), (note,))
