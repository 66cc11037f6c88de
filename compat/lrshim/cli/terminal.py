"""Prints plain text to a terminal or a pipe, and turns a refusal into an exit status."""

from __future__ import annotations

import io
import json
import math
import os
import shutil
import sys
import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from functools import wraps
from typing import Any, NoReturn, TextIO

import click

from lrshim.errors import InexactError, LrshimError, LrshimWarning, MissingFactError
from lrshim.questions import SeveralQuestionsError

FINDING, BAD_INPUT = 1, 2


def width() -> int:
    return max(40, min(100, shutil.get_terminal_size().columns))


def printable(text: object) -> str:
    """Escape control characters, so that text from a checkpoint cannot drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def echo(text: str, err: bool = False) -> None:
    """Print to a stream that may be closed or full. If nobody reads it, the command's status is still its verdict."""
    stream = sys.stderr if err else sys.stdout
    if stream is None:
        return
    encoding = stream.encoding or "utf-8"
    try:
        click.echo(text.encode(encoding, "backslashreplace").decode(encoding), err=err)
    except OSError as error:
        discard(stream)
        if not (err or isinstance(error, BrokenPipeError)):
            raise LrshimError(
                f"Standard output could not be written ({error.strerror}). Any file given as -o is complete; "
                "to see the report, run again with the output sent elsewhere."
            ) from None


def discard(stream: TextIO) -> None:
    """Python would otherwise fail again, when it flushes the stream at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty()


def say(text: object = "", lead: str = "", err: bool = False) -> None:
    """Print a paragraph, wrapped under its lead. An error's paragraph in a pipe stays on one line, for grep."""
    columns = sys.maxsize if err and not is_terminal(sys.stderr) else width()
    wrapped = textwrap.fill(
        printable(text),
        columns,
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_long_words=False,
        break_on_hyphens=False,
    )
    echo(wrapped, err)


def block(title: str, lines: Iterable[str]) -> None:
    """Print lines for the user to paste. They are never wrapped."""
    say()
    say(title)
    for line in lines:
        echo("  " + printable(line) if line else "")


def table(rows: Mapping[str, object]) -> None:
    column = max(map(len, rows), default=0) + 2
    for name, value in rows.items():
        say(value, printable(name).ljust(column))


def notes(items: Iterable[str]) -> None:
    for index, note in enumerate(dict.fromkeys(items)):
        if not index:
            say()
        say(note, "Note: ")


def rates(values: Iterable[float]) -> str:
    listed = list(values)
    shown = listed[:1] if len(set(listed)) == 1 else listed
    text = ", ".join(f"{rate:.6g}" for rate in shown[:8])
    if len(shown) > 8:
        return f"{text} and {len(shown) - 8} more"
    return f"{text} (all {len(listed)} groups)" if len(shown) < len(listed) else text


def jsonable(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [jsonable(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return (
        value
        if value is None or isinstance(value, (str, int, float))
        else jsonable(getattr(value, "__dict__", str(value)))
    )


def print_json(value: Mapping[str, Any]) -> None:
    echo(json.dumps(jsonable(value), indent=2))


def refusing(command: Callable[..., int | None]) -> Callable[..., None]:
    """Turn a command's result, or its refusal, into an exit status."""

    @wraps(command)
    def run(**options: Any) -> None:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", LrshimWarning)  # each is among the notes as well
                with _held_back(options.pop("quiet", False)) as outcome:
                    status = command(**options)
                    outcome.append(status)
        except LrshimError as error:
            _refuse(error, options.get("as_json", False))
        sys.exit(status or 0)

    return run


@contextmanager
def _held_back(is_quiet: bool) -> Iterator[list[int | None]]:
    """A quiet command prints its output only for a status that is not 0."""
    held = io.StringIO()
    outcome: list[int | None] = []
    with redirect_stdout(held if is_quiet else sys.stdout):
        yield outcome
    if is_quiet and any(outcome):
        echo(held.getvalue().rstrip("\n"))


def _refuse(error: LrshimError, as_json: bool) -> NoReturn:
    details: dict[str, Any] = {}
    parts: Sequence[object] = [error]
    if isinstance(error, MissingFactError):
        details = {"missing": error.fact}
    if isinstance(error, SeveralQuestionsError):
        details |= {"flags": error.flags} if error.flags else {}
        parts = error.paragraphs
    if isinstance(error, InexactError):
        details = {"exact": False, "max_error": error.max_error, "update": error.update}
    if as_json:
        with suppress(LrshimError):
            print_json({"error": "\n".join([str(error), *error.example]), **details})
    for index, part in enumerate(parts):
        say(part, "  - " if index else "lrshim: ", err=True)
    for line in error.example:
        echo(f"    {line}", err=True)
    sys.exit(FINDING if isinstance(error, InexactError) else BAD_INPUT)
