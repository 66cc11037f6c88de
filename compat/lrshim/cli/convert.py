"""lrshim convert."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from lrshim import registry
from lrshim.cli import conversion_text, options, terminal
from lrshim.cli.command import Command
from lrshim.commands import convert as converting
from lrshim.commands.convert import Request, Result
from lrshim.formats.files import Advance
from lrshim.run.overrides import Overrides
from lrshim.writing.ranks import Ranks, joined

_LONG_COPY = 256 << 20
_EXAMPLES = """\
lrshim convert run --to TARGET -o out  # move to another framework
lrshim convert run -o out              # load on any number of GPUs
lrshim convert run --to TARGET         # only print the schedule's settings
"""


@click.command(cls=Command, epilog=_EXAMPLES, short_help="Move a run to another framework or number of GPUs.")
@click.argument("source", type=options.PATH, required=False)
@click.option(
    "--to",
    default="",
    metavar="TARGET",
    help=f"The framework to move to: {registry.COMMON_TARGETS}. FRAMEWORK.NAME also chooses the scheduler.",
)
@click.option(
    "-o",
    "--output",
    type=options.PATH,
    help="Write the checkpoint to this folder or URL. A name that ends in .pt gets only the scheduler's state.",
)
@click.option(
    "--model",
    type=options.PATH,
    help="Take the model's config.json and tokenizer from this folder. Needed if SOURCE lacks them.",
)
@click.option("--attribute", metavar="NAME", help="Your training module holds the model as self.NAME.")
@click.option(
    "--expert-parallel", type=click.IntRange(1), metavar="N", help="Write for a launch with this expert parallelism."
)
@click.option(
    "--layout",
    type=click.Choice([*registry.LAYOUTS, *registry.LAYOUT_ALIASES], case_sensitive=False),
    metavar="LAYOUT",
    help=f"Write the checkpoint for this engine: {', '.join(registry.LAYOUTS)}.",
)
@click.option(
    "--into",
    type=options.PATH,
    help="Start from a copy of these weights, which another tool has converted, or of this checkpoint of the target's.",
)
@click.option("--carry", is_flag=True, help="Store the exact schedule, for lrshim's drop-in scheduler to follow.")
@options.tolerance
@click.option("--fresh", is_flag=True, help="Print settings that follow the rest of the schedule from step 0.")
@options.interval
@click.option(
    "--optimizer/--no-optimizer",
    default=None,
    help="Insist on moving the optimizer's state (moments, step and master weights), or leave it behind. It moves by "
    "default.",
)
@click.option(
    "--model-order",
    is_flag=True,
    help="Your script gives the optimizer its parameters in the model's order, as model.parameters() does.",
)
@click.option(
    "--names", type=options.PATH, help="Read the optimizer's parameter names from this file, one a line, in its order."
)
@click.option(
    "--to-names", type=options.PATH, help="Read the target's parameter names from this file, if both sides need a list."
)
@click.option(
    "--from-optimizer",
    type=click.Choice(["adam", "adamw"], case_sensitive=False),
    help="Say whether the source used Adam or AdamW. Needed only if the checkpoint does not say.",
)
@options.new_plan
@options.facts
@options.writing
@options.as_json
@options.verbose
@options.quiet
@terminal.refusing
def convert(**given: Any) -> None:
    """Convert the checkpoint SOURCE, so that its run goes on in another framework.

    The weights, the optimizer's state and the learning-rate schedule move, and the settings to launch with are printed.
    SOURCE is a run's folder, one checkpoint or a URL, and is never changed. Most runs need only --to and -o.
    """
    run(converting.convert, given)


def run(command: Callable[[Request, Overrides, Ranks], Result], given: dict[str, Any]) -> None:
    """`given` has the options of `convert` or of `replan`."""
    as_json, verbose = given.pop("as_json"), given.pop("verbose")
    own = {name: given.pop(name) for name in Request.__dataclass_fields__ if name in given}
    request = Request(**own, intervals=options.to_intervals(given.pop("interval")), new_plan=options.to_new_plan(given))
    overrides = options.to_facts(given)
    with joined(_progress) as ranks, _exiting_if_terminated():
        result = command(request, overrides, ranks)
    if as_json:
        conversion_text.print_json(result)
    else:
        conversion_text.show(result, verbose)


@contextmanager
def _progress(size: int) -> Iterator[Advance]:
    if not terminal.is_terminal(sys.stderr) or size < _LONG_COPY:
        yield lambda done: None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress("Writing", *columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=size)
        yield lambda done: bar.advance(task, done)


@contextmanager
def _exiting_if_terminated() -> Iterator[None]:
    """Turn a job scheduler's SIGTERM into an exit, which says where the finished part of the output stays."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
