"""lrshim replan."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from lrshim.cli import convert, options, terminal
from lrshim.cli.command import Command
from lrshim.errors import SettingsError, require
from lrshim.reading import questions, sources
from lrshim.run import registry
from lrshim.run.stamp import carried_in

_EXAMPLES = """\
lrshim replan run --end 20000 -o longer
lrshim replan run --end 20000 --decay wsd --floor 0 -o longer
"""


@click.command(cls=Command, epilog=_EXAMPLES)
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

    The new plan starts from the current rate, with no jump. `lrshim plot` draws it from the same flags.
    """
    request, changes, facts = convert.parsed({**given, "source": checkpoint, "into": checkpoint, "to": ""})
    require(
        changes or facts.to_batch_size or facts.to_processes or request.interval,
        "Nothing says what to change. Give --end, --decay, --floor, --rewarm or --to-batch-size",
    )
    destination = convert.claimed(request, facts)
    with questions.all_at_once(checkpoint, facts, [options.replanning(changes)]):
        read = sources.in_updates(checkpoint, facts)
        carried = carried_in(read.snapshot.slot.state if read.snapshot else None)
        own = carried.carrier.partition(".")[0] if carried else read.state.framework
        if not (own and read.snapshot and any(scheduler.offers for scheduler in registry.named(own))):
            raise SettingsError(
                f"{checkpoint}: lrshim writes no checkpoint of its kind. Give the same flags to `lrshim convert`, "
                "with --to and --into for a framework that it writes."
            )
        request = replace(request, to=own, optimizer=False, carry=request.carry or bool(carried))
        convert.run(request, read, changes, facts, destination)
