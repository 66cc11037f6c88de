"""The `lrshim` command."""

from __future__ import annotations

import atexit
import gc
import sys
from importlib import import_module
from typing import Any

import click

_COMMANDS = ["convert", "check", "replan", "inspect", "plot", "diff"]


class _Commands(click.Group):
    """Imports only the command that is run."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS

    def main(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().main(*args, **kwargs)
        except OSError as error:  # as when the help goes to a full disk
            from lrshim.cli import terminal

            terminal.say(f"{error.filename or 'Standard output'}: {error.strerror or error}.", "lrshim: ", err=True)
            if sys.stdout and not error.filename:
                terminal.discard(sys.stdout)
            sys.exit(terminal.BAD_INPUT)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return getattr(import_module(f"lrshim.cli.{cmd_name}"), cmd_name) if cmd_name in _COMMANDS else None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="lrshim")
def main() -> None:
    """Move a half-finished training run between frameworks: its weights, its optimizer state, its learning-rate
    schedule and its position in the data.

    `lrshim COMMAND --help` has examples.

    Exit status: 0 for success; 1 for a finding (inexact, different, unhealthy); 2 for bad input or a missing fact.
    """


def program() -> None:
    """Run the command as a process, with less garbage collection: a pickle makes many objects and few cycles."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    main()
