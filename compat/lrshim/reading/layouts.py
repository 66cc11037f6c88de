"""Tells which layout a path has."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from lrshim.errors import CheckpointError
from lrshim.formats import files
from lrshim.run import registry
from lrshim.run.checkpoint import Checkpoint
from lrshim.run.given import Given

_NUMBERED = re.compile(r"(checkpoint|ckpt|epoch|step|iter|global_step)[-_=]?\d[\w=-]*")
_LAST = re.compile(r"([\w-]+[-_])?(last|latest)\.(pt|pth|ckpt|bin)")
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
    if marked := _first(_layouts(last_resort=False), folder, given):
        return marked
    below = next(
        filter(
            Path.is_dir, (folder / "checkpoints", *(step.parent for step in folder.glob("checkpoint/step-*")), folder)
        )
    )
    numbered = [path for path in below.iterdir() if _NUMBERED.fullmatch(path.name if path.is_dir() else path.stem)]
    if numbered and not any(path.is_file() for path in folder.glob("*sched*")):
        latest = max(numbered, key=lambda path: [int(number) for number in re.findall(r"\d{1,18}", path.name)])
        for path in below.iterdir():
            if _LAST.fullmatch(path.name) and path.resolve() != latest.resolve():
                raise CheckpointError(f"{folder}: Either of {latest} and {path} may be the later. Give one of them.")
        return open_checkpoint(latest, given)
    own = _first(_layouts(last_resort=True), folder, given)
    if own and (own.launched or any(place.path in (folder, *folder.iterdir()) for place in own.slot.state_at)):
        return own
    if found := _marked_below(folder, given) or own:
        return found
    raise NoCheckpointError(
        f"{folder}: There is no checkpoint in it. Give a run's folder, one checkpoint in it, or a state file."
    )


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
