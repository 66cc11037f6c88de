"""A scheduler's settings, their valid values, and the curves that they give."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from lrshim.errors import require
from lrshim.schedule.curve import Curve
from lrshim.schedule.values import is_number

Settings = Mapping[str, Any]


class Formula:
    """Validates a scheduler's settings, and turns them into curves over the scheduler's counter."""

    #: What the counter counts in the framework's own loop: "step", "sample" or "epoch". A checkpoint's counters can
    #: show that a script steps the scheduler in another way.
    unit: ClassVar[str] = "step"
    #: True if the framework has no loop of its own, so that scripts step the scheduler once an epoch about as often
    #: as once an optimizer step.
    often_stepped_by_epoch: ClassVar[bool] = False
    #: True if a wrapper may step the scheduler once for each process in every optimizer step.
    stepped_per_process: ClassVar[bool] = False

    #: The setting that holds the peak learning rate. If this is empty, each group's `initial_lr` is its peak.
    peak_setting: ClassVar[str] = ""
    #: The keys that the scheduler reads from each parameter group. They override settings of the same name.
    group_keys: ClassVar[tuple[str, ...]] = ()
    #: The constructor argument that holds the starting position, and how far its value is behind the counter.
    start_setting: ClassVar[tuple[str, int]] = ("", 0)
    #: Settings that do not affect the learning rate, such as those of a weight-decay schedule.
    non_lr_settings: ClassVar[tuple[str, ...]] = ()
    #: Arguments that the constructor accepts and that do not shape the curve.
    ignored_arguments: ClassVar[tuple[str, ...]] = ()

    #: The settings that may be negative. Any setting not listed here or below must be a number of 0 or more.
    signed_settings: ClassVar[tuple[str, ...]] = ()
    #: The allowed values of each setting that is a name.
    choices: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    #: A description of the valid values of each setting that `check_values` leaves for the curve to validate.
    free_form: ClassVar[Mapping[str, str]] = {}

    def __init__(
        self,
        name: str,
        shape: Callable[[Settings], Curve],
        *,
        required: tuple[str, ...] = (),
        defaults: Settings | None = None,
        end_setting: str = "",
        default_lr_setting: str = "",
    ) -> None:
        #: The scheduler's full name.
        self.name = name
        #: Builds the curve from settings. This function is the only statement of the scheduler's formula.
        self.shape = shape
        self.required = required
        self.defaults: Settings = defaults or {}
        self.setting_names = (*required, *self.defaults)
        #: The setting that holds the counter's value at the end of the schedule, if there is one.
        self.end_setting = end_setting
        #: The setting that holds `optimizer.defaults["lr"]`, if there is one. The `lr` fact also gives its value.
        self.default_lr_setting = default_lr_setting

    def lr_curve(self, settings: Settings, group: Settings) -> Curve:
        """Return the learning rate of one parameter group."""
        return self.shape({**settings, **{key: group[key] for key in self.group_keys if key in group}})

    def weight_decay_curve(self, settings: Settings, group: Settings) -> Curve | None:
        """Return the weight decay of one parameter group, or None if the scheduler does not set it."""
        return None

    def momentum_curve(self, settings: Settings, group: Settings) -> Curve | None:
        """Return one parameter group's SGD momentum or Adam beta1, or None if the scheduler does not set it."""
        return None

    def base_lrs(self, settings: Settings, groups: Sequence[Settings]) -> list[float]:
        """Return the learning rate that each of the optimizer's groups must be built with."""
        if self.peak_setting:
            return [float(group.get(self.peak_setting, settings[self.peak_setting])) for group in groups]
        return [float(group["initial_lr"]) for group in groups]

    def end(self, settings: Settings) -> float | None:
        """Return the counter's value at the end of the schedule, or None if the schedule has no end."""
        end: float | None = settings.get(self.end_setting)
        return end if end and end > 0 else None

    def known_until(self, settings: Settings) -> float | None:
        """Return the last value of the counter at which the curve is right, or None if it is always right."""
        return None

    def normalise(self, settings: Settings) -> dict[str, Any]:
        """Return settings from a user, a state dict or a live scheduler with the names and types that `shape` takes."""
        return dict(settings)

    def describe_setting(self, name: str) -> str:
        """Return a phrase, for an error message, that says which values a setting can take."""
        if name in self.choices:
            return "one of " + ", ".join(self.choices[name])
        return self.free_form.get(name, "a number" if name in self.signed_settings else "a number of 0 or more")

    def check_values(self, settings: Settings) -> None:
        """Raise SettingsError if any one setting has the wrong type or sign, or is not among its choices."""
        for name, value in settings.items():
            if name in self.free_form or (value is None and self.defaults.get(name, 0) is None):
                continue
            if name in self.choices:
                valid = value in self.choices[name]
            else:
                valid = is_number(value) and (value >= 0 or name in self.signed_settings)
            require(valid, f"{name} is {value!r:.60}. For {self.name} it must be {self.describe_setting(name)}")

    def check_constraints(self, settings: Settings) -> None:
        """Raise SettingsError if the stock scheduler's constructor would refuse this full set of settings."""


def collapse_if_equal(values: Sequence[Any]) -> Any:
    """Return a per-group setting as a constructor takes it: one value if all groups share it, or else a list."""
    return values[0] if all(value == values[0] for value in values) else list(values)
