"""What every subclass of torch's LRScheduler saves."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from lrshim.errors import require
from lrshim.formats.scalars import as_number
from lrshim.run.scheduler import Parsed, Scheduler, Settings, Setup, amount, amounts, value_of
from lrshim.schedule.values import is_number

MILESTONES = {"milestones": "a list of steps, such as [30, 80]"}


class TorchStyle(Scheduler):
    per_process = True
    start_setting = ("last_epoch", 1)
    group_keys: ClassVar[tuple[str, ...]] = ("initial_lr",)
    inert: ClassVar[tuple[str, ...]] = ("verbose",)

    def matches(self, state: Settings) -> bool:
        own = {key for key in state if key in _CURVE_KEYS}
        return ("last_epoch" in state or "base_lrs" in state) and own == set(self.saved_settings)

    @property
    def saved_settings(self) -> tuple[str, ...]:
        return self.parameters

    def parse(self, state: Settings) -> Parsed:
        bases = amounts(value_of(state, "base_lrs"), "base_lrs")
        # A negative rate is passed on, for the comparison with the curve to report.
        rates = amounts(state["_last_lr"], "_last_lr", -math.inf) if "_last_lr" in state else []
        counter = amount(value_of(state, "last_epoch"), "last_epoch")
        settings = {name: value_of(state, name) for name in self.saved_settings}
        return Parsed(counter, settings, [{"initial_lr": base} for base in bases], rates)

    def state_dict(self, setup: Setup) -> dict[str, Any]:
        settings = {name: setup.settings[name] for name in self.saved_settings}
        return {**settings, **progress(self.base_lrs(setup), setup.counter, setup.rates)}


def progress(bases: list[float], counter: float, rates: list[float]) -> dict[str, Any]:
    return {
        "base_lrs": bases,
        "last_epoch": counter,
        "_step_count": math.ceil(counter) + 1,
        "_is_initial": False,
        "_get_lr_called_within_step": False,
        "_last_lr": rates,
    }


def only_progress(state: Settings) -> bool:
    """Whether a state has a position and base rates, and nothing that a subclass added."""
    return {"base_lrs", "last_epoch"} <= state.keys() <= {*progress([], 0, []), "verbose", "lrshim"}


# Every key that tells one of these states from another. Scripts add others of their own, which are ignored.
_CURVE_KEYS = frozenset(
    [
        "T_max",
        "eta_min",
        "start_factor",
        "end_factor",
        "factor",
        "total_iters",
        "gamma",
        "power",
        "step_size",
        "milestones",
        "total_steps",
        "warmup_steps",
        "end_lr",
        "lr_lambdas",
        "after_scheduler_dict",
        "_schedulers",
        *("T_0", "step_ratio", "_schedule_phases", "constant_steps"),
    ]
)


class Torch(TorchStyle):
    """One of torch's own."""

    modules: ClassVar[tuple[str, ...]] = ("torch.optim.",)
    free_form: ClassVar[Mapping[str, str]] = MILESTONES
    often_by_epochs, fractional_counter, has_a_drop_in = True, False, False

    def parse(self, state: Settings) -> Parsed:
        saved = super().parse(state)
        return Parsed(saved.counter, self.normalised(saved.settings), saved.groups, saved.rates)

    def normalised(self, settings: Settings) -> dict[str, Any]:
        return {name: listed(value) if name == "milestones" else value for name, value in settings.items()}

    def settings_of(self, live: Any) -> dict[str, Any] | None:
        return self.normalised(super().settings_of(live) or {})


def listed(milestones: Any) -> list[Any]:
    """Milestones in order, from a list or from the Counter that torch keeps them in."""
    problem = f"milestones is {milestones!r:.60}; give {MILESTONES['milestones']}"
    require(isinstance(milestones, Iterable) and not isinstance(milestones, str), problem)
    # torch.distributed.checkpoint brings a Counter's keys back as text, beside the numbers.
    counts = {as_number(step): n for step, n in milestones.items()} if isinstance(milestones, Mapping) else None
    require(all(is_number(step) for step in counts or milestones), problem)
    require(all(type(n) is int and n < 1000 for n in (counts or {}).values()), problem)
    return sorted(Counter(counts).elements() if counts else milestones)
