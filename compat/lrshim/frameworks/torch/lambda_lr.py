"""LambdaLR factories. They all save the same keys, and nothing of the curve."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

from lrshim.errors import LrshimError, require
from lrshim.frameworks.torch.style import TorchStyle, only_progress
from lrshim.run.scheduler import Settings, Setup
from lrshim.schedule.curve import Curve
from lrshim.schedule.values import EXACT, plain


@dataclass(frozen=True, eq=False, kw_only=True)
class LambdaFactory(TorchStyle):
    """Its shape is the factor that multiplies each group's base rate."""

    #: The function that the stock factory wraps in a partial. Without one, it makes a closure.
    partial_of: str = ""

    verified_live = True
    signed = ("num_warmup_steps", "num_stable_steps", "num_training_steps", "num_cycles")

    @property
    def saved_settings(self) -> tuple[str, ...]:
        return ()

    def rate(self, settings: Settings, group: Settings) -> Curve:
        return self.shape(settings).scaled(group["initial_lr"])

    def matches(self, state: Settings) -> bool:
        # torch.distributed.checkpoint saves nothing of a list of empty dicts, which is what partials leave.
        return "lr_lambdas" in state or (self.saved_lambda() == {} and only_progress(state))

    def saved_lambda(self) -> dict[str, Any] | None:
        """What LambdaLR saves of each function; torch.distributed.checkpoint stores the two differently."""
        return {} if self.partial_of and self.parameters else None

    def state_dict(self, setup: Setup) -> dict[str, Any]:
        return {**super().state_dict(setup), "lr_lambdas": [self.saved_lambda() for _ in setup.groups]}

    def is_class(self, kind: type) -> bool:
        return kind.__name__ == "LambdaLR" and kind.__module__.startswith("torch.")

    def settings_of(self, live: Any) -> dict[str, Any] | None:
        function = live.lr_lambdas[0]
        if any(other is not function for other in live.lr_lambdas):
            return None
        captured = self._captured(function)
        if captured is None or not captured.keys() <= set(self.parameters):
            return None
        settings = {**self.defaults, **captured}
        try:
            require(set(self.required) <= captured.keys(), "")
            return settings if _same_values(function, self.shape(settings), live.last_epoch) else None
        except LrshimError:
            return None

    def _captured(self, function: Any) -> dict[str, Any] | None:
        """The settings inside a function that this factory made."""
        if getattr(function, "factory", None) is self:  # a drop-in's, put in a stock LambdaLR
            return plain(function.keywords)  # type: ignore[no-any-return]
        inner = function.func if isinstance(function, partial) else function
        if not isinstance(inner, FunctionType) or not inner.__module__.startswith(self.modules or ""):
            return None
        if self.partial_of:
            return plain(getattr(function, "keywords", {})) if inner.__name__ == self.partial_of else None
        if not inner.__qualname__.startswith(self.class_name + "."):
            return None
        cells = (cell.cell_contents for cell in inner.__closure__ or ())
        return self.from_closure(plain(dict(zip(inner.__code__.co_freevars, cells, strict=True))))

    def from_closure(self, variables: dict[str, Any]) -> dict[str, Any]:
        return variables


def _same_values(function: Any, factor: Curve, now: float) -> bool:
    """Forks keep a function's name and change its formula, so a name is not enough."""
    bends = [int(stretch.start) for stretch in factor.stretches()]
    reach = 2 * max(bends[-1], *(int(abs(p.origin) + abs(p.span)) for p in factor.phases))
    ticks = {now, *bends, *(bend + 1 for bend in bends), *range(0, reach, reach // 97 + 1)}
    for tick in ticks:
        try:
            if abs(function(tick) - factor.at(tick)) > 100 * EXACT:
                return False
        except ZeroDivisionError:
            continue
    return True
