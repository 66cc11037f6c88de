"""Collects every fact that a command lacks, so that the user is asked once."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from lrshim.errors import LrshimError, MissingFactError

#: How the list of flags shows a value. Any other fact is a number.
_PLACEHOLDERS = {
    "scheduler": "NAME",
    "lr": "RATE",
    "groups": "LIST",
    "config": "FILE",
    "batch_ramp": "RAMP",
    "from_version": "RELEASE",
    "to_version": "RELEASE",
    "from_optimizer": "adam|adamw",
}
#: The flags that only some answers to --scheduler need, and those answers.
FlagsByScheduler = Mapping[tuple[str, ...], Sequence[str]]


def flags_of(question: MissingFactError) -> list[str]:
    """Return the flags that answer a question, as the user would type them."""
    if question.fact == "settings":
        return [f"--set {name}=VALUE" for name in question.settings or ["KEY"]]
    if not question.fact:
        return []
    return [f"--{question.fact.replace('_', '-')} {_PLACEHOLDERS.get(question.fact, 'N')}"]


class SeveralQuestionsError(MissingFactError):
    """Several facts are missing. `fact` and `variables` are those of the first question."""

    def __init__(self, lead: str, questions: Sequence[MissingFactError] = ()) -> None:
        first = questions[0] if questions else MissingFactError()
        super().__init__(lead, first.fact, first.variables)
        self.questions = tuple(questions)
        #: The flags that answer all of the questions, if they can be listed.
        self.flags: tuple[str, ...] = ()
        self.by_scheduler: FlagsByScheduler = {}

    @property
    def paragraphs(self) -> list[str]:
        """The lead, and then one paragraph for each question."""
        paragraphs = [super().__str__()]
        for question in self.questions:
            inputs = [name for name in question.inputs if name not in self.inputs]
            paragraphs.append(": ".join((*inputs, f"{question.cause} {question.fix}".rstrip())))
        for flags, names in self.by_scheduler.items():
            paragraphs.append(f"With {', '.join(names)}, also add: {' '.join(flags)}")
        return paragraphs

    def __str__(self) -> str:
        return "\n".join(self.paragraphs)


class Questions:
    """The questions of several independent steps."""

    def __init__(self) -> None:
        self.asked: list[MissingFactError] = []
        self.by_scheduler: dict[tuple[str, ...], Sequence[str]] = {}
        self._inputs: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.asked)

    @property
    def flags(self) -> list[str]:
        return list(dict.fromkeys(flag for question in self.asked for flag in flags_of(question)))

    def add(self, question: MissingFactError) -> None:
        if not self.asked:
            self._inputs = question.inputs
        if isinstance(question, SeveralQuestionsError):
            for each in question.questions:
                self.add(each)
            self.by_scheduler.update(question.by_scheduler)
        elif not self.asked or not set(flags_of(question)) <= set(self.flags):
            self.asked.append(question)

    @contextmanager
    def collect(self) -> Iterator[None]:
        """Run a step, and keep its question for later. The caller goes on with the steps that do not depend on it."""
        try:
            yield
        except MissingFactError as question:
            self.add(question)
        except LrshimError:
            # With a fact missing, a later refusal may only be a result of that.
            if not self.asked:
                raise

    def as_error(self) -> MissingFactError:
        first = self.asked[0]
        if not first.fact or (len(self.asked) == 1 and not self.by_scheduler):
            return first
        error = SeveralQuestionsError(f"More facts are needed. Add: {' '.join(self.flags)}", self.asked)
        error.flags, error.by_scheduler, error.inputs = tuple(self.flags), self.by_scheduler, self._inputs[:1]
        return error

    def ask(self) -> None:
        """Raise one error that has all the questions, if there are any."""
        if self.asked:
            raise self.as_error()
