"""The one form of Adam's state. Each framework has a reader for it and a writer."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from lrshim.errors import CheckpointError
from lrshim.formats import tensors
from lrshim.formats.tensors import Shape, Tensor

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module)\.")
#: Only at the start of a name: further in, `module` can be the model's own attribute.
_DATA_PARALLEL = re.compile(r"^(module\.)+")
_ADAPTERS = re.compile(r"\.(modules_to_save\.)?default(?![^.])")


def unwrapped(name: str) -> str:
    """A parameter's name in the bare model."""
    return _DATA_PARALLEL.sub("", _WRAPPERS.sub("", name))


def key_of(name: str) -> str:
    """What a parameter's name and its weight's have in common. An adapter's file leaves the adapter's name out."""
    return _ADAPTERS.sub("", unwrapped(name)).replace(".lora_magnitude_vector.weight", ".lora_magnitude_vector")


class Settings(NamedTuple):
    beta1: float
    beta2: float
    eps: float
    weight_decay: float


class LossScale(NamedTuple):
    """The state of a loss scaler. A setting is None if the source does not record it."""

    scale: float
    is_dynamic: bool = True
    growth_interval: int | None = None
    growth_factor: float | None = None
    backoff_factor: float | None = None
    steps_since_overflow: int = 0


@dataclass(frozen=True)
class Parameter:
    #: None until its owner is settled, in a layout that has only indexes.
    name: str | None = None
    #: The two moments. None for a parameter that has had no gradient.
    first: Tensor | None = None
    second: Tensor | None = None
    #: The weights in the precision that the optimizer updates.
    master: Tensor | None = None
    step: int = 0
    #: Whether the layout has lost its shape.
    is_flat: bool = False

    @property
    def key(self) -> str:
        assert self.name is not None
        return key_of(self.name)

    @property
    def whole(self) -> tuple[Tensor, Tensor, Tensor]:
        """Its moments and its master, for a layout that needs all three."""
        assert self.master
        nothing = tensors.filled(self.master.shape)
        return self.first or nothing, self.second or nothing, self.master

    def shaped(self, shape: Shape) -> Parameter:
        first, second, master = (held and held.shaped(shape) for held in (self.first, self.second, self.master))
        return replace(self, first=first, second=second, master=master, is_flat=False)


@dataclass(frozen=True)
class Group:
    settings: Settings
    parameters: tuple[Parameter, ...]
    #: The source's groups that its parameters come from.
    origins: tuple[int, ...] = ()

    @property
    def keys(self) -> list[str]:
        return [parameter.key for parameter in self.parameters]


@dataclass(frozen=True)
class Adam:
    label: str
    groups: tuple[Group, ...]
    #: Whether weight decay is AdamW's or is added to the gradient. None if nothing shows it.
    is_decoupled: bool | None = None
    loss_scale: LossScale | None = None
    #: The norm that gradients are clipped to, which is 0 for none. None if nothing shows it.
    clipping: float | None = None
    #: What the run computes in: "bf16", "fp16" or "fp32". None if nothing shows it.
    precision: str | None = None
    #: The saved state that the reader gave to no parameter, by its names in the checkpoint. A move refuses any.
    unread: tuple[str, ...] = ()
    #: Whether the saved groups list their members. Only then is a weight outside them known to be frozen.
    lists_members: bool = True

    @property
    def parameters(self) -> Iterator[Parameter]:
        return (parameter for group in self.groups for parameter in group.parameters)

    @property
    def step(self) -> int:
        return max((parameter.step for parameter in self.parameters), default=0)

    @property
    def half_precision(self) -> list[str]:
        """The name of the one that the run computes in, if any."""
        return [self.precision] if self.precision in ("fp16", "bf16") else []

    @property
    def decays(self) -> bool:
        return any(group.settings.weight_decay for group in self.groups if group.parameters)

    @property
    def main(self) -> Settings:
        """Those of the most decayed group, which are the ones that a launch states."""
        return max((g.settings for g in self.groups if g.parameters), key=lambda settings: settings.weight_decay)

    def require_one_step(self) -> None:
        if behind := next((p for p in self.parameters if p.first and p.step != self.step), None):
            raise CheckpointError(
                f"{self.label}: {behind.name} has had {behind.step} of its {self.step} updates, and the target keeps "
                "one count for all. Choose another target."
            )

    def with_each(self, parameters: Iterable[Parameter]) -> Adam:
        """With others in the places of its parameters."""
        each = iter(parameters)
        groups = tuple(replace(g, parameters=tuple(next(each) for _ in g.parameters)) for g in self.groups)
        return replace(self, groups=groups)

    def keeping(self, is_kept: Callable[[Parameter], object]) -> Adam:
        """With only some of its parameters."""
        groups = tuple(replace(g, parameters=tuple(filter(is_kept, g.parameters))) for g in self.groups)
        return replace(self, groups=groups)

    def regrouped(self, members: Sequence[Sequence[str]], idle: Mapping[str, Parameter] | None = None) -> Adam:
        """In a target's groups, by their keys. Each parameter keeps its settings.

        A member that has never had a gradient need not be on both sides, since scripts differ in whether they hand
        the optimizer their frozen parameters. `idle` has the target's such members.
        """
        held = {p.key: p for p in self.parameters}
        homes = {key: group for group in self.groups for key in group.keys}
        wanted, idle = {key for keys in members for key in keys}, idle or {}
        if lost := [key for key, parameter in held.items() if parameter.first and key not in wanted]:
            raise CheckpointError(
                f"The source trains {lost[0]}, and the target's optimizer does not. Train the same parameters on both "
                "sides."
            )
        if added := wanted - held.keys() - idle.keys():
            raise CheckpointError(
                f"The target trains {min(added)}, and the source does not. Train the same parameters on both sides."
            )
        groups = []
        for index, keys in enumerate(members):
            known = [key for key in keys if key in held]
            deciding = [key for key in known if held[key].first] or known
            by_settings = {homes[key].settings: key for key in deciding}
            if len(by_settings) > 1:
                (one, first), (other, second), *_ = by_settings.items()
                raise CheckpointError(
                    f"The target's group {index} has both {first} and {second}, which the source trains with "
                    f"{_differences(one, other)}. Give a target whose optimizer has the source's groups."
                )
            settings = next(iter(by_settings), self.main._replace(weight_decay=0.0))
            origins = tuple(dict.fromkeys(origin for key in deciding for origin in homes[key].origins))
            groups.append(Group(settings, tuple(held.get(key) or idle[key] for key in keys), origins))
        return replace(self, groups=tuple(groups))

    def in_place_of(self, own: Adam) -> Adam:
        """In the groups of a target's own state, and under its names."""
        idle = {p.key: p for p in own.parameters if not p.first and p.master}
        moved = self.regrouped([group.keys for group in own.groups], idle)
        return moved.with_each(replace(p, name=q.name) for p, q in zip(moved.parameters, own.parameters, strict=True))


def _differences(a: Settings, b: Settings) -> str:
    return ", ".join(f"{name} {x:g} and {y:g}" for name, x, y in zip(a._fields, a, b, strict=True) if x != y)
