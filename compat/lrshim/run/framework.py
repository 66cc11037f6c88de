"""What a framework's entry hands to the registry."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lrshim.run.checkpoint import Checkpoint
    from lrshim.run.launch_kind import LaunchKind
    from lrshim.run.scheduler import Scheduler

#: A logged step and its rate as printed, with the samples consumed and the updates skipped where the log says.
LogRow = tuple[int, str, int | None, int | None]


@dataclass(frozen=True)
class Framework:
    #: Plainest first, which is the order in which exports prefer them.
    schedulers: tuple[Scheduler, ...]
    launches: tuple[LaunchKind, ...] = ()
    _: KW_ONLY
    #: Other spellings of its name.
    aliases: tuple[str, ...] = ()
    #: Schedulers that have no fixed curve: by their short names, and by a key that only their state has.
    refused_names: Mapping[str, str] = field(default_factory=dict)
    refused_keys: Mapping[str, str] = field(default_factory=dict)
    #: Imports its layouts, which a drop-in has no need of.
    layouts: Callable[[], Iterable[type[Checkpoint]]] = tuple
    #: The rows of a log that it wrote, or None for another's; and the log's name in a checkpoint's folder.
    read_log: Callable[[str], Iterable[LogRow] | None] = lambda text: None
    log_file: str = ""
    #: How often a wrapper of its own steps the scheduler in it; None for any other object.
    ticks_of_wrapper: Callable[[Any], int | None] = lambda wrapper: None
