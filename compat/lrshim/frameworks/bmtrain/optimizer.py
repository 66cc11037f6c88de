"""The state of bmtrain's Adams: flat pieces with no names, in a file for each rank or gathered in one."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

from lrshim.checkpoint.optimizer_files import OptimizerFiles
from lrshim.errors import CheckpointError
from lrshim.formats import tensors
from lrshim.formats.plan import Assign, Edit, KeyPath, Replace
from lrshim.formats.tensors import Tensor
from lrshim.formats.torchfile.file import TorchFile
from lrshim.formats.torchfile.nodes import at, view
from lrshim.formats.weights import Weights
from lrshim.frameworks.torch import optimizer as torch_optimizer
from lrshim.optimizer import matching, state_dict
from lrshim.optimizer.incomplete import IncompleteError
from lrshim.optimizer.kinds import EXP_AVG, EXP_AVG_SQ
from lrshim.optimizer.names import parameter_key
from lrshim.optimizer.state import LossScale, OptimizerState, ParameterState, join_shards
from lrshim.run.saved_run import SchedulerEntry
from lrshim.schedule.values import is_number

_MASTER, WHOLE = "_param_fp32", "is_whole"
#: The offload optimizer's transfer buffers, which a save by torch's own state_dict includes.
_SCRATCH = ("_grad_fp32", "_param_fp16", "_grad_fp16")
_PRECISIONS = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32"}
_LARGEST_FP16 = 65504.0


class _Rank(NamedTuple):
    place: KeyPath
    optimizer: OptimizerState
    is_whole: bool
    groups: list[dict[str, Any]]
    #: Where the OptimManager's state is, and the scale that it saved, which is 1 with scaling off.
    manager: KeyPath
    scale: float | None


class RankFiles(OptimizerFiles):
    @classmethod
    def holds(cls, entry: SchedulerEntry) -> bool:
        is_marked = WHOLE in entry.optimizers[0].keys or any(_MASTER in held.state_keys for held in entry.optimizers)
        is_managed = entry.groups_at[0][0].place.keys[:1] == ("optimizers",)
        return is_marked or ("num_iter" in (entry.state or {}) and (is_managed or len(entry.groups_at) > 1))

    @property
    def layout(self) -> str:
        return f"bmtrain's flat pieces, in {len(self.places)} files" if len(self.places) > 1 else "bmtrain's file"

    @property
    def keeps_master_weights(self) -> bool:
        return any(_MASTER in held.state_keys or WHOLE in held.keys for held in self.entry.optimizers)

    @property
    def needs_a_new_checkpoint(self) -> bool:
        return not self._ranks[0].is_whole

    @cached_property
    def _ranks(self) -> list[_Rank]:
        places = sorted(self.places, key=lambda place: [int(n) for n in re.findall(r"\d{1,9}", place.path.name)])
        if len({place.path for place in places}) < len(places):
            raise CheckpointError("The file has several optimizers. lrshim moves only one.", path=places[0].path)
        return [_rank(place) for place in places]

    @cached_property
    def _scaled(self) -> set[int]:
        """The indexes of AdamOptimizer's fp16 parameters. Only their moments are multiplied by the loss scale."""
        pieces = (piece for rank in self._ranks for piece in enumerate(rank.optimizer.parameters))
        return {index for index, piece in pieces if piece.has_state and piece.slots[EXP_AVG].dtype == "float16"}

    def read(self) -> OptimizerState:
        ranks = self._ranks[:1] if self._ranks[0].is_whole else self._ranks
        lead = ranks[0].optimizer
        for place, optimizer, *_ in ranks:
            sizes = [[len(group.parameters) for group in one.groups] for one in (optimizer, lead)]
            if sizes[0] != sizes[1] or optimizer.step not in (0, lead.step):
                raise IncompleteError(
                    f"The file is not of the same step as {lead.label}.", "Copy the run again.", path=place.path
                )
        if self._scaled and not ranks[0].scale:
            raise CheckpointError(
                "The file's moments are multiplied by a loss scale, which it lacks.",
                "Save that beside the optimizer's state, as `loss_scale` with `loss_scale_enabled`.",
                path=lead.label,
            )
        whole = lead.with_parameters(
            map(self._joined, zip(*(rank.optimizer.parameters for rank in ranks), strict=True))
        )
        self._require_every_rank(whole)
        return replace(
            whole,
            is_decoupled=_is_decoupled(whole, self.weights) if lead.is_decoupled is None else lead.is_decoupled,
            precision=_precision(self.weights),
            unread=tuple(dict.fromkeys(name for rank in ranks for name in rank.optimizer.unread)),
        )

    def _joined(self, pieces: Sequence[ParameterState]) -> ParameterState:
        name = pieces[0].name
        if not (held := [piece for piece in pieces if piece.first_slot and piece.first_slot.size]):
            return ParameterState(name)
        whole = join_shards(held, tensors.joined)
        factor = 1 / (self._ranks[0].scale or 1) if whole.slots[EXP_AVG].dtype == "float16" else 1
        slots = {slot: tensor.cast("float32", factor) for slot, tensor in whole.slots.items()}
        return ParameterState(name, slots, whole.master, whole.step, is_flat=True)

    def _require_every_rank(self, optimizer: OptimizerState) -> None:
        sizes, last = {tensor.size for tensor in self.weights.tensors.values()}, self._ranks[-1].place.path
        if sizes and any(p.first_slot and p.first_slot.size not in sizes for p in optimizer.parameters):
            following = re.sub(r"\d{1,9}(?=\D*$)", lambda number: str(int(number[0]) + 1), last.name)
            raise IncompleteError(
                f"The pieces up to {last.name} do not add up to the weights in {self.weights.label}, so this rank's "
                "file is missing, or the run had tensor or pipeline parallelism.",
                "Copy the checkpoint again.",
                path=last.with_name(following),
            )

    def replace_state(self, optimizer: OptimizerState) -> Iterator[Edit]:
        own = self._ranks[0].optimizer
        if own.is_decoupled is None:  # torch's own optimizers record their kind, and treat every dtype alike
            require_one_kind_of_decay(optimizer, self.weights)
        # Whether the target scales its loss is the target's choice. Only the value comes from the source.
        scale = (
            self._fitting_scale(optimizer, (optimizer.loss_scale or own.loss_scale).scale) if own.loss_scale else None
        )
        scales = dict.fromkeys(self._scaled, scale or self._ranks[0].scale or 1)
        spans_by_rank, is_sharded = self._spans(optimizer)
        pieces = (piece for rank in self._ranks for piece in enumerate(rank.optimizer.parameters))
        with_master: Collection[int] = range(len(spans_by_rank[0]))
        if is_sharded:
            with_master = {index for index, piece in pieces if piece.master}
        for rank, spans in zip(self._ranks, spans_by_rank, strict=True):
            state = flat_state(optimizer, spans, scales, with_master)
            yield Replace(rank.place.below("state"), state, torch_optimizer.MOVED)
            yield Assign(rank.place, {WHOLE: not is_sharded})
            yield Assign(rank.manager, {"loss_scale": scale} if scale else {})
        yield from torch_optimizer.group_edits(self.entry.groups_at, self._ranks[0].groups, optimizer)

    def _spans(self, optimizer: OptimizerState) -> tuple[list[list[tuple[int, int]]], bool]:
        """Return the start and the size of each rank's piece of each parameter, and whether the ranks have shards."""
        sizes = [[p.first_slot.size if p.first_slot else 0 for p in rank.optimizer.parameters] for rank in self._ranks]
        wholes = [parameter.master_weights.size for parameter in optimizer.parameters]
        if [sum(column) for column in zip(*sizes, strict=True)] == wholes and not self._ranks[0].is_whole:
            starts = zip(*([0, *accumulate(column)] for column in zip(*sizes, strict=True)), strict=True)
            return [list(zip(firsts, counts, strict=True)) for firsts, counts in zip(starts, sizes, strict=False)], True
        if not self._ranks[0].is_whole:
            raise CheckpointError(
                "The file does not show which rank has which piece.",
                "Give a checkpoint that the target saved after an optimizer step, with the source's weights in its "
                "model file.",
                path=self._ranks[0].optimizer.label,
            )
        return [[(0, size) for size in wholes] for _ in self._ranks], False

    def _fitting_scale(self, optimizer: OptimizerState, scale: float) -> float:
        """Halve a loss scale until every scaled exp_avg fits in fp16, as the scaler would after an overflow."""
        moments = (
            p.slots[EXP_AVG] for index, p in enumerate(optimizer.parameters) if index in self._scaled and p.has_state
        )
        blocks = (tensors.decoded(block, moment.dtype) for moment in moments for block in moment.blocks())
        largest = max((float(abs(block).max()) for block in blocks), default=0.0)
        while scale > 1 and largest * scale > _LARGEST_FP16:
            scale /= 2
        return scale


