"""Infers a parameter map from the values of two sets of weights, so that state moves as a converter moved the weights.

Each row of the target's weights is looked up among the source's rows by its hash, and the result is then verified value
by value. Every row that the source trains must be used exactly once, apart from padding.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lrshim.errors import CheckpointError
from lrshim.formats import rearranged
from lrshim.formats.tensors import Tensor, Values
from lrshim.formats.weights import Weights
from lrshim.optimizer import matching, row_matching
from lrshim.optimizer.ambiguous_matches import resolve_ambiguous_rows
from lrshim.optimizer.gather_rows import GatherRows
from lrshim.optimizer.matching import MatchedState, OtherWeightsError
from lrshim.optimizer.names import parameter_key, strip_wrappers
from lrshim.optimizer.naming import Model
from lrshim.optimizer.parameter_map import ParameterMap, SavedWeight
from lrshim.optimizer.row_matching import AMBIGUOUS, PADDING, UNMATCHED, RowMatch, module_of
from lrshim.optimizer.rows import ELEMENTS, Slicing, SourceRows, detect_precisions
from lrshim.optimizer.state import OptimizerState


def infer_map_by_values(optimizer: OptimizerState, source: Weights, target: Weights, model: Model) -> ParameterMap:
    """Return the map that makes the target's weights from the source's, or raise if the values do not decide one.

    `optimizer` must have its names and master weights. `model` says which of the target's weights may be parameters.
    """
    return _MapInference(optimizer, source, target, model).infer()


def by_values(optimizer: OptimizerState, source: Weights, target: Weights, model: Model) -> MatchedState:
    """Return the optimizer's state for the target's parameters, moved by the map that the weights' values show."""
    return matching.apply_map(infer_map_by_values(optimizer, source, target, model), optimizer)


def has_every_matrix(source: Mapping[str, Tensor], target: Mapping[str, Tensor]) -> bool:
    """Return whether each of the target's matrices is made mostly of the source's rows or columns, padding aside."""
    source_rows = SourceRows({key: tensor.shape for key, tensor in source.items()}, lambda key, _: source[key])
    target_precisions = detect_precisions(target)
    source_precision = min(detect_precisions(source).values(), key=lambda dtype: dtype == "float32")
    matrices = {name: tensor for name, tensor in target.items() if len(tensor.shape) > 1}
    for name, tensor in (matrices or target).items():
        precision = target_precisions[tensor.dtype]
        if precision == "float32":
            precision = source_precision
        match = row_matching.match_rows(name, tensor, precision, source_rows)
        row_matching.mark_padding(match, source_rows)
        if match.unmatched_share > 0.5:
            return False
    return True


class _Use(NamedTuple):
    """The rows that one of the target's weights takes from one of the source's parameters."""

    target: Slicing
    source: Slicing
    rows: Values


