"""The flags that give facts, which every command shares."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar

import click

from lrshim.errors import MissingFactError, SettingsError
from lrshim.formats.scalars import as_number
from lrshim.reading.sources import state_in_updates
from lrshim.run.given import Given
from lrshim.schedule.state import State

_F = TypeVar("_F", bound=Callable[..., Any])

PATH = click.Path(path_type=Path, readable=False)
_WORDS = {"none": None, "null": None, "true": True, "false": False}
_FACT_FLAGS = {
    "--scheduler": ("NAME", "What made the state, as FRAMEWORK.NAME."),
    "--config": ("FILE", "The run's config file, launch script or argument dump."),
    "--batch-size": ("N", "Samples an update."),
    "--to-batch-size": ("N", "Samples an update from now on, if that changes."),
    "--batch-ramp": ("RAMP", 'A growing batch, in samples: "START INCREMENT SAMPLES" or "0:8 160:16".'),
    "--processes": ("N", "Ticks an update, where each process steps the scheduler."),
    "--to-processes": ("N", "Ticks an update from now on, if that changes."),
    "--steps-per-epoch": ("N", "For schedules that count epochs, or are stepped once an epoch."),
    "--step": ("N", "Updates done, for a run that saved no state."),
    "--lr": ("RATE", "The base rate, or one for each group: 1e-3,1e-4."),
    "--until": ("N", "How many updates the whole run has."),
    "--groups": ("N|LIST", "The target's number of groups, or the source group that each follows: 0,0,1."),
    "--weight-decay": ("X", "For a target that needs it, if the source has none."),
    "--from-version": ("RELEASE", "The release that saved the source, such as 0.17.1, where nothing shows it."),
    "--to-version": ("RELEASE", "The release that the run goes on with."),
}

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def facts(command: _F) -> _F:
    flags = [click.option(flag, metavar=metavar, help=text) for flag, (metavar, text) in _FACT_FLAGS.items()]
    flags.insert(
        1,
        click.option("--set", "settings", metavar="KEY=VALUE", multiple=True, help="One constructor argument."),
    )
    return reduce(lambda decorated, flag: flag(decorated), reversed(flags), command)


def parsed(text: str) -> Any:
    """A value as people type it: a number, a word, JSON, or numbers with commas between them."""
    text = text.strip()
    if text.startswith(("[", "{")):
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            return text
    items = [as_number(item) for item in text.rstrip(",").split(",")]
    if "," in text and not any(isinstance(item, str) for item in items):
        return items
    return _WORDS.get(text.lower(), as_number(text))


def to_facts(options: dict[str, Any]) -> Given:
    settings = {}
    for pair in options.get("settings") or ():
        name, equals, value = pair.partition("=")
        if not equals:
            raise SettingsError(f"--set {pair} has no value. Write it as --set KEY=VALUE.")
        settings[name.strip()] = parsed(value)
    texts = ("scheduler", "config", "batch_ramp", "from_version", "to_version")
    given = {k: v if k in texts else parsed(v) for k, v in options.items() if k != "settings" and v is not None}
    return Given.of({**given, "settings": settings})


def one_of_several(path: Path, given: Given) -> State:
    """With several sources, the facts that describe a scheduler go only to those that lack them."""
    shared = {name: getattr(given, name) for name in ("until", "to_batch_size", "to_version", "groups")}
    try:
        return state_in_updates(path, Given.of(shared))
    except MissingFactError:
        pass
    try:
        return state_in_updates(path, Given.of({**vars(given), "scheduler": None, "settings": None, "config": None}))
    except MissingFactError:
        return state_in_updates(path, given)
