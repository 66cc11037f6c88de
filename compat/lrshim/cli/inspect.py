"""lrshim inspect."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import click

from lrshim.checkpoint.reader import CheckpointReader
from lrshim.cli import curve_text, options, terminal
from lrshim.cli.command import Command
from lrshim.reading import sources
from lrshim.run.exported import optimizer_settings
from lrshim.schedule.state import State

_EXAMPLES = """\
lrshim inspect run
lrshim inspect scheduler.pt --config launch.sh --verbose
"""


@click.command(cls=Command, epilog=_EXAMPLES, short_help="Describe a checkpoint's schedule and optimizer.")
@click.argument("source", type=options.PATH, required=False)
@options.facts
@options.as_json
@options.verbose
@terminal.refusing
def inspect(source: Path | None, as_json: bool, verbose: bool, **facts: Any) -> None:
    """Show a run's learning-rate schedule, its step, its optimizer, and where each setting came from."""
    overrides = options.to_facts(facts)
    opened = sources.open_source(source, overrides)
    state = sources.resolve_schedule(opened, overrides)
    optimizer = _optimizer(state, opened.checkpoint)
    if as_json:
        terminal.print_json({**summary(state), "optimizer": optimizer})
        return
    rows: dict[str, object] = {
        "Scheduler": name_of(state),
        "Next step": place(state),
        "Next lr": terminal.rates(state.next_rates),
        "Peak": f"{state.peak:.6g}",
        **({"Last lr": terminal.rates(state.at(state.horizon - 1).next_rates)} if state.horizon else {}),
        "Optimizer": _in_words(optimizer) if optimizer else "no state",
    }
    terminal.table(rows)
    curve_text.show(state)
    terminal.say()
    _show_origins(state, verbose or state.clock.size == 1)
    terminal.notes(state.notes)


def _show_origins(state: State, with_values: bool) -> None:
    """Print where each fact came from. Values in scheduler steps or samples, which can mislead, need `with_values`."""
    values = {
        **state.settings,
        **{name: getattr(state, name) for name in ("batch_size", "processes", "until", "from_version")},
        "position": f"{state.position} {state.clock.unit}s",
    }
    by_origin: dict[str, list[str]] = {}
    for name, origin in state.sources.items():
        if values.get(name, "") is not None:
            is_stated = name in values and (with_values or name not in (*state.settings, "position"))
            by_origin.setdefault(origin, []).append(f"{name}={values[name]}" if is_stated else name)
    for origin, names in by_origin.items():
        terminal.say("Facts that you gave:" if origin == "given" else f"Facts taken from {origin}:")
        terminal.say(", ".join(names), "  ")
    if by_origin and not with_values:
        terminal.say("--verbose adds their values, in the scheduler's own count, which is not optimizer steps.")


def _optimizer(state: State, checkpoint: CheckpointReader | None) -> dict[str, Any] | None:
    if not (checkpoint and (files := checkpoint.optimizer_files)):
        return None
    held = {"layout": files.layout, "moments": files.has_moments, "masters": files.keeps_master_weights}
    return {"kind": files.kind, "step": checkpoint.saved.progress.optimizer_steps, **held, **optimizer_settings(state)}


def _in_words(optimizer: dict[str, Any]) -> str:
    held = "moments and master weights" if optimizer["masters"] else "moments"
    held = f"{held} in {optimizer['layout']}" if optimizer["moments"] else "no moments"
    step = "" if optimizer["step"] is None else f" at step {optimizer['step']}"
    settings = "".join(
        f", {name} {optimizer[name]:g}" for name in ("beta1", "beta2", "eps", "weight_decay") if name in optimizer
    )
    return f"{optimizer['kind']}{step}{settings}; {held}"


def name_of(state: State) -> str:
    return state.scheduler or "a curve of your own"


def place(state: State) -> str:
    return f"{state.step} of {state.until or state.horizon}" if state.until or state.horizon else str(state.step)


def summary(state: State) -> dict[str, Any]:
    return {
        "framework": state.framework,
        "scheduler": state.scheduler,
        "step": state.step,
        "next_lr": state.next_rates,
        "peak": state.peak,
        "horizon": state.horizon,
        "position": state.position,
        "unit": state.clock.unit,
        "batch_size": state.batch_size,
        "processes": state.processes,
        "from_version": state.from_version,
        "settings": state.settings,
        "sources": state.sources,
        "notes": state.notes,
        "state": json.loads(state.to_json()),
    }
