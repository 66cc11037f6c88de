"""Collects facts from several places, and refuses ones that contradict the checkpoint."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from lrshim.errors import ContradictionError, MissingFactError
from lrshim.run.facts import Fact
from lrshim.schedule.values import is_number

GIVEN = "given"
_WAYS_FORWARD = {
    "from_version": "Leave it out; the release that you resume on is --to-version",
    "batch_size": "To change the batch size from here on, give --to-batch-size",
    "processes": "To change the number of processes from here on, give --to-processes",
}


def same(a: Any, b: Any) -> bool:
    if is_number(a) and is_number(b):
        return math.isclose(a, b, rel_tol=1e-12)
    if isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, (list, tuple)) != isinstance(b, (list, tuple)):
        several, one = (a, b) if isinstance(a, (list, tuple)) else (b, a)
        return bool(several) and all(same(item, one) for item in several)
    return bool(a == b)


def contradiction(name: str, claimed: Fact, recorded: Fact) -> ContradictionError:
    way = _WAYS_FORWARD.get(name, "Correct it or leave it out; to change the schedule, re-plan it")
    said = "was given as" if claimed.origin == GIVEN else f"in {claimed.origin} is"
    return ContradictionError(
        f"{name} {said} {claimed.value!r:.80}, but {recorded.origin} has {recorded.value!r:.80}. {way}."
    )


class Ledger:
    def __init__(self) -> None:
        self.entries: dict[str, Fact] = {}
        #: The entries that rest on the user's word.
        self.claimed: set[str] = set()

    def record(self, name: str, found: Fact) -> None:
        """Take a fact from the checkpoint. The first record of it stands."""
        if not self.knows(name):
            self.entries[name] = found

    def claim(self, name: str, found: Fact, alike: Callable[[Any], bool] = lambda value: False) -> None:
        """Take a fact from the user or from a config file."""
        old = self.entries.get(name)
        weak = found.assumed or isinstance(found.value, MissingFactError)
        if old is None or not self.knows(name) or (not weak and (old.assumed or name in self.claimed)):
            self.entries[name] = found
            self.claimed.add(name)
        elif not (weak or None in (old.value, found.value) or same(old.value, found.value) or alike(found.value)):
            raise contradiction(name, found, old)

    def knows(self, name: str) -> bool:
        return name in self.entries and not isinstance(self.entries[name].value, MissingFactError)

    def get(self, name: str) -> Any:
        return self.entries[name].value if self.knows(name) else None

    def values(self) -> dict[str, Any]:
        return {name: found.value for name, found in self.entries.items() if self.knows(name)}

    def unresolved(self) -> Mapping[str, MissingFactError]:
        return {name: found.value for name, found in self.entries.items() if not self.knows(name)}

    def origins(self) -> dict[str, str]:
        return {name: found.origin for name, found in self.entries.items() if self.knows(name)}
