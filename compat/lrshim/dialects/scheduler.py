"""What a dialect tells the rest of lrshim about one stock scheduler."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from lrshim.errors import FormatError, SettingsError
from lrshim.schedule.clock import NO_LEAD, Clock, Lead
from lrshim.schedule.curve import Curve
from lrshim.schedule.values import FrozenMap, is_number

if TYPE_CHECKING:
    from lrshim.dialects.releases import Release
    from lrshim.schedule.outline import Outline
    from lrshim.schedule.state import State

Settings = Mapping[str, Any]
Offers = Iterable[dict[str, Any]]


class Finding(NamedTuple):
    """Something that would put a resumed run on the wrong rate."""

    code: str
    cause: str
    fix: str


class Relaunch(NamedTuple):
    """A launch that loads a checkpoint."""

    #: What it builds the scheduler with.
    settings: Settings
    #: Its facts, the names of those that could not be read, and the checkpoint's.
    facts: Settings
    unread: Sequence[str]
    saved_facts: Settings
    #: Whether the checkpoint has the optimizer's groups, and the samples that its loop has read.
    has_groups: bool
    consumed: int | None


class Loaded(NamedTuple):
    #: None if the load fails.
    setup: Setup | None
    findings: Sequence[Finding] = ()
    #: What the load changes unasked.
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Saved:
    """What a state dict says by itself."""

    counter: float
    settings: dict[str, Any] = field(default_factory=dict)
    groups: list[dict[str, Any]] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Setup:
    """A scheduler with its settings and its optimizer's groups, at a reading of its counter."""

    scheduler: Scheduler
    settings: Settings
    groups: Sequence[Settings]
    clock: Clock
    counter: float
    #: Updates done, and updates to go if that is known.
    step: int = 0
    to_go: int | None = None
    #: Just built, with no state loaded.
    fresh: bool = False
    lead: Lead = NO_LEAD
    #: The one of the scheduler's releases that it runs on, if that is known.
    release: Release | None = None

    @property
    def last(self) -> float | None:
        """The counter when the run ends."""
        return None if self.to_go is None else self.clock.advance(self.counter, self.to_go)

    @property
    def rates(self) -> list[float]:
        return [self.scheduler.rate(self.settings, group).at(self.counter) for group in self.groups]

    def state(self, stock: bool = False) -> State:
        """The schedule; with `stock`, including the faults that the adapter corrects."""
        from lrshim.schedule.state import Group, State  # stepping an adapter has no need of these

        scheduler, settings = self.scheduler, self.settings
        groups: dict[FrozenMap, Group] = {}
        options = [FrozenMap(group) for group in self.groups]
        for group in dict.fromkeys(options):
            rate = scheduler.stock_rate(self, group) if stock else scheduler.rate(settings, group)
            groups[group] = Group(rate, scheduler.weight_decay(settings, group), group)
        return State(
            tuple(groups[group] for group in options),
            self.clock,
            self.counter,
            self.step,
            end=scheduler.end(settings),
            scheduler=scheduler.name,
            settings=FrozenMap(settings),
        )


