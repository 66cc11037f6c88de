"""The errors for optimizer state that is not all there."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from lrshim.errors import CheckpointError


class IncompleteError(CheckpointError):
    """A part of the state is missing, damaged or of another run. `check` reports this as a finding."""


@contextmanager
def as_incomplete() -> Iterator[None]:
    """Turn each CheckpointError that is raised inside into an IncompleteError."""
    try:
        yield
    except CheckpointError as error:
        incomplete = IncompleteError(error.cause, error.fix)
        incomplete.inputs = error.inputs
        raise incomplete from None


def only_remainders(label: object) -> CheckpointError:
    """Return the error for a checkpoint that has only the low bits of its master weights."""
    return CheckpointError(
        "The precision-aware optimizer saved only the low 16 bits of each master weight (store_param_remainders). "
        "lrshim moves only whole master weights.",
        path=label,
    )
