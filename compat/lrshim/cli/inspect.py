"""lrshim inspect."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import click

from lrshim.cli import options, terminal
from lrshim.reading.sources import state_in_updates
from lrshim.schedule.state import State


@click.command()
@click.argument("source", type=options.PATH, required=False)
@options.facts
@options.as_json
@terminal.refusing
def inspect(source: Path | None, as_json: bool, **facts: Any) -> None:
    """Show a run's schedule, where it stands, and where each fact came from."""
    state = state_in_updates(source, options.to_facts(facts))
    if as_json:
        terminal.print_json(summary(state))
        return
    rows: dict[str, object] = {
        "Scheduler": state.scheduler,
        "Next update": place(state),
        "Next rate": terminal.rates(state.next_rates),
    }
    rows["Peak"] = f"{state.peak:.6g}"
    if state.horizon:
        rows["Last rate"] = terminal.rates(state.at(state.horizon - 1).next_rates)
    terminal.table(rows)
    terminal.say()
    values = {
        **state.settings,
        "batch_size": state.batch_size,
        "processes": state.processes,
        "until": state.until,
        "from_version": state.from_version,
    }
    values["position"] = f"{state.position} {state.clock.unit}s"
    by_origin: dict[str, list[str]] = {}
    for name, origin in state.sources.items():
        shown = f"{name}={values[name]}" if values.get(name) is not None else name
        by_origin.setdefault(origin, []).extend([shown] if values.get(name) is not None or name not in values else [])
    for origin, names in by_origin.items():
        if names:
            terminal.say("Given:" if origin == "given" else f"From {origin}:")
            terminal.say(", ".join(names), "  ")
    terminal.notes(state.notes)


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
