"""Finds the schedulers, the optimizers and the counters in one saved object."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from lrshim.errors import LrshimError, about
from lrshim.formats import dcp, flat_safetensors
from lrshim.formats.flat_safetensors import FlatSafetensors
from lrshim.formats.plan import KeyPath
from lrshim.formats.scalars import as_count
from lrshim.formats.torchfile.file import TorchFile
from lrshim.formats.torchfile.nodes import at, view
from lrshim.optimizer.recognition import ADAMS, OptimizerSummary, kind_of, slots_of
from lrshim.run import metadata
from lrshim.run.config import NO_CONFIG, TrainingConfig
from lrshim.run.groups import GROUP_KEYS, options_of
from lrshim.run.metadata import Metadata
from lrshim.run.progress import NO_PROGRESS, Progress
from lrshim.run.saved_run import SavedGroup
from lrshim.schedule.state import STATE_FORMAT
from lrshim.schedule.values import FrozenMap, plain
from lrshim.scheduler import lookup

#: Top-level keys that hold a scheduler's state, in the order that loaders prefer them.
USUAL_KEYS = ("lr_scheduler", "opt_param_scheduler", "lr_schedulers", "scheduler")
_NOT_SEARCHED = ("args", "ds_config", "config", "cfg", "run_config", "hyper_parameters", "param_state")
_STAGES = {"_schedulers", "after_scheduler_dict"}
_FLATTENED_LR = re.compile(r"(param_groups\..+\.)lr")
_MOST_VISITS, _MOST_LEVELS, _MOST_LISTED, _MOST_KEYS = 20_000, 12, 64, 256

#: The keys under which loops save their counters, with the field of `Progress` that each is.
_COUNTERS = {
    "global_step": "optimizer_steps",
    "global_steps": "iteration",
    "iteration": "iteration",
    "skipped_steps": "skipped",
    "epoch": "epoch",
}
Keys = tuple[Any, ...]
#: The keys that lead to a value, and that value.
Found = tuple[Keys, Any]


class Document(Protocol):
    """A saved object: a torch file, a distributed checkpoint, or a dict in memory."""

    label: str
    root: Any

    def plain(self, node: Any) -> Any: ...


class InMemory:
    def __init__(self, label: str, root: Any) -> None:
        self.label, self.root = label, root

    def plain(self, node: Any) -> Any:
        return metadata.plain_state(view(node)) if view(node) else plain(node)


class SavedScheduler(NamedTuple):
    #: The keys that lead to the state, as `FILE#PLACE` spells them.
    name: str
    label: str
    place: KeyPath
    state: Mapping[Any, Any]
    metadata: Metadata
    shares_its_file: bool = False

    @property
    def is_named(self) -> bool:
        """True if the state's name or place says that it is a scheduler's. Mere settings can have the same keys."""
        return not self.name or self.name.endswith(":") or "sched" in self.name.lower()


class SavedOptimizer(NamedTuple):
    name: str
    label: str
    groups: tuple[SavedGroup, ...]
    steps: int | None
    summary: OptimizerSummary


class Contents(NamedTuple):
    label: str
    schedulers: tuple[SavedScheduler, ...]
    optimizers: tuple[SavedOptimizer, ...]
    config: TrainingConfig
    progress: Progress

    def with_only_named_schedulers(self) -> Contents:
        return self._replace(schedulers=tuple(scheduler for scheduler in self.schedulers if scheduler.is_named))


def read(path: Path, steps_per_epoch: int | None = None) -> Contents:
    if flat_safetensors.is_optimizer(path):
        return scan(FlatSafetensors(path), KeyPath(path))
    document = dcp.Flattened(dcp.Index(path)) if path.is_dir() else TorchFile(path)
    return scan(document, KeyPath(path), steps_per_epoch)


def scan(document: Document, place: KeyPath, steps_per_epoch: int | None = None) -> Contents:
    """Return what a document holds at `place`."""
    root, label = at(document.root, place.keys), document.label
    with about(label):
        holders, dicts = _walk(root)
        optimizers = tuple(_optimizer(document, place, keys, node) for keys, node in holders)
        schedulers = tuple(_scheduler(document, place, keys, node) for keys, node in _states(document, dicts))
        if schedulers and not schedulers[0].name:
            shared = bool(optimizers) or not metadata.is_plain_data(schedulers[0].state)
            schedulers = (schedulers[0]._replace(shares_its_file=shared),)
            if not shared:
                return Contents(label, schedulers, (), NO_CONFIG, NO_PROGRESS)
        return Contents(label, schedulers, optimizers, *_config_and_progress(document, view(root), steps_per_epoch))


def _walk(root: Any) -> tuple[list[Found], list[Found]]:
    """Return each object that holds an optimizer's groups, and then every other dict, outermost first."""
    holders, dicts = [], []
    queue: deque[Found] = deque([((), root)])
    for _ in range(_MOST_VISITS):
        if not queue:
            break
        keys, node = queue.popleft()
        if holds_groups := _holds_groups(node, at_top=not keys):
            holders.append((keys, node))
        if view(node) and not (holds_groups and keys):
            dicts.append((keys, node))
        if len(keys) < _MOST_LEVELS and not (holds_groups and keys):
            skipped = (*_NOT_SEARCHED, "state", "param_groups") if holds_groups else _NOT_SEARCHED
            inner = ((key, child) for key, child in _children(node) if isinstance(child, (dict, list, tuple)))
            queue.extend(((*keys, key), child) for key, child in inner if child and key not in skipped)
    # A file that is an optimizer's state can hold a second reference to the same groups further in.
    return holders[:1] if holders and not holders[0][0] else holders, dicts


