"""What `check` has found."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from lrshim.checking.next_launch import Outcome
from lrshim.errors import MissingFactError, Problem
from lrshim.questions import SeveralQuestionsError
from lrshim.schedule.state import State


@dataclass
class Report:
    state: State | None = None
    findings: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: What has to be answered before "no findings" can be said.
    questions: list[MissingFactError] = field(default_factory=list)
    #: What could not be examined, whatever the user says. Even a quiet check prints these.
    doubts: list[str] = field(default_factory=list)
    #: Whether the launch gets as far as its first optimizer step. None if no launch was given.
    loads: bool | None = None

    @property
    def healthy(self) -> bool:
        return not self.findings

    def as_dict(self) -> dict[str, Any]:
        """Return the report as `lrshim check --json` prints it."""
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
        if len(questions) == 1:
            raise questions[0]
        raise SeveralQuestionsError("Whether this launch resumes the run depends on more than it shows.", questions)

    def add(self, outcome: Outcome) -> None:
        self.findings += [finding for finding in outcome.findings if finding not in self.findings]
        self.notes += outcome.notes
        self.loads = outcome.loads
