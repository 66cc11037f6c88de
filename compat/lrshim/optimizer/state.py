"""An optimizer's state as plain data, whichever framework saved it: groups of parameters, each with named slots."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lrshim.errors import CheckpointError
from lrshim.formats import tensors
from lrshim.formats.tensors import Shape, Tensor
from lrshim.optimizer.kinds import ADAM_KIND, OptimizerKind, Settings, SgdSettings, kind_with, numbers
from lrshim.optimizer.names import parameter_key


class LossScale(NamedTuple):
    """The state of a loss scaler. A setting is None if the source does not record it."""

    scale: float
    is_dynamic: bool = True
    growth_interval: int | None = None
    growth_factor: float | None = None
    backoff_factor: float | None = None
    steps_since_overflow: int = 0


class Factors(NamedTuple):
    """A matrix's row and column statistics, by the optimizer's own names, and the shape of that matrix."""

    tensors: Mapping[str, Tensor]
    shape: Shape


@dataclass(frozen=True, slots=True)
class ParameterState:
    """What an optimizer keeps for one parameter, or for one shard or flat buffer of parameters."""

    #: None until the name is inferred, in a layout that has only indexes.
    name: str | None = None
    #: The optimizer's tensors by its own names, such as "exp_avg". Empty for a parameter that has had no gradient.
    slots: Mapping[str, Tensor] = field(default_factory=dict)
    #: The weights in the precision that the optimizer updates. None if the optimizer keeps no copy of its own.
    master: Tensor | None = None
    #: The number of optimizer steps that have updated the parameter.
    step: int = 0
    #: Whether the layout has flattened the tensors, and so lost the parameter's shape.
    is_flat: bool = False
    factors: Factors | None = None

    @property
    def key(self) -> str:
        assert self.name is not None
        return parameter_key(self.name)

    @property
    def has_state(self) -> bool:
        """False for a parameter that has never had a gradient, for which torch keeps no slots."""
        return bool(self.slots or self.factors)

    @property
    def first_slot(self) -> Tensor | None:
        """One of the slots, for a caller that needs only their shape or size. None if there is no state."""
        return tensors.filled(self.factors.shape) if self.factors else next(iter(self.slots.values()), None)

    @property
    def saved_tensors(self) -> dict[str, Tensor]:
        """The slots and the factors, by the optimizer's own names."""
        return {**self.slots, **(self.factors.tensors if self.factors else {})}

    @property
    def master_weights(self) -> Tensor:
        """The master weights, for a caller that knows that they have been read or filled in from the model's."""
        assert self.master
        return self.master

    def slot_or_zeros(self, slot: str) -> Tensor:
        """Return a slot, or the zeros that the slot starts from if the parameter has had no gradient."""
        return self.slots.get(slot) or tensors.filled(self.master_weights.shape)

    def with_all_slots(self, kind: OptimizerKind) -> ParameterState:
        """Return a copy that has each of an optimizer's slots, which are zeros if it has had no gradient."""
        if self.has_state:
            return self
        return replace(self, slots={slot: self.slot_or_zeros(slot) for slot in kind.slots})

    def all_tensors(self) -> list[Tensor]:
        """Return every slot, and then the master weights if there are any."""
        return [*self.slots.values(), self.master] if self.master else list(self.slots.values())

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> ParameterState:
        """Return a copy with `change` applied to every slot and to the master weights."""
        slots = {slot: change(tensor) for slot, tensor in self.slots.items()}
        master = self.master and change(self.master)
        return ParameterState(self.name, slots, master, self.step, self.is_flat, self.factors)

    def part(self, start: int, shape: Shape) -> ParameterState:
        """Return the same slice of every tensor: the values from a flat index on, in the given shape."""
        return self.map_tensors(lambda tensor: tensor.part(start, shape))

    def reshape(self, shape: Shape) -> ParameterState:
        return replace(self.map_tensors(lambda tensor: tensor.shaped(shape)), is_flat=False)


def join_shards(shards: Sequence[ParameterState], join: Callable[[list[Tensor]], Tensor]) -> ParameterState:
    """Return one parameter's state from its shards, with `join` applied to each slot and to the master weights.

    A tensor that some shard lacks is left out. The name and the step are those of the first shard.
    """
    common = [slot for slot in shards[0].slots if all(slot in shard.slots for shard in shards)]
    slots = {slot: join([shard.slots[slot] for shard in shards]) for slot in common}
    masters = [shard.master for shard in shards if shard.master]
    return replace(shards[0], slots=slots, master=join(masters) if len(masters) == len(shards) else None)


