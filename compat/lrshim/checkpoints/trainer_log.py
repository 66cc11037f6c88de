"""Stands in for a missing scheduler.pt, from the log in trainer_state.json."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from lrshim.checkpoints import logs
from lrshim.checkpoints.contents import as_count
from lrshim.dialects import registry
from lrshim.errors import ContradictionError, MissingFactError, missing
from lrshim.schedule.state import State
from lrshim.translate import reading
from lrshim.translate.evidence import SETTING, Evidence, Found
from lrshim.translate.facts import Facts
from lrshim.translate.logged import Log, match
from lrshim.translate.position import likely_skips

_LOG = "the log in trainer_state.json"


def stand_in(evidence: Evidence, trainer_state: Mapping[str, Any], facts: Facts) -> None:
    """Set the position and, if neither the arguments nor the user describe it, the schedule."""
    step, log = evidence.progress.iteration or 0, logs.of_trainer(trainer_state)
    evidence.counter, evidence.state_origin = step, "trainer_state.json"
    # Since 4.51, Trainer logs the rate that a step used, not the next one's. The key came with 4.50.
    logs_used_rate = "best_global_step" in trainer_state
    described = None
    if facts.config:
        return
    if facts.scheduler or "scheduler" in evidence.found:
        with suppress(MissingFactError):
            described = reading.weigh(evidence, facts, {}).state
    lag = _confirmed_lag(described, log) if described else _recover(evidence, trainer_state, log, facts)
    if lag > 1:
        skipped = lag - logs_used_rate
        evidence.counter, evidence.progress.skipped = max(0, step - skipped), skipped
        evidence.notes.append(
            f"The log shows {skipped} skipped updates, taking it to be from transformers "
            f"{'4.51 or later' if logs_used_rate else '4.49 or earlier'}; otherwise the position is off by one."
        )


def _confirmed_lag(state: State, log: Log) -> int:
    if not log.points:
        return 0
    # The log keeps the rates of earlier launches, whose settings may have been others.
    start, log = replace(state, position=0, step=0), replace(log, points=log.points[-2:])
    found = match(
        log, lambda point, lag: start.lr(max(0, point.step - lag)), lambda point: 1 + likely_skips(point.step)
    )
    if found.miss:
        raise ContradictionError(
            f"At step {found.miss.step}, {_LOG} has the rate {found.miss.rate!r}, where {state.scheduler} with these "
            f"settings has {found.expected!r}. Correct the settings, or give that file alone to recover them from it."
        )
    return found.lag


def _recover(evidence: Evidence, trainer_state: Mapping[str, Any], log: Log, facts: Facts) -> int:
    from lrshim.checkpoints import recovery

    total = as_count(trainer_state.get("max_steps")) or facts.until
    if not log.points:
        raise missing("scheduler", "There is no scheduler state and no logged rate", "a name, with --set and --lr")
    if not total:
        raise missing(
            "until", "trainer_state.json has no max_steps to fit a schedule to", "the run's length in updates"
        )
    only = registry.named(facts.scheduler) if facts.scheduler else None
    fit = recovery.recover(log, total, evidence.progress.iteration or 0, only, facts.settings)
    for name in [name for name in evidence.found if name.startswith(SETTING)]:
        del evidence.found[name]
    values = {
        "scheduler": fit.scheduler.name,
        "lr": fit.peak,
        **{SETTING + k: v for k, v in fit.settings.items()},
    }
    evidence.found.update(
        {name: Found(value, f"recovered from {_LOG}", assumed=True) for name, value in values.items()}
    )
    evidence.notes.append(
        f"The schedule was recovered from the log: it is the plainest that fits all {len(log.points)} logged rates."
    )
    return fit.lag