def matrix_dtypes(weights: Weights) -> set[str]:
    return {tensor.dtype for tensor in weights.tensors.values() if len(tensor.shape) > 1 and tensor.is_floating}


def _precision(weights: Weights) -> str | None:
    """bmtrain computes in the dtype of the weights. A loss scale shows nothing, since bf16 runs can have one."""
    dtypes = matrix_dtypes(weights)
    half = dtypes - {"float32"} or dtypes
    return _PRECISIONS.get(min(half)) if len(half) == 1 else None


def _is_decoupled(optimizer: OptimizerState, weights: Weights) -> bool | None:
    """Both of bmtrain's optimizers are torch's Adam for an fp32 parameter, and AdamW for any other."""
    floating = [tensor for tensor in weights.tensors.values() if tensor.is_floating]
    kinds = {tensor.dtype != "float32" for tensor in floating}
    if len(kinds) > 1 and optimizer.has_weight_decay:
        decayed = (
            p
            for group in optimizer.groups
            if group.hyperparameters.weight_decay
            for p in group.parameters
            if p.has_state
        )
        kinds = {dtype != "float32" for parameter in decayed for dtype in _possible_dtypes(parameter, floating)}
        if len(kinds) > 1:
            raise CheckpointError(
                "bmtrain adds weight decay to the gradient of the fp32 parameters, and applies "
                "AdamW's to the others. lrshim moves only an optimizer with one kind.",
                path=weights.label,
            )
    return next(iter(kinds)) if len(kinds) == 1 else None