@dataclass(frozen=True)
class ParameterGroup:
    hyperparameters: Settings
    parameters: tuple[ParameterState, ...]
    #: The indexes of the source's groups that the parameters come from.
    origins: tuple[int, ...] = ()

    @property
    def kind(self) -> OptimizerKind:
        return kind_with(self.hyperparameters)

    @property
    def keys(self) -> list[str]:
        return [parameter.key for parameter in self.parameters]


@dataclass(frozen=True)
class OptimizerState:
    """All that one optimizer has saved. Its tensors stay on the disk."""

    #: How error messages name the optimizer, which is usually by its path.
    label: str
    groups: tuple[ParameterGroup, ...]
    #: True if weight decay is AdamW's, and False if it is added to the gradient. None if the checkpoint does not say.
    is_decoupled: bool | None = None
    loss_scale: LossScale | None = None
    #: The norm that gradients are clipped to, which is 0 for no clipping. None if the checkpoint does not say.
    clipping: float | None = None
    #: What the run computes in: "bf16", "fp16" or "fp32". None if the checkpoint does not say.
    precision: str | None = None
    #: The saved state that the reader gave to no parameter, by its names in the checkpoint. A move refuses any.
    unread: tuple[str, ...] = ()
    #: Whether the saved groups list their members. Only then is a weight outside the groups known to be frozen.
    lists_members: bool = True
    #: 8 or 32 if bitsandbytes saved the state, with that many bits for a value. The slots are those of plain torch.
    bitsandbytes_bits: int | None = None

    @property
    def kind(self) -> OptimizerKind:
        """The optimizer's kind. For Muon with Adam beside it, that is Muon."""
        return next((group.kind for group in self.groups if group.kind is not ADAM_KIND), ADAM_KIND)

    @property
    def keeps_state(self) -> bool:
        """False for SGD with no momentum, whose parameters rightly have no slots."""
        return not all(
            isinstance(g.hyperparameters, SgdSettings) and not g.hyperparameters.momentum for g in self.groups
        )

    def counting(self, step: int) -> OptimizerState:
        """Return the state with a count for each parameter whose optimizer keeps none: Adam's, or else `step`."""
        step = self.step or step
        groups = (
            group
            if group.kind.counts_steps
            else replace(group, parameters=tuple(replace(p, step=step) for p in group.parameters))
            for group in self.groups
        )
        return replace(self, groups=tuple(groups))

    @property
    def parameters(self) -> Iterator[ParameterState]:
        return (parameter for group in self.groups for parameter in group.parameters)

    @property
    def step(self) -> int:
        """The largest number of optimizer steps that any parameter has had."""
        return max((parameter.step for parameter in self.parameters), default=0)

    @property
    def half_precision(self) -> list[str]:
        """["fp16"] or ["bf16"] if the run computes in that precision, and otherwise an empty list."""
        return [self.precision] if self.precision in ("fp16", "bf16") else []

    @property
    def dtype(self) -> str:
        """The dtype of the run's precision, which is float32 if that is not known."""
        return {"bf16": "bfloat16", "fp16": "float16"}.get(str(self.precision), "float32")

    @property
    def has_weight_decay(self) -> bool:
        return any(group.hyperparameters.weight_decay for group in self.groups if group.parameters)

    @property
    def main_hyperparameters(self) -> Settings:
        """The hyperparameters of the group with the largest weight decay.

        A launcher takes one value of each, and applies the weight decay to that group.
        """
        used = (group.hyperparameters for group in self.groups if group.parameters)
        return max(used, key=lambda hyperparameters: hyperparameters.weight_decay)

    def in_words(self) -> str:
        """Name each kind of optimizer with the settings of its group that has the most weight decay."""
        used = [group for group in self.groups if group.parameters]
        described = []
        for kind in dict.fromkeys(group.kind for group in used):
            main = max((g.hyperparameters for g in used if g.kind is kind), key=lambda own: own.weight_decay)
            name = "AdamW" if kind is ADAM_KIND and self.is_decoupled else kind.name
            described.append(f"{name}, with " + ", ".join(f"{key} {value:g}" for key, value in numbers(main).items()))
        return "; and ".join(described)

    def require_one_step(self) -> None:
        """Raise unless all trained parameters have had as many steps, for a target that keeps one count."""
        step = self.step
        if behind := next((p for p in self.parameters if p.has_state and p.step != step), None):
            raise CheckpointError(
                f"{behind.name} has had {behind.step} of its {step} steps, and the target keeps one count for all.",
                "Choose another target.",
                path=self.label,
            )

    def with_parameters(self, parameters: Iterable[ParameterState]) -> OptimizerState:
        """Return a copy in which `parameters` replace the present parameters, in order. The groups keep their sizes."""
        remaining = iter(parameters)
        groups = tuple(replace(g, parameters=tuple(next(remaining) for _ in g.parameters)) for g in self.groups)
        return replace(self, groups=groups)

    def filter_parameters(self, is_kept: Callable[[ParameterState], object]) -> OptimizerState:
        """Return a copy with only the parameters for which `is_kept` is true. A group may become empty."""
        groups = tuple(replace(g, parameters=tuple(filter(is_kept, g.parameters))) for g in self.groups)
        return replace(self, groups=groups)

    def regroup(
        self, members: Sequence[Sequence[str]], stateless: Mapping[str, ParameterState] | None = None
    ) -> OptimizerState:
        """Return the state in a target's groups. `members` has the parameters' keys for each of those groups.

        A parameter that has never had a gradient need not be in both optimizers, since scripts differ in whether they
        hand the optimizer their frozen parameters. `stateless` has the target's parameters of that sort, by key.
        """
        stateless = stateless or {}
        by_key = {parameter.key: parameter for parameter in self.parameters}
        group_of = {key: group for group in self.groups for key in group.keys}
        _require_same_parameters(by_key, {key for keys in members for key in keys}, stateless)
        groups = []
        for index, keys in enumerate(members):
            known = [key for key in keys if key in by_key]
            deciding = [key for key in known if by_key[key].has_state] or known
            examples = {group_of[key].hyperparameters: key for key in deciding}
            _require_same_hyperparameters(index, examples)
            hyperparameters = next(iter(examples), self.main_hyperparameters._replace(weight_decay=0.0))
            origins = tuple(dict.fromkeys(origin for key in deciding for origin in group_of[key].origins))
            parameters = tuple(by_key.get(key) or stateless[key] for key in keys)
            groups.append(ParameterGroup(hyperparameters, parameters, origins))
        return replace(self, groups=tuple(groups))

    def regroup_like(self, target: OptimizerState) -> OptimizerState:
        """Return the state in the groups of a target's saved optimizer, and under that optimizer's parameter names."""
        stateless = {p.key: p for p in target.parameters if not p.has_state and p.master}
        moved = self.regroup([group.keys for group in target.groups], stateless)
        for ours, theirs in zip(moved.groups, target.groups, strict=True):
            if ours.parameters and ours.kind is not theirs.kind:
                cause = (
                    f"The source trains {ours.keys[0]} with {ours.kind.name}, and the target with {theirs.kind.name}."
                )
                raise CheckpointError(cause, "Leave out --into, or give a target with the source's optimizer.")
        pairs = zip(moved.parameters, target.parameters, strict=True)
        return moved.with_parameters(replace(own, name=named.name) for own, named in pairs)


