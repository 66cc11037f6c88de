"""Combines the values that several places give for one fact, and refuses a value that contradicts the checkpoint."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from lrshim.errors import ContradictionError
from lrshim.run.facts import ABSENT, Fact, known_values
from lrshim.schedule.values import is_number

GIVEN = "given"
_WAYS_FORWARD = {
    "from_version": "Leave it out; the release that you resume on is --to-version",
    "batch_size": "To change the batch size from here on, give --to-batch-size",
    "processes": "To change the number of processes from here on, give --to-processes",
}


def same(a: Any, b: Any) -> bool:
    """True for equal values, allowing for rounding. One number equals a list that repeats it."""
    if is_number(a) and is_number(b):
        return math.isclose(a, b, rel_tol=1e-12)
    if isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, (list, tuple)) != isinstance(b, (list, tuple)):
        several, one = (a, b) if isinstance(a, (list, tuple)) else (b, a)
        return bool(several) and all(same(item, one) for item in several)
    return bool(a == b)


def contradiction(name: str, claimed: Fact[Any], recorded: Fact[Any]) -> ContradictionError:
    way = _WAYS_FORWARD.get(name, "Correct it or leave it out; to change the schedule, re-plan it")
    said = "was given as" if claimed.origin == GIVEN else f"in {claimed.origin} is"
    return ContradictionError(
        f"{name} {said} {claimed.value!r:.80}, but {recorded.origin} has {recorded.value!r:.80}. {way}."
    )


class Ledger:
    """Facts by name. What the checkpoint records comes first, and what the user claims must agree with it."""

    def __init__(self) -> None:
        self.entries: dict[str, Fact[Any]] = {}
        #: The names of the entries that rest on the user's word.
        self.claimed: set[str] = set()

    def __getitem__(self, name: str) -> Fact[Any]:
        return self.entries.get(name, ABSENT)

    def record(self, name: str, fact: Fact[Any]) -> None:
        """Take a fact from the checkpoint. The first known value stands."""
        if fact.is_set and not self[name].is_known:
            self.entries[name] = fact

    def claim(self, name: str, fact: Fact[Any], is_equivalent: Callable[[Any], bool] = lambda value: False) -> None:
        """Take a fact from the user or from a config file."""
        old, is_weak = self[name], fact.is_assumed or not fact.is_known
        if not fact.is_set:
            return
        if not old.is_known or (not is_weak and (old.is_assumed or name in self.claimed)):
            self.entries[name] = fact
            self.claimed.add(name)
        elif not (
            is_weak or None in (old.value, fact.value) or same(old.value, fact.value) or is_equivalent(fact.value)
        ):
            raise contradiction(name, fact, old)

    def values(self) -> dict[str, Any]:
        return known_values(self.entries)

    def origins(self) -> dict[str, str]:
        return {name: fact.origin for name, fact in self.entries.items() if fact.is_known}
