"""What lrshim raises, warns and reports."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple


class Problem(NamedTuple):
    """Something that is wrong. `check` reports a problem as a finding, and every error holds one."""

    #: A short name such as "file-damaged", which `--ignore` takes. Most errors have none.
    code: str
    cause: str
    fix: str
    #: The file or other input that the problem is in, if the cause begins with its name.
    path: str = ""


class LrshimError(Exception):
    """A refusal. The message names the input, the cause and the way forward."""

    #: The code under which `check` reports this kind of error as a finding.
    finding_code = ""
    #: Lines of Python that the message refers to. The command prints them below the message, unwrapped.
    example: tuple[str, ...] = ()

    def __init__(self, cause: str = "", fix: str = "", *, path: object = None) -> None:
        super().__init__(cause)
        self.cause, self.fix = cause, fix
        #: The inputs that the error is about, outermost first, such as a launch script and a config that it names.
        self.inputs: tuple[str, ...] = (str(path),) if path is not None and _is_an_input(path) else ()

    @property
    def problem(self) -> Problem:
        path = self.inputs[-1] if self.inputs else ""
        return Problem(self.finding_code, ": ".join((*self.inputs, self.cause)), self.fix, path)

    def add_fix(self, fix: str) -> None:
        self.fix = f"{self.fix} {fix}".lstrip()

    def __str__(self) -> str:
        # KeyError, which some subclasses mix in, would put quotes around the message.
        return f"{self.problem.cause} {self.fix}".rstrip()


class MissingFactError(LrshimError):
    """The result depends on something that the source does not record."""

    def __init__(
        self,
        cause: str = "",
        fact: str = "",
        variables: tuple[str, ...] | None = None,
        *,
        fix: str = "",
        path: object = None,
    ) -> None:
        super().__init__(cause, fix, path=path)
        #: The keyword that answers the question, such as "batch_size". "" if no single keyword does.
        self.fact = fact
        #: For a value that a launch sets and that could not be read: the environment variables that it depends on.
        self.variables = variables
        #: For the fact "settings": the scheduler's constructor arguments that are missing.
        self.settings: tuple[str, ...] = ()


class InexactError(LrshimError):
    """No settings keep the stock target on the source's curve."""

    def __init__(self, cause: str = "", max_error: float = float("inf"), update: int | None = None) -> None:
        super().__init__(cause)
        self.max_error = max_error
        self.update = update


class CheckpointError(LrshimError):
    """A file or a saved state cannot be used."""


class DamagedFileError(CheckpointError):
    """A file of a checkpoint is missing, empty or cut short."""

    finding_code = "file-damaged"


class UnreadableError(CheckpointError):
    """A disk, a store or another rank did not answer. A second try may succeed."""


class UnusableValueError(CheckpointError):
    """A tensor of the optimizer's state has a value that would spoil the run, such as a NaN."""


class FormatError(CheckpointError, KeyError):
    """A state has unknown or missing keys. The stock loaders raise KeyError for that."""


class GrowthError(LrshimError, OverflowError):
    """A learning rate is too large for a float."""


class SettingsError(LrshimError, ValueError, AssertionError):
    """A value is invalid. The stock schedulers raise ValueError or fail an assertion for that."""


class OwnCodeError(LrshimError):
    """The scheduler is the run's own code, so only running it can show its curve."""


class ContradictionError(LrshimError):
    """A fact that the user gave disagrees with the checkpoint."""


class LrshimWarning(UserWarning):
    """The run goes on, but perhaps not on the curve that its owner expects."""


def warn(message: str) -> None:
    warnings.warn(message, LrshimWarning, stacklevel=3)


def require(condition: object, problem: str) -> None:
    if not condition:
        raise SettingsError(problem + ".")


def missing(fact: str, cause: str, values: str) -> MissingFactError:
    """Return the error that asks for a fact by its flag and its keyword. `values` describes a valid answer."""
    flag = "--" + fact.replace("_", "-")
    return MissingFactError(f"{cause}.", fact, fix=f"Give {flag} (in Python, {fact}=...): {values}.")


def missing_settings(cause: str, wanted: Mapping[str, str]) -> MissingFactError:
    """Return the error that asks for constructor arguments. `wanted` describes a valid value for each argument."""
    flags = " ".join(f"--set {name}=..." for name in wanted)
    keywords = ", ".join(f"{name!r}: ..." for name in wanted)
    values = "; ".join(f"{name} is {text}" for name, text in wanted.items())
    fix = f"Give {flags} (in Python, settings={{{keywords}}}), or --config: {values}."
    error = MissingFactError(f"{cause}.", "settings", fix=fix)
    error.settings = tuple(wanted)
    return error


@contextmanager
def about(label: object) -> Iterator[None]:
    """Make each error that is raised inside name this input, unless the error names a place in it already."""
    try:
        yield
    except LrshimError as error:
        if _is_an_input(label) and not (error.inputs and _is_inside(error.inputs[0], str(label))):
            error.inputs = (str(label), *error.inputs)
        raise


def _is_an_input(path: object) -> bool:
    """False for the paths of a checkpoint that is not written yet, which are below the null device."""
    return not str(path).startswith(os.devnull + os.sep)


def _is_inside(inner: str, outer: str) -> bool:
    """True for the same path, a file below a folder, and a place in a file, which is spelled FILE#PLACE."""
    return inner == outer or inner.startswith((f"{outer}/", f"{outer}#", f"{outer},"))
