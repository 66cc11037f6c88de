"""The edits that put an export into a slot. Everything else stays as it is."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lrshim.errors import CheckpointError, LrshimError
from lrshim.formats.plan import Assign, Edit, Place, Replace
from lrshim.run import registry, stamp
from lrshim.run.exported import Export
from lrshim.run.snapshot import SavedGroup, Slot

_CARRY = "Resume with lrshim's adapter and lrshim.resume instead."


def schedule_edits(slot: Slot, export: Export) -> tuple[Edit, ...]:
    """Replace the scheduler's state, and bring each optimizer group into line with it."""
    if slot.doubt:
        raise CheckpointError(f"{slot.doubt}, so its groups cannot be rewritten. {_CARRY}")
    states = (_state_edit(slot, place, export) for place in slot.state_at)
    return (*states, *(edit for groups in slot.groups_at for edit in _group_edits(slot, groups, export)))


def _state_edit(slot: Slot, place: Place, export: Export) -> Edit:
    new, change = export.conversion.state_dict or {}, f"the state of {export.conversion.scheduler}"
    name = ".".join(key for key in place.keys if isinstance(key, str))
    if name:
        return Replace(place, new, f"{name}: {change}")
    old = slot.state or {}
    others = {key: value for key, value in old.items() if key not in new and _is_foreign(key, old, new)}
    if not slot.shares_its_file and not place.path.is_dir():
        whole = copy.copy(new)
        whole.update(others)
        return Replace(place, whole, change)
    if left := old.keys() - new.keys() - others.keys():
        raise CheckpointError(
            f"The scheduler's keys stand among others, and {min(map(str, left))} would be left behind. {_CARRY}"
        )
    return Assign(place, new, add=True)


def _is_foreign(key: Any, old: Mapping[Any, Any], new: Mapping[Any, Any]) -> bool:
    """Whether a key beside a state's own means nothing to the old scheduler or the new."""
    try:
        maker = registry.matching(old)[0]
        unused = maker.saved.parse({k: v for k, v in old.items() if k != key}) == maker.saved.parse(old)
        return key != stamp.KEY and unused and registry.matching({key: old[key], **new}) == registry.matching(new)
    except LrshimError:
        return False


def _group_edits(slot: Slot, groups: Sequence[SavedGroup], export: Export) -> Iterator[Assign]:
    setup, updates = export.setup, export.conversion.param_groups
    in_order = len(groups) == len(updates) and not groups[0].per_parameter
    followed: dict[Mapping[str, Any], list[int]] = {}
    for index, options in enumerate(slot.groups[: len(updates)]):
        followed.setdefault(options, []).append(index)
    for index, group in enumerate(groups):
        # A file can have one optimizer of several, or a copy of the group for each parameter.
        among = [index] if in_order else followed.get(group.options, range(len(updates)))
        if len({updates[number]["lr"] for number in among}) > 1:
            raise CheckpointError(f"{group.place.path}: Its groups cannot be matched with the source's rates. {_CARRY}")
        changes = setup.scheduler.require_target().group_changes(setup, updates[among[0]], group.options)
        yield Assign(group.place, changes, f"group {among[0]} ", add=not group.place.prefix)
