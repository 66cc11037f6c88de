"""Settings that a launch gives and that its load then overwrites with the saved ones."""

from __future__ import annotations

from collections.abc import Iterator

from lrshim.checking.next_launch import NextLaunch
from lrshim.reading.ledger import same
from lrshim.scheduler.launcher import Finding

#: Each fact of a launch, with the option of the saved groups that replaces it and its name for people.
ASKED = {
    "asks.lr": ("initial_lr", "the learning rate"),
    "asks.weight_decay": ("weight_decay", "the weight decay"),
    "asks.beta1": ("beta1", "Adam's beta1"),
    "asks.beta2": ("beta2", "Adam's beta2"),
    "asks.eps": ("eps", "Adam's epsilon"),
}
REPLAN = "Launch with the saved value, or run `lrshim replan CHECKPOINT --end N --peak RATE --rewarm N -o OUT`."
_RESET = "Launch with the saved value, or set the new one on the optimizer's groups after the load."


def settings(launch: NextLaunch) -> Iterator[Finding]:
    groups = launch.snapshot.slot.groups
    for fact, (option, name) in ASKED.items():
        saved = [group[option] for group in groups if option in group]
        if option == "initial_lr":
            saved = list((launch.snapshot.slot.state or {}).get("base_lrs") or saved)
        # Some groups are exempt from weight decay, so a 0 among them confirms nothing.
        saved = [max(saved)] if saved and option == "weight_decay" else saved
        if fact in launch.known and saved and not any(same(launch.known[fact], value) for value in saved):
            cause = f"The launch sets {name} to {launch.known[fact]}, which is ignored: the saved {saved[0]} wins."
            yield Finding("setting-ignored", cause, REPLAN if option == "initial_lr" else _RESET)
    if unused := launch.known.get("unused"):
        yield Finding("setting-ignored", f"A setting of the launch is ignored: {unused}.", "Take it out.")