@dataclass(frozen=True, eq=False)
class Scheduler:
    """One stock class or factory. A dialect subclasses this for each saved format."""

    name: str
    #: Settings to curve: the one place where this scheduler's formula is stated.
    shape: Callable[[Settings], Curve]
    #: The nearest settings for an outline. None for a scheduler that is only a source.
    offers: Callable[[Outline], Offers] | None = None
    required: tuple[str, ...] = ()
    defaults: Settings = field(default_factory=dict)
    aliases: tuple[str, ...] = ()
    #: Settings that have a default but are not saved, so that a state cannot be read without them.
    unsaved: tuple[str, ...] = ()
    #: The setting that holds the schedule's last tick.
    ends_at: str = ""
    #: Whether its keys alone point to it; not so if another scheduler saves the same keys and curve.
    told_by_keys: bool = True
    #: An old generation, which an export chooses only if it is named or the target's checkpoint holds it.
    superseded: bool = False

    unit: ClassVar[str] = "step"
    #: Whether Accelerate steps it once for each process.
    per_process: ClassVar[bool] = False
    #: Whether the counter can stand between whole numbers.
    fractional_counter: ClassVar[bool] = True
    #: The setting that holds the peak. Without one, each group's `initial_lr` does.
    peak_setting: ClassVar[str] = ""
    #: A setting that holds `optimizer.defaults["lr"]`, which the `lr` fact also gives.
    default_lr_setting: ClassVar[str] = ""
    #: The constructor's starting position, and how far it is behind the counter.
    start_setting: ClassVar[tuple[str, int]] = ("", 0)
    #: What it reads from the optimizer's groups. These outrank settings of the same name.
    group_keys: ClassVar[tuple[str, ...]] = ()
    #: Constructor arguments that do not shape the curve.
    inert: ClassVar[tuple[str, ...]] = ()
    #: Settings that may be negative, that are one of some names, and that the shape checks for itself.
    signed: ClassVar[tuple[str, ...]] = ()
    choices: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    free_form: ClassVar[Mapping[str, str]] = {}
    #: Whether `settings_of` proves the curve, by running the live scheduler's own function.
    verified_live: ClassVar[bool] = False
    #: Where the stock class lives; empty if no package ships it.
    modules: ClassVar[tuple[str, ...]] = ()
    #: The releases, oldest first, that differ in what they do with a launch.
    releases: ClassVar[tuple[Release, ...]] = ()
    #: Whether its launcher builds every group on one rate, so that the embeddings cannot have their own.
    launches_one_rate: ClassVar[bool] = False
    #: Whether a fresh start is of no use on the command line unless there are flags for it.
    starts_by_flags: ClassVar[bool] = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _by_name, (self.name,)

    @property
    def framework(self) -> str:
        return self.name.partition(".")[0]

    @property
    def class_name(self) -> str:
        return self.name.partition(".")[2]

    @property
    def short_name(self) -> str:
        factory = self.aliases and self.class_name.islower()
        return f"{self.framework}.{self.aliases[0]}" if factory else self.name

    @property
    def parameters(self) -> tuple[str, ...]:
        return (*self.required, *self.defaults)

    # Settings to curves

    def rate(self, settings: Settings, group: Settings) -> Curve:
        return self.shape({**settings, **{key: group[key] for key in self.group_keys if key in group}})

    def stock_rate(self, setup: Setup, group: Settings) -> Curve:
        return self.rate(setup.settings, group)

    def weight_decay(self, settings: Settings, group: Settings) -> Curve | None:
        return None

    def end(self, settings: Settings) -> float | None:
        end: float | None = settings.get(self.ends_at)
        return end if end and end > 0 else None

    def check(self, settings: Settings) -> None:
        """Refuse what the stock constructor refuses."""

    def describe(self, setting: str) -> str:
        """The values that a setting can take."""
        if setting in self.choices:
            return "one of " + ", ".join(self.choices[setting])
        return self.free_form.get(setting, "a number" if setting in self.signed else "a number of 0 or more")

    def check_values(self, settings: Settings) -> None:
        for name, value in settings.items():
            if name in self.free_form or (value is None and self.defaults.get(name, 0) is None):
                continue
            if name in self.choices:
                valid = value in self.choices[name]
            else:
                valid = is_number(value) and (value >= 0 or name in self.signed)
            require(valid, f"{name} is {value!r:.60}. For {self.name} it must be {self.describe(name)}")

    # Saved state and live objects to settings

    def matches(self, state: Settings) -> bool:
        """Whether a state dict's keys look like this scheduler's."""
        raise NotImplementedError

    def parse(self, state: Settings) -> Saved:
        raise NotImplementedError

    def normalised(self, settings: Settings) -> dict[str, Any]:
        """A user's settings, spelled as `parse` spells them."""
        return dict(settings)

    def same_setting(self, name: str, given: Any, settings: Settings) -> bool:
        """Whether a value that differs from the saved one is another way to say the same."""
        return False

    def needed(self, settings: Settings, counter: float, saved: Saved | None) -> Iterable[str]:
        """The settings that the remaining curve depends on."""
        return (*self.required, *(self.unsaved if saved else ()))

    def complete(self, setup: Setup, rates: Sequence[float]) -> tuple[Setup, float]:
        """Fill in what was not needed or follows from the saved rates; also say from which tick it is known."""
        return setup, 0

    def launched_groups(self, groups: Sequence[Settings], decoupled: Settings | None) -> Sequence[Settings]:
        """The optimizer's groups, with what the launch says of them."""
        return groups

    def releases_that_save(self, groups: Sequence[Settings]) -> tuple[Release, ...]:
        return self.releases

    def faults(self, setup: Setup) -> Iterable[Finding]:
        """Each thing in a checkpoint that this scheduler would trip on."""
        return ()

    def loaded(self, setup: Setup, relaunch: Relaunch) -> Loaded:
        """What the framework's load does besides choosing between saved and launched settings."""
        return Loaded(setup)

    def is_class(self, kind: type) -> bool:
        """Whether a class is the stock one itself, not a subclass."""
        home = not self.modules or kind.__module__.startswith(self.modules)
        return home and kind.__name__ == self.class_name

    def settings_of(self, live: Any) -> dict[str, Any] | None:
        """The settings in a live scheduler's attributes; None if it turns out to be another scheduler."""
        return {name: getattr(live, name) for name in self.parameters if hasattr(live, name)}

    def groups_of(self, live: Any) -> list[dict[str, Any]]:
        """What a live scheduler holds for each group and does not save."""
        return []

    # Curves to a stock target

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

    def launch(self, setup: Setup) -> dict[str, Any] | None:
        """The launcher's settings: empty if there is no launcher, None if it cannot express these."""
        return {}

    def launched_length(self, setup: Setup) -> float | None:
        """The counter at which the launcher would end the run."""
        return setup.last

    def advice(self, setup: Setup) -> Iterable[str]:
        """What else the user must know to resume."""
        return self.cautions(setup)

    def cautions(self, setup: Setup) -> Iterable[str]:
        """The advice that does harm if nobody reads it."""
        return ()


def _by_name(name: str) -> Scheduler:
    """Pickles of adapters refer to this function, so it must stay here."""
    known = import_module(f"lrshim.dialects.{name.partition('.')[0]}").DIALECT.schedulers
    return next(scheduler for scheduler in known if scheduler.name == name)  # type: ignore[no-any-return]


def require(condition: object, problem: str) -> None:
    if not condition:
        raise SettingsError(problem + ".")


def value_of(state: Settings, *keys: str) -> Any:
    """A saved value, under the first of its names that is present."""
    for key in keys:
        if key in state:
            return state[key]
    raise FormatError(f"The scheduler state lacks the key {keys[-1]!r}. Use a complete state_dict().")


def amount(value: Any, name: str, least: float = 0) -> Any:
    """A saved counter or rate, once it is known to be usable."""
    if not (is_number(value) and math.isfinite(value) and value >= least):
        raise SettingsError(
            f"The saved {name} is {value!r:.60}, and must be a finite number of {least} or more. "
            "Use an earlier checkpoint."
        )
    return value


def amounts(values: Any, name: str, least: float = 0) -> list[Any]:
    require(isinstance(values, (list, tuple)) and values, f"The saved {name} must list a rate for each group")
    return [amount(value, name, least) for value in values]


def whole(value: float) -> int:
    """For a setting that has to be an int; the export's check catches what the rounding costs."""
    return round(value)