def _require_same_parameters(
    source: Mapping[str, ParameterState], target_keys: set[str], stateless: Mapping[str, ParameterState]
) -> None:
    if lost := [key for key, parameter in source.items() if parameter.has_state and key not in target_keys]:
        raise CheckpointError(
            f"The source trains {lost[0]}, and the target's optimizer does not.",
            "Train the same parameters on both sides.",
        )
    if added := target_keys - source.keys() - stateless.keys():
        raise CheckpointError(
            f"The target trains {min(added)}, and the source does not.", "Train the same parameters on both sides."
        )


def _require_same_hyperparameters(group_index: int, examples: Mapping[Settings, str]) -> None:
    """Raise if a target's group mixes hyperparameters. `examples` has the key of one member for each set of them."""
    if len(examples) < 2:
        return
    (one, one_key), (other, other_key), *_ = examples.items()
    differences = f"{kind_with(one).name} and {kind_with(other).name}"
    if type(one) is type(other):
        values = zip(one._fields, one, other, strict=True)
        differences = ", ".join(f"{name} {x} and {y}" for name, x, y in values if x != y)
    raise CheckpointError(
        f"The target's group {group_index} has both {one_key} and {other_key}, which the source trains with "
        f"{differences}.",
        "Give a target whose optimizer has the source's groups. For your own script, leave out --into: lrshim then "
        "prints the code that builds them.",
    )
