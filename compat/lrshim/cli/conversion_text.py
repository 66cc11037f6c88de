"""What `convert` prints: the verdict, what to launch, and what its user must act on."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from lrshim import registry
from lrshim.cli import terminal
from lrshim.cli.inspect import name_of, place
from lrshim.commands.convert import Result
from lrshim.formats import pasteable
from lrshim.formats.pasteable import keywords
from lrshim.run import launch_record
from lrshim.run.exported import Conversion, Export, optimizer_settings
from lrshim.run.launch_record import MOVED, NOT_RECORDED
from lrshim.schedule.values import Aside
from lrshim.scheduler import lookup

_INDENT = "    "
_OWN_LOOP = "In a loop of your own:"
_BUILD = "Build the optimizer and the scheduler like this, before the model is wrapped:"


def print_json(result: Result) -> None:
    conversion, output = result.conversion, result.output and str(result.output)
    public = {item.name: getattr(conversion, item.name) for item in fields(conversion)}
    written = {name: getattr(result.written, name) for name in ("bytes_by_rank", "bytes_reused") if result.written}
    terminal.print_json({**public, "output": output, "changes": _changes_by_file(result), **written})


def show(result: Result, verbose: bool) -> None:
    terminal.table(_summary(result, verbose))
    for title, lines in _to_paste(result, verbose).items():
        terminal.block(title, lines)
    notes, exported = result.conversion.notes, result.exported
    stops_at_the_end = exported.has_a_launch and exported.setup.scheduler.launcher.ends_the_run
    asides: set[str] = {note for note in (*notes, *exported.asides) if isinstance(note, Aside)}
    asides |= exported.asides if stops_at_the_end else set()
    terminal.notes(note for note in notes if verbose or note not in asides)
    for where, items in sorted(_changes_by_file(result).items()) if verbose else ():
        terminal.say()
        terminal.say(f"Changed in {where}:")
        for item in items:
            terminal.say(item, "  ")
    if result.next_step:
        terminal.block("Next:", result.next_step.splitlines())
    if result.plan and not result.written:
        terminal.say()
        terminal.say("Nothing was written. These settings are for the copy that -o OUT writes.")


def _summary(result: Result, verbose: bool) -> dict[str, object]:
    conversion, source = result.exported.conversion, result.source
    error = f"(largest error {conversion.max_error:.2g} of the peak)"
    verdict = f"exact learning rates {error}" if conversion.exact else f"NOT exact {error}"
    more = " (--verbose says what changed)" if result.written and not verbose else ""
    if not result.whole:
        more = " (only the scheduler's state, and no weights)"
    replanned = "re-planned " if result.is_replanned else ""
    rows: dict[str, object] = {
        "Result": "exact, by carry" if result.is_carried else verdict,
        **({"Wrote": f"{result.output}{more}"} if result.output else {}),
        "From": f"{name_of(source)}, {replanned}at step {place(source)}",
        "To": ("lrshim." if result.is_carried else "") + conversion.scheduler,
        "Next lr": terminal.rates(group["lr"] for group in conversion.param_groups),
    }
    settings = ", ".join(f"{name} {value:g}" for name, value in optimizer_settings(source).items())
    if not result.whole:
        return rows | ({"Optimizer": f"the source's has {settings}"} if settings else {})
    choice, needed = result.whole.choice, _requirements(result.whole.record.requires.as_dict(), result.exported)
    if result.whole.weights:
        rows["Weights"] = result.whole.weights
    rows["Optimizer"] = f"moved: {result.whole.optimizer}" if choice.outcome == MOVED else choice.words
    rows["Data"] = result.whole.data
    return rows | ({"Launch needs": needed} if needed else {})


def _requirements(requires: Mapping[str, Any], exported: Export) -> str:
    """Describe what the next launch must have and the printed settings may not spell out."""
    words = {
        "batch_size": "a global batch of {} samples",
        "processes": "{} processes (for another number, give --to-processes)",
        "max_zero_stage": "a ZeRO stage of at most {}",
    }
    listed = [text.format(requires[name]) for name, text in words.items() if name in requires]
    if requires.get("clipping") == NOT_RECORDED:
        unknown = "clipping" if "precision" in requires else "clipping and precision"
        listed.append(f"the source's gradient {unknown}, which its checkpoint does not record")
    if exported.is_for_a_script and not exported.loading:  # no launch is printed that would have these two
        if (clipping := requires.get("clipping", NOT_RECORDED)) != NOT_RECORDED:
            listed.append(f"gradients clipped to a norm of {clipping:g}" if clipping else "no gradient clipping")
        if "precision" in requires:
            listed.append(f"{requires['precision']} precision")
    return "; ".join(listed).replace("1 processes", "1 process")


def _changes_by_file(result: Result) -> dict[str, list[str]]:
    changes: dict[str, list[str]] = {}
    if result.plan and result.written and result.output:
        for change, paths in result.written.changes.items():
            first, others = result.plan.placed(min(paths)).as_posix(), len(set(paths)) - 1
            where = (result.output.name if first == "." else first) + (f" and {others} more" if others else "")
            changes.setdefault(where, []).append(change)
    return changes


def _to_paste(result: Result, verbose: bool) -> dict[str, list[str]]:
    """Return the blocks of settings and code for the user to paste, by their titles."""
    exported, state_file = result.exported, None if result.plan else result.output
    launch, launcher = exported.conversion.launch, exported.setup.scheduler.launcher
    groups = _groups(result)
    if not exported.has_a_launch:
        config = {launcher.CONFIG: pasteable.config(exported.loading)} if exported.loading else {}
        if not (groups and result.whole):
            return {_OWN_LOOP: _python(exported.conversion, result.is_carried, state_file), **config}
        return {_BUILD: _script(exported.conversion, result.is_carried, groups, result.whole.optimizers), **config}
    forms = list(launcher.to_paste(launch).items())
    blocks = dict(forms[:1] if result.plan and not verbose else forms)
    if groups:
        blocks["Build the optimizer's groups like this:"] = ["import json", "", *groups]
    if state_file and _import(exported.conversion, result.is_carried):
        blocks[_OWN_LOOP] = _python(exported.conversion, result.is_carried, state_file)
    return blocks


def _groups(result: Result) -> list[str]:
    """Return code that builds the optimizer's groups in the written order, since torch loads state by position."""
    if not (result.whole and result.whole.has_new_groups and result.output):
        return []
    return [
        f"saved = json.load(open({str(result.output / launch_record.NAME)!r}))",
        "named = dict(model.named_parameters())",
        "groups = [",
        f'{_INDENT}{{"params": [named[name] for name in group["parameters"]],',
        f'{_INDENT} "lr": group["initial_lr"], "weight_decay": group["weight_decay"]}}',
        f'{_INDENT}for group in saved["groups"]',
        "]",
    ]


