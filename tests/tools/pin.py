"""Adds what is new in the public surface to tests/data/public-surface.txt: `python tests/tools/pin.py`."""

import dataclasses
import importlib
import inspect
import json
import tempfile
from pathlib import Path

from click.testing import CliRunner

import lrshim
import lrshim.cli
from lrshim.run.overrides import Overrides
from lrshim.scheduler import lookup

ROOT = Path(__file__).parents[2]
PINNED = ROOT / "tests/data/public-surface.txt"
#: What is under these is a stored form, or has the names of a framework or of the user.
USERS_KEYS = ("settings", "launch", "sources", "param_groups", "state_dict", "state", "changes", "optimizer")
STATE = (
    "step lr weight_decay momentum next_rates peak horizon framework scheduler settings sources notes at "
    "to_json from_json"
)


def _parameters(name, function):
    """One line each, so that a parameter added at the end breaks no line."""
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        starred = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        yield f"{name}({'*' if starred else place}: {parameter.replace(annotation=parameter.empty)})"


def _keys(value, path):
    if isinstance(value, list):
        for item in value:
            yield from _keys(item, path)
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path} {key}"
            if key not in USERS_KEYS:
                yield from _keys(inner, f"{path} {key}")


def json_keys():
    state, carried = (ROOT / "tests/data/stored" / name for name in ("state-1.json", "carried-1.pt"))
    with tempfile.TemporaryDirectory() as folder:
        commands = [
            ["inspect", state],
            ["convert", state, "--to", "megatron"],
            ["convert", state, "--to", "transformers", "--carry", "--into", carried, "-o", f"{folder}/out.pt"],
            ["replan", carried, "--end", 5000],
            ["convert", "--to", "megatron", "--scheduler", "transformers.cosine"],
            ["check", state, "--until", 5000],
            ["diff", state, carried],
            ["inspect", f"{folder}/absent"],
        ]
        for command in commands:
            printed = CliRunner().invoke(lrshim.cli.main, [*map(str, command), "--json"]).stdout
            yield from _keys(json.loads(printed), f"lrshim {command[0]} --json")


def surface():
    yield from json_keys()
    adapters = sorted(path.stem for path in (ROOT / "adapters/lrshim").glob("*.py"))
    for module in (lrshim, *(importlib.import_module(f"lrshim.{name}") for name in adapters)):
        for name in module.__all__:
            value, label = getattr(module, name), f"{module.__name__}.{name}"
            yield label
            if inspect.isfunction(value) or (
                inspect.isclass(value) and module is not lrshim and name not in ("SchedulerType", "ParamGroupOverride")
            ):
                yield from _parameters(label, value)
    members = {*dir(lrshim.State), *(field.name for field in dataclasses.fields(lrshim.State))}
    yield from (f"State.{name}" for name in STATE.split() if name in members)
    yield from (f"Conversion.{field.name}" for field in dataclasses.fields(lrshim.Conversion) if field.repr)
    yield from (f"fact {name}" for name in Overrides._fields)
    yield from (f"scheduler {s.framework}.{name}" for s in lookup.schedulers() for name in (s.class_name, *s.aliases))
    for command in lrshim.cli.main.list_commands(None):
        parameters = lrshim.cli.main.get_command(None, command).params
        yield from (f"lrshim {command} {flag}" for parameter in parameters for flag in parameter.opts if flag[0] == "-")


if __name__ == "__main__":
    known = PINNED.read_text().splitlines() if PINNED.exists() else []
    PINNED.write_text("\n".join(dict.fromkeys([*known, *surface()])) + "\n")
