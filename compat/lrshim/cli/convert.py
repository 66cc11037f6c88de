"""lrshim convert."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lrshim.cli import launch_text, options, terminal
from lrshim.cli.inspect import name_of, place
from lrshim.errors import about, require
from lrshim.export import data_place
from lrshim.export.conversion import carrying, export, targets
from lrshim.formats.files import Advance
from lrshim.reading import sources
from lrshim.run import registry
from lrshim.run.exported import Export, optimizer_settings
from lrshim.schedule.state import State

if TYPE_CHECKING:
    from lrshim.formats.output import Written
    from lrshim.formats.plan import Plan

_REPLAN = ("end", "decay", "floor", "rewarm", "peak")
_LONG_COPY = 256 << 20


@click.command()
@click.argument("source", type=options.PATH, required=False)
@click.option("--to", required=True, metavar="TARGET", help="A framework, or one of its schedulers.")
@click.option("-o", "--output", type=options.PATH, help="Write the state here; with --into, the whole checkpoint.")
@click.option("--into", type=options.PATH, help="The target's checkpoint, to copy with the schedule put in.")
@click.option("--optimizer", is_flag=True, help="With --into: move Adam's state too.")
@click.option(
    "--layout",
    type=click.Choice(registry.LAYOUTS, case_sensitive=False),
    help="With --into some weights: the checkpoint to make.",
)
@click.option("--names", type=options.PATH, help="The optimizer's parameters in its order, where nothing shows that.")
@click.option(
    "--from-optimizer",
    type=click.Choice(["adam", "adamw"], case_sensitive=False),
    help="The source's, where nothing shows it.",
)
@click.option("--carry", is_flag=True, help="Write for the target's lrshim adapter, which is always exact.")
@click.option("--fresh", is_flag=True, help="Give settings for a target that starts at step 0 with no state.")
@click.option("--tolerance", type=float, help="Accept an error up to this fraction of the peak.")
@click.option("--force", is_flag=True, help="Replace the output if it is a file or an earlier output.")
@click.option("--link", is_flag=True, help="Hard-link untouched files instead of copying them.")
@click.option("--end", type=int, help="Re-plan: reach the floor at this update.")
@click.option("--decay", metavar="SHAPE", help="Re-plan: linear, cosine, 1-sqrt, or wsd to move a cool-down.")
@click.option("--floor", type=float, help="Re-plan: the final rate.")
@click.option("--rewarm", type=int, help="Re-plan: first climb back to the peak over this many updates.")
@click.option("--peak", type=float, help="Re-plan: with --rewarm, climb to this rate instead.")
@options.facts
@options.as_json
@options.quiet
@terminal.refusing
def convert(
    source: Path | None,
    to: str,
    output: Path | None,
    into: Path | None,
    optimizer: bool,
    layout: str | None,
    names: Path | None,
    from_optimizer: str | None,
    carry: bool,
    fresh: bool,
    tolerance: float | None,
    force: bool,
    link: bool,
    as_json: bool,
    **others: Any,
) -> None:
    """Continue SOURCE's schedule in another framework.

    Prints the settings to launch with. Leave SOURCE out for a run that saved no scheduler state.
    """
    from lrshim.export.into import plan_into
    from lrshim.formats import output as outputs
    from lrshim.formats.destination import Destination
    from lrshim.formats.torchfile.file import write_new

    require(
        not (fresh and (carry or output or into)),
        "--fresh gives launch settings and no state. Leave out -o, --into and --carry",
    )
    require(output or not into, "--into never changes its checkpoint. Give -o for the converted copy")
    require(
        into or not (optimizer or layout), "--optimizer and --layout write beside the target's weights. Give --into"
    )
    require(optimizer or layout or not (names or from_optimizer), "--names and --from-optimizer are for --optimizer")
    changes = [others.pop(name) for name in _REPLAN]
    facts = options.to_facts(others)
    destination = None
    if output:
        # A "#place" at the end of a path picks a scheduler inside the file.
        inputs = [Path(path) for path in (source, into, facts.config, names) if path]
        inputs = [path if os.path.exists(path) else Path(str(path).rpartition("#")[0] or path) for path in inputs]
        destination = Destination.claim(output, inputs, force)
    state, opened = sources.in_updates(source, facts)
    plan = written = None
    with about(sources.label(source)):
        if any(change is not None for change in changes):
            from lrshim.schedule.replan import replanned

            state = replanned(state, *changes)
        if not into:
            exported = carrying(state, targets(to)) if carry else _exported(state, to, tolerance, fresh)
    with _cleaning_up_if_terminated():
        if into and destination:
            if optimizer or layout:
                from lrshim.export import moving

                store = moving.source_store(opened, sources.label(source)) if optimizer else None
                move = moving.Move(store, layout or "", names, from_optimizer == "adamw" if from_optimizer else None)
                exported, plan = moving.plan_move(state, move, to, into, facts, tolerance, carry)
            else:
                exported, plan = plan_into(state, to, into, facts, tolerance, carry)
            with _progress(plan) as advance:
                written = outputs.execute(plan, destination, link, advance)
        elif destination:
            conversion = exported.conversion
            require(
                conversion.state_dict,
                f"Stock {conversion.scheduler} has no state. Leave out -o, or give --carry",
            )
            outputs.write_file(destination, lambda out, advance: write_new(out, conversion.state_dict))
    _report(state, exported, plan, written, output, carry, as_json)


def _exported(state: State, to: str, tolerance: float | None, fresh: bool) -> Export:
    schedulers = targets(to)
    return export(state, schedulers, tolerance, fresh, launchable=fresh and schedulers[0].launcher.starts_by_flags)


def _report(
    state: State,
    exported: Export,
    plan: Plan | None,
    written: Written | None,
    output: Path | None,
    carry: bool,
    as_json: bool,
) -> None:
    conversion = exported.conversion
    notes = [*conversion.notes, *(plan.notes + written.notes if plan and written else ())]
    if not plan:
        notes.append(data_place.note(state, None))
    if output and not plan and "base_lrs" in (conversion.state_dict or {}) and not carry:
        notes.append(
            f"The state's number of groups is {len(conversion.base_lrs)}. If the optimizer has another, give --groups."
        )
        if conversion.launch and (note := exported.setup.scheduler.launcher.state_file_note):
            notes.append(note)
    changes = _changes_by_file(plan, written, output) if plan and written and output else {}
    if as_json:
        public = {item.name: getattr(conversion, item.name) for item in fields(conversion)}
        terminal.print_json({**public, "notes": notes, "output": output and str(output), "changes": changes})
        return
    error = f"largest error {conversion.max_error:.2g} of the peak"
    rows: dict[str, object] = {
        "From": f"{name_of(state)}, at update {place(state)}",
        "To": ("lrshim." if carry else "") + conversion.scheduler,
        "Result": "exact, by carry" if carry else f"{'exact' if conversion.exact else 'NOT exact'} ({error})",
        "Next rate": terminal.rates(group["lr"] for group in conversion.param_groups),
    }
    if settings := optimizer_settings(state):
        rows["Optimizer"] = ", ".join(f"{name} {value:g}" for name, value in settings.items())
    terminal.table({**rows, "Wrote": output} if output else rows)
    for where, items in sorted(changes.items()):
        terminal.say()
        terminal.say(f"Changed in {where}:")
        for item in items:
            terminal.say(item, "  ")
    launch_text.show(exported, carry, output, complete=plan is not None)
    terminal.notes(notes)


def _changes_by_file(plan: Plan, written: Written, output: Path) -> dict[str, list[str]]:
    changes: dict[str, list[str]] = {}
    for change, paths in written.changes.items():
        first, others = plan.placed(min(paths)).as_posix(), len(set(paths)) - 1
        where = (output.name if first == "." else first) + (f" and {others} more" if others else "")
        changes.setdefault(where, []).append(change)
    return changes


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
