"""Compares the curves on which two runs go on."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from lrshim.errors import MissingFactError, missing
from lrshim.reading import questions, sources
from lrshim.run.given import Given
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


def diff(a: Any, b: Any, facts: Given, b_facts: Given) -> Difference:
    from lrshim.schedule import comparison

    first, second = one_of_several(a, facts), one_of_several(b, b_facts)
    if len(first.groups) != len(second.groups) and not (first.shares_one_curve or second.shares_one_curve):
        cause = f"{sources.label(a)} has {len(first.groups)} groups and {sources.label(b)} {len(second.groups)}"
        raise missing("groups", cause, "those to compare, as in 0,1")
    return Difference(first, second, comparison.of(first, second))


def one_of_several(source: Any, given: Given) -> State:
    """With several sources, the facts that describe a scheduler go only to those that lack them."""
    shared = {
        name: getattr(given, name) for name in ("until", "to_batch_size", "to_version", "groups", "env", "ignore")
    }
    try:
        state = sources.state_in_updates(source, Given.of(shared))
        return replace(state, batch_size=state.batch_size or given.batch_size)
    except MissingFactError:
        pass
    try:
        undescribed = {**vars(given), "scheduler": None, "settings": None, "config": None}
        return sources.state_in_updates(source, Given.of(undescribed))
    except MissingFactError:
        with questions.all_at_once(source, given):
            return sources.state_in_updates(source, given)
