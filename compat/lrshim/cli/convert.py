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
lrshim convert run --to TARGET -o resumed
lrshim convert run --to TARGET --into weights -o resumed
"""


@click.command(cls=Command, epilog=_EXAMPLES)
@click.argument("source", type=options.PATH, required=False)
@click.option("--to", default="", metavar="TARGET", help=f"{registry.COMMON_TARGETS} and others, or one scheduler.")
@click.option("--into", type=options.PATH, help="The target's own checkpoint or weights, to copy with the run put in.")
@click.option(
    "-o", "--output", type=options.PATH, help="Write the whole run here. A .pt file gets only the scheduler's state."
)
@click.option("--carry", is_flag=True, help="Write for the target's lrshim drop-in, which is always exact.")
@click.option("--fresh", is_flag=True, help="Give settings for a target that starts at step 0 with no state.")
@options.tolerance
@options.interval
@click.option(
    "--optimizer/--no-optimizer",
    default=None,
    help="Insist on moving the optimizer's state, or leave it behind. It moves by default.",
)
@click.option(
    "--layout",
    type=click.Choice([*registry.LAYOUTS, *registry.LAYOUT_ALIASES], case_sensitive=False),
    help="The kind of checkpoint to make.",
)
@click.option(
    "--model", type=options.PATH, help="The folder with the model's config and tokenizer, if SOURCE lacks them."
)
@click.option("--attribute", metavar="NAME", help="The attribute in which the wrapping module has the model.")
@click.option("--expert-parallel", type=click.IntRange(1), metavar="N", help="The target's expert parallelism.")
@click.option(
    "--model-order", is_flag=True, help="Each of your script's groups lists its parameters in the model's order."
)
@click.option(
    "--names", type=options.PATH, help="A file with the optimizer's parameter names, in the optimizer's order."
)
@click.option("--to-names", type=options.PATH, help="The same for the target's optimizer, if both sides need a list.")
@click.option(
    "--from-optimizer",
    type=click.Choice(["adam", "adamw"], case_sensitive=False),
    help="Whether the source used Adam or AdamW. Needed only if the checkpoint does not say.",
)
@options.new_plan
@options.facts
@options.writing
@options.as_json
@options.verbose
@options.quiet
@terminal.refusing
def convert(**given: Any) -> None:
    """Continue SOURCE's run in another framework.

    Moves the weights, the optimizer's state and the schedule, and prints the settings to launch with. Without --to,
    the run stays in its framework and loads on any number of GPUs. Leave SOURCE out for a run that saved no scheduler
    state.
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