def _children(node: Any) -> Iterable[tuple[Any, Any]]:
    return enumerate(node[:_MOST_LISTED]) if type(node) in (list, tuple) else view(node).items()


def _holds_groups(node: Any, at_top: bool) -> bool:
    if type(node) is list:
        return at_top and any("lr" in view(item) and "params" in view(item) for item in node[:_MOST_LISTED])
    entries = view(node)
    if "param_groups" in entries or "param_to_group_meta" in entries:
        return True
    # A flattened optimizer has nothing but these two kinds of key, so its first tells it from a model.
    first = str(next(iter(entries), ""))
    return first.startswith(("state.", "param_groups.")) and any(_FLATTENED_LR.fullmatch(str(k)) for k in entries)


def _states(document: Document, dicts: list[Found]) -> list[Found]:
    """Return the dicts that are schedulers' states.

    Names count before keys: a script's own `num_iter` beside its `sched` does not make the whole file a state.
    """
    top = [(keys, node) for keys, node in dicts[:1] if not keys]
    entries = view(top[0][1]) if top else {}
    # Some states hold the states of their stages, under names that look like a script's.
    if entries.get("format") == STATE_FORMAT or entries.keys() & _STAGES:
        return top
    named = [(keys, node) for keys, node in dicts if any("sched" in str(key).lower() for key in keys)]
    if found := _outermost(pair for pair in named if lookup.unreadable(view(pair[1])) or _parses(document, pair)):
        return _with_unnamed_states(document, found, dicts)
    return _outermost(pair for pair in dicts if _parses(document, pair)) or _damaged_states(document, named, top)


def _with_unnamed_states(document: Document, named: list[Found], dicts: list[Found]) -> list[Found]:
    """Add the states whose keys do not say "sched". Such a state is taken only if the user chooses it."""
    ways_in = {keys[:length] for keys, _ in named for length in range(len(keys) + 1)}
    return _outermost([*named, *(pair for pair in dicts if pair[0] not in ways_in and _parses(document, pair))])


def _damaged_states(document: Document, named: list[Found], top: list[Found]) -> list[Found]:
    """Return what only looks like a state. A later stage refuses that, and says which keys it has or lacks."""
    usual = [
        (keys, node) for keys, node in named if keys[0] in USUAL_KEYS and all(type(key) is int for key in keys[1:])
    ]
    if found := _outermost(usual or [(keys, node) for keys, node in named if lookup.may_be_state(view(node))]):
        return found
    entries = view(top[0][1]) if top else {}
    if len(entries) <= _MOST_KEYS and lookup.may_be_state(entries) and metadata.is_plain_data(document.plain(entries)):
        return top
    return []


def _parses(document: Document, found: Found) -> bool:
    entries = view(found[1])
    try:
        makers = lookup.matching(entries) if len(entries) <= _MOST_KEYS else []
        return bool(makers and makers[0].saved.parse(document.plain(entries)))
    except LrshimError:
        return False


def _outermost(found: Iterable[Found]) -> list[Found]:
    """Drop each state that is inside another state, as the stages of a sequence of schedulers are."""
    kept: dict[Keys, Any] = {}
    for keys, node in found:
        if not any(keys[:length] in kept for length in range(len(keys))):
            kept[keys] = node
    return list(kept.items())


def _name(keys: Keys) -> str:
    return ".".join(map(str, keys))


