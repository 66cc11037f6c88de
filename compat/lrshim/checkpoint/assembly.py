"""Makes one snapshot of what the files of a run hold."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from lrshim.errors import CheckpointError, DamagedFileError
from lrshim.formats.scalars import as_count
from lrshim.run import facts
from lrshim.run.contents import Contents, SavedOptimizer, SavedScheduler
from lrshim.run.pairing import Pair, paired
from lrshim.run.progress import Progress
from lrshim.run.snapshot import SavedGroup, Slot, Snapshot
from lrshim.schedule.values import FrozenMap


class RanksDisagreeError(CheckpointError):
    """`check` reports this as a finding."""


def of_one(contents: Contents, choice: str = "") -> Snapshot:
    pair = paired(contents, choice)
    snapshot = _assembled(contents.label, pair, [contents])
    driven = {optimizer.name for optimizer in pair.optimizers}
    others = [o for o in contents.optimizers if o.name not in driven and o.groups and o.holding.state_keys]
    names = tuple(dict.fromkeys(optimizer.name.strip(":") for optimizer in others))
    return replace(snapshot, slot=replace(snapshot.slot, other_optimizers=names))


def of_ranks(label: str, files: Iterable[Contents]) -> Snapshot:
    """Files that are all of one scheduler and its optimizer. Each may hold either or both."""
    parts = list(files)
    pairs = list(map(paired, parts))
    schedulers = tuple(scheduler for pair in pairs for scheduler in pair.schedulers)
    optimizers = tuple(optimizer for pair in pairs for optimizer in pair.optimizers)
    doubt = next((pair.doubt for pair in pairs if pair.doubt), "")
    return _assembled(label, Pair(schedulers, optimizers, doubt), parts)


def _assembled(label: str, pair: Pair, parts: Sequence[Contents]) -> Snapshot:
    slot = replace(_slot(pair), holdings=tuple(optimizer.holding for optimizer in pair.optimizers if optimizer.groups))
    progress = Progress.joined(part.progress for part in parts)
    if counted := next((optimizer for optimizer in pair.optimizers if optimizer.steps is not None), None):
        progress = progress.counting("the optimizer's step", optimizer_steps=counted.steps)
    progress = progress.counting("the export's metadata", skipped=as_count(slot.stamp.get("facts", {}).get("skipped")))
    launch = facts.joined(*(part.launch for part in parts))
    # A launcher with a policy for loading its scheduler builds and steps that itself.
    own_loop = "policy" in launch
    snapshot = Snapshot(label=label, slot=slot, progress=progress, launch=launch, own_loop=own_loop, notes=pair.notes)
    if slot.state is None and "counts_epochs" in launch and progress.epoch is not None:
        # The saved epoch is the last one finished.
        slot = replace(slot, origin=progress.origins["epoch"])
        return replace(snapshot, slot=slot, counter=progress.epoch + 1, rates_trail=True)
    return snapshot


def joined(outer: Snapshot, inner: Snapshot) -> Snapshot:
    """A loop's own files, and those of an engine that it runs on."""
    a, b = outer.slot, inner.slot
    if a.state is not None and b.state is not None:
        _agree(outer.label, inner.label, a.state, b.state, "the scheduler's")
    slot = b if a.state is None else replace(a, groups=b.groups, groups_at=b.groups_at, holdings=b.holdings)
    progress, launch = outer.progress.completed_by(inner.progress), facts.joined(outer.launch, inner.launch)
    return replace(outer, slot=slot, progress=progress, launch=launch, notes=outer.notes + inner.notes)


def _slot(pair: Pair) -> Slot:
    by_file = _groups_by_file(pair.optimizers)
    first = pair.schedulers[0] if pair.schedulers else None
    listed = {label: _as_built(groups, first) for label, groups in by_file.items()}
    for label, groups in listed.items():
        lead_label, lead = next(iter(listed.items()))
        for index, (one, other) in enumerate(zip(lead, groups, strict=True) if len(lead) == len(groups) else ()):
            _agree(lead_label, label, _rates(one), _rates(other), f"group {index}'s")
    longest: tuple[FrozenMap, ...] = max(listed.values(), key=len, default=())
    if first is None:
        return Slot(groups=longest, groups_at=tuple(by_file.values()))
    for scheduler in pair.schedulers:
        _agree(first.label, scheduler.label, first.state, scheduler.state, "the scheduler's")
    file, keys = first.label.rpartition("/")[2], first.name.rpartition(":")[2]
    places = tuple(scheduler.place for scheduler in pair.schedulers)
    origin = f"{file}: {keys}" if keys else file
    return Slot(
        first.state, first.stamp, origin, longest, places, tuple(by_file.values()), first.shares_its_file, pair.doubt
    )


def _groups_by_file(optimizers: Iterable[SavedOptimizer]) -> dict[str, tuple[SavedGroup, ...]]:
    by_file: dict[str, tuple[SavedGroup, ...]] = {}
    for optimizer in optimizers:
        by_file[optimizer.label] = (*by_file.get(optimizer.label, ()), *optimizer.groups)
    return {label: groups for label, groups in by_file.items() if groups}


def _as_built(groups: Sequence[SavedGroup], scheduler: SavedScheduler | None) -> tuple[FrozenMap, ...]:
    """The optimizer's groups, from a file that may repeat them for each parameter."""
    options = tuple(group.options for group in groups)
    if not groups[0].per_parameter:
        return options
    distinct, bases = list(dict.fromkeys(options)), scheduler and scheduler.state.get("base_lrs")
    if not isinstance(bases, list) or set(map(repr, bases)) != {repr(group.get("initial_lr")) for group in distinct}:
        return tuple(distinct)
    built: list[FrozenMap] = []
    for base in bases:
        alike = [group for group in distinct if group["initial_lr"] == base]
        built.append(next((group for group in alike if group not in built), alike[0]))
    return tuple(built)


def _rates(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: group.get(key) for key in ("lr", "max_lr", "min_lr")}


def _agree(first: str, other: str, a: Mapping[Any, Any], b: Mapping[Any, Any], whose: str) -> None:
    for key in (*a, *b):
        if a.get(key) != b.get(key) and repr(a.get(key)) != repr(b.get(key)):
            raise RanksDisagreeError(
                f"{other}: The ranks disagree: {whose} {key} is {b.get(key)!r:.60} here and {a.get(key)!r:.60} "
                f"in {first}. Use a checkpoint that every rank finished saving."
            )


def first_missing(present: Collection[tuple[int, ...]], sizes: Sequence[int]) -> tuple[int, ...] | None:
    """A rank of the grid with these sizes that is not among those present."""
    grid = product(*(range(min(size, len(present) + 1)) for size in sizes))
    return next((rank for rank in grid if rank not in present), None)


def missing_rank(path: Path, count: int) -> CheckpointError:
    return DamagedFileError(
        f"{path}: This rank's file is missing; the run has {count} of them.", "Copy the checkpoint again."
    )
