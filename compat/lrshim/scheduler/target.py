"""Setting a stock scheduler up to continue another scheduler's curve."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from lrshim.schedule.curve import Curve
from lrshim.scheduler.formula import Settings
from lrshim.scheduler.saved import SavedState
from lrshim.scheduler.setup import AnySetup

if TYPE_CHECKING:
    from lrshim.schedule.outline import Outline
    from lrshim.schedule.state import State

#: Sets of settings that might follow a curve. The export builds each and compares it with the source, so a proposal
#: may round a length or be wrong altogether.
Proposals = Iterable[dict[str, Any]]


class Target:
    """Proposes a stock scheduler's settings for a curve, and writes the arguments and state that resume it."""

    #: True if the stock scheduler's counter can hold a value that is not a whole number.
    allows_fractional_counter: ClassVar[bool] = True
    #: True if lrshim has an adapter (a drop-in class of the same name), which can follow any curve exactly.
    has_adapter: ClassVar[bool] = True

    def __init__(
        self,
        saved: SavedState,
        propose: Callable[[Outline], Proposals],
        *,
        superseded: bool = False,
        divisor: Callable[[Settings], float] | None = None,
    ) -> None:
        self.saved = saved
        self.formula = saved.formula
        #: Returns the settings that come nearest to the outline of one group's curve.
        self.propose = propose
        #: True for an old generation, which is chosen only if the user names it or the target checkpoint holds it.
        self.superseded = superseded
        #: Returns the length that the stock scheduler divides by. It must be positive, though an adapter allows 0.
        self.divisor = divisor or (lambda settings: 1)

    # Finding settings

    def extend_to_groups(
        self, settings: Settings, outlines: Sequence[Outline]
    ) -> tuple[Settings, list[dict[str, Any]]]:
        """Given settings proposed for one group, return the settings for all groups and each group's own values."""
        return settings, [{} if self.formula.peak_setting else {"initial_lr": outline.peak} for outline in outlines]

    def adopt_from_source(self, setup: AnySetup, source: State) -> AnySetup:
        """Return the setup with what the scheduler takes from the source besides learning rates, such as weight decay.

        The source's curves have already been moved onto this scheduler's counter.
        """
        return setup

    def stock_lr_curve(self, setup: AnySetup, group: Settings) -> Curve:
        """Return a group's learning rate under the stock scheduler, including the bugs that its adapter fixes.

        Raise SettingsError if the stock scheduler would crash with these settings.
        """
        return self.formula.lr_curve(setup.settings, group)

    def stock_state(self, setup: AnySetup) -> State:
        """Return the State that the stock scheduler would follow, including the bugs that its adapter fixes."""
        return setup.state(lambda group: self.stock_lr_curve(setup, group))

    # Writing the result

    def constructor_arguments(self, setup: AnySetup) -> dict[str, Any]:
        """Return the stock constructor's keyword arguments. A default is left out unless the state dict lacks it."""
        formula = self.formula
        given = {name: setup.settings[name] for name in formula.setting_names if name in setup.settings}
        always = (*formula.required, *self.saved.unsaved)
        return {name: value for name, value in given.items() if name in always or value != formula.defaults[name]}

    def param_groups(self, setup: AnySetup) -> list[dict[str, Any]]:
        """Return the values to set in each of the optimizer's parameter groups before the run resumes."""
        return [{**group, "lr": lr} for group, lr in zip(setup.groups, setup.rates, strict=True)]

    def group_changes(self, setup: AnySetup, values: Settings, group: Settings) -> dict[str, Any]:
        """Return what to change in `group`, a group of the target checkpoint, given its entry in `param_groups`."""
        return dict(values)

    def state_dict(self, setup: AnySetup) -> dict[str, Any] | None:
        """Return the state dict that the stock scheduler would save, or None if it has no state."""
        raise NotImplementedError

    def adapter_state_dict(self, setup: AnySetup, lrs: list[float]) -> dict[str, Any]:
        """Return the stock keys of the state dict of an adapter that follows another curve, which is now at `lrs`."""
        state = self.state_dict(setup) or {}
        return {**state, "_last_lr": lrs} if "_last_lr" in state else state

    def advice(self, setup: AnySetup) -> Iterable[str]:
        """Return notes on what else the user must know to resume with this scheduler."""
        return self.cautions(setup)

    def cautions(self, setup: AnySetup) -> Iterable[str]:
        """Return the notes in `advice` that harm the run if the user misses them. The Python API warns of these."""
        return ()


def propose_nothing(outline: Outline) -> Proposals:
    """Propose no settings, which makes a scheduler a target only for a source that already uses that scheduler."""
    return []
