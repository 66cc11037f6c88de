"""The state of bmtrain's Adams: flat pieces with no names, in a file for each rank or gathered in one."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

from lrshim.errors import CheckpointError
from lrshim.formats import tensors
from lrshim.formats.plan import Assign, Edit, Place, Plan, Replace
from lrshim.formats.tensors import Tensor
from lrshim.formats.torchfile.file import TorchFile
from lrshim.formats.torchfile.nodes import at, view
from lrshim.formats.weights import Weights
from lrshim.frameworks.torch import receivers, stores
from lrshim.optimizer import matching, state_dict
from lrshim.optimizer.kinds import EXP_AVG, EXP_AVG_SQ, IncompleteError
from lrshim.optimizer.matching import MatchedState
from lrshim.optimizer.names import parameter_key
from lrshim.optimizer.state import LossScale, OptimizerState, ParameterState, join_shards
from lrshim.run.checkpoint import Checkpoint
from lrshim.run.exported import Export
from lrshim.run.receiver import Models, Receiver
from lrshim.run.store import Store
from lrshim.schedule.values import is_number

_MASTER, _WHOLE, _FILE = "_param_fp32", "is_whole", "model.opt"
#: The offload optimizer's transfer buffers, which a save by torch's own state_dict includes.
_SCRATCH = ("_grad_fp32", "_param_fp16", "_grad_fp16")
_PRECISIONS = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32"}
#: Where a loss scale starts if the source has none. It is the start of torch's GradScaler too.
_FIRST_SCALE = 65536.0
_LARGEST_FP16 = 65504.0

_WEIGHTS = "model.pt"


class _Rank(NamedTuple):
    place: Place
    adam: OptimizerState
    is_whole: bool
    groups: list[dict[str, Any]]
    #: Where the OptimManager's state is, and the scale that it saved, which is 1 with scaling off.
    manager: Place
    scale: float | None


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
            raise CheckpointError(f"{places[0].path}: The file has several optimizers. lrshim moves only one.")
        return [_rank(place) for place in places]

    @cached_property
    def _scaled(self) -> set[int]:
        """The indexes of AdamOptimizer's fp16 parameters. Only their moments are multiplied by the loss scale."""
        pieces = (piece for rank in self._ranks for piece in enumerate(rank.adam.parameters))
        return {index for index, piece in pieces if piece.has_state and piece.slots[EXP_AVG].dtype == "float16"}

    def read(self) -> OptimizerState:
        ranks = self._ranks[:1] if self._ranks[0].is_whole else self._ranks
        lead = ranks[0].adam
        for place, adam, *_ in ranks:
            sizes = [[len(group.parameters) for group in one.groups] for one in (adam, lead)]
            if sizes[0] != sizes[1] or adam.step not in (0, lead.step):
                raise IncompleteError(
                    f"{place.path}: It is not of the same update as {lead.label}. Copy the run again."
                )
        if self._scaled and not ranks[0].scale:
            raise CheckpointError(
                f"{lead.label}: Its moments are multiplied by a loss scale, which it lacks. Save that beside the "
                "optimizer's state, as `loss_scale` with `loss_scale_enabled`."
            )
        whole = lead.with_parameters(map(self._joined, zip(*(rank.adam.parameters for rank in ranks), strict=True)))
        self._require_every_rank(whole)
        return replace(
            whole,
            is_decoupled=_is_decoupled(whole, self.weights) if lead.is_decoupled is None else lead.is_decoupled,
            precision=_precision(self.weights),
            unread=tuple(dict.fromkeys(name for rank in ranks for name in rank.adam.unread)),
        )

    def _joined(self, pieces: Sequence[ParameterState]) -> ParameterState:
        name = pieces[0].name
        if not (held := [piece for piece in pieces if piece.first_slot and piece.first_slot.size]):
            return ParameterState(name)
        whole = join_shards(held, tensors.joined)
        factor = 1 / (self._ranks[0].scale or 1) if whole.slots[EXP_AVG].dtype == "float16" else 1
        slots = {slot: tensor.cast("float32", factor) for slot, tensor in whole.slots.items()}
        return ParameterState(name, slots, whole.master, whole.step, is_flat=True)

    def _require_every_rank(self, adam: OptimizerState) -> None:
        sizes, last = {tensor.size for tensor in self.weights.tensors.values()}, self._ranks[-1].place.path
        if sizes and any(p.first_slot and p.first_slot.size not in sizes for p in adam.parameters):
            following = re.sub(r"\d{1,9}(?=\D*$)", lambda number: str(int(number[0]) + 1), last.name)
            raise IncompleteError(
                f"{last.with_name(following)}: The pieces up to {last.name} do not add up to the weights in "
                f"{self.weights.label}, so this rank's file is missing, or the run had tensor or pipeline parallelism. "
                "Copy the checkpoint again."
            )

    def edits(self, adam: OptimizerState) -> Iterator[Edit]:
        own = self._ranks[0].adam
        if own.is_decoupled is None:  # torch's own optimizers record their kind, and treat every dtype alike
            _require_one_kind_of_decay(adam, self.weights)
        # Whether the target scales its loss is the target's choice. Only the value comes from the source.
        scale = self._fitting_scale(adam, (adam.loss_scale or own.loss_scale).scale) if own.loss_scale else None
        scales = dict.fromkeys(self._scaled, scale or self._ranks[0].scale or 1)
        sizes = [[p.first_slot.size if p.first_slot else 0 for p in rank.adam.parameters] for rank in self._ranks]
        wholes = [parameter.master_weights.size for parameter in adam.parameters]
        is_cut = [sum(column) for column in zip(*sizes, strict=True)] == wholes and not self._ranks[0].is_whole
        if not (is_cut or _WHOLE in self.holding.keys):
            raise CheckpointError(
                f"{own.label}: It does not show which rank has which piece. Give a checkpoint that the target saved "
                "after an update, with the source's weights in its model file."
            )
        pieces = (piece for rank in self._ranks for piece in enumerate(rank.adam.parameters))
        with_masters = {index for index, piece in pieces if piece.master} if is_cut else range(len(wholes))
        starts = list(zip(*([0, *accumulate(column)] for column in zip(*sizes, strict=True)), strict=True))
        for rank, firsts, counts in zip(self._ranks, starts, sizes, strict=False):
            spans = zip(firsts, counts, strict=True) if is_cut else ((0, size) for size in wholes)
            state = _state(adam, list(spans), scales, with_masters)
            yield Replace(rank.place.below("state"), state, stores.MOVED)
            yield Assign(rank.place, {_WHOLE: not is_cut})
            yield Assign(rank.manager, {"loss_scale": scale} if scale else {})
        yield from stores.group_edits(self.checkpoint.slot.groups_at, self._ranks[0].groups, adam)

    def _fitting_scale(self, adam: OptimizerState, scale: float) -> float:
        """Halve a loss scale until every scaled exp_avg fits in fp16, as the scaler would after an overflow."""
        moments = (p.slots[EXP_AVG] for index, p in enumerate(adam.parameters) if index in self._scaled and p.has_state)
        blocks = (tensors.decoded(block, moment.dtype) for moment in moments for block in moment.blocks())
        largest = max((float(abs(block).max()) for block in blocks), default=0.0)
        while scale > 1 and largest * scale > _LARGEST_FP16:
            scale /= 2
        return scale


