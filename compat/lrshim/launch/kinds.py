"""The kinds of launch that lrshim reads, and which kind a set of arguments is."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from lrshim import registry
from lrshim.launch.arguments import Arguments, Context
from lrshim.run.config import NO_CONFIG, TrainingConfig
from lrshim.run.overrides import Overrides


class LaunchKind(NamedTuple):
    """The way in which one training program takes its settings. `registry.LAUNCH_KINDS` lists them all."""

    #: The program's name, as users call it.
    name: str
    recognises: Callable[[Arguments], bool]
    read: Callable[[Arguments], TrainingConfig]
    #: Each key that `read` reads, and each key that only looks like a learning-rate setting. `x.*` is a whole section.
    keys: tuple[str, ...]
    #: A regular expression for the commands that start this program, whatever their flags are.
    program: str = ""
    #: True if the program's parser takes the beginning of a flag for the flag, as argparse does by default.
    abbreviates: bool = True
    #: The flags that the program's parser takes only as digits.
    whole_numbers: tuple[str, ...] = ()


def all_kinds() -> Iterator[LaunchKind]:
    return map(registry.load, registry.LAUNCH_KINDS)


def kind_of(args: Arguments) -> LaunchKind | None:
    """Return the kind that the program's name shows, or else the first kind that recognises the arguments."""
    if args.program_name:
        for kind in all_kinds():
            if kind.program and re.search(kind.program, args.program_name):
                return kind
    for entry, marks in registry.LAUNCH_KINDS.items():
        if not marks or args.has(*marks):
            candidate: LaunchKind = registry.load(entry)
            if candidate.recognises(args):
                return candidate
    return None


def read_saved_arguments(values: Mapping[Any, Any], origin: str, steps_per_epoch: int | None = None) -> TrainingConfig:
    """Return the config in the arguments that a run has saved. It is empty if no framework recognises them."""
    args = Arguments(values, Context(origin, Overrides(steps_per_epoch=steps_per_epoch)))
    kind = kind_of(args) if values else None
    return kind.read(args) if kind else NO_CONFIG
