"""Tells which layout a path has."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from lrshim.errors import CheckpointError, LrshimError
from lrshim.formats import files
from lrshim.run import registry
from lrshim.run.checkpoint import Checkpoint
from lrshim.run.given import Given

_NUMBERED = re.compile(r"(checkpoint|ckpt|epoch|step|iter|global_step)[-_=]?\d[\w=-]*")
_LAST = re.compile(r"(?<![a-z])(last|latest|final)(?![a-z])", re.IGNORECASE)
_TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".opt", ".pth.tar")
_BELOW = ("*/", "*/*/")


class NoCheckpointError(CheckpointError):
    pass


@cache
def _layouts(last_resort: bool | None = None) -> list[type[Checkpoint]]:
    every = sorted(
        (layout for entry in registry.frameworks() for layout in entry.layouts()), key=lambda k: k.precedence
    )
    return [layout for layout in every if last_resort in (None, layout.precedence >= Checkpoint.LAST_RESORT)]


def open_checkpoint(path: Path, given: Given) -> Checkpoint:
    """The checkpoint at a path, or the latest one in a run's folder."""
    with files.reading(path):
        if path.is_dir():
            return _in_folder(path, given)
        name, _, choice = path.name.rpartition("#")
        file, choice = (path.with_name(name), choice) if name and not path.exists() else (path, "")
        return next(found for layout in _layouts() if (found := layout.in_file(file, choice, given)))


def _first(layouts: Iterable[type[Checkpoint]], folder: Path, given: Given) -> Checkpoint | None:
    return next((found for layout in layouts if (found := layout.at(folder, given))), None)


def _in_folder(folder: Path, given: Given) -> Checkpoint:
    marked = _first(_layouts(last_resort=False), folder, given)
    if marked and marked.slot.state is None and marked.slot.groups == ():
        # A finished run leaves a summary in its folder, and a checkpoint below holds more.
        below_it = (_first(_layouts(last_resort=False), path, given) for path in _named_last(folder) if path.is_dir())
        if whole := [found for found in below_it if found and found.slot.state is not None]:
            return _latest(folder, whole)
    if marked:
        return marked
    below = next(
        filter(
            Path.is_dir, (folder / "checkpoints", *(step.parent for step in folder.glob("checkpoint/step-*")), folder)
        )
    )
    numbered = [path for path in below.iterdir() if _NUMBERED.fullmatch(path.name if path.is_dir() else path.stem)]
    if numbered and not any(path.is_file() for path in folder.glob("*sched*")):
        return _latest(folder, _candidates(numbered, _named_last(below), given))
    own = _first(_layouts(last_resort=True), folder, given)
    if own and (own.launched or any(place.path in (folder, *folder.iterdir()) for place in own.slot.state_at)):
        return own
    if found := _marked_below(folder, given) or own:
        return found
    raise NoCheckpointError(
        f"{folder}: There is no checkpoint in it. Give a run's folder, one checkpoint in it, or a state file."
    )


def _named_last(folder: Path) -> list[Path]:
    """Return the folders and torch files with a name such as `checkpoint-last`, `final` or `latest.pt`."""
    return [
        path
        for path in sorted(folder.iterdir())
        if _LAST.search(path.name)
        and (path.is_dir() or (path.is_file() and path.name.endswith(_TORCH_SUFFIXES)))
        and not path.name.startswith(".")
        and not folder.resolve().is_relative_to(path.resolve())
    ]


def _candidates(numbered: list[Path], named: list[Path], given: Given) -> list[Checkpoint]:
    """Open each checkpoint that may be the latest. Digits order only names that are otherwise the same."""
    in_order = sorted(numbered, key=lambda path: [int(number) for number in re.findall(r"\d{1,18}", path.name)])
    highest = {re.sub(r"\d+", "0", path.name): path for path in in_order}
    distinct: dict[Path, Path] = {}
    for path in (*highest.values(), *named):
        distinct.setdefault(path.resolve(), path)
    found = []
    for path in distinct.values():
        try:
            found.append(open_checkpoint(path, given))
        except LrshimError as error:
            if len(distinct) == 1:
                raise
            # A folder of results, such as `final_eval`, or a file of metrics is no rival.
            if not isinstance(error, NoCheckpointError) and (path.is_dir() or path.name.endswith(_TORCH_SUFFIXES)):
                others = " or ".join(str(other) for other in distinct.values() if other != path)
                raise CheckpointError(f"{error} It may be the run's latest checkpoint. Or give {others}.") from None
    return found or [open_checkpoint(in_order[-1], given)]


def _counters(checkpoint: Checkpoint) -> dict[str, float]:
    progress, state = checkpoint.progress, checkpoint.slot.state
    counters = {name: getattr(progress, name) for name in ("iteration", "optimizer_steps", "samples", "epoch")}
    with suppress(LrshimError):
        if state and (schedulers := registry.matching(state)):
            counters["scheduler"] = schedulers[0].saved.parse(state).counter
    return {name: count for name, count in counters.items() if count is not None}


def _latest(folder: Path, candidates: list[Checkpoint]) -> Checkpoint:
    """Return the checkpoint that is behind no other on any counter which both have saved."""

    def is_not_behind(one: Checkpoint, other: Checkpoint) -> bool:
        ours, theirs = _counters(one), _counters(other)
        shared = ours.keys() & theirs.keys()
        # The same epoch can be many steps apart.
        is_settled = bool(shared - {"epoch"}) or any(ours[name] > theirs[name] for name in shared)
        return one is other or (is_settled and all(ours[name] >= theirs[name] for name in shared))

    latest = [one for one in candidates if all(is_not_behind(one, other) for other in candidates)]
    states = [one.slot.state for one in latest if one.slot.state is not None]
    if not latest or any(repr(state) != repr(states[0]) for state in states):
        shown = "; ".join(
            f"{one.label} ({', '.join(f'{name} {n:g}' for name, n in _counters(one).items()) or 'no counters'})"
            for one in candidates
        )
        raise CheckpointError(
            f"{folder}: The saved counters do not show which checkpoint is the latest. Give one of them: {shown}."
        )
    # Of several copies of one step, the fullest is the one to resume from.
    return max(latest, key=lambda one: (one.slot.state is not None, bool(one.slot.groups)))


def _marked_below(folder: Path, given: Given) -> Checkpoint | None:
    """A framework's checkpoint under a name of the script's choosing. Only its own layout may rewrite it."""
    for pattern in _BELOW:
        marked = (
            _first(_layouts(last_resort=False), path, given) for path in sorted(folder.glob(pattern)) if path.is_dir()
        )
        found = [checkpoint for checkpoint in marked if checkpoint and checkpoint.slot.state is not None]
        if len(found) > 1:
            roots = ", ".join(str(checkpoint.root) for checkpoint in found)
            raise CheckpointError(f"{folder}: It holds several checkpoints. Give one of them: {roots}.")
        if found:
            return found[0]
    return None