def _possible_dtypes(parameter: ParameterState, weights: Sequence[Tensor]) -> set[str]:
    """Return the dtypes of the weights that a parameter without a name can be."""
    if not (master := parameter.master):
        return {"float32"}  # AdamOptimizer keeps master weights for every other dtype
    alike = [weight for weight in weights if weight.size == master.size]
    if len({weight.dtype for weight in alike}) > 1:
        alike = [weight for weight in alike if matching.begin_alike(master, weight)]
    return {weight.dtype for weight in alike}


def require_one_kind_of_decay(optimizer: OptimizerState, target: Weights) -> None:
    """Refuse a target in which some parameter's dtype gives it another kind of weight decay than the source's."""
    dtypes = {parameter_key(name): tensor.dtype for name, tensor in target.tensors.items()}
    for parameter in (p for group in optimizer.groups if group.hyperparameters.weight_decay for p in group.parameters):
        dtype = dtypes.get(parameter.key)
        if dtype and (dtype != "float32") != optimizer.is_decoupled:
            ways = {False: "to the gradient (Adam, coupled)", True: "to the weights (AdamW, decoupled)"}
            raise CheckpointError(
                f"{parameter.name} is in {dtype}, so bmtrain applies its weight decay {ways[dtype != 'float32']}, and "
                f"the source applies it {ways[dtype == 'float32']}.",
                f"Give a target that has this parameter in {('bf16 or fp16' if dtype == 'float32' else 'float32')}.",
                path=target.label,
            )


def _rank(place: KeyPath) -> _Rank:
    file = TorchFile(place.path, with_tensors=True)
    manager = KeyPath(place.path, keys=place.keys[:-2] if place.keys[-2:-1] == ("optimizers",) else ())
    node, saved = at(file.root, place.keys), view(at(file.root, manager.keys))
    scale = float(scale) if is_number(scale := file.plain(saved.get("loss_scale"))) else None
    loss_scale = LossScale(scale) if scale and saved.get("loss_scale_enabled") is True else None
    optimizer = replace(state_dict.read(file, node, _MASTER, _SCRATCH), loss_scale=loss_scale)
    return _Rank(place, optimizer, view(node).get(WHOLE) is True, state_dict.groups_in(file, node), manager, scale)


def flat_state(
    optimizer: OptimizerState,
    spans: Sequence[tuple[int, int]],
    scales: Mapping[int, float],
    with_master: Collection[int],
) -> dict[int, Any]:
    """`scales` has the loss scale for each index whose moments are stored multiplied by it, with exp_avg in fp16."""
    state: dict[int, Any] = {}
    for index, (parameter, (start, count)) in enumerate(zip(optimizer.parameters, spans, strict=True)):
        if not count:
            continue
        piece = parameter.part(start, (count,))
        scale = scales.get(index, 1)
        state[index] = {
            "step": parameter.step,
            EXP_AVG: piece.slot_or_zeros(EXP_AVG).cast("float16" if index in scales else "float32", scale),
            EXP_AVG_SQ: piece.slot_or_zeros(EXP_AVG_SQ).cast("float32", scale),
            **({_MASTER: piece.master_weights.cast("float32")} if index in with_master else {}),
        }
    return state
