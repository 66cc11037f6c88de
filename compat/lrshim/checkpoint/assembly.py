"""Makes one SavedRun of what a run's files hold, and checks that the files of different ranks agree."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from lrshim.checkpoint.contents import Contents, SavedOptimizer, SavedScheduler
from lrshim.checkpoint.pairing import Pair, choose_pair
from lrshim.errors import CheckpointError, DamagedFileError
from lrshim.formats.scalars import as_count
from lrshim.run.config import NO_CONFIG
from lrshim.run.progress import join_progress
from lrshim.run.saved_run import SavedGroup, SavedRun, SchedulerEntry
from lrshim.schedule.values import FrozenMap


class RanksDisagreeError(CheckpointError):
    finding_code = "ranks-disagree"


def from_file(contents: Contents, choice: str = "") -> SavedRun:
    """Return the run in one file, which may hold several schedulers. `choice` is the PLACE in FILE#PLACE."""
    pair = choose_pair(contents, choice)
    driven = {optimizer.name for optimizer in pair.optimizers}
    others = [o for o in contents.optimizers if o.name not in driven and o.groups and o.summary.state_keys]
    names = tuple(dict.fromkeys(optimizer.name.strip(":") for optimizer in others))
    return _assemble(contents.label, pair, [contents]).with_scheduler(other_optimizers=names)


def from_files(label: str, files: Iterable[Contents]) -> SavedRun:
    """Return the run in files that all belong to one scheduler and its optimizer. Each may hold either or both."""
    parts = list(files)
    pairs = list(map(choose_pair, parts))
    schedulers = tuple(scheduler for pair in pairs for scheduler in pair.schedulers)
    optimizers = tuple(optimizer for pair in pairs for optimizer in pair.optimizers)
    doubt = next((pair.doubt for pair in pairs if pair.doubt), "")
    return _assemble(label, Pair(schedulers, optimizers, doubt), parts)


def _assemble(label: str, pair: Pair, parts: Sequence[Contents]) -> SavedRun:
    summaries = tuple(optimizer.summary for optimizer in pair.optimizers if optimizer.groups)
    entry = _scheduler_entry(pair)._replace(optimizers=summaries, group_counts=pair.group_counts)
    progress = join_progress(part.progress for part in parts)
    if counted := next((optimizer for optimizer in pair.optimizers if optimizer.steps is not None), None):
        progress = progress.with_counters("the optimizer's step", optimizer_steps=counted.steps)
    progress = progress.with_counters("the export's metadata", skipped=as_count(entry.metadata.skipped))
    config = NO_CONFIG.completed_by(*(part.config for part in parts))
    # A launcher with a policy for loading its scheduler builds and steps that scheduler itself.
    saved = SavedRun(label, entry, progress, config, has_stock_loop=config.resume.policy.is_set, notes=pair.notes)
    if entry.state is None and config.counts_epochs.is_set and progress.epoch is not None:
        # The saved epoch is the last one that was finished.
        saved = saved.with_scheduler(origin=progress.origins["epoch"])
        return saved._replace(counter=progress.epoch + 1, lr_trails=True)
    return saved


def with_engine(loop: SavedRun, engine: SavedRun) -> SavedRun:
    """Return one run from a loop's own files and from the files of an engine that the loop runs on."""
    outer, inner = loop.scheduler, engine.scheduler
    if outer.state is not None and inner.state is not None:
        _require_agreement(loop.label, engine.label, outer.state, inner.state, "the scheduler's")
    entry = inner
    if outer.state is not None:
        entry = outer._replace(groups=inner.groups, groups_at=inner.groups_at, optimizers=inner.optimizers)
    progress = loop.progress.completed_by(engine.progress)
    return loop.with_config(engine.config)._replace(scheduler=entry, progress=progress, notes=loop.notes + engine.notes)


def _scheduler_entry(pair: Pair) -> SchedulerEntry:
    by_file = _groups_by_file(pair.optimizers)
    first = pair.schedulers[0] if pair.schedulers else None
    listed = {label: _as_built(groups, first) for label, groups in by_file.items()}
    for label, groups in listed.items():
        lead_label, lead = next(iter(listed.items()))
        for index, (one, other) in enumerate(zip(lead, groups, strict=True) if len(lead) == len(groups) else ()):
            _require_agreement(lead_label, label, _rates(one), _rates(other), f"group {index}'s")
    longest: tuple[FrozenMap, ...] = max(listed.values(), key=len, default=())
    if first is None:
        return SchedulerEntry(groups=longest, groups_at=tuple(by_file.values()))
    for scheduler in pair.schedulers:
        _require_agreement(first.label, scheduler.label, first.state, scheduler.state, "the scheduler's")
    file, keys = first.label.rpartition("/")[2], first.name.rpartition(":")[2]
    places = tuple(scheduler.place for scheduler in pair.schedulers)
    origin = f"{file}: {keys}" if keys else file
    return SchedulerEntry(
        first.state, first.metadata, origin, longest, places, tuple(by_file.values()), first.shares_its_file, pair.doubt
    )


def _groups_by_file(optimizers: Iterable[SavedOptimizer]) -> dict[str, tuple[SavedGroup, ...]]:
    by_file: dict[str, tuple[SavedGroup, ...]] = {}
    for optimizer in optimizers:
        by_file[optimizer.label] = (*by_file.get(optimizer.label, ()), *optimizer.groups)
    return {label: groups for label, groups in by_file.items() if groups}


def _as_built(groups: Sequence[SavedGroup], scheduler: SavedScheduler | None) -> tuple[FrozenMap, ...]:
    """Return the optimizer's groups, from a file that may repeat them for each parameter."""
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


def _require_agreement(first: str, other: str, a: Mapping[Any, Any], b: Mapping[Any, Any], whose: str) -> None:
    for key in (*a, *b):
        if a.get(key) != b.get(key) and repr(a.get(key)) != repr(b.get(key)):
            raise RanksDisagreeError(
                f"The ranks disagree: {whose} {key} is {b.get(key)!r:.60} here and {a.get(key)!r:.60} in {first}.",
                "Use a checkpoint that every rank finished saving.",
                path=other,
            )


def first_missing(present: Collection[tuple[int, ...]], sizes: Sequence[int]) -> tuple[int, ...] | None:
    """Return the first rank of a grid with these sizes that is not present, or None."""
    grid = product(*(range(min(size, len(present) + 1)) for size in sizes))
    return next((rank for rank in grid if rank not in present), None)


def missing_rank(path: Path, count: int) -> CheckpointError:
    return DamagedFileError(
        f"This rank's file is missing; the run has {count} of them.", "Copy the checkpoint again.", path=path
    )
