"""Factories that return a LambdaLR. They all save the same keys, and none of their settings."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from types import FunctionType
from typing import TYPE_CHECKING, Any

from lrshim.errors import LrshimError
from lrshim.frameworks.torch.style import LRSchedulerFormula, LRSchedulerState, LRSchedulerTarget, has_only_progress
from lrshim.schedule.curve import Curve
from lrshim.schedule.values import EXACT, plain
from lrshim.scheduler import Launcher, LiveObject, Proposals, Scheduler, Settings, Setup

if TYPE_CHECKING:
    from lrshim.schedule.outline import Outline


class LambdaFormula(LRSchedulerFormula):
    """The formula of a LambdaLR factory. `shape` gives the factor that multiplies each group's base learning rate."""

    signed_settings = ("num_warmup_steps", "num_stable_steps", "num_training_steps", "num_cycles")

    def lr_curve(self, settings: Settings, group: Settings) -> Curve:
        return self.shape(settings).scaled(group["initial_lr"])


class LambdaState(LRSchedulerState):
    """The state dict of a LambdaLR."""

    def __init__(self, formula: LambdaFormula, wraps_a_partial: bool, **options: Any) -> None:
        super().__init__(formula, **options)
        #: True if the factory's function is a functools.partial, and False if it is a plain function or a closure.
        self.wraps_a_partial = wraps_a_partial and bool(formula.setting_names)

    @property
    def keys(self) -> Mapping[str, str]:
        return {}

    def matches(self, state: Settings) -> bool:
        # A partial is saved as an empty dict, and torch.distributed.checkpoint drops a list of empty dicts.
        return "lr_lambdas" in state or (self.wraps_a_partial and has_only_progress(state))

    def is_usual(self, state: Settings) -> bool:
        saved = state.get("lr_lambdas")
        return not (isinstance(saved, list) and saved and saved[0] in (None, {})) or saved[0] == self.saved_lambda()

    def saved_lambda(self) -> dict[str, Any] | None:
        """Return what LambdaLR saves for the factory's function: {} for a partial, and None for a plain function.

        The difference matters because torch.distributed.checkpoint stores the two differently.
        """
        return {} if self.wraps_a_partial else None


class LiveLambda(LiveObject):
    """Reads a factory's settings out of the function inside a live LambdaLR."""

    verifies_curve = True

    def __init__(self, formula: LambdaFormula, modules: tuple[str, ...], partial_of: str) -> None:
        super().__init__(formula, modules)
        #: The name of the function that the stock factory wraps in a partial. Empty if the factory makes a closure.
        self.partial_of = partial_of

    def is_stock_class(self, kind: type) -> bool:
        return kind.__name__ == "LambdaLR" and kind.__module__.startswith("torch.")

    def read_settings(self, live: Any) -> dict[str, Any] | None:
        formula, function = self.formula, live.lr_lambdas[0]
        if any(other is not function for other in live.lr_lambdas):
            return None
        captured = self._read_captured(function)
        if captured is None or not set(formula.required) <= captured.keys() <= set(formula.setting_names):
            return None
        settings = {**formula.defaults, **captured}
        try:
            return settings if _has_same_values(function, formula.shape(settings), live.last_epoch) else None
        except LrshimError:
            return None

    def _read_captured(self, function: Any) -> dict[str, Any] | None:
        """Return the settings that a LambdaLR's function has captured, or None if this factory did not make it."""
        if getattr(getattr(function, "factory", None), "live", None) is self:
            # The function came from lrshim's adapter, and was put into a stock LambdaLR.
            return plain(function.keywords)  # type: ignore[no-any-return]
        inner = function.func if isinstance(function, partial) else function
        if not isinstance(inner, FunctionType) or not inner.__module__.startswith(self.modules or ""):
            return None
        if self.partial_of:
            return plain(getattr(function, "keywords", {})) if inner.__name__ == self.partial_of else None
        if not inner.__qualname__.startswith(self.class_name + "."):
            return None
        cells = (cell.cell_contents for cell in inner.__closure__ or ())
        return self.settings_from_closure(plain(dict(zip(inner.__code__.co_freevars, cells, strict=True))))

    def settings_from_closure(self, variables: dict[str, Any]) -> dict[str, Any]:
        """Return the factory's settings, given the free variables of the closure that it made."""
        return variables


class UnreadableLambda(LiveLambda):
    """For a factory whose function does not keep the factory's arguments, so that its curve has to be sampled."""

    def read_settings(self, live: Any) -> None:
        return None


class LambdaTarget(LRSchedulerTarget):
    """Writes the state dict of a LambdaLR."""

    saved: LambdaState

    def state_dict(self, setup: Setup) -> dict[str, Any]:
        return {**super().state_dict(setup), "lr_lambdas": [self.saved.saved_lambda() for _ in setup.groups]}


def lambda_scheduler(
    formula: LambdaFormula,
    propose: Callable[[Outline], Proposals] | None,
    *aliases: str,
    modules: tuple[str, ...] = (),
    partial_of: str = "",
    saved: type[LambdaState] = LambdaState,
    live: type[LiveLambda] = LiveLambda,
    target: type[LambdaTarget] = LambdaTarget,
    launcher: Launcher | None = None,
    **saved_options: Any,
) -> Scheduler:
    """Build the Scheduler for a LambdaLR factory. If `propose` is None, the factory is only a source."""
    state = saved(formula, bool(partial_of), **saved_options)
    as_target = target(state, propose) if propose else None
    return Scheduler(formula, state, live(formula, modules, partial_of), as_target, launcher, aliases)


def _has_same_values(function: Any, factor: Curve, current_step: float) -> bool:
    """Return True if a LambdaLR's function agrees with `factor` now, at each change of phase and at about 100 steps.

    The function's name is not proof enough, because forks keep the name and change the formula.
    """
    starts = [int(stretch.start) for stretch in factor.stretches()]
    reach = 2 * max(starts[-1], *(int(abs(phase.origin) + abs(phase.span)) for phase in factor.phases))
    for step in {current_step, *starts, *(start + 1 for start in starts), *range(0, reach, reach // 97 + 1)}:
        try:
            if abs(function(step) - factor.at(step)) > 100 * EXACT:
                return False
        except ZeroDivisionError:
            continue
    return True
