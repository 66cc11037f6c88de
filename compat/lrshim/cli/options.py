"""The flags that commands share."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, TypeVar

import click

from lrshim.commands.new_plan import NewPlan
from lrshim.errors import SettingsError
from lrshim.formats import files
from lrshim.formats.scalars import as_number
from lrshim.run.overrides import Overrides

_F = TypeVar("_F", bound=Callable[..., Any])


class _PathOrUrl(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return files.as_path(value)
        except SettingsError as error:
            self.fail(str(error), param, ctx)


PATH = _PathOrUrl()
_WORDS = {"none": None, "null": None, "true": True, "false": False}
#: Such as 0,001 and 2,5e-4. In a list, a whole number has no leading zero and no learning rate beside it.
_DECIMAL_COMMA = re.compile(r"\d+,0\d+|[1-9],\d+[eE]-\d+")
_FACT_FLAGS = {
    "--scheduler": ("NAME", "The scheduler that saved the state, as FRAMEWORK.NAME."),
    "--config": ("FILE", "The run's config file, launch script or argument dump."),
    "--batch-size": ("N", "The global batch size, in samples."),
    "--to-batch-size": ("N", "The global batch size after the move, if it changes."),
    "--batch-ramp": ("RAMP", 'How the batch size grows, in samples: "START INCREMENT SAMPLES" or "0:8 160:16".'),
    "--processes": ("N", "The number of processes, if the scheduler was stepped once for each process."),
    "--to-processes": ("N", "The number of processes after the move. Some loops step the scheduler once for each."),
    "--steps-per-epoch": ("N", "The optimizer steps in an epoch, for a scheduler that counts epochs."),
    "--step": ("N", "The optimizer steps done, for a run that saved no scheduler state."),
    "--lr": ("RATE", "The base learning rate, or one for each group: 1e-3,1e-4."),
    "--until": ("N", "The optimizer steps in the whole run."),
    "--groups": ("N|LIST", "The target's number of groups, or the source group that each follows: 0,0,1."),
    "--weight-decay": ("X", "The weight decay, if the target needs it and the source does not record it."),
    "--from-version": ("RELEASE", "The framework release that saved the source, such as 0.17.1."),
    "--to-version": ("RELEASE", "The framework release that the run goes on with."),
    "--data-order": ("ORDER", "How the source's script draws samples, such as distributed,seed=0,ranks=8."),
    "--dataset-length": ("N", "The samples in the training data."),
}

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
quiet = click.option("--quiet", "-q", is_flag=True, help="Print nothing on success.")
verbose = click.option("--verbose", "-v", is_flag=True, help="Print the details too.")
tolerance = click.option(
    "--tolerance", type=float, metavar="X", help="Accept an error up to this fraction of the peak learning rate."
)
interval = click.option(
    "--interval",
    metavar="KIND=N",
    multiple=True,
    help="Optimizer steps between saves, log lines or evaluations, as in save=100, where the checkpoint sets them.",
)


def _all(flags: list[Any], command: _F) -> _F:
    return reduce(lambda decorated, flag: flag(decorated), reversed(flags), command)


def writing(command: _F) -> _F:
    force = click.option("--force", is_flag=True, help="Replace the output if it is a file or an earlier output.")
    link = click.option("--link", is_flag=True, help="Hard-link untouched files instead of copying them.")
    return _all([force, link], command)


def new_plan(command: _F) -> _F:
    flags = [
        click.option("--end", type=int, metavar="N", help="Reach the minimum learning rate at this step."),
        click.option(
            "--decay",
            metavar="SHAPE",
            help="The shape of the decay: linear, cosine, 1-sqrt, or wsd to move a cool-down.",
        ),
        click.option("--floor", type=float, metavar="RATE", help="The minimum learning rate, on which the run ends."),
        click.option("--rewarm", type=int, metavar="N", help="First climb back to the peak over this many steps."),
        click.option("--peak", type=float, metavar="RATE", help="With --rewarm, climb to this learning rate instead."),
    ]
    return _all(flags, command)


def to_new_plan(options: dict[str, Any]) -> NewPlan:
    """Remove the flags of a new plan from `options`, and return them."""
    return NewPlan(*map(options.pop, NewPlan._fields))


def facts(command: _F) -> _F:
    flags = [click.option(flag, metavar=metavar, help=text) for flag, (metavar, text) in _FACT_FLAGS.items()]
    flags.insert(
        1,
        click.option(
            "--set",
            "settings",
            metavar="KEY=VALUE",
            multiple=True,
            help="Set one argument of the scheduler's constructor.",
        ),
    )
    flags[3:3] = [
        click.option(
            "--env",
            metavar="NAME=VALUE",
            multiple=True,
            help="Set a variable that the launch script uses and does not define.",
        ),
        click.option(
            "--ignore",
            metavar="KEY",
            multiple=True,
            help="A config key that leaves the learning rate alone, or the code of a difference that you accept.",
        ),
    ]
    return _all(flags, command)


def parsed(text: str) -> Any:
    """Parse a value as people type it: a number, a word, JSON, or numbers with commas between them."""
    text = text.strip()
    if text.startswith(("[", "{")):
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            return text
    if _DECIMAL_COMMA.fullmatch(text):
        one, two = text.replace(",", "."), text.replace(",", ", ")
        raise SettingsError(
            f"{text} has a comma where a point may be meant.", f"Write {one}, or [{two}] for two values."
        )
    items = [as_number(item) for item in text.rstrip(",").split(",")]
    if "," in text and not any(isinstance(item, str) for item in items):
        return items
    return _WORDS.get(text.lower(), as_number(text))


def _pairs(flag: str, form: str, pairs: Iterable[str]) -> dict[str, str]:
    for pair in pairs:
        if "=" not in pair:
            raise SettingsError(f"{flag} {pair} has no value.", f"Write it as {form}.")
    return {name.strip(): value for name, _, value in (pair.partition("=") for pair in pairs)}


def to_intervals(pairs: Iterable[str]) -> dict[str, Any]:
    """Parse --interval. The loop's own names are accepted too, as in logging_steps=10."""
    written = _pairs("--interval", "KIND=N", pairs)
    return {name.lower().removesuffix("_steps").removesuffix("ging"): parsed(text) for name, text in written.items()}


def to_facts(options: dict[str, Any]) -> Overrides:
    settings = {
        name: parsed(text) for name, text in _pairs("--set", "KEY=VALUE", options.get("settings") or ()).items()
    }
    texts = (
        "scheduler",
        "config",
        "batch_ramp",
        "from_version",
        "to_version",
        "settings",
        "env",
        "ignore",
        "data_order",
    )
    given = {name: value if name in texts else parsed(value) for name, value in options.items() if value is not None}
    if re.fullmatch(r"\d+,\d+", options.get("lr") or ""):
        raise SettingsError(
            f"--lr {options['lr']} has a comma where a point may be meant.", "Write the learning rate with a point."
        )
    return Overrides.from_keywords(
        {**given, "settings": settings, "env": _pairs("--env", "NAME=VALUE", options.get("env") or ())}
    )
