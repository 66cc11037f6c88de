"""What a command's later stages need from a source, so that all missing facts are asked for in one pass."""

from __future__ import annotations

from typing import NamedTuple

from lrshim.errors import missing
from lrshim.questions import Questions
from lrshim.run.overrides import Overrides
from lrshim.schedule.state import State


class Needs(NamedTuple):
    #: False only for carrying a curve, which can go from samples to samples without a batch size.
    counts_steps: bool = True
    #: True if the target counts samples, and if it counts epochs.
    batch_size: bool = False
    steps_per_epoch: bool = False
    #: True for a new plan that does not say where the run ends.
    end: bool = False

    def add_questions(
        self, questions: Questions, has_batch_size: bool, has_steps_per_epoch: bool, has_end: bool
    ) -> None:
        """Add the questions that those stages would ask of a schedule that cannot be resolved yet."""
        if self.end and not has_end:
            questions.add(missing("end", "The schedule has no end ahead of it", "the step at which the new plan ends"))
        if self.batch_size and not has_batch_size:
            values = "the samples in one optimizer step over all ranks, a whole number such as 2048"
            questions.add(
                missing("batch_size", "The target counts samples, and the batch size is not recorded", values)
            )
        if self.steps_per_epoch and not has_steps_per_epoch:
            values = "the optimizer steps in one epoch, a whole number"
            questions.add(missing("steps_per_epoch", "The target counts epochs", values))

    def check(self, state: State, overrides: Overrides, questions: Questions, is_blocked: bool = False) -> None:
        """Add what a resolved schedule lacks.

        `is_blocked` means that the later stages cannot run and ask for themselves.
        """
        if self.counts_steps and not overrides.to_batch_size:
            with questions.collect():
                state.clock.require_size()
        if questions or is_blocked:
            has_batch_size = bool(state.batch_size or overrides.to_batch_size)
            self.add_questions(questions, has_batch_size, bool(state.steps_per_epoch), bool(state.until or state.end))


USUAL_NEEDS = Needs()
