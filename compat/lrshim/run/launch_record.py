"""`lrshim-launch.json`: what the launch after a conversion must have. `check` compares that launch with it."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from lrshim.errors import CheckpointError
from lrshim.formats import files
from lrshim.run.config import TrainingConfig
from lrshim.run.facts import Fact, fact_if, first_known
from lrshim.run.sample_order import SampleOrder
from lrshim.schedule.values import FrozenMap
from lrshim.schedule.versions import FIRST_VERSION, check_version

NAME, _FORMAT = "lrshim-launch.json", "lrshim.launch"
#: Matches the files that have the launch in the form that each framework reads.
LAUNCH_FILES = ("lrshim-*-args.json", "lrshim-*-config.json", "lrshim-*-flags.txt")
#: What a conversion did with the optimizer's state.
MOVED, KEPT, RESTARTED = "moved", "kept", "restarted"
#: The value of `clipping` if the conversion's source did not record its gradient clipping.
NOT_RECORDED = "not recorded"
#: The fields of Requirements that are stored with a prefix on each of their keys.
_PREFIXES = {"data_order": "data.", "model": "model."}


class Requirements(NamedTuple):
    """The record's `requires`. None means that the launch is free to choose."""

    batch_size: int | None = None
    clipping: float | str | None = None
    precision: str | None = None
    data_order: Mapping[str, Any] = FrozenMap()
    #: The number of processes, for a scheduler that is stepped once for each process.
    processes: int | None = None
    #: The dtype in which the model must be built, so that the master weights are not rounded.
    model_dtype: str | None = None
    max_zero_stage: int | None = None
    #: True if the optimizer's state is in a form that loads only with the flags that the conversion printed.
    moved: bool | None = None
    #: The rows of the embedding.
    vocabulary: int | None = None
    expert_parallel: int | None = None
    #: The optimizer that the launch must build, in the launcher's spelling, if that is not the template's own.
    optimizer: str | None = None
    #: The arguments of a loss scaler that the script builds itself.
    loss_scaler: Mapping[str, Any] = FrozenMap()
    #: The launch's settings that build the model and its groups. False stands for a setting that must be left out.
    model: Mapping[str, Any] = FrozenMap()

    def as_dict(self) -> dict[str, Any]:
        """Return the stored form, which is flat."""
        stored: dict[str, Any] = {}
        for name, value in self._asdict().items():
            if name in _PREFIXES:
                stored |= {_PREFIXES[name] + key: setting for key, setting in value.items()}
            elif name == "loss_scaler":
                stored |= value
            elif value is not None:
                stored[name] = value
        return stored

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Requirements:
        fields: dict[str, Any] = {"data_order": {}, "loss_scaler": {}, "model": {}}
        for name, value in stored.items():
            if field := next((field for field, prefix in _PREFIXES.items() if name.startswith(prefix)), None):
                fields[field][name.removeprefix(_PREFIXES[field])] = value
            elif name in cls._fields and name not in fields:
                fields[name] = value
            else:
                fields["loss_scaler"][name] = value
        return cls(**fields)

    def applied_to(self, config: TrainingConfig) -> TrainingConfig:
        """Return a checkpoint's config with these settings in place of what the target's old launch left there."""
        return replace(
            config,
            batch_size=first_known(fact_if(self.batch_size, NAME), config.batch_size),
            clipping=fact_if(None if isinstance(self.clipping, str) else self.clipping, NAME),
            precision=fact_if(self.precision, NAME),
            optimizer=first_known(fact_if(self.optimizer, NAME), config.optimizer),
            data_order={name: Fact(value, NAME) for name, value in self.data_order.items()},
            ranks_for_the_curve=first_known(fact_if(self.processes, NAME), config.ranks_for_the_curve),
        )


NO_REQUIREMENTS = Requirements()


class LaunchRecord(NamedTuple):
    """docs/formats.md explains each field."""

    launch: Mapping[str, Any]
    scheduler: str
    settings: Mapping[str, Any]
    optimizer_state: str
    iteration: int | None = None
    optimizer_step: int | None = None
    requires: Requirements = NO_REQUIREMENTS
    groups: Sequence[Mapping[str, Any]] = ()
    frozen: Sequence[str] = ()
    sample_order: SampleOrder | None = None
    loading: Mapping[str, Any] = FrozenMap()

    def to_json(self) -> str:
        stored = {"format": _FORMAT, "version": FIRST_VERSION, **self._asdict(), "requires": self.requires.as_dict()}
        stored["loading"] = dict(self.loading)
        stored["sample_order"] = self.sample_order and self.sample_order._asdict()
        return json.dumps(stored, indent=1, default=str) + "\n"

    @classmethod
    def in_folder(cls, folder: Path) -> LaunchRecord | None:
        path = folder / NAME
        if not files.is_there(path):
            return None
        stored = check_version(files.read_json(path), _FORMAT, str(path))
        damaged = [name for name, kind in _STORED_TYPES.items() if not isinstance(stored.get(name), kind)]
        if not damaged and not all(isinstance(value, (int, float, str, list)) for value in stored["requires"].values()):
            damaged = ["requires"]
        if damaged:
            fix = "Convert the run again, or delete this file."
            raise CheckpointError(f"The record's {damaged[0]} is damaged.", fix, path=path)
        fields: dict[str, Any] = {name: stored.get(name) for name in _STORED_TYPES}
        if isinstance(stored.get("loading"), dict):
            fields["loading"] = stored["loading"]
        if stored.get("sample_order") is not None:
            fields["sample_order"] = SampleOrder.from_stored(stored["sample_order"], path)
        return cls(**{**fields, "requires": Requirements.from_dict(stored["requires"])})


_STORED_TYPES: dict[str, Any] = {
    **dict.fromkeys(("launch", "settings", "requires"), dict),
    **dict.fromkeys(("scheduler", "optimizer_state"), str),
    **dict.fromkeys(("iteration", "optimizer_step"), (int, type(None))),
    **dict.fromkeys(("groups", "frozen"), list),
}