def _matrix_dtypes(weights: Weights) -> set[str]:
    return {tensor.dtype for tensor in weights.tensors.values() if len(tensor.shape) > 1 and tensor.is_floating}


def _precision(weights: Weights) -> str | None:
    """bmtrain computes in the dtype of the weights. A loss scale shows nothing, since bf16 runs can have one."""
    dtypes = _matrix_dtypes(weights)
    half = dtypes - {"float32"} or dtypes
    return _PRECISIONS.get(min(half)) if len(half) == 1 else None


def _is_decoupled(adam: OptimizerState, weights: Weights) -> bool | None:
    """Both of bmtrain's optimizers are torch's Adam for an fp32 parameter, and AdamW for any other."""
    floating = [tensor for tensor in weights.tensors.values() if tensor.is_floating]
    kinds = {tensor.dtype != "float32" for tensor in floating}
    if len(kinds) > 1 and adam.has_weight_decay:
        decayed = (
            p for group in adam.groups if group.hyperparameters.weight_decay for p in group.parameters if p.has_state
        )
        kinds = {dtype != "float32" for parameter in decayed for dtype in _possible_dtypes(parameter, floating)}
        if len(kinds) > 1:
            raise CheckpointError(
                f"{weights.label}: bmtrain adds weight decay to the gradient of the fp32 parameters, and applies "
                "AdamW's to the others. lrshim moves only an optimizer with one kind."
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


def _require_one_kind_of_decay(adam: OptimizerState, target: Weights) -> None:
    """Refuse a target in which some parameter's dtype gives it another kind of weight decay than the source's."""
    dtypes = {parameter_key(name): tensor.dtype for name, tensor in target.tensors.items()}
    for parameter in (p for group in adam.groups if group.hyperparameters.weight_decay for p in group.parameters):
        dtype = dtypes.get(parameter.key)
        if dtype and (dtype != "float32") != adam.is_decoupled:
            ways = ("to the gradient (Adam, coupled)", "to the weights (AdamW, decoupled)")
            raise CheckpointError(
                f"{target.label}: {parameter.name} is in {dtype}, so bmtrain applies its weight decay "
                f"{ways[dtype != 'float32']}, and the source applies it {ways[dtype == 'float32']}. Give a target that "
                f"has this parameter in {'bf16 or fp16' if dtype == 'float32' else 'float32'}."
            )


def _rank(place: Place) -> _Rank:
    file = TorchFile(place.path, with_tensors=True)
    manager = Place(place.path, keys=place.keys[:-2] if place.keys[-2:-1] == ("optimizers",) else ())
    node, saved = at(file.root, place.keys), view(at(file.root, manager.keys))
    scale = float(scale) if is_number(scale := file.plain(saved.get("loss_scale"))) else None
    loss_scale = LossScale(scale) if scale and saved.get("loss_scale_enabled") is True else None
    adam = replace(state_dict.read(file, node, _MASTER, _SCRATCH), loss_scale=loss_scale)
    return _Rank(place, adam, view(node).get(_WHOLE) is True, state_dict.groups_in(file, node), manager, scale)


def _state(
    adam: OptimizerState, spans: Sequence[tuple[int, int]], scales: Mapping[int, float], with_masters: Collection[int]
) -> dict[int, Any]:
    """`scales` has the loss scale for each index whose moments are stored multiplied by it, with exp_avg in fp16."""
    state: dict[int, Any] = {}
    for index, (parameter, (start, count)) in enumerate(zip(adam.parameters, spans, strict=True)):
        if not count:
            continue
        piece = parameter.part(start, (count,))
        scale = scales.get(index, 1)
        state[index] = {
            "step": parameter.step,
            EXP_AVG: piece.slot_or_zeros(EXP_AVG).cast("float16" if index in scales else "float32", scale),
            EXP_AVG_SQ: piece.slot_or_zeros(EXP_AVG_SQ).cast("float32", scale),
            **({_MASTER: piece.master_weights.cast("float32")} if index in with_masters else {}),
        }
    return state


class Gathered(Receiver):
    """What an OptimManager saves of an AdamOffloadOptimizer, in the form that loads on any number of ranks."""

    @property
    def is_decoupled(self) -> bool | None:
        kinds = {dtype != "float32" for dtype in _matrix_dtypes(self.weights)}
        return next(iter(kinds)) if len(kinds) == 1 else None

    def _loss_scale(self, adam: OptimizerState) -> LossScale | None:
        """A load replaces the script's own choice, so fp16 weights need a scale here even if the source has none."""
        if any(tensor.dtype == "float16" for tensor in self.weights.tensors.values()):
            return adam.loss_scale or LossScale(_FIRST_SCALE)
        return None if adam.precision == "fp16" else adam.loss_scale

    def loadable(self, matched: MatchedState, models: Models) -> Weights:
        """`bmtrain.load` takes one torch file."""
        entry = self.weights.entry
        if not self.checkpoint.root.is_dir() or (entry and entry.suffix in (".pt", ".pth", ".bin", ".ckpt")):
            return self.weights
        return self.saved_anew(_WEIGHTS, with_tied_names=True)

    def requirements(self, export: Export, matched: MatchedState) -> Mapping[str, Any]:
        return _manager_arguments(self._loss_scale(matched.optimizer))

    def plan(self, export: Export, matched: MatchedState, models: Models) -> Plan:
        root, adam = receivers.folder_of(self), matched.optimizer
        _require_one_kind_of_decay(adam, self.weights)
        keys = ("lr", "betas", "eps", "weight_decay", "params", state_dict.NAMES)
        groups = state_dict.new(adam, export.conversion.param_groups, None)["param_groups"]
        groups = [{key: group[key] for key in keys if key in group} for group in groups]
        spans, scale = [(0, parameter.master_weights.size) for parameter in adam.parameters], self._loss_scale(adam)
        manager = {
            "optimizers": [{"state": _state(adam, spans, {}, range(len(spans))), "param_groups": groups, _WHOLE: True}],
            "lr_schedulers": [export.conversion.state_dict],
            "loss_scale": scale.scale if scale else 1,
            "loss_scale_enabled": bool(scale),
        }
        how = receivers.how_to_build(adam, "AdamOffloadOptimizer")
        notes = [f"{how} On every rank, give {_FILE} to the OptimManager's load_state_dict."]
        if scale and not adam.loss_scale:
            notes.append(f"The source has no loss scale, so the fp16 target's starts at {scale.scale:g}.")
        if arguments := ", ".join(f"{name}={value:g}" for name, value in _manager_arguments(scale).items()):
            notes.append(f"To scale the loss as the source does, build the OptimManager with {arguments}.")
        rewritten = self.weights.replacing({}, "") if self.weights.home else ()
        return Plan(root, (Replace(Place(root / _FILE), manager, receivers.NEW), *rewritten), tuple(notes))


def _manager_arguments(scale: LossScale | None) -> dict[str, float]:
    """Return the settings of a loss scale that an OptimManager takes in its constructor, and does not load."""
    if scale and not scale.is_dynamic:
        return {"min_loss_scale": scale.scale, "max_loss_scale": scale.scale}
    settings = {"loss_scale_steps": scale.growth_interval, "loss_scale_factor": scale.growth_factor} if scale else {}
    return {name: value for name, value in settings.items() if value}
