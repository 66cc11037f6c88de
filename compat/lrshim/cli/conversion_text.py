"""What `convert` prints: the verdict, what to launch, and what its user must act on."""

from __future__ import annotations

from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING

from lrshim.cli import terminal
from lrshim.cli.inspect import name_of, place
from lrshim.export import data_place
from lrshim.formats import pasteable
from lrshim.formats.pasteable import keywords
from lrshim.run.exported import Aside, Conversion, Export, optimizer_settings
from lrshim.schedule.state import State

if TYPE_CHECKING:
    from lrshim.formats.output import Written
    from lrshim.formats.plan import Plan

_INDENT = "    "


@dataclass(frozen=True)
class Result:
    source: State
    exported: Export
    is_carried: bool
    output: Path | None = None
    #: For a whole checkpoint.
    plan: Plan | None = None
    written: Written | None = None
    has_moved_adam: bool = False


def print_json(result: Result) -> None:
    conversion, output = result.exported.conversion, result.output and str(result.output)
    public = {item.name: getattr(conversion, item.name) for item in fields(conversion)}
    terminal.print_json({**public, "notes": _notes(result), "output": output, "changes": _changes_by_file(result)})


def show(result: Result, verbose: bool) -> None:
    terminal.table(_summary(result, verbose))
    for title, lines in _to_paste(result, verbose).items():
        terminal.block(title, lines)
    notes = _notes(result)
    asides = {note for note in notes if isinstance(note, Aside) or note in result.exported.asides}
    terminal.notes(note for note in notes if verbose or not result.plan or note not in asides)
    for where, items in sorted(_changes_by_file(result).items()) if verbose else ():
        terminal.say()
        terminal.say(f"Changed in {where}:")
        for item in items:
            terminal.say(item, "  ")
    if result.plan and not result.written:
        terminal.say()
        terminal.say("Nothing was written. These settings are for the copy that -o OUT writes.")


def _summary(result: Result, verbose: bool) -> dict[str, object]:
    conversion, source = result.exported.conversion, result.source
    error = f"largest error {conversion.max_error:.2g} of the peak"
    verdict = "exact, by carry" if result.is_carried else f"{'exact' if conversion.exact else 'NOT exact'} ({error})"
    more = " (--verbose says what changed)" if result.written and not verbose else ""
    rows: dict[str, object] = {
        "Result": verdict,
        **({"Wrote": f"{result.output}{more}"} if result.output else {}),
        "From": f"{name_of(source)}, at update {place(source)}",
        "To": ("lrshim." if result.is_carried else "") + conversion.scheduler,
        "Next rate": terminal.rates(group["lr"] for group in conversion.param_groups),
    }
    if settings := ", ".join(f"{name} {value:g}" for name, value in optimizer_settings(source).items()):
        rows["Optimizer"] = f"moved, with {settings}" if result.has_moved_adam else f"the source's has {settings}"
    return rows


def _notes(result: Result) -> list[str]:
    conversion, plan = result.exported.conversion, result.plan
    if plan:
        return [*conversion.notes, *plan.notes, *(result.written.notes if result.written else ())]
    notes = [*conversion.notes, data_place.note(result.source, None)]
    if result.output and "base_lrs" in (conversion.state_dict or {}) and not result.is_carried:
        notes.append(
            f"The state's number of groups is {len(conversion.base_lrs)}. If the optimizer has another, give --groups."
        )
        if conversion.launch and (note := result.exported.setup.scheduler.launcher.state_file_note):
            notes.insert(0, note)
    return notes


def _changes_by_file(result: Result) -> dict[str, list[str]]:
    changes: dict[str, list[str]] = {}
    if result.plan and result.written and result.output:
        for change, paths in result.written.changes.items():
            first, others = result.plan.placed(min(paths)).as_posix(), len(set(paths)) - 1
            where = (result.output.name if first == "." else first) + (f" and {others} more" if others else "")
            changes.setdefault(where, []).append(change)
    return changes


def _to_paste(result: Result, verbose: bool) -> dict[str, list[str]]:
    """Blocks of lines, by their titles. A whole checkpoint takes no code to load."""
    exported, state_file = result.exported, None if result.plan else result.output
    launch, launcher = exported.conversion.launch, exported.setup.scheduler.launcher
    in_python = {"In a loop of your own:": _python(exported.conversion, result.is_carried, state_file)}
    if not launch or (exported.is_for_a_script and launcher.needs_its_own_layout):
        return {**in_python, **({launcher.CONFIG: pasteable.config(exported.loading)} if exported.loading else {})}
    forms = list(launcher.to_paste(launch).items())
    return {**dict(forms[:1] if result.plan and not verbose else forms), **(in_python if state_file else {})}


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
