"""What every subclass of torch's LRScheduler has in common, and what torch's own subclasses add."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from lrshim.errors import require
from lrshim.formats.scalars import as_number
from lrshim.schedule.values import is_number
from lrshim.scheduler import Formula, LiveObject, Parsed, Proposals, SavedState, Scheduler, Settings, Setup, Target
from lrshim.scheduler.saved import require_number, require_numbers, saved_value

if TYPE_CHECKING:
    from lrshim.schedule.outline import Outline

MILESTONES = {"milestones": "a list of steps, such as [30, 80]"}
#: Every key that tells one LRScheduler's state dict from another's. Scripts add keys of their own, which are ignored.
_IDENTIFYING_KEYS = frozenset(
    [
        *("T_max", "eta_min", "start_factor", "end_factor", "factor", "total_iters", "gamma", "power", "step_size"),
        *("milestones", "total_steps", "warmup_steps", "end_lr", "lr_lambdas", "after_scheduler_dict", "_schedulers"),
        *("T_0", "step_ratio", "_schedule_phases", "constant_steps"),
    ]
)


class LRSchedulerFormula(Formula):
    """The formula of a subclass of LRScheduler, in any framework."""

    stepped_per_process = True
    start_setting = ("last_epoch", 1)
    group_keys: ClassVar[tuple[str, ...]] = ("initial_lr",)
    ignored_arguments: ClassVar[tuple[str, ...]] = ("verbose",)


class LRSchedulerState(SavedState):
    """The state dict of a subclass of LRScheduler, which is a copy of the scheduler's attributes."""

    @property
    def keys(self) -> Mapping[str, str]:
        """The key under which each setting is saved, by the setting's name."""
        return {name: name for name in self.formula.setting_names}

    def matches(self, state: Settings) -> bool:
        if "last_epoch" not in state and "base_lrs" not in state:
            return False
        return {key for key in state if key in _IDENTIFYING_KEYS} == set(self.keys.values())

    def parse(self, state: Settings) -> Parsed:
        progress = parse_progress(state)
        settings = {name: saved_value(state, key) for name, key in self.keys.items()}
        return replace(progress, settings=self.formula.normalise(settings))


class LRSchedulerTarget(Target):
    """Writes the state dict of a subclass of LRScheduler."""

    saved: LRSchedulerState

    def state_dict(self, setup: Setup) -> dict[str, Any]:
        settings = {key: setup.settings[name] for name, key in self.saved.keys.items()}
        if "milestones" in settings:
            settings["milestones"] = Counter(sort_milestones(settings["milestones"]))
        return {**settings, **progress_keys(setup.base_lrs, setup.counter, setup.rates)}


class MilestoneFormula(LRSchedulerFormula):
    """The formula of an LRScheduler that may have a `milestones` setting, as a list or as a Counter."""

    free_form: ClassVar[Mapping[str, str]] = MILESTONES

    def normalise(self, settings: Settings) -> dict[str, Any]:
        return {name: sort_milestones(value) if name == "milestones" else value for name, value in settings.items()}


class TorchFormula(MilestoneFormula):
    """The formula of a scheduler that torch itself ships."""

    often_stepped_by_epoch = True


class TorchTarget(LRSchedulerTarget):
    """A scheduler that torch itself ships, as an export target."""

    allows_fractional_counter = False
    has_adapter = False


def torch_scheduler(
    formula: TorchFormula,
    propose: Callable[[Outline], Proposals],
    saved: type[LRSchedulerState] = LRSchedulerState,
    live: type[LiveObject] = LiveObject,
    target: type[TorchTarget] = TorchTarget,
) -> Scheduler:
    """Build the Scheduler for a class in torch.optim.lr_scheduler, from its formula and the classes of its parts."""
    state = saved(formula)
    return Scheduler(formula, state, live(formula, ("torch.optim.",)), target(state, propose))


def parse_progress(state: Settings) -> Parsed:
    """Return what every LRScheduler saves: its counter, and each group's base and current learning rates."""
    base_lrs = require_numbers(saved_value(state, "base_lrs"), "base_lrs")
    # A negative learning rate is let through, so that the later comparison with the curve reports it.
    last_lrs = require_numbers(state["_last_lr"], "_last_lr", -math.inf) if "_last_lr" in state else []
    counter = require_number(saved_value(state, "last_epoch"), "last_epoch")
    return Parsed(counter, {}, [{"initial_lr": base_lr} for base_lr in base_lrs], last_lrs)


def progress_keys(base_lrs: list[float], counter: float, last_lrs: list[float]) -> dict[str, Any]:
    """Return the entries that every LRScheduler's state dict has."""
    return {
        "base_lrs": base_lrs,
        "last_epoch": counter,
        "_step_count": math.ceil(counter) + 1,
        "_is_initial": False,
        "_get_lr_called_within_step": False,
        "_last_lr": last_lrs,
    }


def has_only_progress(state: Settings) -> bool:
    """Return True if a state dict has a position and base learning rates, and no key that a subclass added."""
    return {"base_lrs", "last_epoch"} <= state.keys() <= {*progress_keys([], 0, []), "verbose", "lrshim"}


def sort_milestones(milestones: Any) -> list[Any]:
    """Return milestones as a sorted list, given a list or the Counter that torch keeps them in."""
    problem = f"milestones is {milestones!r:.60}; give {MILESTONES['milestones']}"
    require(isinstance(milestones, Iterable) and not isinstance(milestones, str), problem)
    if not isinstance(milestones, Mapping):
        require(all(is_number(step) for step in milestones), problem)
        return sorted(milestones)
    # torch.distributed.checkpoint brings a Counter's keys back as text, beside the numbers.
    counts = {as_number(step): count for step, count in milestones.items()}
    require(all(is_number(step) and type(count) is int and count < 1000 for step, count in counts.items()), problem)
    return sorted(Counter(counts).elements())
