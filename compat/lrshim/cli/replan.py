"""lrshim replan."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from lrshim.cli import convert, options, terminal
from lrshim.cli.command import Command
from lrshim.commands import convert as converting

_EXAMPLES = """\
lrshim replan run --end 20000 -o longer
lrshim replan run --end 20000 --decay wsd --floor 0 -o longer
"""


@click.command(cls=Command, epilog=_EXAMPLES, short_help="Extend, shorten or anneal a run.")
@click.argument("checkpoint", type=options.PATH)
@click.option("-o", "--output", type=options.PATH, help="Write the changed copy here. Without it, nothing is written.")
@click.option("--carry", is_flag=True, help="Write for the framework's lrshim drop-in, which is always exact.")
@options.tolerance
@options.interval
@options.new_plan
@options.facts
@options.writing
@options.as_json
@options.verbose
@options.quiet
@terminal.refusing
def replan(checkpoint: Path, **given: Any) -> None:
    """Give CHECKPOINT's run a new ending, in its own framework.

    The new plan starts from the current learning rate, with no jump. `lrshim plot` draws it from the same flags.
    """
    convert.run(converting.replan, {**given, "source": checkpoint})
