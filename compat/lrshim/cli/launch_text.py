"""A conversion's settings, in a form to paste."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lrshim.cli import terminal
from lrshim.translate.export import Conversion


def show(conversion: Conversion, carried: bool, state_file: Path | None, complete: bool) -> None:
    """`complete` means that a whole checkpoint was written, so that loading it takes no code."""
    launch = conversion.launch
    if launch and all(key.startswith("--") for key in launch):
        terminal.block("Launch with:", _shell(launch))
    elif "lr_scheduler_type" in launch:
        terminal.block("Launch Trainer with these TrainingArguments:", _keywords(launch))
        terminal.block(
            "or, on its command line:",
            _shell({f"--{key}": value for key, value in launch.items() if value != {}}),
        )
    elif launch:
        # YAML 1.1 reads 1e-05 as text, and 1.0e-05 as a number.
        text = re.sub(r"(?<![\d.])(\d+)(e[-+]\d+)", r"\1.0\2", json.dumps(launch, indent=2))
        terminal.block("Merge this into the config:", text.splitlines())
    if not (launch and complete) and (not launch or state_file):
        terminal.block("In a loop of your own:", _python(conversion, carried, None if complete else state_file))


def _shell(flags: Mapping[str, Any]) -> list[str]:
    def words(value: Any) -> list[str]:
        if isinstance(value, dict):
            return [shlex.quote(json.dumps(value, indent=None if len(json.dumps(value)) < 50 else 2))]
        return (
            []
            if value is True
            else [shlex.quote(str(item)) for item in (value if isinstance(value, list) else [value])]
        )

    return " \\\n".join(" ".join([flag, *words(value)]) for flag, value in flags.items()).splitlines()


def _keywords(values: Mapping[str, Any], indent: str = "") -> list[str]:
    lines = []
    for key, value in values.items():
        if isinstance(value, dict) and value:
            lines += [
                f"{indent}{key}={{",
                *(f"{indent}    {k!r}: {v!r}," for k, v in value.items()),
                f"{indent}}},",
            ]
        else:
            lines.append(f"{indent}{key}={value!r},".replace("=namespace(", "=types.SimpleNamespace("))
    return lines


def _python(conversion: Conversion, carried: bool, state_file: Path | None) -> list[str]:
    framework, _, name = conversion.scheduler.partition(".")
    bases = conversion.base_lrs[0] if len(set(conversion.base_lrs)) == 1 else conversion.base_lrs
    first = [] if "args" in conversion.settings else ["    optimizer,"]
    lines = [f"from lrshim.{framework} import {name}"] if carried else []
    lines += [
        f"# Build the optimizer with lr={bases!r}, and then:",
        f"scheduler = {name}(",
        *first,
        *_keywords(conversion.settings, "    "),
        ")",
    ]
    if state_file:
        updates = conversion.param_groups
        if all(update == updates[0] for update in updates):
            lines += [
                "for group in optimizer.param_groups:",
                "    group.update(",
                *_keywords(updates[0], " " * 8),
                "    )",
            ]
        else:
            lines += [f"optimizer.param_groups[{index}].update({update!r})" for index, update in enumerate(updates)]
        lines += [f"state = torch.load({str(state_file)!r})", "scheduler.load_state_dict(state)"]
    return lines
