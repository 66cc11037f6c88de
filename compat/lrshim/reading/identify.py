"""Finds which schedulers can have saved a source."""

from __future__ import annotations

from collections.abc import Sequence

from lrshim.errors import FormatError, LrshimError, MissingFactError, OwnCodeError, missing
from lrshim.reading.ledger import GIVEN, contradiction
from lrshim.run.config import TrainingConfig
from lrshim.run.facts import Fact
from lrshim.run.saved_run import SavedRun
from lrshim.scheduler import Scheduler, lookup

METADATA = "the adapter's metadata"


def candidates(saved: SavedRun, config: TrainingConfig, given: str | None) -> tuple[list[Scheduler], str]:
    """Return the schedulers that fit everything that is known, and the evidence that last narrowed them down."""
    added = saved.scheduler.metadata
    if added.custom:
        raise not_convertible(added.custom)
    recorded = Fact(added.scheduler, METADATA) if added.scheduler else saved.config.scheduler
    claimed = Fact(given, GIVEN) if given else config.scheduler
    left, origin = _by_keys(saved), saved.scheduler.origin
    if saved.live:
        left = [scheduler for name in saved.live for scheduler in left if scheduler.name == name]
    if recorded.value and not (claimed.is_set and recorded.is_assumed) and (fitting := _named(recorded.value, left)):
        left, origin = fitting, recorded.origin
    if claimed.value:
        if not (fitting := _named(claimed.value, left)):
            raise contradiction("scheduler", claimed, Fact(_described(left), origin))
        left, origin = fitting, claimed.origin
    if saved.live and all(scheduler.live.verifies_curve for scheduler in left):
        return left[:1], "the live scheduler"
    return [scheduler for scheduler in left if scheduler.saved.identified_by_keys] or left, origin


def _named(name: str, among: Sequence[Scheduler]) -> list[Scheduler]:
    fitting = [scheduler for scheduler in lookup.named(name) if scheduler in among]
    return [scheduler for scheduler in fitting if scheduler.name.lower() == name.lower()] or fitting


def _described(schedulers: Sequence[Scheduler]) -> str:
    if len(schedulers) == 1:
        return schedulers[0].name
    return "the format of " + " or ".join(sorted({scheduler.framework for scheduler in schedulers}))


def _by_keys(saved: SavedRun) -> list[Scheduler]:
    if saved.scheduler.state is None:
        return list(lookup.schedulers())
    found = lookup.matching(saved.scheduler.state)
    if not found:
        keys = ", ".join(map(str, list(saved.scheduler.state)[:8])) or "none"
        raise FormatError(
            f"This is not the state of any scheduler that lrshim knows (its keys: {keys:.200}).",
            "Pass a scheduler's state_dict(), or describe the run with scheduler, settings, step and lr.",
        )
    return found


def not_convertible(name: str) -> LrshimError:
    return OwnCodeError(
        f"The schedule comes from {name}, which is the run's own code, so its state does not show the curve.",
        "Give the live scheduler with until=N, or a CSV table of its learning rates.",
    )


def ask(left: list[Scheduler], saved: SavedRun, agreeing: list[Scheduler]) -> MissingFactError:
    cause = "Nothing says which scheduler the run uses"
    if saved.scheduler.state is not None:
        cause = "Several schedulers save these keys"
        if len({scheduler.formula.unit for scheduler in left}) > 1:
            cause += ", some counting steps and some samples"
    if agreeing:
        cause += f" (the saved learning rate agrees with {' and '.join(scheduler.name for scheduler in agreeing)})"
    names = [scheduler.short_name for scheduler in left]
    if saved.scheduler.state is None and len({scheduler.framework for scheduler in left}) > 3:
        return missing("scheduler", cause, f"FRAMEWORK.NAME, from {lookup.framework_names()}")
    return missing("scheduler", cause, "one of " + ", ".join(names))
