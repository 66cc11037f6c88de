"""What `check` has found."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from lrshim.checking.next_launch import Outcome
from lrshim.errors import MissingFactError
from lrshim.schedule.state import State
from lrshim.scheduler.launcher import Finding


@dataclass
class Report:
    state: State | None = None
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: What has to be answered before "no findings" can be said.
    questions: list[MissingFactError] = field(default_factory=list)
    #: What could not be examined, whatever the user says. Even a quiet check prints these.
    doubts: list[str] = field(default_factory=list)
    #: Whether the launch given as a config gets as far as its first update; None without one.
    loads: bool | None = None

    @property
    def healthy(self) -> bool:
        return not self.findings

    def as_dict(self) -> dict[str, Any]:
        """As `lrshim check --json` prints it."""
        state = self.state
        return {
            "healthy": self.healthy,
            **({"scheduler": state.scheduler, "step": state.step, "next_lr": state.next_rates} if state else {}),
            **({} if self.loads is None else {"loads": self.loads}),
            "findings": [finding._asdict() for finding in self.findings],
            "notes": [*self.notes, *self.doubts],
        }

    def ask(self) -> None:
        """Raise the open questions, unless a finding settles the verdict anyway."""
        questions = list({str(question): question for question in self.questions}.values())
        if self.findings or not questions:
            self.notes += [str(question) for question in questions]
            return
        error = MissingFactError(" ".join(map(str, questions)), questions[0].fact, questions[0].variables)
        if len(questions) > 1:
            error.parts = ("Whether this launch resumes the run depends on more than it shows.", *map(str, questions))
        raise error

    def add(self, outcome: Outcome) -> None:
        self.findings += [finding for finding in outcome.findings if finding not in self.findings]
        self.notes += outcome.notes
        self.loads = outcome.loads
