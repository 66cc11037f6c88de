"""The log in trainer_state.json, which can stand in for a missing scheduler.pt."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from lrshim.errors import ContradictionError, MissingFactError, missing
from lrshim.formats import files
from lrshim.formats.scalars import as_count, as_number
from lrshim.logs.match import behind, match
from lrshim.logs.points import Log
from lrshim.run import facts, registry
from lrshim.run.facts import SETTING, Fact
from lrshim.run.framework import LogRow
from lrshim.run.given import Given
from lrshim.run.progress import likely_skips
from lrshim.run.snapshot import Snapshot
from lrshim.schedule.state import State
from lrshim.schedule.values import is_number

_LOG = "the log in trainer_state.json"


def rows(trainer_state: Mapping[str, Any]) -> Iterator[LogRow]:
    history = trainer_state.get("log_history")
    for row in history if isinstance(history, list) else ():
        step, rate = (as_count(row.get("step")), row.get("learning_rate")) if isinstance(row, dict) else (None, None)
        if step is not None and is_number(as_number(rate)):
            yield step, str(rate)


def standing_in(
    snapshot: Snapshot, trainer_state: Mapping[str, Any], given: Given, weigh: Callable[[Snapshot], State]
) -> Snapshot:
    """With a position and, if neither the arguments nor the user describe it, a schedule."""
    step, log, described = snapshot.progress.iteration or 0, Log.of_rows(rows(trainer_state)), None
    snapshot = replace(snapshot, counter=max(0, step - snapshot.progress.offset))
    snapshot = replace(snapshot, slot=replace(snapshot.slot, origin="trainer_state.json"))
    if given.config or given.scheduler or "scheduler" in snapshot.launch:
        with suppress(MissingFactError):
            described = weigh(snapshot)
    if given.config and not described:
        return snapshot  # the caller asks for what the config lacks
    snapshot, lag = (
        (snapshot, _confirmed_lag(described, log)) if described else _recovered(snapshot, trainer_state, log, given)
    )
    release = _release(snapshot)
    # Since 4.51, Trainer logs the rate that a step used, not the next one's. The key came with 4.50.
    logs_used_rate = release >= (4, 51) if release else "best_global_step" in trainer_state
    skipped = lag - logs_used_rate
    # A lag of 1 alone is no evidence of a skipped update: another tool may have rewritten a newer Trainer's file.
    if skipped <= 0 or (lag == 1 and not snapshot.progress.loss_scaling):
        return snapshot
    note = f"The log shows {skipped} skipped updates."
    if logs_used_rate and not release:
        note += " If the run was on transformers 4.50, it skipped one more; give --step for that."
    progress = snapshot.progress.counting(_LOG, skipped=skipped)
    return replace(snapshot, counter=max(0, step - skipped), progress=progress, notes=(*snapshot.notes, note))


def _release(snapshot: Snapshot) -> tuple[int, int] | None:
    """Return the release of transformers that saved the model's config beside the log, if there is one."""
    path = Path(snapshot.label) / "config.json"
    version = files.read_json(path).get("transformers_version") if path.is_file() else None
    found = re.match(r"(\d{1,4})\.(\d{1,4})", str(version))
    return (int(found[1]), int(found[2])) if found else None


def _confirmed_lag(state: State, log: Log) -> int:
    if not log:
        return 0
    # The log keeps the rates of earlier launches, whose settings may have been others.
    latest, rates = log.whole().part(slice(-2, None)), behind(state.groups[0].rate, ticks=state.clock.size)
    found = match(log, [latest], rates, lambda point: 1 + likely_skips(int(point.steps[0])))
    if found.miss:
        raise ContradictionError(
            f"At step {found.miss.step}, {_LOG} has the rate {found.miss.logged!r}, where {state.scheduler} with these "
            f"settings has {found.miss.expected!r}. Correct the settings, or give that file alone to recover them "
            "from it."
        )
    return found.lag


def _recovered(snapshot: Snapshot, trainer_state: Mapping[str, Any], log: Log, given: Given) -> tuple[Snapshot, int]:
    from lrshim.frameworks.transformers import recovery

    total = as_count(trainer_state.get("max_steps")) or given.until
    if not log:
        raise missing("scheduler", "There is no scheduler state and no logged rate", "a name, with --set and --lr")
    if not total:
        raise missing(
            "until", "trainer_state.json has no max_steps to fit a schedule to", "the run's length in updates"
        )
    only = registry.named(given.scheduler) if given.scheduler else None
    fit = recovery.recover(log, total, snapshot.progress.iteration or 0, only, given.settings)
    values = {"scheduler": fit.scheduler.name, "lr": fit.peak, **{SETTING + k: v for k, v in fit.settings.items()}}
    fitted = {name: Fact(value, f"recovered from {_LOG}", assumed=True) for name, value in values.items()}
    count = len(log.whole().steps)
    note = f"The schedule was recovered from the log: it is the plainest that fits all {count} logged rates."
    launch = facts.joined(fitted, facts.without_settings(snapshot.launch))
    return replace(snapshot, launch=launch, notes=(*snapshot.notes, note)), fit.lag
