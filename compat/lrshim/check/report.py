"""What `check` has found."""

from __future__ import annotations

from dataclasses import dataclass, field

from lrshim.check.next_launch import Outcome
from lrshim.run.launcher import Finding
from lrshim.schedule.state import State


@dataclass
class Report:
    state: State | None = None
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: Whether the launch given as a config gets as far as its first update; None without one.
    loads: bool | None = None

    def add(self, outcome: Outcome) -> None:
        self.findings += [finding for finding in outcome.findings if finding not in self.findings]
        self.notes += outcome.notes
        self.loads = outcome.loads
