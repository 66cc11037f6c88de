"""Lists the frameworks, and finds schedulers by name and by their saved keys."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from importlib import import_module

from lrshim.errors import LrshimError, OwnCodeError, SettingsError
from lrshim.run.framework import Framework
from lrshim.run.launch_kind import LaunchKind
from lrshim.scheduler import Scheduler, Settings

#: Each is a module of lrshim.frameworks. Launch arguments are offered in this order: the most distinctive first.
NAMES = (
    "olmo_core",
    "torchtitan",
    "automodel",
    "verl",
    "neox",
    "ms_swift",
    "llama_factory",
    "axolotl",
    "deepspeed",
    "llm_studio",
    "epoch",
    "cpm",
    "megatron",
    "transformers",
    "bmtrain",
    "colossalai",
    "diffusers",
    "pixart",
    "torch",
    "accelerate",
    "lightning",
    "nemo",
)
#: The commonest of what --to takes, for the help.
TARGETS = "megatron, transformers, deepspeed, colossalai, bmtrain, torch"
#: What --layout takes.
LAYOUTS = ("deepspeed", "fsdp", "accelerate")


@cache
def framework(name: str) -> Framework:
    found: Framework = import_module(f"lrshim.frameworks.{name}").FRAMEWORK
    return found


def frameworks() -> Iterator[Framework]:
    return map(framework, NAMES)


@cache
def schedulers() -> tuple[Scheduler, ...]:
    return tuple(scheduler for entry in frameworks() for scheduler in entry.schedulers)


@cache
def launch_kinds() -> tuple[LaunchKind, ...]:
    return tuple(sorted((kind for entry in frameworks() for kind in entry.launches), key=lambda kind: kind.last_resort))


def with_schedulers() -> str:
    return ", ".join(sorted({scheduler.framework for scheduler in schedulers()}))


def scheduler_named(name: str) -> Scheduler:
    """By its own full name."""
    return next(scheduler for scheduler in framework(name.partition(".")[0]).schedulers if scheduler.name == name)


def named(name: str) -> list[Scheduler]:
    """The schedulers that a name can mean: all of a framework's, or the generations of one class."""
    parts = name.strip().lower().removeprefix("lrshim.").split(".")
    first, short = parts[0].replace("-", "_"), parts[-1]
    known = framework(first) if first in NAMES else None
    if not (known and (known.schedulers or known.takes_schedulers_of)):
        known = next((entry for entry in frameworks() if first in entry.aliases), None)
    if known is None:
        from difflib import get_close_matches

        hint = "".join(f"Did you mean {near}? " for near in get_close_matches(first[:80], NAMES, n=1, cutoff=0.75))
        raise SettingsError(
            f"{name!r:.80} is not a scheduler that lrshim knows. {hint}Name it as FRAMEWORK.NAME, such as "
            f"bmtrain.Cosine; the frameworks are {with_schedulers()}."
        )
    usable = known.schedulers or tuple(s for other in known.takes_schedulers_of for s in framework(other).schedulers)
    if len(parts) == 1:
        return list(usable)
    if short in known.refused_names:
        raise no_fixed_curve(known.refused_names[short])
    found = [s for s in usable if short == s.class_name.lower()]
    found += [s for s in usable if short in map(str.lower, s.aliases) and s not in found]
    if not found:
        names = ", ".join(scheduler.name for scheduler in usable)
        raise SettingsError(f"{name!r:.80} is not a scheduler that lrshim knows. Choose from {names}.")
    return found


def loop_named(name: str) -> str | None:
    """The framework that a name means, if that is a training loop with no schedulers of its own."""
    first = name.strip().lower().partition(".")[0].replace("-", "_")
    loops = (own for own in NAMES if not framework(own).schedulers and framework(own).layouts is not tuple)
    return next((own for own in loops if first in (own, *framework(own).aliases)), None)


def refused(state: Settings) -> str:
    """What a state is, if it is of a scheduler with no fixed curve."""
    return next((what for entry in frameworks() for key, what in entry.refused_keys.items() if key in state), "")


def may_be_state(entries: Settings) -> bool:
    return bool(refused(entries) or matching(entries))


def matching(state: Settings) -> list[Scheduler]:
    """The schedulers that save a state with these keys."""
    if what := refused(state):
        raise no_fixed_curve(what)
    return [scheduler for scheduler in schedulers() if scheduler.saved.matches(state)]


def no_fixed_curve(what: str) -> LrshimError:
    if "metric" in what:
        return LrshimError(f"The scheduler is {what}, so it has no fixed curve. Keep running it as it is.")
    return OwnCodeError(
        f"The scheduler is {what}, whose curve is not in its state. Give the live scheduler with until=N, or a CSV "
        "table of its rates."
    )
