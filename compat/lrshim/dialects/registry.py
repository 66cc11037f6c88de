"""Finds schedulers by name, by their saved keys and by their launch arguments."""

from __future__ import annotations

from functools import cache
from importlib import import_module

from lrshim.dialects.dialect import Dialect
from lrshim.dialects.scheduler import Scheduler, Settings
from lrshim.errors import LrshimError, SettingsError

#: Launch arguments are offered to the dialects in this order: the most distinctive spelling first.
FRAMEWORKS = (
    "neox",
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
)


@cache
def dialect(framework: str) -> Dialect:
    found: Dialect = import_module(f"lrshim.dialects.{framework}").DIALECT
    return found


def schedulers() -> list[Scheduler]:
    return [scheduler for framework in FRAMEWORKS for scheduler in dialect(framework).schedulers]


def named(name: str) -> list[Scheduler]:
    """The schedulers that a name can mean: all of a framework's, or the generations of one class."""
    parts = name.strip().lower().removeprefix("lrshim.").split(".")
    framework, short = parts[0].replace("-", "_"), parts[-1]
    if framework not in FRAMEWORKS:
        framework = next((f for f in FRAMEWORKS if framework in dialect(f).aliases), "")
    if not framework:
        raise SettingsError(
            f"{name!r:.80} is not a scheduler that lrshim knows. Name it as FRAMEWORK.NAME, such as "
            f"bmtrain.Cosine; the frameworks are {', '.join(sorted(FRAMEWORKS))}."
        )
    known = dialect(framework)
    if len(parts) == 1:
        return list(known.schedulers)
    if short in known.refused:
        raise no_fixed_curve(known.refused[short])
    found = [s for s in known.schedulers if short == s.class_name.lower()]
    found += [s for s in known.schedulers if short in map(str.lower, s.aliases) and s not in found]
    if not found:
        names = ", ".join(scheduler.name for scheduler in known.schedulers)
        raise SettingsError(f"{name!r:.80} is not a scheduler that lrshim knows. Choose from {names}.")
    return found


def matching(state: Settings) -> list[Scheduler]:
    """The schedulers that save a state with these keys."""
    for framework in FRAMEWORKS:
        for key, what in dialect(framework).refused.items():
            if key in state:
                raise no_fixed_curve(what)
    return [scheduler for scheduler in schedulers() if scheduler.matches(state)]


def no_fixed_curve(what: str) -> LrshimError:
    return LrshimError(
        f"The scheduler is {what}, which lrshim cannot express as a curve. Keep running it as it is, or "
        "describe a supported one with scheduler, settings, step and lr."
    )
