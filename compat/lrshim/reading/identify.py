"""Which scheduler made a source."""

from __future__ import annotations

from collections.abc import Mapping

from lrshim.errors import FormatError, LrshimError, MissingFactError, OwnCodeError, missing
from lrshim.reading.ledger import GIVEN, contradiction
from lrshim.run import registry
from lrshim.run.facts import Fact
from lrshim.run.snapshot import Snapshot
from lrshim.scheduler import Scheduler

STAMP = "the adapter's metadata"


def candidates(snapshot: Snapshot, config: Mapping[str, Fact], given: str | None) -> tuple[list[Scheduler], str]:
    """The schedulers that fit everything known, and what last narrowed them."""
    stamp = snapshot.slot.stamp
    if "custom" in stamp:
        raise not_convertible(stamp["custom"])
    left, origin = _by_keys(snapshot), snapshot.slot.origin
    if snapshot.live:
        left = [s for name in snapshot.live for s in left if s.name == name]
    recorded = Fact(stamp["scheduler"], STAMP) if "scheduler" in stamp else snapshot.launch.get("scheduler")
    claimed = Fact(given, GIVEN) if given else config.get("scheduler")
    for naming in (None if claimed and recorded and recorded.assumed else recorded, claimed):
        if naming is None or isinstance(naming.value, MissingFactError):
            continue
        named = registry.named(naming.value)
        fitting = [scheduler for scheduler in named if scheduler in left]
        if not fitting and naming is claimed:
            frameworks = " or ".join(sorted({scheduler.framework for scheduler in left}))
            shown = left[0].name if len(left) == 1 else f"the format of {frameworks}"
            raise contradiction("scheduler", naming, Fact(shown, origin))
        if fitting:
            exact = [s for s in fitting if s.name.lower() == naming.value.lower()]
            left, origin = exact or fitting, naming.origin
    if snapshot.live and all(scheduler.live.verifies_curve for scheduler in left):
        return left[:1], "the live scheduler"
    return [scheduler for scheduler in left if scheduler.saved.identified_by_keys] or left, origin


def _by_keys(snapshot: Snapshot) -> list[Scheduler]:
    if snapshot.slot.state is None:
        return list(registry.schedulers())
    found = registry.matching(snapshot.slot.state)
    if not found:
        keys = ", ".join(map(str, list(snapshot.slot.state)[:8])) or "none"
        raise FormatError(
            f"This is not the state of any scheduler that lrshim knows (its keys: {keys:.200}). Pass a "
            "scheduler's state_dict(), or describe the run with scheduler, settings, step and lr."
        )
    return found


def not_convertible(name: str) -> LrshimError:
    return OwnCodeError(
        f"The schedule comes from {name}, which is the run's own code, so its state does not show the curve. Give the "
        "live scheduler with until=N, or a CSV table of its rates."
    )


def ask(left: list[Scheduler], snapshot: Snapshot, agreeing: list[Scheduler]) -> MissingFactError:
    cause = "Nothing says which scheduler the run uses"
    if snapshot.slot.state is not None:
        cause = "Several schedulers save these keys"
        if len({scheduler.formula.unit for scheduler in left}) > 1:
            cause += ", some counting updates and some samples"
    if agreeing:
        cause += f" (the saved rate agrees with {' and '.join(scheduler.name for scheduler in agreeing)})"
    names = [scheduler.short_name for scheduler in left]
    if snapshot.slot.state is None and len({scheduler.framework for scheduler in left}) > 3:
        return missing("scheduler", cause, f"FRAMEWORK.NAME, from {registry.with_schedulers()}", names)
    return missing("scheduler", cause, "one of " + ", ".join(names), names)
