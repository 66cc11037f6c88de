"""Where an output is put together. A stage on a disk and a stage on object storage have this interface."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

from lrshim.errors import UnreadableError
from lrshim.formats.content import Remainder
from lrshim.writing.items import WriteItem


class Finished(NamedTuple):
    """The result of writing one item."""

    remainder: Remainder
    #: What the item has changed, if its worker parsed and rewrote a torch file.
    changes: Sequence[str] = ()


class Stage(Protocol):
    """Plain data, which every rank gets."""

    @property
    def root(self) -> Path: ...

    def open(self, item: WriteItem) -> AbstractContextManager[BinaryIO]:
        """Return the stream for an item's bytes. They are durable when the block ends without an error."""

    def try_link(self, item: WriteItem) -> bool: ...

    def record(self, number: int, item: WriteItem, remainder: Remainder, rank: int) -> None:
        """Note that an item is finished, so that a later attempt can reuse it."""

    def before_the_marks(self, marks: Sequence[WriteItem]) -> None:
        """Called when only the files that mark the checkpoint as complete are left to write."""


@contextmanager
def keeping_finished_work(where: object, is_kept: Callable[[], bool] = lambda: True) -> Iterator[None]:
    """If the block is interrupted or a read fails, say that the finished items stay for the next attempt."""
    try:
        yield
    except (UnreadableError, KeyboardInterrupt, SystemExit) as error:
        note = f"What is finished stays in {where}, and the same command goes on from there."
        if is_kept() and isinstance(error, UnreadableError):
            error.add_fix(note)
        elif is_kept():
            logging.getLogger("lrshim").warning(note)
        raise
