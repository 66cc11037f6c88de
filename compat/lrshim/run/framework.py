"""What a framework's entry hands to the registry."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from pathlib import Path

    from lrshim.optimizer.naming import Model
    from lrshim.run.checkpoint import Checkpoint
    from lrshim.run.launch_kind import LaunchKind
    from lrshim.run.receiver import Maker, Receiver
    from lrshim.run.store import Store
    from lrshim.scheduler import Scheduler

#: A logged step, and its rate as printed.
LogRow = tuple[int, str]


class LogColumns(NamedTuple):
    steps: Sequence[int | str]
    rates: Sequence[str]
    #: The samples consumed, and the updates skipped since the row before; "nan" where a row does not say.
    samples: Sequence[str] = ()
    skipped: Sequence[str] = ()


@dataclass(frozen=True)
class Framework:
    #: Plainest first, which is the order in which exports prefer them.
    schedulers: tuple[Scheduler, ...]
    launches: tuple[LaunchKind, ...] = ()
    _: KW_ONLY
    #: Other spellings of its name.
    aliases: tuple[str, ...] = ()
    #: For a loop with no schedulers of its own: the frameworks whose schedulers it is given.
    takes_schedulers_of: tuple[str, ...] = ()
    #: Schedulers that have no fixed curve: by their short names, and by a key that only their state has.
    refused_names: Mapping[str, str] = field(default_factory=dict)
    refused_keys: Mapping[str, str] = field(default_factory=dict)
    #: Imports its layouts, which a drop-in has no need of.
    layouts: Callable[[], Iterable[type[Checkpoint]]] = tuple
    #: How its checkpoints keep Adam's state.
    stores: Callable[[], Iterable[type[Store]]] = tuple
    #: What puts another state in a checkpoint of its own, for a framework's scheduler; None for any other.
    receiver: Callable[[Checkpoint, Store | None, str], Receiver | None] = lambda checkpoint, store, to: None
    #: What makes a new checkpoint beside some weights, by the layout's name; "" is its own.
    makers: Callable[[], Mapping[str, Maker]] = dict
    #: The model that a folder describes, given whether the framework may be imported to build it.
    model_at: Callable[[Path, bool], Model | None] = lambda folder, build: None
    #: The rows of a log that it wrote, or None for another's; and the log's name in a checkpoint's folder.
    read_log: Callable[[str], Iterable[LogRow] | None] = lambda text: None
    log_file: str = ""
    #: For a log that it prints, which can be long: the rows in some of its lines.
    read_lines: Callable[[str], LogColumns] | None = None
    #: How often a wrapper of its own steps the scheduler in it; None for any other object.
    ticks_of_wrapper: Callable[[Any], int | None] = lambda wrapper: None
