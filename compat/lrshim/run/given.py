"""What a user can say about a run that its checkpoint does not."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from lrshim.errors import SettingsError, require
from lrshim.schedule.values import is_number, is_whole, plain
from lrshim.scheduler.releases import is_version

_COUNTS = ("batch_size", "to_batch_size", "processes", "to_processes", "steps_per_epoch", "until", "step")
_VARIABLE = re.compile(r"\w+|@", re.ASCII)
_MOST_GROUPS = 100_000


@dataclass(frozen=True)
class Given:
    """docs/reference.md explains each."""

    scheduler: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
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
    env: Mapping[str, str] = field(default_factory=dict)
    ignore: Sequence[str] = ()

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Given:
        names = [item.name for item in fields(cls)]
        for name in keywords.keys() - names:
            raise SettingsError(
                f"{name!r} is not a fact. The facts are {', '.join(names)}; a constructor's arguments go in settings."
            )
        given = {name: plain(value) for name, value in keywords.items() if value is not None}
        for name, value in given.items():
            valid, expected = _check(name, value)
            require(valid, f"{name} is {value!r:.60}. Give {expected}")
        given.update({name: int(given[name]) for name in _COUNTS if name in given})
        given.update({"env": {name: str(value) for name, value in given.get("env", {}).items()}})
        return cls(**given)

    def told(self) -> dict[str, Any]:
        """What a launch can work its other facts out from."""
        counts = {name: getattr(self, name) for name in ("batch_size", "until", "steps_per_epoch")}
        numbers = {f"settings.{name}": value for name, value in self.settings.items() if is_number(value)}
        return {**counts, **numbers}


def _check(name: str, value: Any) -> tuple[bool, str]:
    several = value if isinstance(value, list) else [value]
    amounts = bool(several) and all(is_number(item) and item >= 0 for item in several)
    if name in _COUNTS:
        least = int(name != "step")
        return is_number(value) and is_whole(value) and value >= least, f"a whole number of {least} or more"
    if name in ("from_version", "to_version"):
        return is_version(value), 'a release as text, such as "0.17.1"'
    if name == "lr":
        return amounts, "a rate of 0 or more, or a list with one for each group"
    if name == "weight_decay":
        return amounts and is_number(value), "a number of 0 or more"
    if name == "groups":
        valid = amounts and all(type(item) is int and item < _MOST_GROUPS for item in several) and value != 0
        return valid, "the target's number of groups, or a list of the source group that each follows"
    if name == "env":
        valid = isinstance(value, dict) and all(
            _VARIABLE.fullmatch(str(key)) and isinstance(item, (str, int, float)) for key, item in value.items()
        )
        return valid, "variables by name, such as LR=3e-4; the script's arguments are 1, 2 and so on, or @ for all"
    if name == "ignore":
        return isinstance(value, list) and all(isinstance(key, str) for key in value), "a list of the config's keys"
    kinds: dict[str, tuple[Any, str]] = {
        "scheduler": (str, "a name, as FRAMEWORK.NAME"),
        "settings": (dict, "a dict of the constructor's arguments"),
        "config": ((str, os.PathLike), "the path of a config file"),
        "batch_ramp": ((str, list), '"START INCREMENT SAMPLES", or pairs such as "0:8 160:16"'),
    }
    return isinstance(value, kinds[name][0]), kinds[name][1]
