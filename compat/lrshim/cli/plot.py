"""lrshim plot."""

from __future__ import annotations

import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lrshim.cli import options, terminal
from lrshim.cli.chart import Chart, Series, as_image, as_text
from lrshim.cli.command import Command
from lrshim.cli.curve_text import last_shown
from lrshim.commands.diff import one_of_several
from lrshim.commands.new_plan import NewPlan
from lrshim.errors import LrshimError, SettingsError, about
from lrshim.export.stock import export, targets
from lrshim.formats import files
from lrshim.reading.sources import read
from lrshim.run.overrides import Overrides
from lrshim.schedule.state import State
from lrshim.schedule.values import Aside

if TYPE_CHECKING:
    from lrshim.logs.points import Points

_POINTS = 600
_EXAMPLES = """\
lrshim plot run --log train.log -o run.png
lrshim plot run --end 20000 --decay wsd
"""


@click.command(cls=Command, epilog=_EXAMPLES, short_help="Draw a learning-rate schedule.")
@click.argument("sources", type=options.PATH, nargs=-1)
@click.option("-o", "--output", type=options.PATH, help="Write the plot to a .png or .svg file. This needs matplotlib.")
@click.option("--log", type=options.PATH, help="Mark the learning rates in a log, TensorBoard events or a CSV export.")
@click.option("--to", metavar="TARGET", help="Add the first source's nearest export to this target, and its error.")
@click.option("--tolerance", type=float, default=math.inf, help="With --to, refuse a larger error.")
@click.option("--force", is_flag=True, help="Replace the output if it exists.")
@options.new_plan
@options.facts
@terminal.refusing
def plot(
    sources: tuple[Path, ...],
    output: Path | None,
    log: Path | None,
    to: str | None,
    tolerance: float,
    force: bool,
    **others: Any,
) -> None:
    """Draw each source's learning-rate schedule, and mark the step where it resumes.

    A new plan is drawn beside the first source's schedule.
    """
    from lrshim.writing import output as outputs

    new_plan, overrides = options.to_new_plan(others), options.to_facts(others)
    if output:
        if output.suffix.lower() not in (".png", ".svg"):
            raise SettingsError("The image format is not known.", "End the name in .png or .svg.", path=output)
        inputs = [files.as_path(path) for path in (*sources, log, overrides.config) if path]
        destination = outputs.claim(output, [path for path in inputs if path.is_file()], force)
    states = _read_all(sources, overrides, new_plan)
    first_name, first = next(iter(states.items()))
    with about(first_name):
        planned = new_plan.applied_to(first)
    chart, notes = Chart(), [note for note in planned.notes if note not in first.notes]
    last = max(last_shown(state) for state in (*states.values(), planned))
    for name, state in states.items():
        notes += _add_source(chart, name, state, min(last, last_shown(state)) if new_plan else last)
    if new_plan:
        updates = _spread(planned, planned.step, planned.horizon or last)
        chart.curves.append(Series("the new plan", updates, [planned.lr(k) for k in updates]))
    if log:
        chart.logged = _logged(log, planned)
    if to:
        _add_export(chart, planned, to, tolerance, last)
    if output:
        as_image(chart, image := io.BytesIO(), output.suffix.lower()[1:])
        outputs.write_file(destination, (image.getvalue(),))
        terminal.say(f"Wrote {output}")
    else:
        terminal.echo("\n".join(line[: terminal.width()] for line in as_text(chart, terminal.width())))
    terminal.notes(note for note in notes if not isinstance(note, Aside))


def _read_all(sources: Sequence[Path], overrides: Overrides, new_plan: NewPlan) -> dict[str, State]:
    if len(sources) > 1:
        return {str(path): one_of_several(path, overrides) for path in sources}
    only = sources[0] if sources else None
    return {str(only or "the run"): read(only, overrides, new_plan.needs)}


def _add_source(chart: Chart, name: str, state: State, last: int) -> list[str]:
    """Draw a source's curves and the point where it resumes. Return any notes on them."""
    first = _first_drawn(state, files.as_path(name))
    updates = _spread(state, first, last)
    distinct = {group.rate: index for index, group in reversed(list(enumerate(state.groups)))}
    for index in sorted(distinct.values())[:4]:
        group = f" group {index}" if len(distinct) > 1 else ""
        label = f"{_short(name)}{group} ({state.framework or ''})"
        chart.curves.append(Series(terminal.printable(label), updates, [state.lr(k, index) for k in updates]))
    chart.resumes.append((state.step, state.next_rates[0]))
    return (
        [f"{_short(name)} does not show the learning rates before step {first}. --log draws those logged."]
        if first
        else []
    )


def _logged(path: Path, state: State) -> Series:
    from lrshim.logs import match, parse

    marks = [mark for block in match.by_updates(parse.read(path), state) for mark in _some(block, _POINTS)]
    steps, rates = zip(*marks[:: math.ceil(len(marks) / 60)], strict=True)
    return Series("logged", steps, rates)


def _some(points: Points, most: int) -> list[tuple[int, float]]:
    some = points.part(slice(None, None, 1 + len(points.steps) // most))
    return list(zip(map(int, some.steps), some.rates.tolist(), strict=True))


def _first_drawn(state: State, source: Path) -> int:
    """Return the first step to draw. The checkpoint's own log can show that an earlier launch had another curve."""
    from lrshim.logs import parse

    first = max(state.first_known, state.history_from)
    try:
        if not (own := parse.in_folder(source)):
            return first
        log = parse.read(own)
    except LrshimError:
        return first
    points = log.whole()
    slack = dict(zip(points.steps.tolist(), log.slack(points.rates).tolist(), strict=True))
    for step, logged in reversed(_some(points, _POINTS)):
        # Loops differ by one in the step that they log, and skipped steps add to that.
        updates = range(step - 1 - state.skipped.steps, step + 1)
        rates = (rate for k in updates for rate in state.at(k).next_rates)
        if first <= updates[0] and step <= state.step and all(abs(rate - logged) > slack[step] for rate in rates):
            return step
    return first


def _short(name: str) -> str:
    return name if len(name) <= 40 else "..." + name[-37:]


def _spread(state: State, first: int, last: int) -> list[int]:
    """Return the steps to draw: an even spread, and the steps on either side of each bend in the curve."""
    if state.known_until is not None:
        last = min(last, math.floor(state.step_at(state.known_until)))
    bends = {math.floor(state.step_at(s.start)) for group in state.groups for s in group.rate.stretches()}
    even = {first + (last - first) * index // _POINTS for index in range(_POINTS + 1)}
    return sorted(
        k for k in even | bends | {bend + 1 for bend in bends} | {bend - 1 for bend in bends} if first <= k <= last
    )


def _add_export(chart: Chart, state: State, to: str, tolerance: float, last: int) -> None:
    exported = export(state, targets(to), tolerance)
    conversion = exported.conversion
    target = exported.setup.scheduler.require_target().stock_state(exported.setup)
    updates = _spread(state, state.step, state.horizon or last)
    rates = [target.lr(k) for k in updates]
    verdict = "exact" if conversion.exact else f"off by up to {conversion.max_error:.2g} of the peak"
    chart.export = Series(f"stock {exported.setup.scheduler.short_name}, {verdict}", updates, rates)
    if not conversion.exact:
        errors = [(rate - state.lr(k)) / (state.peak or 1) for k, rate in zip(updates, rates, strict=True)]
        chart.error = Series("error", updates, errors)
