"""The facts that a user gives about a run, because its checkpoint does not record them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lrshim.errors import SettingsError, require
from lrshim.schedule.values import FrozenMap, is_number, is_whole, plain
from lrshim.scheduler.releases import is_version

_COUNTS = (
    "batch_size",
    "to_batch_size",
    "processes",
    "to_processes",
    "steps_per_epoch",
    "until",
    "step",
    "dataset_length",
)
_VARIABLE = re.compile(r"\w+|@", re.ASCII)
_MOST_GROUPS = 100_000


class Overrides(NamedTuple):
    """The keywords that the docs call facts. docs/reference.md explains each."""

    scheduler: str | None = None
    settings: Mapping[str, Any] = FrozenMap()
    config: str | os.PathLike[str] | None = None
    batch_size: int | None = None
    to_batch_size: int | None = None
    batch_ramp: str | Sequence[int] | None = None
    processes: int | None = None
    to_processes: int | None = None
    steps_per_epoch: int | None = None
    step: int | None = None
    lr: float | Sequence[float] | None = None
    until: int | None = None
    groups: int | Sequence[int] | None = None
    weight_decay: float | None = None
    from_version: str | None = None
    to_version: str | None = None
    env: Mapping[str, str] = FrozenMap()
    ignore: Sequence[str] = ()
    data_order: str | None = None
    dataset_length: int | None = None

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Overrides:
        """Return the overrides in a user's keywords, and refuse an unknown name or an invalid value."""
        for name in keywords.keys() - cls._fields:
            raise SettingsError(
                f"{name!r} is not a fact. The facts are {', '.join(cls._fields)}; a constructor's arguments go in "
                "settings."
            )
        values = {name: plain(value) for name, value in keywords.items() if value is not None}
        for name, value in values.items():
            is_valid, expected = _validate(name, value)
            require(is_valid, f"{name} is {value!r:.60}. Give {expected}")
        values.update({name: int(values[name]) for name in _COUNTS if name in values})
        values.update({"data_order": os.fspath(values["data_order"])} if "data_order" in values else {})
        values["env"] = {name: str(value) for name, value in values.get("env", {}).items()}
        return cls(**values)

    def for_the_source_launch(self) -> Overrides:
        """Return the overrides from which a reader of the run's own launch may work out other settings."""
        numbers = {name: value for name, value in self.settings.items() if is_number(value)}
        return Overrides(
            settings=numbers, batch_size=self.batch_size, until=self.until, steps_per_epoch=self.steps_per_epoch
        )

    def for_the_next_launch(self) -> Overrides:
        """Return the overrides that describe the run from here on, as a reader of the next launch takes them."""
        return Overrides(
            batch_size=self.to_batch_size,
            until=self.until,
            steps_per_epoch=self.steps_per_epoch,
            to_processes=self.to_processes,
            to_version=self.to_version,
        )


NO_OVERRIDES = Overrides()
_TYPES: dict[str, tuple[Any, str]] = {
    "scheduler": (str, "a name, as FRAMEWORK.NAME"),
    "settings": (dict, "a dict of the constructor's arguments"),
    "config": ((str, os.PathLike), "the path of a config file"),
    "data_order": ((str, os.PathLike), 'a loader and its settings, such as "distributed,seed=0"'),
    "batch_ramp": ((str, list), '"START INCREMENT SAMPLES", or pairs such as "0:8 160:16"'),
}


def _validate(name: str, value: Any) -> tuple[bool, str]:
    """Return whether a value is valid, and a description of the valid values."""
    if name in _COUNTS:
        least = 0 if name == "step" else 1
        return is_number(value) and is_whole(value) and value >= least, f"a whole number of {least} or more"
    if name in ("from_version", "to_version"):
        return is_version(value), 'a release as text, such as "0.17.1"'
    if name == "lr":
        return _are_amounts(value), "a learning rate of 0 or more, or a list with one for each group"
    if name == "weight_decay":
        return is_number(value) and _are_amounts(value), "a number of 0 or more"
    if name == "groups":
        return _are_groups(value), "the target's number of groups, or a list of the source group that each follows"
    if name == "env":
        expected = "variables by name, such as LR=3e-4; the script's arguments are 1, 2 and so on, or @ for all"
        return _are_variables(value), expected
    if name == "ignore":
        return isinstance(value, list) and all(isinstance(key, str) for key in value), "a list of the config's keys"
    types, expected = _TYPES[name]
    return isinstance(value, types), expected


def _are_amounts(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return bool(items) and all(is_number(item) and item >= 0 for item in items)


def _are_groups(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return _are_amounts(value) and value != 0 and all(type(item) is int and item < _MOST_GROUPS for item in items)


def _are_variables(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return all(_VARIABLE.fullmatch(str(key)) and isinstance(item, (str, int, float)) for key, item in value.items())
