"""Finds the settings that a launch gives and that its load then overwrites with the saved values."""

from __future__ import annotations

from collections.abc import Iterator

from lrshim.checking.next_launch import NextLaunch
from lrshim.errors import Problem
from lrshim.reading.ledger import same
from lrshim.run.facts import known_values

#: For each key of `ResumeFacts.overwritten`: the option of the saved groups that replaces it, and its name in words.
_OPTIONS = {
    "lr": ("initial_lr", "the learning rate"),
    "weight_decay": ("weight_decay", "the weight decay"),
    "beta1": ("beta1", "Adam's beta1"),
    "beta2": ("beta2", "Adam's beta2"),
    "eps": ("eps", "Adam's epsilon"),
}
REPLAN = "Launch with the saved value, or run `lrshim replan CHECKPOINT --end N --peak RATE --rewarm M -o OUT`."
_RESET = "Launch with the saved value, or set the new one on the optimizer's groups after the load."


def settings(launch: NextLaunch) -> Iterator[Problem]:
    entry, launched = launch.saved.scheduler, known_values(launch.config.resume.overwritten)
    for key, (option, name) in _OPTIONS.items():
        saved = [group[option] for group in entry.groups if option in group]
        if key == "lr":
            saved = list((entry.state or {}).get("base_lrs") or saved)
        elif key == "weight_decay" and saved:
            saved = [max(saved)]  # some groups are exempt from weight decay, so a 0 among them confirms nothing
        if key in launched and saved and not any(same(launched[key], value) for value in saved):
            cause = f"The launch sets {name} to {launched[key]}, which is ignored: the saved {saved[0]} wins."
            yield Problem("setting-ignored", cause, REPLAN if key == "lr" else _RESET)
    if unused := launch.config.resume.unused_setting.value:
        yield Problem("setting-ignored", f"A setting of the launch is ignored: {unused}.", "Take it out.")
