"""The LambdaLR that every factory adapter returns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import Any, cast

from lrshim._adapter.torch_style import TorchAdapter  # isort: skip - first, as it explains a missing torch

from torch.optim.lr_scheduler import LambdaLR

from lrshim._adapter.base import resolve_scheduler
from lrshim._adapter.groups import scale_lrs
from lrshim.errors import require
from lrshim.frameworks.torch.lambda_lr import LambdaState
from lrshim.schedule.values import plain
from lrshim.scheduler import Parsed, Scheduler

#: The public module in which pickles find these classes.
_PUBLIC = "lrshim.lambda_lr"


class Factor:
    """The function inside a LambdaSchedule, which maps a step to the factor on the base learning rate.

    Like the functools.partial that the stock factory uses, it has `keywords` that can be changed.
    """

    # LambdaLR saves each function's __dict__. With these slots it stays empty, as a partial's is.
    __slots__ = ("__dict__", "_built_for", "_curve", "factory", "keywords")

    __module__ = _PUBLIC

    def __init__(self, factory: Any, keywords: dict[str, Any]) -> None:
        self.factory: Scheduler = resolve_scheduler(factory)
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
    """A LambdaLR whose state dict records its curve, and that can carry another scheduler's curve."""

    __module__ = _PUBLIC

    _curve_attributes = frozenset(("base_lrs", "lr_lambdas"))

    def __init__(self, optimizer: Any, factory: Scheduler, last_epoch: int = -1, **settings: Any) -> None:
        self._scheduler = factory
        LambdaLR.__init__(self, optimizer, Factor(factory, settings), last_epoch)

    def _own_lrs(self) -> list[Any]:
        step, functions = self.last_epoch, self.lr_lambdas
        if functions.count(functions[0]) == len(functions):
            return scale_lrs(self.base_lrs, functions[0](step))
        return [base * function(step) for function, base in zip(functions, self.base_lrs, strict=True)]

    def _custom_code_name(self) -> str | None:
        first = self.lr_lambdas[0]
        for function in self.lr_lambdas:
            if function is not first or not isinstance(function, Factor):
                return f"the function {getattr(function, '__qualname__', type(function).__name__)}"
        return super()._custom_code_name()

    def _settings(self) -> dict[str, Any]:
        return plain(self.lr_lambdas[0].keywords)  # type: ignore[attr-defined,no-any-return]

    def _accepts_state(self, state: Mapping[str, Any]) -> bool:
        return "lr_lambdas" in state

    def _native_state(self) -> dict[str, Any]:
        def saved(function: Any) -> dict[str, Any] | None:
            if isinstance(function, Factor):
                return cast("LambdaState", self._scheduler.saved).saved_lambda()
            return None if isinstance(function, FunctionType) else dict(vars(function))

        return {**super()._native_state(), "lr_lambdas": [saved(function) for function in self.lr_lambdas]}

    def _load_attributes(self, state: Mapping[str, Any], saved: Parsed) -> None:
        super()._load_attributes(state, saved)
        for function, attributes in zip(self.lr_lambdas, state["lr_lambdas"] or (), strict=False):
            if attributes and not isinstance(function, Factor):
                vars(function).update(attributes)


def default_lr(optimizer: Any) -> Any:
    """Return `optimizer.defaults["lr"]` as a number. A tensor would change with the first group's learning rate."""
    return plain(optimizer.defaults["lr"])


def factory_named(kind: object, known: Iterable[Scheduler]) -> Scheduler:
    """Return the factory among `known` for a name that `get_scheduler` takes, such as "cosine", or raise ValueError."""
    factories = {factory.aliases[0]: factory for factory in known}
    require(kind in tuple(factories), f"{kind!r} is not a schedule's name. Choose from {', '.join(factories)}")
    return factories[str(kind)]


def select_arguments(factory: Scheduler, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of `get_scheduler` that this factory takes. Raise ValueError if a required one is None."""
    for name in factory.formula.required:
        require(arguments.get(name, 0) is not None, f"The {factory.aliases[0]} schedule requires `{name}`")
    return {name: value for name, value in arguments.items() if name in factory.formula.setting_names}
