"""`lrshim-launch.json`: what the launch after a conversion must have. `check` holds that launch to it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from lrshim.errors import CheckpointError
from lrshim.formats import files
from lrshim.run.training import SAVED
from lrshim.schedule.versions import FIRST_VERSION, check_version

NAME, _FORMAT = "lrshim-launch.json", "lrshim.launch"
#: What a conversion did with the optimizer's state.
MOVED, KEPT, RESTARTED = "moved", "kept", "restarted"
_OF_THE_OLD_LAUNCH = (f"{SAVED}clipping", f"{SAVED}precision", f"{SAVED}data.")


@dataclass(frozen=True)
class LaunchRecord:
    """docs/formats.md explains each field."""

    launch: Mapping[str, Any]
    scheduler: str
    settings: Mapping[str, Any]
    optimizer_state: str
    iteration: int | None = None
    optimizer_step: int | None = None
    requires: Mapping[str, Any] = field(default_factory=dict)
    groups: list[dict[str, Any]] = field(default_factory=list)
    frozen: list[str] = field(default_factory=list)

    def over(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """A checkpoint's facts, with the record's in place of what the target's old launch left in its files."""
        kept = {name: value for name, value in saved.items() if not name.startswith(_OF_THE_OLD_LAUNCH)}
        return kept | {name if name == "batch_size" else SAVED + name: value for name, value in self.requires.items()}

    def to_json(self) -> str:
        return json.dumps({"format": _FORMAT, "version": FIRST_VERSION, **asdict(self)}, indent=1, default=str) + "\n"

    @classmethod
    def in_folder(cls, folder: Path) -> LaunchRecord | None:
        path = folder / NAME
        if not files.is_there(path):
            return None
        stored = check_version(files.read_json(path), _FORMAT, str(path))
        for name, kind in _KINDS.items():
            if not isinstance(stored.get(name), kind):
                raise CheckpointError(f"{path}: Its {name} is damaged. Convert the run again, or delete this file.")
        if not all(isinstance(value, (int, float, str, list)) for value in stored["requires"].values()):
            raise CheckpointError(f"{path}: Its requires is damaged. Convert the run again, or delete this file.")
        return cls(**{name: stored.get(name) for name in _KINDS})  # type: ignore[arg-type]


_KINDS: dict[str, Any] = {
    **dict.fromkeys(("launch", "settings", "requires"), dict),
    **dict.fromkeys(("scheduler", "optimizer_state"), str),
    **dict.fromkeys(("iteration", "optimizer_step"), (int, type(None))),
    **dict.fromkeys(("groups", "frozen"), list),
}
