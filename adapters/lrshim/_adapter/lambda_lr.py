"""The LambdaLR that every factory adapter returns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import Any, cast

from lrshim._adapter.torch_style import TorchAdapter  # isort: skip - first, as it explains a missing torch

from torch.optim.lr_scheduler import LambdaLR

from lrshim._adapter.base import by_name
from lrshim._adapter.groups import scaled
from lrshim.errors import require
from lrshim.frameworks.torch.lambda_lr import LambdaState
from lrshim.schedule.values import plain
from lrshim.scheduler import Parsed, Scheduler

#: Where pickles find these classes.
_PUBLIC = "lrshim.lambda_lr"


class Factor:
    """A factory's lambda. Like the partial that it stands for, it has `keywords` that can be changed."""

    # LambdaLR saves its functions' __dict__, which is as empty here as a partial's.
    __slots__ = ("__dict__", "_built_for", "_curve", "factory", "keywords")

    __module__ = _PUBLIC

    def __init__(self, factory: Any, keywords: dict[str, Any]) -> None:
        self.factory: Scheduler = by_name(factory)
        self.keywords = keywords
        self._build()

    def _build(self) -> None:
        self._curve = self.factory.formula.shape({**self.factory.formula.defaults, **plain(self.keywords)})
        self._built_for = dict(self.keywords)

    def __call__(self, current_step: float) -> float:
        if self.keywords != self._built_for:
            self._build()
        return self._curve.at(current_step)

    def __reduce__(self) -> tuple[Any, ...]:
        return Factor, (self.factory.name, self.keywords)


class LambdaSchedule(TorchAdapter, LambdaLR):
    """A LambdaLR that saves what its curve is, and can carry another."""

    __module__ = _PUBLIC

    _curve_attributes = frozenset(("base_lrs", "lr_lambdas"))

    def __init__(self, optimizer: Any, factory: Scheduler, last_epoch: int = -1, **settings: Any) -> None:
        self._scheduler = factory
        LambdaLR.__init__(self, optimizer, Factor(factory, settings), last_epoch)

    def _own_rates(self) -> list[Any]:
        tick, functions = self.last_epoch, self.lr_lambdas
        if functions.count(functions[0]) == len(functions):
            return scaled(self.base_lrs, functions[0](tick))
        return [base * function(tick) for function, base in zip(functions, self.base_lrs, strict=True)]

    def _users_own(self) -> str | None:
        first = self.lr_lambdas[0]
        if other := next((f for f in self.lr_lambdas if f is not first or not isinstance(f, Factor)), None):
            return f"the function {getattr(other, '__qualname__', type(other).__name__)}"
        return super()._users_own()

    def _settings(self) -> dict[str, Any]:
        return plain(self.lr_lambdas[0].keywords)  # type: ignore[attr-defined,no-any-return]

    def _reads(self, state: Mapping[str, Any]) -> bool:
        return "lr_lambdas" in state

    def _native_state(self) -> dict[str, Any]:
        def saved(function: Any) -> dict[str, Any] | None:
            if isinstance(function, Factor):
                return cast("LambdaState", self._scheduler.saved).saved_lambda()
            return None if isinstance(function, FunctionType) else dict(vars(function))

        return {**super()._native_state(), "lr_lambdas": [saved(function) for function in self.lr_lambdas]}

    def _take(self, state: Mapping[str, Any], saved: Parsed) -> None:
        super()._take(state, saved)
        for function, attributes in zip(self.lr_lambdas, state["lr_lambdas"] or (), strict=False):
            if attributes and not isinstance(function, Factor):
                vars(function).update(attributes)


def default_lr(optimizer: Any) -> Any:
    """The optimizer's own `lr`, as a number: a tensor would change with the first group's rate."""
    return plain(optimizer.defaults["lr"])


def factory_named(kind: object, known: Iterable[Scheduler]) -> Scheduler:
    """The factory for a `get_scheduler` name."""
    factories = {factory.aliases[0]: factory for factory in known}
    require(kind in tuple(factories), f"{kind!r} is not a schedule's name. Choose from {', '.join(factories)}")
    return factories[str(kind)]


def taken_by(factory: Scheduler, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `get_scheduler`'s arguments that a factory takes."""
    for name in factory.formula.required:
        require(arguments.get(name, 0) is not None, f"The {factory.aliases[0]} schedule requires `{name}`")
    return {name: value for name, value in arguments.items() if name in factory.formula.setting_names}
