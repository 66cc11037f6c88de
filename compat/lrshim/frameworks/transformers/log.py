"""The log in trainer_state.json, which can stand in for a missing scheduler.pt."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from lrshim.errors import ContradictionError, missing
from lrshim.formats import files
from lrshim.formats.scalars import as_count, as_number
from lrshim.logs.match import behind, match
from lrshim.logs.points import Log
from lrshim.logs.rows import LogRow
from lrshim.run.facts import Fact
from lrshim.run.overrides import Overrides
from lrshim.run.progress import likely_skips
from lrshim.run.saved_run import SavedRun
from lrshim.schedule.state import State
from lrshim.schedule.values import is_number
from lrshim.scheduler import lookup

_LOG = "the log in trainer_state.json"


def rows(trainer_state: Mapping[str, Any]) -> Iterator[LogRow]:
    history = trainer_state.get("log_history")
    for row in history if isinstance(history, list) else ():
        step, rate = (as_count(row.get("step")), row.get("learning_rate")) if isinstance(row, dict) else (None, None)
        if step is not None and is_number(as_number(rate)):
            yield step, str(rate)


def read_log(text: str) -> Iterable[LogRow] | None:
    """Return the rows of a trainer_state.json, or None for any other text."""
    return rows(files.parse_json(text)) if text.lstrip().startswith("{") and '"log_history"' in text else None


def complete(
    saved: SavedRun, trainer_state: Mapping[str, Any], described: State | None, overrides: Overrides
) -> SavedRun:
    """Return the run with the position that the log shows and, unless it is `described`, with the log's schedule."""
    step, log = saved.progress.iteration or 0, Log.of_rows(rows(trainer_state))
    if described:
        lag = _confirmed_lag(described, log)
    else:
        saved, lag = _recovered(saved, trainer_state, log, overrides)
    release = _release(saved)
    # Since 4.51, Trainer logs the learning rate that a step used, not the next one's. The key came with 4.50.
    logs_used_lr = release >= (4, 51) if release else "best_global_step" in trainer_state
    skipped = lag - logs_used_lr
    # A lag of 1 alone is no evidence of a skipped step: another tool may have rewritten a newer Trainer's file.
    if skipped <= 0 or (lag == 1 and not saved.progress.loss_scaling):
        return saved
    note = f"The log shows {skipped} skipped steps."
    if logs_used_lr and not release:
        note += " If the run was on transformers 4.50, it skipped one more; give --step for that."
    progress = saved.progress.with_counters(_LOG, skipped=skipped)
    return saved._replace(counter=max(0, step - skipped), progress=progress, notes=(*saved.notes, note))


def _release(saved: SavedRun) -> tuple[int, int] | None:
    """Return the release of transformers that saved the model's config beside the log, if there is one."""
    path = files.as_path(saved.label) / "config.json"
    version = files.read_json(path).get("transformers_version") if path.is_file() else None
    found = re.match(r"(\d{1,4})\.(\d{1,4})", str(version))
    return (int(found[1]), int(found[2])) if found else None


def _confirmed_lag(state: State, log: Log) -> int:
    if not log:
        return 0
    # The log keeps the learning rates of earlier launches, whose settings may have been others.
    latest, rates = log.whole().part(slice(-2, None)), behind(state.groups[0].rate, ticks=state.clock.size)
    found = match(log, [latest], rates, lambda point: 1 + likely_skips(int(point.steps[0])))
    if found.miss:
        raise ContradictionError(
            f"At step {found.miss.step}, {_LOG} has the learning rate {found.miss.logged!r}, where {state.scheduler} "
            f"with these settings has {found.miss.expected!r}.",
            "Correct the settings, or give that file alone to recover them from it.",
        )
    return found.lag


def _recovered(
    saved: SavedRun, trainer_state: Mapping[str, Any], log: Log, overrides: Overrides
) -> tuple[SavedRun, int]:
    from lrshim.frameworks.transformers import recovery

    total = as_count(trainer_state.get("max_steps")) or overrides.until
    if not log:
        raise missing(
            "scheduler", "There is no scheduler state and no logged learning rate", "a name, with --set and --lr"
        )
    if not total:
        raise missing(
            "until", "trainer_state.json has no max_steps to fit a schedule to", "the run's length in optimizer steps"
        )
    only = lookup.named(overrides.scheduler) if overrides.scheduler else None
    fit = recovery.recover(log, total, saved.progress.iteration or 0, only, overrides.settings)
    fitted = partial(Fact, origin=f"recovered from {_LOG}", is_assumed=True)
    scheduler_args = {name: fitted(value) for name, value in fit.settings.items()}
    config = replace(
        saved.config, scheduler=fitted(fit.scheduler.name), lr=fitted(fit.peak), scheduler_args=scheduler_args
    )
    count = len(log.whole().steps)
    note = f"The schedule was recovered from the log: it is the plainest that fits all {count} logged learning rates."
    return saved._replace(config=config, notes=(*saved.notes, note)), fit.lag
