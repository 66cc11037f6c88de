"""What lrshim adds to a state dict: a stamp beside the keys, and a key while a curve is carried."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lrshim.errors import CheckpointError
from lrshim.schedule.values import plain
from lrshim.schedule.versions import FIRST_VERSION, check_version

if TYPE_CHECKING:
    from lrshim.schedule.carried import Carried

KEY = "lrshim"


def stamped(state: Mapping[str, Any], carried: Carried | None = None, **stamp: Any) -> OrderedDict[str, Any]:
    """A state dict with what its keys lack in `_metadata`, where torch modules keep theirs."""
    result = OrderedDict(state)
    if carried:
        # One string, because torch.distributed.checkpoint would split a dict into many keys.
        result[KEY] = carried.to_json()
    content = {name: plain(value) for name, value in stamp.items() if value}
    result._metadata = {KEY: {"version": FIRST_VERSION, **content}}  # type: ignore[attr-defined]
    return result


def stamp_of(state: object) -> dict[str, Any]:
    metadata = getattr(state, "_metadata", None)
    stamp = metadata.get(KEY) if isinstance(metadata, Mapping) else None
    if stamp is None:
        return {}
    kinds = {"scheduler": str, "custom": str, "settings": dict, "facts": dict, "groups": list}
    intact = isinstance(stamp, dict) and all(isinstance(stamp.get(k, kind()), kind) for k, kind in kinds.items())
    if not (intact and all(isinstance(group, dict) for group in stamp.get("groups", []))):
        raise CheckpointError("The state's lrshim metadata is damaged. Pass dict(state), and name the scheduler.")
    return check_version(stamp, "lrshim.metadata", "The state's lrshim metadata")


def carried_in(state: Mapping[Any, Any] | None) -> Carried | None:
    if not state or KEY not in state:
        return None
    from lrshim.schedule.carried import Carried

    return Carried.from_json(state[KEY])


def plain_state(state: Mapping[Any, Any]) -> OrderedDict[Any, Any]:
    """A copy in built-in types that keeps the stamp."""
    copy = OrderedDict(plain(state))
    copy._metadata = getattr(state, "_metadata", None)  # type: ignore[attr-defined]
    return copy


def is_plain_data(value: Any) -> bool:
    """Whether it is made of numbers and text, with no weights or other objects in it."""
    if isinstance(value, (Mapping, list, tuple)):
        return all(map(is_plain_data, value.values() if isinstance(value, Mapping) else value))
    return value is None or isinstance(value, (int, float, str))
