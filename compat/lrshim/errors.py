"""What lrshim raises and warns."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class LrshimError(Exception):
    """A refusal. Its message names the input, the cause and the way forward."""

    #: Lines of Python that the message refers to, which are printed below it as they are.
    code: tuple[str, ...] = ()

    def __str__(self) -> str:
        # KeyError, which some subclasses mix in, would put quotes around the message.
        return str(self.args[0]) if self.args else ""


class MissingFactError(LrshimError):
    """The remaining curve depends on something that the source does not record."""

    def __init__(self, message: str, fact: str = "", variables: tuple[str, ...] | None = None) -> None:
        super().__init__(message)
        self.fact = fact
        #: For a value that a launch sets and that could not be read: the environment's variables that it depends on.
        self.variables = variables
        #: The constructor's arguments that it asks for, and answers with which to find out what else is missing.
        self.settings: tuple[str, ...] = ()
        self.trials: tuple[object, ...] = ()
        #: Where it asks for several facts: the flags to add, and its message in parts.
        self.flags: tuple[str, ...] = ()
        self.parts: tuple[str, ...] = ()


class InexactError(LrshimError):
    """No settings keep the stock target on the source's curve."""

    def __init__(self, message: str, max_error: float = float("inf"), update: int | None = None) -> None:
        super().__init__(message)
        self.max_error = max_error
        self.update = update


class CheckpointError(LrshimError):
    """A file or a saved state cannot be used."""


class DamagedFileError(CheckpointError):
    """A file of a checkpoint is missing, empty or cut short. `check` reports this as a finding."""

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(f"{cause} {fix}".rstrip())
        self.fix = fix

    @property
    def cause(self) -> str:
        return str(self).removesuffix(self.fix).rstrip()


class FormatError(CheckpointError, KeyError):
    """A state has unknown or missing keys; the stock loaders raise KeyError for that."""


class GrowthError(LrshimError, OverflowError):
    """A rate that is too large for a float."""


class SettingsError(LrshimError, ValueError, AssertionError):
    """A value is invalid; the stock schedulers raise ValueError or fail an assertion for that."""


class OwnCodeError(LrshimError):
    """Only running the scheduler can show its curve."""


class ContradictionError(LrshimError):
    """A fact disagrees with the checkpoint."""


class LrshimWarning(UserWarning):
    """The run goes on, but perhaps not on the curve that its owner expects."""


def warn(message: str) -> None:
    warnings.warn(message, LrshimWarning, stacklevel=3)


def require(condition: object, problem: str) -> None:
    if not condition:
        raise SettingsError(problem + ".")


def missing(fact: str, cause: str, values: str, trials: Iterable[object] = ()) -> MissingFactError:
    """Ask for a fact, by its flag and its keyword."""
    flag = "--" + fact.replace("_", "-")
    error = MissingFactError(f"{cause}. Give {flag} (in Python, {fact}=...): {values}.", fact)
    error.trials = tuple(trials)
    return error


def missing_settings(cause: str, wanted: dict[str, str]) -> MissingFactError:
    """Ask for constructor arguments; `wanted` holds the values that each can take."""
    flags = " ".join(f"--set {name}=..." for name in wanted)
    keywords = ", ".join(f"{name!r}: ..." for name in wanted)
    values = "; ".join(f"{name} is {text}" for name, text in wanted.items())
    message = f"{cause}. Give {flags} (in Python, settings={{{keywords}}}), or --config: {values}."
    error = MissingFactError(message, "settings")
    error.settings = tuple(wanted)
    return error


def _names(message: str, label: str) -> bool:
    """Whether a message starts with this input or a path inside it. A path can be a plain word, such as "weights"."""
    return message.startswith(label) and message[len(label) : len(label) + 1] in (":", "/", "#", ",")


@contextmanager
def about(label: object) -> Iterator[None]:
    """Make each refusal raised inside name its input."""
    try:
        yield
    except LrshimError as error:
        if not _names(str(error), str(label)):
            error.args = (f"{label}: {error}", *error.args[1:])
        raise
