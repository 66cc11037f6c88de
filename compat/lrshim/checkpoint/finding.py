"""Finds the checkpoint that a path means: the path itself, or the latest checkpoint in a run's folder."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path

from lrshim.checkpoint.formats import FORMATS
from lrshim.checkpoint.reader import CheckpointReader
from lrshim.errors import CheckpointError, DamagedFileError, LrshimError
from lrshim.formats import files
from lrshim.formats.plan import UNFINISHED
from lrshim.run.overrides import Overrides
from lrshim.scheduler import lookup

_NUMBERED = re.compile(r"(checkpoint|ckpt|epoch|step|iter|global_step)[-_=]?\d[\w=-]*")
_LAST = re.compile(r"(?<![a-z])(last|latest|final)(?![a-z])", re.IGNORECASE)
_TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".opt", ".pth.tar")
#: A hidden folder may be an output that is not finished.
_BELOW = ("[!.]*/", "[!.]*/*/")


class NoCheckpointError(CheckpointError):
    pass


def open_checkpoint(path: Path, overrides: Overrides) -> CheckpointReader:
    """Return the checkpoint at a path, or the latest checkpoint in a run's folder."""
    with files.reading(path):
        if path.is_dir():
            _require_finished(path)
            return _in_folder(path, overrides)
        name, _, choice = path.name.rpartition("#")
        file, choice = (path.with_name(name), choice) if name and not path.exists() else (path, "")
        return next(filter(None, (candidate.read_file(file, choice, overrides) for candidate in FORMATS)))


def _require_finished(folder: Path) -> None:
    if files.is_there(folder / UNFINISHED):
        cause = "The conversion that writes this checkpoint has not finished."
        raise DamagedFileError(cause, "Run the same `lrshim convert` command again.", path=folder)


def _read_folder(folder: Path, overrides: Overrides, is_last_resort: bool = False) -> CheckpointReader | None:
    candidates = (candidate for candidate in FORMATS if candidate.entry.is_last_resort == is_last_resort)
    return next(filter(None, (candidate.read_folder(folder, overrides) for candidate in candidates)), None)


def _in_folder(folder: Path, overrides: Overrides) -> CheckpointReader:
    if marked := _read_folder(folder, overrides):
        return _fuller_checkpoint_below(folder, marked, overrides) or marked
    parents = (folder / "checkpoints", *(step.parent for step in folder.glob("checkpoint/step-*")), folder)
    below = next(parent for parent in parents if parent.is_dir())
    numbered = [path for path in below.iterdir() if _NUMBERED.fullmatch(path.name if path.is_dir() else path.stem)]
    if numbered and not any(path.is_file() for path in folder.glob("*sched*")):
        return _latest(folder, _candidates(numbered, _named_last(below), overrides))
    own = _read_folder(folder, overrides, is_last_resort=True)
    if own and (own.loop.has_launcher or _has_its_scheduler_at_the_top(own, folder)):
        return own
    if found := _marked_below(folder, overrides) or own:
        return found
    fix = "Give a run's folder, one checkpoint in it, or a state file."
    raise NoCheckpointError("There is no checkpoint in this folder.", fix, path=folder)


def _has_its_scheduler_at_the_top(checkpoint: CheckpointReader, folder: Path) -> bool:
    return any(folder in (place.path, place.path.parent) for place in checkpoint.saved.scheduler.state_at)


def _fuller_checkpoint_below(folder: Path, found: CheckpointReader, overrides: Overrides) -> CheckpointReader | None:
    """A finished run leaves only a summary in its folder, and a checkpoint below that folder holds more."""
    if found.saved.scheduler.state is not None or found.saved.scheduler.groups:
        return None
    below = (_read_folder(path, overrides) for path in _named_last(folder) if path.is_dir())
    whole = [checkpoint for checkpoint in below if checkpoint and checkpoint.saved.scheduler.state is not None]
    return _latest(folder, whole) if whole else None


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


def _candidates(numbered: list[Path], named: list[Path], overrides: Overrides) -> list[CheckpointReader]:
    """Open each checkpoint that may be the latest. Digits order only names that are otherwise the same."""
    in_order = sorted(numbered, key=lambda path: [int(number) for number in re.findall(r"\d{1,18}", path.name)])
    highest = {re.sub(r"\d+", "0", path.name): path for path in in_order}
    distinct: dict[Path, Path] = {}
    for path in (*highest.values(), *named):
        distinct.setdefault(path.resolve(), path)
    found = []
    for path in distinct.values():
        try:
            found.append(open_checkpoint(path, overrides))
        except LrshimError as error:
            if len(distinct) == 1:
                raise
            # A folder of results, such as `final_eval`, or a file of metrics is no rival.
            if not isinstance(error, NoCheckpointError) and (path.is_dir() or path.name.endswith(_TORCH_SUFFIXES)):
                others = " or ".join(str(other) for other in distinct.values() if other != path)
                fix = f"{error.fix} This may be the run's latest checkpoint. Or give {others}.".lstrip()
                raise CheckpointError(error.cause, fix, path=": ".join(error.inputs) or path) from None
    return found or [open_checkpoint(in_order[-1], overrides)]


def _counters(checkpoint: CheckpointReader) -> dict[str, float]:
    progress, state = checkpoint.saved.progress, checkpoint.saved.scheduler.state
    counters = {name: getattr(progress, name) for name in ("iteration", "optimizer_steps", "samples", "epoch")}
    with suppress(LrshimError):
        if state and (schedulers := lookup.matching(state)):
            counters["scheduler"] = schedulers[0].saved.parse(state).counter
    return {name: count for name, count in counters.items() if count is not None}


def _latest(folder: Path, candidates: list[CheckpointReader]) -> CheckpointReader:
    """Return the checkpoint that is behind no other on any counter which both have saved."""

    def is_not_behind(one: CheckpointReader, other: CheckpointReader) -> bool:
        ours, theirs = _counters(one), _counters(other)
        shared = ours.keys() & theirs.keys()
        # The same epoch can be many steps apart.
        is_settled = bool(shared - {"epoch"}) or any(ours[name] > theirs[name] for name in shared)
        return one is other or (is_settled and all(ours[name] >= theirs[name] for name in shared))

    latest = [one for one in candidates if all(is_not_behind(one, other) for other in candidates)]
    states = [one.saved.scheduler.state for one in latest if one.saved.scheduler.state is not None]
    if not latest or any(repr(state) != repr(states[0]) for state in states):
        shown = "; ".join(
            f"{one.saved.label} ({', '.join(f'{name} {n:g}' for name, n in _counters(one).items()) or 'no counters'})"
            for one in candidates
        )
        raise CheckpointError(
            "The saved counters do not show which checkpoint is the latest.", f"Give one of them: {shown}.", path=folder
        )
    # Of several copies of one step, the fullest is the one to resume from.
    return max(latest, key=lambda one: (one.saved.scheduler.state is not None, bool(one.saved.scheduler.groups)))


def _marked_below(folder: Path, overrides: Overrides) -> CheckpointReader | None:
    """Return a framework's checkpoint in a subfolder that the script has named. Only its own writer may rewrite it."""
    for pattern in _BELOW:
        marked = (_read_folder(path, overrides) for path in sorted(folder.glob(pattern)) if path.is_dir())
        found = [checkpoint for checkpoint in marked if checkpoint and checkpoint.saved.scheduler.state is not None]
        if len(found) > 1:
            roots = ", ".join(str(checkpoint.root) for checkpoint in found)
            raise CheckpointError("The folder holds several checkpoints.", f"Give one of them: {roots}.", path=folder)
        if found:
            return found[0]
    return None