def _script(conversion: Conversion, carried: bool, groups: list[str], optimizers: Mapping[str, str]) -> list[str]:
    """`optimizers` has the call that builds each optimizer from the groups, by the suffix of its variable's name."""
    packages = sorted({"json", "torch", *(call.partition(".")[0] for call in optimizers.values())})
    lines = [*(f"import {package}" for package in packages), *_import(conversion, carried), "", *groups]
    for suffix, call in optimizers.items():
        built = "\n".join([f"optimizer = {call}", *_scheduler(conversion)])
        lines += re.sub(r"(?m)(?<![\w.'])(optimizer(?!=)|^scheduler)\b", rf"\1{suffix}", built).splitlines()
    return lines


def _import(conversion: Conversion, carried: bool) -> list[str]:
    """Return the line that imports the scheduler, or none for one that only its framework's own loop builds."""
    framework = conversion.scheduler.partition(".")[0]
    stages = (stage["scheduler"] for stage in conversion.settings.get("schedulers", ()))
    names = sorted({name.rpartition(".")[2] for name in (conversion.scheduler, *stages)})
    module = registry.FRAMEWORKS[framework].module
    if carried or not module:
        module = f"lrshim.{framework}" if lookup.named(conversion.scheduler)[0].require_target().has_adapter else ""
    return [f"from {module} import {', '.join(names)}"] if module else []


def _scheduler(conversion: Conversion) -> list[str]:
    first = (
        []
        if "args" in conversion.settings
        else [f"{_INDENT}optimizer=optimizer," if "schedulers" in conversion.settings else f"{_INDENT}optimizer,"]
    )
    return [
        f"scheduler = {conversion.scheduler.partition('.')[2]}(",
        *first,
        *keywords(conversion.settings, _INDENT),
        ")",
    ]


def _python(conversion: Conversion, carried: bool, state_file: Path | None) -> list[str]:
    bases = conversion.base_lrs[0] if len(set(conversion.base_lrs)) == 1 else conversion.base_lrs
    built = "optimizer's groups" if isinstance(bases, list) else "optimizer"
    lines = [
        *_import(conversion, carried),
        f"# Build the {built} with lr={bases!r}, and then:",
        *_scheduler(conversion),
    ]
    if state_file:
        updates = conversion.param_groups
        if all(update == updates[0] for update in updates):
            lines += ["for group in optimizer.param_groups:", f"{_INDENT}group.update("]
            lines += [*keywords(updates[0], 2 * _INDENT), f"{_INDENT})"]
        else:
            lines += [f"optimizer.param_groups[{index}].update({update!r})" for index, update in enumerate(updates)]
        lines += [f"state = torch.load({str(state_file)!r})", "scheduler.load_state_dict(state)"]
    return lines
