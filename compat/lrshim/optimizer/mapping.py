"""Moves Adam's state as a converter has moved the weights. The moves are read off the weights themselves."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from lrshim.errors import CheckpointError
from lrshim.formats import rearranged, tensors
from lrshim.formats.tensors import Tensor, Values
from lrshim.formats.weights import Weights
from lrshim.optimizer import lines, matching, placing, ties
from lrshim.optimizer.lines import SINGLES, Catalogue, Cut
from lrshim.optimizer.matching import MatchedState
from lrshim.optimizer.names import parameter_key, strip_wrappers
from lrshim.optimizer.naming import Model
from lrshim.optimizer.placing import ABSENT, PADDING, TIED, Placement
from lrshim.optimizer.state import OptimizerState, ParameterState


def by_values(adam: OptimizerState, own: Weights, target: Weights, model: Model) -> MatchedState:
    """`adam` has its masters, and `model` says which of the target's weights may be parameters."""
    return _Map(adam, own, target, model).matched()


def has_every_matrix(own: Mapping[str, Tensor], target: Mapping[str, Tensor]) -> bool:
    """Whether each of the target's matrices is made of the source's rows or columns, apart from some padding."""
    source = Catalogue({key: tensor.shape for key, tensor in own.items()}, lambda key, precision: own[key])
    precisions = lines.precisions(target)
    narrowest = min(lines.precisions(own).values(), key=lambda dtype: dtype == "float32")
    matrices = {name: tensor for name, tensor in target.items() if len(tensor.shape) > 1}
    for name, tensor in (matrices or target).items():
        precision = precisions[tensor.dtype] if precisions[tensor.dtype] != "float32" else narrowest
        placement = placing.looked_up(name, tensor, precision, source)
        placing.mark_padding(placement, source)
        if (placement.numbers == ABSENT).mean() > 0.5:
            return False
    return True


