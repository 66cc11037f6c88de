"""lrshim convert."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lrshim.cli import conversion_text, options, terminal
from lrshim.cli.command import Command
from lrshim.cli.conversion_text import Result
from lrshim.errors import about, require
from lrshim.export import needs
from lrshim.export.conversion import carrying, export, targets
from lrshim.export.request import Target
from lrshim.formats.files import Advance
from lrshim.reading import questions, sources
from lrshim.run import registry
from lrshim.run.given import Given
from lrshim.schedule.state import State

if TYPE_CHECKING:
    from lrshim.formats.destination import Destination
    from lrshim.formats.plan import Plan

_LONG_COPY = 256 << 20
_EXAMPLES = """\
lrshim convert run --to TARGET
lrshim convert run --to TARGET --into weights -o resumed
"""


@dataclass(frozen=True)
class Request:
    """The command's options."""

    source: Path | None
    to: str
    output: Path | None = None
    into: Path | None = None
    optimizer: bool | None = None
    layout: str | None = None
    names: Path | None = None
    to_names: Path | None = None
    model_order: bool = False
    interval: tuple[str, ...] = ()
    from_optimizer: str | None = None
    carry: bool = False
    fresh: bool = False
    tolerance: float | None = None
    force: bool = False
    link: bool = False
    as_json: bool = False
    verbose: bool = False

    def target(self, into: Path) -> Target:
        return Target(
            into,
            self.to,
            self.layout or "",
            self.output,
            self.carry,
            self.tolerance,
            self.optimizer,
            self.names,
            self.to_names,
            self.model_order,
            self.from_optimizer == "adamw" if self.from_optimizer else None,
            options.to_intervals(self.interval),
        )


@click.command(cls=Command, epilog=_EXAMPLES)
@click.argument("source", type=options.PATH, required=False)
@click.option("--to", required=True, metavar="TARGET", help=f"{registry.TARGETS} and others, or one scheduler.")
@click.option("--into", type=options.PATH, help="The target's checkpoint or weights, to copy with the run put in.")
@click.option("-o", "--output", type=options.PATH, help="Write the state here; with --into, the whole checkpoint.")
@click.option("--carry", is_flag=True, help="Write for the target's lrshim drop-in, which is always exact.")
@click.option("--fresh", is_flag=True, help="Give settings for a target that starts at step 0 with no state.")
@options.tolerance
@options.interval
@click.option(
    "--optimizer/--no-optimizer",
    default=None,
    help="Insist on moving the optimizer's state, or leave it behind. With --into, it moves by default.",
)
@click.option(
    "--layout",
    type=click.Choice(registry.LAYOUTS, case_sensitive=False),
    help="With --into some weights: the checkpoint to make.",
)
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

    Prints the settings to launch with. Leave SOURCE out for a run that saved no scheduler state.
    """
    request, changes, facts = parsed(given)
    require(
        not (request.fresh and (request.carry or request.output or request.into)),
        "--fresh gives launch settings and no state. Leave out -o, --into and --carry",
    )
    require(request.output or not request.into, "--into never changes its checkpoint. Give -o for the converted copy")
    about_a_move = (request.optimizer, request.layout, request.names, request.to_names, request.from_optimizer)
    require(
        request.into or not any((*about_a_move, request.model_order, request.interval)),
        "--optimizer, --layout, --interval and the optimizer's other flags are for a whole checkpoint. Give --into",
    )
    destination = claimed(request, facts)
    of_the_target = needs.of_checkpoint(request.target(request.into)) if request.into else needs.of_target(request.to)
    wanted = [options.replanning(changes), of_the_target]
    with questions.all_at_once(request.source, facts, wanted):
        run(request, sources.in_updates(request.source, facts), changes, facts, destination)


def parsed(given: dict[str, Any]) -> tuple[Request, options.Changes, Given]:
    own = {name: given.pop(name) for name in Request.__dataclass_fields__ if name in given}
    changes = options.to_changes(given)
    return Request(**own), changes, options.to_facts(given)


def claimed(request: Request, facts: Given) -> Destination | None:
    from lrshim.formats.destination import Destination

    # A "#place" at the end of a path picks a scheduler inside the file.
    inputs = [
        Path(path) for path in (request.source, request.into, facts.config, request.names, request.to_names) if path
    ]
    inputs = [path if os.path.exists(path) else Path(str(path).rpartition("#")[0] or path) for path in inputs]
    return Destination.claim(request.output, inputs, request.force) if request.output else None


def run(
    request: Request, read: sources.Read, changes: options.Changes, facts: Given, destination: Destination | None
) -> None:
    with about(sources.label(request.source)):
        read = options.replanning(changes)(read, facts)
    with _cleaning_up_if_terminated():
        if request.into:
            result = _as_a_checkpoint(request, request.into, read, facts, destination)
        else:
            result = _as_a_state(request, read.state, destination)
    if request.as_json:
        conversion_text.print_json(result)
    else:
        conversion_text.show(result, request.verbose)


def _as_a_state(request: Request, state: State, destination: Destination | None) -> Result:
    from lrshim.formats import output
    from lrshim.formats.torchfile.file import write_new

    with about(sources.label(request.source)):
        to = targets(request.to)
        launchable = request.fresh and to[0].launcher.starts_by_flags
        exported = (
            carrying(state, to) if request.carry else export(state, to, request.tolerance, request.fresh, launchable)
        )
    if registry.loop_named(request.to):
        exported = replace(exported, is_for_a_script=True)
    if destination:
        saved = exported.conversion.state_dict
        require(saved, f"Stock {exported.conversion.scheduler} has no state. Leave out -o, or give --carry")
        output.write_file(destination, lambda out, advance: write_new(out, saved))
    return Result(state, exported, request.carry, request.output)


def _as_a_checkpoint(
    request: Request, into: Path, read: sources.Read, facts: Given, destination: Destination | None
) -> Result:
    from lrshim.export import whole_checkpoint
    from lrshim.formats import output

    converted = whole_checkpoint.plan(read, request.target(into), facts)
    plan, result = converted.plan, Result(read.state, converted.exported, request.carry, request.output, converted)
    if not destination:
        return result
    with _progress(plan) as advance:
        return replace(result, written=output.execute(plan, destination, request.link, advance))


@contextmanager
def _progress(plan: Plan) -> Iterator[Advance]:
    from lrshim.formats.output import size_of

    if not terminal.is_terminal(sys.stderr) or (size := size_of(plan)) < _LONG_COPY:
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
    with progress.Progress("Copying", *columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=size)
        yield lambda done: bar.advance(task, done)


@contextmanager
def _cleaning_up_if_terminated() -> Iterator[None]:
    """A job scheduler's SIGTERM would otherwise leave the partial copy on the disk."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
