"""A conversion's settings, in a form to paste."""

from __future__ import annotations

from pathlib import Path

from lrshim.cli import terminal
from lrshim.formats.pasteable import keywords
from lrshim.run.exported import Conversion, Export

_INDENT = "    "


def show(exported: Export, carried: bool, state_file: Path | None, complete: bool) -> None:
    """`complete` means that a whole checkpoint was written, so that loading it takes no code."""
    conversion = exported.conversion
    for title, lines in (
        exported.setup.scheduler.launcher.to_paste(conversion.launch).items() if conversion.launch else ()
    ):
        terminal.block(title, lines)
    if not conversion.launch or (state_file and not complete):
        terminal.block("In a loop of your own:", _python(conversion, carried, None if complete else state_file))


def _python(conversion: Conversion, carried: bool, state_file: Path | None) -> list[str]:
    framework, _, name = conversion.scheduler.partition(".")
    bases = conversion.base_lrs[0] if len(set(conversion.base_lrs)) == 1 else conversion.base_lrs
    first = (
        []
        if "args" in conversion.settings
        else [f"{_INDENT}optimizer{'=optimizer' * ('schedulers' in conversion.settings)},"]
    )
    lines = [f"from lrshim.{framework} import {name}"] if carried else []
    lines += [f"# Build the optimizer with lr={bases!r}, and then:", f"scheduler = {name}(", *first]
    lines += [*keywords(conversion.settings, _INDENT), ")"]
    if state_file:
        updates = conversion.param_groups
        if all(update == updates[0] for update in updates):
            lines += ["for group in optimizer.param_groups:", f"{_INDENT}group.update("]
            lines += [*keywords(updates[0], 2 * _INDENT), f"{_INDENT})"]
        else:
            lines += [f"optimizer.param_groups[{index}].update({update!r})" for index, update in enumerate(updates)]
        lines += [f"state = torch.load({str(state_file)!r})", "scheduler.load_state_dict(state)"]
    return lines