class _Map:
    def __init__(self, adam: OptimizerState, own: Weights, target: Weights, model: Model) -> None:
        self.adam, self.target, self.model = adam, target, model
        self.trained = {parameter.key: parameter for parameter in adam.parameters}
        self.group_of = {key: index for index, group in enumerate(adam.groups) for key in group.keys}
        self.own = matching.distinct_weights(adam, own)
        shapes = {key: tensor.shape for key, tensor in self.own.items()}
        self.source = Catalogue(
            {**shapes, **{key: p.master_weights.shape for key, p in self.trained.items() if p.master_weights.size}},
            self._compared,
        )
        wanted = set(map(parameter_key, model.shapes))
        #: The name that the model has for each of the target's weights.
        self.names = {name: model.ties.get(strip_wrappers(name), strip_wrappers(name)) for name in target.tensors}
        held = {self.names[name]: tensor for name, tensor in target.tensors.items()}
        self.held = {name: t for name, t in held.items() if parameter_key(name) in wanted and t.size and t.is_floating}
        self._places: dict[str, tuple[list[Cut], Values, Values]] = {}

    def _compared(self, key: str, precision: str) -> Tensor:
        """A converter starts from the weights, which are a rounding of the masters."""
        weight, master = self.own.get(key), self.trained[key].master_weights if key in self.trained else None
        is_rounded = weight and weight.width == 2 and precision != "float32"
        return weight if weight and (not master or (is_rounded and weight.size == master.size)) else master  # type: ignore[return-value]

    def matched(self) -> MatchedState:
        placements = self._placements()
        dropped = self._require_each_line_once(placements)
        groups: list[list[ParameterState]] = [[] for _ in self.adam.groups]
        masters = {}
        for placement in (placement for placement in placements if placement.is_settled):
            self._prove(placement)
            if (group := self._group(placement)) is not None:
                groups[group].append(parameter := self._parameter(placement))
                masters[placement.cut.name] = (parameter.master_weights, placement.precision)
        moved = tuple(replace(old, parameters=tuple(new)) for old, new in zip(self.adam.groups, groups, strict=True))
        found = ((name, masters.get(own)) for name, own in self.names.items())
        rounded = {name: held[0] for name, held in found if held and held[0].dtype != held[1]}
        added = [(p.cut.name, int((p.numbers == PADDING).sum())) for p in placements if p.numbers[-1] == PADDING]
        padding = [f"{name} has {count} rows of padding that the source lacks." for name, count in added]
        padding += [f"The target lacks the last {count} rows of the source's {name}." for name, count in dropped]
        return MatchedState(replace(self.adam, groups=moved), rounded, tuple(padding))

    def _placements(self) -> list[Placement]:
        precision = lines.precisions(self.held)
        found: dict[str, Placement] = {}
        by_parent: dict[str, list[Placement]] = {}
        for name, tensor in self.held.items():
            found[name] = placement = placing.looked_up(name, tensor, precision[tensor.dtype], self.source)
            placing.mark_padding(placement, self.source)
            if placement.is_settled:
                placement.forget_hashes()
            by_parent.setdefault(placing.parent_of(name), []).append(placement)
        ties.settle(list(found.values()), self.source, self._are_alike)
        singles: dict[str, list[Cut]] = {}
        for cut in (cut for cut in self.source.cuts if cut.kind == SINGLES):
            singles.setdefault(placing.parent_of(cut.name), []).append(cut)
        for name, placement in found.items():
            if not placement.is_settled:
                beside = by_parent[placing.parent_of(name)]
                found[name] = (
                    placing.following(name, self.held[name], placement.precision, beside, self.source, singles)
                    or placement
                )
        self.source.forget_hashes()
        for placement in found.values():
            placement.forget_hashes()
        return list(found.values())

    def _located(self, placement: Placement) -> tuple[list[Cut], Values, Values]:
        """Kept, so that a master and its moments share the arrays."""
        if (name := placement.cut.name) not in self._places:
            self._places[name] = self.source.located(placement.numbers[placement.numbers >= 0])
        return self._places[name]

    def _are_alike(self, numbers: Values) -> bool:
        cuts, which, rows = self.source.located(numbers)
        if len({(self.group_of.get(cut.name), cut.shift) for cut in cuts}) > 1:
            return False
        if cuts[0].name not in self.trained:
            return True
        states = [self.trained[cut.name].with_all_slots(self.adam.kind).all_tensors() for cut in cuts]
        for parts in zip(*states, strict=True):
            held = rearranged.gathered(list(map(Cut.lines_of, cuts, parts)), which, rows)
            if len(np.unique(Cut("", (held.size // cuts[0].width, cuts[0].width)).hashes(held, held.dtype))) > 1:
                return False
        return True

    def _require_each_line_once(self, placements: list[Placement]) -> list[tuple[str, int]]:
        """Gives the rows that are dropped from the end of a tensor of the source's."""
        uses: dict[str, list[tuple[Placement, Cut, Values]]] = {
            key: [] for key, p in self.trained.items() if p.master_weights.size
        }
        for placement in (placement for placement in placements if placement.is_settled):
            cuts, which, rows = self._located(placement)
            for index, cut in enumerate(cuts):
                uses.get(cut.name, []).append((placement, cut, rows[which == index]))
        unsettled = [placement for placement in placements if not placement.is_settled]
        dropped = []
        for key, own in uses.items():
            taken = np.sort(np.concatenate([rows for _, _, rows in own])) if own else np.empty(0)
            if len({cut for _, cut, _ in own}) > 1 or (np.diff(taken) == 0).any():
                users = " and ".join(list(dict.fromkeys(placement.cut.name for placement, _, _ in own))[:2])
                raise CheckpointError(
                    f"{self.target.label}: The source's {key} is in it more than once, in {users}. A converter has "
                    "untied or repeated it, so the two would part. Give a model that is tied as the source is."
                )
            if own and len(taken) == own[0][1].count:
                continue
            is_head = len(own) == 1 and np.array_equal(own[0][2], np.arange(own[0][0].cut.count))
            if unsettled or not is_head:
                raise self._unplaced(unsettled, key)
            dropped.append((key, own[0][1].count - len(taken)))
        if unsettled and self.model.groups:
            raise self._unplaced(unsettled, "")
        return dropped

    def _unplaced(self, unsettled: list[Placement], key: str) -> CheckpointError:
        if absent := next((placement for placement in unsettled if ABSENT in placement.numbers), None):
            return matching.OtherWeightsError(self.adam, self.target, absent.cut.name)
        if tied := next((placement for placement in unsettled if TIED in placement.numbers), None):
            return CheckpointError(
                f"{self.target.label}: Its {tied.cut.name} has the same values as several parts of the source, and "
                "nothing shows whose moments it should get. Convert a later checkpoint, or its weights in float32."
            )
        return CheckpointError(
            f"{self.target.label}: It lacks the source's {key}, or a part of it. A converter has folded or tied it, "
            "or this is another model. Give the weights of a converter that only moves values."
        )

    def _moved(self, placement: Placement, values: Callable[[Cut], Tensor], padding: Tensor) -> Tensor:
        cuts, which, rows = self._located(placement)
        moved = rearranged.gathered([cut.lines_of(values(cut)) for cut in cuts], which, rows)
        if moved.size < padding.size:
            rest = placement.cut.lines_of(padding).part(moved.size, (padding.size - moved.size,))
            moved = tensors.joined([moved, rest])
        return placement.cut.tensor_of(moved)

    def _prove(self, placement: Placement) -> None:
        weight, precision = self.held[placement.cut.name], placement.precision
        moved = self._moved(
            placement, lambda cut: rearranged.shifted(self._compared(cut.name, precision), cut.shift), weight
        )
        if not all(map(np.array_equal, moved.cast(precision).blocks(), weight.cast(precision).blocks())):
            raise matching.OtherWeightsError(self.adam, self.target, placement.cut.name)

    def _group(self, placement: Placement) -> int | None:
        """None for a weight that the source does not train."""
        cuts, name = self._located(placement)[0], placement.cut.name
        kinds = {(self.group_of.get(cut.name), getattr(self.trained.get(cut.name), "step", 0)) for cut in cuts}
        if len(kinds) > 1:
            raise CheckpointError(
                f"{self.target.label}: Its {name} joins {cuts[0].name} with parts that the source trains in another "
                "group, less often or not at all. Give a target that keeps them apart."
            )
        group = self.group_of.get(cuts[0].name)
        if (
            group is not None
            and self.adam.groups[group].hyperparameters.weight_decay
            and any(cut.shift for cut in cuts)
        ):
            raise CheckpointError(
                f"{self.target.label}: Its {name} differs from the source's by 1, so weight decay would draw it to "
                "another value. Give a target that stores its gains as the source does."
            )
        return group

    def _parameter(self, placement: Placement) -> ParameterState:
        weight, origin = self.held[placement.cut.name], self.trained[self._located(placement)[0][0].name]
        slots = {slot: self._slot(placement, slot, tensors.filled(weight.shape)) for slot in origin.slots}
        master = self._moved(
            placement, lambda cut: rearranged.shifted(self.trained[cut.name].master_weights, cut.shift), weight
        )
        return ParameterState(placement.cut.name, slots, master, origin.step)

    def _slot(self, placement: Placement, slot: str, zeros: Tensor) -> Tensor:
        return self._moved(placement, lambda cut: self.trained[cut.name].slot_or_zeros(slot), zeros)
