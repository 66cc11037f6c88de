"""What lrshim adds to a scheduler's state dict: metadata beside the keys, and one key while a curve is carried."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from lrshim.errors import CheckpointError
from lrshim.schedule.values import FrozenMap, plain
from lrshim.schedule.versions import FIRST_VERSION, check_version

if TYPE_CHECKING:
    from lrshim.schedule.carried import Carried

KEY = "lrshim"
_STORED_TYPES = {"scheduler": str, "custom": str, "settings": dict, "facts": dict, "groups": list}
#: The fields of `Metadata` that are stored under "facts".
_FACTS = ("processes", "batch_size", "exported", "by_updates", "skipped")


class Metadata(NamedTuple):
    """What an adapter or an export knew and the scheduler's own keys lack. docs/formats.md has the stored form."""

    scheduler: str = ""
    #: The name of the user's subclass, if that has its own formula.
    custom: str = ""
    settings: Mapping[str, Any] = FrozenMap()
    groups: Sequence[Mapping[str, Any]] = ()
    processes: float | None = None
    batch_size: float | None = None
    #: True if a conversion set the counter, which then need not agree with the optimizer's step.
    exported: bool = False
    #: True if the scheduler is made to count samples, and its loop steps it by 1 for each optimizer step.
    by_updates: bool = False
    #: The optimizer steps that a loss scaler had skipped.
    skipped: int | None = None

    def __bool__(self) -> bool:
        return any(self)


NO_METADATA = Metadata()


def with_metadata(state: Mapping[str, Any], metadata: Metadata, carried: Carried | None = None) -> dict[str, Any]:
    """Return a state dict that has the metadata in its `_metadata` attribute, where torch modules keep theirs."""
    result = OrderedDict(state)
    if carried:
        # One string, because torch.distributed.checkpoint would split a dict into many keys.
        result[KEY] = carried.to_json()
    stored = {name: plain(value) for name, value in metadata._asdict().items() if value}
    if facts := {name: stored.pop(name) for name in _FACTS if name in stored}:
        stored["facts"] = facts
    result._metadata = {KEY: {"version": FIRST_VERSION, **stored}}  # type: ignore[attr-defined]
    return result


def metadata_of(state: object) -> Metadata:
    attribute = getattr(state, "_metadata", None)
    stored = attribute.get(KEY) if isinstance(attribute, Mapping) else None
    if stored is None:
        return NO_METADATA
    is_intact = isinstance(stored, dict) and all(
        isinstance(stored.get(name, kind()), kind) for name, kind in _STORED_TYPES.items()
    )
    if not (is_intact and all(isinstance(group, dict) for group in stored.get("groups", []))):
        raise CheckpointError("The state's lrshim metadata is damaged.", "Pass dict(state), and name the scheduler.")
    stored = check_version(stored, "lrshim.metadata", "The state's lrshim metadata")
    values = {name: stored[name] for name in _STORED_TYPES if name in stored}
    facts = values.pop("facts", {})
    return Metadata(**values, **{name: facts[name] for name in _FACTS if name in facts})


def carried_in(state: Mapping[Any, Any] | None) -> Carried | None:
    """Return the curve that a state dict carries, if it has one."""
    if not state or KEY not in state:
        return None
    from lrshim.schedule.carried import Carried

    return Carried.from_json(state[KEY])


def plain_state(state: Mapping[Any, Any]) -> OrderedDict[Any, Any]:
    """Return a copy of a state dict in built-in types, with its metadata."""
    copy = OrderedDict(plain(state))
    copy._metadata = getattr(state, "_metadata", None)  # type: ignore[attr-defined]
    return copy


def is_plain_data(value: Any) -> bool:
    """True if a value is made of numbers and text, with no tensors or other objects inside."""
    if isinstance(value, (Mapping, list, tuple)):
        return all(map(is_plain_data, value.values() if isinstance(value, Mapping) else value))
    return value is None or isinstance(value, (int, float, str))