class _MapInference:
    def __init__(self, optimizer: OptimizerState, source: Weights, target: Weights, model: Model) -> None:
        self._optimizer, self._target, self._model = optimizer, target, model
        self._trained = {parameter.key: parameter for parameter in optimizer.parameters}
        self._group_index = {key: index for index, group in enumerate(optimizer.groups) for key in group.keys}
        self._source_weights = matching.distinct_weights(optimizer, source)
        shapes = {key: tensor.shape for key, tensor in self._source_weights.items()}
        shapes |= {key: p.master_weights.shape for key, p in self._trained.items() if p.master_weights.size}
        self._source_rows = SourceRows(shapes, self._get_compared_weight)
        #: The name that the model has for each weight in the target's file. Tied weights get the same name.
        self._model_names = {n: model.ties.get(strip_wrappers(n), strip_wrappers(n)) for n in target.tensors}
        self._target_weights = self._select_target_parameters()

    def infer(self) -> ParameterMap:
        matches = self._match_all_rows()
        resolved = [(match, self._build_operation(match)) for match in matches if match.is_resolved]
        unresolved = [match for match in matches if not match.is_resolved]
        dropped_rows = self._require_each_row_once([operation for _, operation in resolved], unresolved)
        operations, precisions = [], {}
        for match, operation in resolved:
            self._verify_values(operation, match.precision)
            self._require_one_group(operation)
            if operation.sources[0] in self._trained:
                self._require_no_decay_if_shifted(operation)
                operations.append(operation)
                precisions[operation.name] = match.precision
        saved_weights = {
            saved: SavedWeight(name, precisions[name])
            for saved, name in self._model_names.items()
            if name in precisions
        }
        added_rows = {m.name: int((m.row_ids == PADDING).sum()) for m in matches if m.row_ids[-1] == PADDING}
        return ParameterMap(tuple(operations), saved_weights, added_rows, dropped_rows)

    def _select_target_parameters(self) -> dict[str, Tensor]:
        """Return the target's weights that may be trainable parameters, by the model's names for them."""
        keys = set(map(parameter_key, self._model.shapes))
        weights = {self._model_names[name]: tensor for name, tensor in self._target.tensors.items()}
        return {name: t for name, t in weights.items() if parameter_key(name) in keys and t.size and t.is_floating}

    def _get_compared_weight(self, key: str, precision: str) -> Tensor:
        """Return the source's values that a target's rows are compared with: the saved weight or the master weights.

        A converter starts from the saved weight, so a comparison in half precision uses a weight that is saved so.
        """
        if key not in self._trained:
            return self._source_weights[key]
        weight, master = self._source_weights.get(key), self._trained[key].master_weights
        if weight and weight.width == 2 and precision != "float32" and weight.size == master.size:
            return weight
        return master

    def _match_all_rows(self) -> list[RowMatch]:
        """Return a match for each of the target's weights, resolved as far as the values and the names allow."""
        precisions = detect_precisions(self._target_weights)
        matches = []
        for name, weight in self._target_weights.items():
            match = row_matching.match_rows(name, weight, precisions[weight.dtype], self._source_rows)
            row_matching.mark_padding(match, self._source_rows)
            if match.is_resolved:
                match.free_hashes()
            matches.append(match)
        resolve_ambiguous_rows(matches, self._source_rows, self._are_interchangeable)
        matches = self._match_biases(matches)
        self._source_rows.free_hashes()
        for match in matches:
            match.free_hashes()
        return matches

    def _match_biases(self, matches: Sequence[RowMatch]) -> list[RowMatch]:
        """Return the matches, after trying each unresolved weight as the bias of a matrix in the same module."""
        siblings: dict[str, list[RowMatch]] = {}
        for match in matches:
            siblings.setdefault(module_of(match.name), []).append(match)
        source_biases: dict[str, list[Slicing]] = {}
        for slicing in self._source_rows.slicings:
            if slicing.kind == ELEMENTS:
                source_biases.setdefault(module_of(slicing.name), []).append(slicing)

        def match_as_bias(match: RowMatch) -> RowMatch:
            weight, beside = self._target_weights[match.name], siblings[module_of(match.name)]
            bias = row_matching.match_bias(
                match.name, weight, match.precision, beside, self._source_rows, source_biases
            )
            return bias or match

        return [match if match.is_resolved else match_as_bias(match) for match in matches]

    def _are_interchangeable(self, row_ids: Values) -> bool:
        """Return whether some source rows with equal weights have the same group, slots and master weights too."""
        slicings, which, rows = self._source_rows.locate(row_ids)
        if len({(self._group_index.get(slicing.name), slicing.shift) for slicing in slicings}) > 1:
            return False
        if slicings[0].name not in self._trained:
            return True
        kind = self._optimizer.groups[self._group_index[slicings[0].name]].kind
        states = [self._trained[slicing.name].with_all_slots(kind) for slicing in slicings]
        for same_slot in zip(*(state.all_tensors() for state in states), strict=True):
            matrices = [slicing.to_rows(tensor) for slicing, tensor in zip(slicings, same_slot, strict=True)]
            gathered = rearranged.gathered(matrices, which, rows)
            if len(np.unique(Slicing("", gathered.shape).hash_rows(gathered, gathered.dtype))) > 1:
                return False
        return True

    def _build_operation(self, match: RowMatch) -> GatherRows:
        slicings, which, rows = self._source_rows.locate(match.row_ids[match.row_ids >= 0])
        weight, gathered_size = self._target_weights[match.name], len(rows) * match.slicing.width
        padding = None
        if gathered_size < weight.size:
            padding = match.slicing.to_rows(weight).part(gathered_size, (weight.size - gathered_size,))
        return GatherRows(match.slicing, tuple(slicings), which, rows, padding)

    def _require_each_row_once(self, operations: Sequence[GatherRows], unresolved: list[RowMatch]) -> dict[str, int]:
        """Raise unless the operations use each trained row of the source's once, or drop only a parameter's last rows.

        Return the number of dropped rows by the parameter's key.
        """
        dropped_rows = {}
        for key, uses in self._list_uses(operations).items():
            self._require_no_repeated_row(key, uses)
            used_count = sum(len(use.rows) for use in uses)
            if uses and used_count == uses[0].source.row_count:
                continue
            is_truncated = len(uses) == 1 and np.array_equal(uses[0].rows, np.arange(uses[0].target.row_count))
            if unresolved or not is_truncated:
                raise self._explain_unresolved(unresolved) or self._explain_missing(key)
            dropped_rows[key] = uses[0].source.row_count - used_count
        # Only a model whose groups are known shows that an unresolved weight is a parameter, and not a buffer.
        if self._model.groups and (error := self._explain_unresolved(unresolved)):
            raise error
        return dropped_rows

    def _list_uses(self, operations: Sequence[GatherRows]) -> dict[str, list[_Use]]:
        """Return where the rows of each trained parameter go, by the parameter's key in the source."""
        uses: dict[str, list[_Use]] = {key: [] for key, p in self._trained.items() if p.master_weights.size}
        for operation in operations:
            for index, slicing in enumerate(operation.slicings):
                if slicing.name in uses:
                    uses[slicing.name].append(_Use(operation.target, slicing, operation.rows[operation.which == index]))
        return uses

    def _require_no_repeated_row(self, key: str, uses: Sequence[_Use]) -> None:
        if not uses:
            return
        rows = np.sort(np.concatenate([use.rows for use in uses]))
        if len({use.source for use in uses}) > 1 or (np.diff(rows) == 0).any():
            users = " and ".join(list(dict.fromkeys(use.target.name for use in uses))[:2])
            raise CheckpointError(
                f"The target has the source's {key} more than once, in {users}. A converter has untied or repeated "
                "that weight, so the copies would drift apart in training.",
                "Give a model that is tied as the source is.",
                path=self._target.label,
            )

    def _explain_unresolved(self, unresolved: Sequence[RowMatch]) -> CheckpointError | None:
        """Return the error for the first weight with an unmatched row, or else with an ambiguous row, or None."""
        if unmatched := next((match for match in unresolved if UNMATCHED in match.row_ids), None):
            return OtherWeightsError(self._optimizer, self._target, unmatched.name)
        if ambiguous := next((match for match in unresolved if AMBIGUOUS in match.row_ids), None):
            return CheckpointError(
                f"The weight {ambiguous.name} has the same values as several parts of the source, so lrshim cannot "
                "tell which part's optimizer state belongs to it.",
                "Convert a later checkpoint, or convert the weights in float32.",
                path=self._target.label,
            )
        return None

    def _explain_missing(self, key: str) -> CheckpointError:
        return CheckpointError(
            f"The target lacks the source's {key}, or a part of that weight. A converter has folded or tied the "
            "weight, or the target is another model.",
            "Give the weights of a converter that only moves values.",
            path=self._target.label,
        )

    def _verify_values(self, operation: GatherRows, precision: str) -> None:
        """Raise unless the operation gives exactly the target's weight, since equal hashes do not prove equal rows."""
        moved = operation.move_weights([self._get_compared_weight(key, precision) for key in operation.sources])
        expected = self._target_weights[operation.name]
        if not all(map(np.array_equal, moved.cast(precision).blocks(), expected.cast(precision).blocks())):
            raise OtherWeightsError(self._optimizer, self._target, operation.name)

    def _require_one_group(self, operation: GatherRows) -> None:
        """Raise unless the operation's sources are all frozen, or are all in one group and at one step."""
        treatments = {
            (self._group_index[key], self._trained[key].step) if key in self._trained else None
            for key in operation.sources
        }
        if len(treatments) > 1:
            raise CheckpointError(
                f"The weight {operation.name} joins {operation.sources[0]} with parts that the source trains in "
                "another group, less often or not at all.",
                "Give a target that keeps the parts apart.",
                path=self._target.label,
            )

    def _require_no_decay_if_shifted(self, operation: GatherRows) -> None:
        group = self._optimizer.groups[self._group_index[operation.sources[0]]]
        if group.hyperparameters.weight_decay and any(slicing.shift for slicing in operation.slicings):
            raise CheckpointError(
                f"The weight {operation.name} differs from the source's by 1, so weight decay would pull it towards "
                "another value.",
                "Give a target that stores its norm weights as the source does.",
                path=self._target.label,
            )
