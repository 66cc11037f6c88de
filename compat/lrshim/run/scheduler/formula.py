"""A scheduler's name and settings, and the curves that they give."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar

from lrshim.errors import require
from lrshim.schedule.curve import Curve
from lrshim.schedule.values import is_number

Settings = Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Formula:
    name: str
    #: Settings to curve: the one place where this scheduler's formula is stated.
    shape: Callable[[Settings], Curve]
    _: KW_ONLY
    required: tuple[str, ...] = ()
    defaults: Settings = field(default_factory=dict)
    aliases: tuple[str, ...] = ()
    #: The setting that holds the schedule's last tick.
    ends_at: str = ""

    #: What its own framework's loop makes a tick. A checkpoint's counters can show another.
    unit: ClassVar[str] = "step"
    #: Whether it has no loop of its own, so that scripts step it once an epoch as often as once an update.
    often_by_epochs: ClassVar[bool] = False
    #: Whether a wrapper may step it once for each process.
    per_process: ClassVar[bool] = False
    #: The setting that holds the peak. Without one, each group's `initial_lr` does.
    peak_setting: ClassVar[str] = ""
    #: What it reads from the optimizer's groups. These outrank settings of the same name.
    group_keys: ClassVar[tuple[str, ...]] = ()
    #: Settings that may be negative, that are one of some names, and that the shape checks for itself.
    signed: ClassVar[tuple[str, ...]] = ()
    choices: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    free_form: ClassVar[Mapping[str, str]] = {}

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

    def rate(self, settings: Settings, group: Settings) -> Curve:
        return self.shape({**settings, **{key: group[key] for key in self.group_keys if key in group}})

    def weight_decay(self, settings: Settings, group: Settings) -> Curve | None:
        return None

    def momentum(self, settings: Settings, group: Settings) -> Curve | None:
        """SGD's, or Adam's beta1."""
        return None

    def known_until(self, settings: Settings) -> float | None:
        """The last tick for which its curve holds, if there is one."""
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
