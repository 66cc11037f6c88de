"""Setting a stock scheduler up to take over a curve."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from lrshim.run.scheduler.formula import Settings
from lrshim.run.scheduler.saved import SavedForm
from lrshim.run.scheduler.setup import Setup
from lrshim.schedule.curve import Curve

if TYPE_CHECKING:
    from lrshim.schedule.outline import Outline
    from lrshim.schedule.state import State

Offers = Iterable[dict[str, Any]]


@dataclass(frozen=True, eq=False)
class Target(SavedForm):
    #: The nearest settings for an outline. None for a scheduler that is only a source.
    offers: Callable[[Outline], Offers] | None = None
    _: KW_ONLY
    #: An old generation, which an export chooses only if it is named or the target's checkpoint holds it.
    superseded: bool = False
    #: The length that the stock scheduler divides by, from its settings. An adapter allows 0.
    divides_by: Callable[[Settings], float] = lambda settings: 1

    #: Whether the counter can stand between whole numbers.
    fractional_counter: ClassVar[bool] = True
    #: Whether lrshim has a class of its name, which can carry a curve.
    has_a_drop_in: ClassVar[bool] = True

    def stock_rate(self, setup: Setup, group: Settings) -> Curve:
        """With the faults that the adapter corrects."""
        return self.rate(setup.settings, group)

    def spread(self, settings: Settings, outlines: Sequence[Outline]) -> tuple[Settings, list[dict[str, Any]]]:
        """Extend one group's settings to every group."""
        return settings, [{} if self.peak_setting else {"initial_lr": shape.peak} for shape in outlines]

    def adopted(self, setup: Setup, source: State) -> Setup:
        """Add what this scheduler takes from a source besides its rates. The source is on its ticks already."""
        return setup

    def arguments(self, setup: Setup) -> dict[str, Any]:
        """The stock constructor's keyword arguments."""
        given = {name: setup.settings[name] for name in self.parameters if name in setup.settings}
        stated = (*self.required, *self.unsaved)
        return {name: value for name, value in given.items() if name in stated or value != self.defaults[name]}

    def base_lrs(self, setup: Setup) -> list[float]:
        peak = self.peak_setting
        return [float(g.get(peak, setup.settings[peak]) if peak else g["initial_lr"]) for g in setup.groups]

    def param_groups(self, setup: Setup) -> list[dict[str, Any]]:
        return [{**group, "lr": rate} for group, rate in zip(setup.groups, setup.rates, strict=True)]

    def onto_group(self, setup: Setup, update: Settings, group: Settings) -> dict[str, Any]:
        """What to change in a group of the target's own checkpoint."""
        return dict(update)

    def state_dict(self, setup: Setup) -> dict[str, Any] | None:
        raise NotImplementedError

    def carrier_state(self, setup: Setup, rates: list[float]) -> dict[str, Any]:
        """The adapter's native keys, when the groups are on a carried curve's rates."""
        state = self.state_dict(setup) or {}
        return {**state, "_last_lr": rates} if "_last_lr" in state else state

    def advice(self, setup: Setup) -> Iterable[str]:
        """What else the user must know to resume."""
        return self.cautions(setup)

    def cautions(self, setup: Setup) -> Iterable[str]:
        """The advice that does harm if nobody reads it."""
        return ()


def whole(value: float) -> int:
    """For a setting that has to be an int; the export's check catches what the rounding costs."""
    return round(value)
