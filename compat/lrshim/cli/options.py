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
    "--scheduler": ("NAME", "Name the scheduler that the run used, as FRAMEWORK.NAME."),
    "--config": ("FILE", "Read settings from this config file, launch script or log."),
    "--batch-size": ("N", "The run had N samples in each optimizer step, over all processes."),
    "--to-batch-size": ("N", "Go on with a global batch of N samples, at the same learning rate for the same data."),
    "--batch-ramp": ("RAMP", 'The batch size grew like this, in samples: "START INCREMENT SAMPLES" or "0:8 160:16".'),
    "--processes": ("N", "The run had N processes, and stepped its scheduler once for each."),
    "--to-processes": ("N", "Go on with N processes, which is usually one for each GPU. The global batch stays."),
    "--steps-per-epoch": ("N", "An epoch has N optimizer steps. Needed if the scheduler counts epochs."),
    "--step": ("N", "The run has made N optimizer steps. Needed if it saved no scheduler state."),
    "--lr": ("LR", "The run's base learning rate was LR. For several groups, give a list: 1e-3,1e-4."),
    "--until": ("N", "The whole run has N optimizer steps, counting those that are done."),
    "--groups": ("N|LIST", "The target has N parameter groups. A list, such as 0,0,1, gives each one's source group."),
    "--weight-decay": ("X", "Use this weight decay, if the target needs one and the source does not record it."),
    "--from-version": ("RELEASE", "This release of the framework saved the source, such as 0.17.1."),
    "--to-version": ("RELEASE", "Go on with this release of the target's framework."),
    "--data-order": ("ORDER", "The source's script drew its samples like this: distributed,seed=0,ranks=8."),
    "--dataset-length": ("N", "The training data has N samples."),
}

as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
quiet = click.option("--quiet", "-q", is_flag=True, help="Print nothing on success.")
verbose = click.option("--verbose", "-v", is_flag=True, help="Print the details too.")
tolerance = click.option(
    "--tolerance", type=float, metavar="X", help="Accept an error up to this fraction of the peak learning rate."
)
interval = click.option(
    "--interval",
    metavar="KIND=N",
    multiple=True,
    help=(
        "Save, log or evaluate every N optimizer steps, as in save=100, in a loop that takes this from the checkpoint."
    ),
)


def _all(flags: list[Any], command: _F) -> _F:
    return reduce(lambda decorated, flag: flag(decorated), reversed(flags), command)


def writing(command: _F) -> _F:
    force = click.option("--force", is_flag=True, help="Replace the output if it is a file or an earlier output.")
    link = click.option("--link", is_flag=True, help="Hard-link the files that do not change, and do not copy them.")
    return _all([force, link], command)


def new_plan(command: _F) -> _F:
    flags = [
        click.option("--end", type=int, metavar="N", help="Reach the minimum learning rate at this step."),
        click.option(
            "--decay",
            metavar="SHAPE",
            help="Decay along this shape: linear, cosine or 1-sqrt. wsd keeps a plateau, and moves its cool-down.",
        ),
        click.option("--floor", type=float, metavar="LR", help="End at this minimum learning rate."),
        click.option("--rewarm", type=int, metavar="N", help="First climb back to the peak over this many steps."),
        click.option("--peak", type=float, metavar="LR", help="With --rewarm, climb to this learning rate instead."),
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
            help="Accept the difference with this code, or skip this config key. A refusal names the KEY to give.",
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
