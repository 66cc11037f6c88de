"""Compares the curves on which two runs go on."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from lrshim.errors import MissingFactError, missing
from lrshim.reading import sources
from lrshim.run.overrides import Overrides
from lrshim.schedule.state import State

if TYPE_CHECKING:
    from lrshim.schedule.comparison import Comparison


@dataclass(frozen=True)
class Difference:
    """What `lrshim.diff` returns. docs/reference.md explains each member."""

    a: State
    b: State
    comparison: Comparison

    @property
    def same(self) -> bool:
        return self.comparison.gap.exact

    @property
    def first_update(self) -> int | None:
        return self.comparison.gap.parts_at

    @property
    def max_gap(self) -> float:
        return self.comparison.gap.error

    @property
    def max_gap_update(self) -> int | None:
        return None if self.same else self.comparison.gap.update


def diff(a: Any, b: Any, facts: Overrides, b_facts: Overrides) -> Difference:
    from lrshim.schedule import comparison

    first, second = one_of_several(a, facts), one_of_several(b, b_facts)
    if len(first.groups) != len(second.groups) and not (first.shares_one_curve or second.shares_one_curve):
        cause = f"{sources.label_of(a)} has {len(first.groups)} groups and {sources.label_of(b)} {len(second.groups)}"
        raise missing("groups", cause, "those to compare, as in 0,1")
    return Difference(first, second, comparison.of(first, second))


def one_of_several(source: Any, overrides: Overrides) -> State:
    """Read one of several sources. A fact that describes a scheduler is used only if this source lacks it."""
    shared = ("until", "to_batch_size", "to_version", "groups", "env", "ignore")
    with suppress(MissingFactError):
        state = sources.read(source, Overrides(**{name: getattr(overrides, name) for name in shared}))
        return replace(state, batch_size=state.batch_size or overrides.batch_size)
    with suppress(MissingFactError):
        return sources.read(source, overrides._replace(scheduler=None, settings={}, config=None))
    return sources.read(source, overrides)
