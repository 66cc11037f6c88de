"""The edits that put another schedule where a scheduler entry is. Writers use these in their plans."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lrshim.checkpoint import muon_pair
from lrshim.errors import CheckpointError, LrshimError
from lrshim.formats.plan import Assign, Edit, KeyPath, Replace
from lrshim.run import metadata
from lrshim.run.exported import Export
from lrshim.run.saved_run import SavedGroup, SchedulerEntry
from lrshim.scheduler import lookup

_CARRY = "Resume with lrshim's adapter and lrshim.resume instead."


def schedule_edits(entry: SchedulerEntry, export: Export) -> tuple[Edit, ...]:
    """Replace the scheduler's state, and bring each optimizer group into line with it."""
    if entry.doubt:
        raise CheckpointError(f"{entry.doubt}, so its groups cannot be rewritten.", _CARRY)
    new = export.conversion.state_dict or {}
    parts = muon_pair.split_state(new, entry.group_counts) if entry.group_counts else [new] * len(entry.state_at)
    states = (_state_edit(entry, place, own, export) for place, own in zip(entry.state_at, parts, strict=True))
    return (*states, *(edit for groups in entry.groups_at for edit in _group_edits(entry, groups, export)))


def _state_edit(entry: SchedulerEntry, place: KeyPath, new: dict[str, Any], export: Export) -> Edit:
    change = f"the state of {export.conversion.scheduler}"
    name = ".".join(key for key in place.keys if isinstance(key, str))
    if name:
        return Replace(place, new, f"{name}: {change}")
    old = entry.state or {}
    others = {key: value for key, value in old.items() if key not in new and _is_unrelated(key, old, new)}
    if not entry.shares_its_file and not place.path.is_dir():
        whole = copy.copy(new)
        whole.update(others)
        return Replace(place, whole, change)
    if left := old.keys() - new.keys() - others.keys():
        raise CheckpointError(
            f"The scheduler's keys stand among others, and {min(map(str, left))} would be left behind.", _CARRY
        )
    return Assign(place, new, add=True)


def _is_unrelated(key: Any, old: Mapping[Any, Any], new: Mapping[Any, Any]) -> bool:
    """True if a key in the old state means nothing to the old scheduler or to the new one, and so can stay."""
    try:
        maker = lookup.matching(old)[0]
        unused = maker.saved.parse({k: v for k, v in old.items() if k != key}) == maker.saved.parse(old)
        return key != metadata.KEY and unused and lookup.matching({key: old[key], **new}) == lookup.matching(new)
    except LrshimError:
        return False


def _group_edits(entry: SchedulerEntry, groups: Sequence[SavedGroup], export: Export) -> Iterator[Assign]:
    setup, updates = export.setup, export.conversion.param_groups
    in_order = len(groups) == len(updates) and not groups[0].per_parameter
    followed: dict[Mapping[str, Any], list[int]] = {}
    for index, options in enumerate(entry.groups[: len(updates)]):
        followed.setdefault(options, []).append(index)
    for index, group in enumerate(groups):
        # A file can have one optimizer of several, or a copy of the group for each parameter.
        among = [index] if in_order else followed.get(group.options, range(len(updates)))
        if len({updates[number]["lr"] for number in among}) > 1:
            raise CheckpointError(
                "The file's groups cannot be matched with the source's learning rates.", _CARRY, path=group.place.path
            )
        changes = setup.scheduler.require_target().group_changes(setup, updates[among[0]], group.options)
        yield Assign(group.place, changes, f"group {among[0]} ", add=not group.place.prefix)