def _scheduler(document: Document, place: KeyPath, keys: Keys, node: Any) -> SavedScheduler:
    state = document.plain(node if isinstance(node, dict) else view(node))
    added = metadata.metadata_of(state)
    return SavedScheduler(_name(keys), document.label, place.below(*keys), MappingProxyType(dict(state)), added)


def _optimizer(document: Document, place: KeyPath, keys: Keys, node: Any) -> SavedOptimizer:
    def values(entries: Mapping[Any, Any], prefix: str, names: Iterable[str]) -> dict[str, Any]:
        return {name: document.plain(entries[prefix + name]) for name in names if prefix + name in entries}

    groups: list[SavedGroup] = []
    counts: list[Any] = []
    state = view(view(node).get("state"))
    state_keys, kind = slots_of(state.values()), ""
    for group, entries in _groups(place.below(*keys), node):
        prefix = group.place.prefix
        # Only some groups of a mixed optimizer may show that it is not Adam. A flattened one repeats its groups.
        if not kind or (kind in ADAMS and not group.per_parameter):
            own = {k[len(prefix) :]: v for k, v in entries.items() if type(k) is str and k.startswith(prefix)}
            shown = kind_of(state_keys, own)
            kind = shown if shown not in ADAMS or not kind else kind
        groups.append(group._replace(options=FrozenMap(options_of(values(entries, group.place.prefix, GROUP_KEYS)))))
        counts += values(entries, group.place.prefix, ["step"]).values()  # where fused Adams keep it
    # A parameter can miss some steps, and one fused Adam counts only in the last of each group. So every count that
    # is a plain integer is read, and several of those that are tensors, which take a read of the file each.
    saved = [view(entry).get("step") for entry in state.values()]
    last = (view(state.get(key)).get("step") for key in _last_members(node))
    counts += [*(count for count in saved if type(count) is int), *map(document.plain, (*saved[:8], *last))]
    flat = (value for key, value in view(node).items() if re.fullmatch(r"state\..+\.step", str(key)))
    counts += map(document.plain, islice(flat, 8))
    steps = max((count for count in map(as_count, counts) if count is not None), default=None)
    return SavedOptimizer(
        _name(keys),
        document.label,
        tuple(groups),
        steps,
        OptimizerSummary(
            kind, frozenset(islice(view(node), _MOST_LISTED)), state_keys, next(iter(view(node)), "") == "param_groups"
        ),
    )


def _last_members(holder: Any) -> Iterator[int]:
    groups = view(holder).get("param_groups")
    for group in groups[:_MOST_LISTED] if type(groups) is list else ():
        members = view(group).get("params")
        if type(members) is list and members and type(members[-1]) is int:
            yield members[-1]


def _groups(place: KeyPath, holder: Any) -> Iterator[tuple[SavedGroup, Mapping[Any, Any]]]:
    entries, nothing = view(holder), FrozenMap()
    for key in entries:
        if flattened := _FLATTENED_LR.fullmatch(str(key)):
            yield SavedGroup(place._replace(prefix=flattened[1]), nothing, per_parameter=True), entries
    key = next((key for key in ("param_groups", "param_to_group_meta") if entries.get(key)), None)
    listed, place = (entries[key], place.below(key)) if key else (holder if type(holder) is list else (), place)
    for index, group in enumerate(listed) if type(listed) in (list, tuple) else view(listed).items():
        if view(group).keys() & {"lr", "max_lr"}:
            yield SavedGroup(place.below(index), nothing, per_parameter=key == "param_to_group_meta"), view(group)


def _config_and_progress(
    document: Document, top: Mapping[Any, Any], steps_per_epoch: int | None
) -> tuple[TrainingConfig, Progress]:
    """Return the saved launch arguments and the loop's counters, both of which are at the top level of a file."""
    name = document.label.rpartition("/")[2]

    def value(key: str) -> Any:
        return document.plain(top.get(key))

    arguments, engine, config = view(value("args")), view(value("ds_config")), NO_CONFIG
    if arguments or engine:
        from lrshim.launch.kinds import read_saved_arguments

        config = read_saved_arguments(arguments, f"{name}: args", steps_per_epoch)
        config = config.completed_by(read_saved_arguments(engine, f"{name}: ds_config"))
    progress = Progress(loss_scaling=arguments.get("fp16") is True or value("loss_scale_enabled") is True)
    progress = progress.with_counters(f"{name}: args", samples=as_count(arguments.get("consumed_train_samples")))
    for key, counter in _COUNTERS.items():
        progress = progress.with_counters(f"{name}: {key}", **{counter: as_count(value(key))})
    return config, progress
