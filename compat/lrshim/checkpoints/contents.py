"""Finds the scheduler, the optimizer's groups and the arguments in a saved object."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple, Protocol

from lrshim.checkpoints.torchfile.nodes import view
from lrshim.dialects import registry
from lrshim.dialects.arguments import as_number
from lrshim.errors import CheckpointError, about
from lrshim.schedule.json_form import STATE_FORMAT
from lrshim.schedule.values import is_number, is_whole, plain
from lrshim.translate import stamp
from lrshim.translate.evidence import Evidence, Found, Progress, launch_facts
from lrshim.translate.live import GROUP_KEYS, group_options

#: In Megatron's order of preference.
_SCHEDULER_KEYS = ("lr_scheduler", "opt_param_scheduler", "lr_schedulers", "scheduler")
_NOT_SEARCHED = ("args", "ds_config", "config", "cfg", "run_config")
_MOST_VISITS = 20_000


class Document(Protocol):
    """A saved object: a torch file, a distributed checkpoint, or a dict in memory."""

    label: str
    root: Any

    def plain(self, node: Any) -> Any: ...


class Slot(NamedTuple):
    """Where a scheduler's state is: under a key, perhaps as one of a list. No container means the root."""

    path: str
    container: Any
    key: Any
    index: int | None  # type: ignore[assignment]
    node: Any


@dataclass
class InMemory:
    label: str
    root: Any

    def plain(self, node: Any) -> Any:
        return stamp.plain_state(view(node)) if view(node) else plain(node)


class Contents:
    def __init__(self, document: Document, choice: str = "") -> None:
        self.document, self.choice = document, choice
        self.top = view(document.root)

    def value(self, key: str) -> Any:
        return self.document.plain(self.top.get(key))

    def count(self, key: str) -> int | None:
        return as_count(self.value(key))

    @cached_property
    def slots(self) -> list[Slot]:
        """The scheduler's state: in one place, or in several that agree."""
        with about(self.document.label):
            return self._slots()

    def _slots(self) -> list[Slot]:
        known = next((key for key in _SCHEDULER_KEYS if view(self.top.get(key)) or _listed(self.top.get(key))), None)
        if not known and (self.top.get("format") == STATE_FORMAT or _is_state(self.top)):
            return [Slot("", None, None, None, self.document.root)]
        found = list(self._slots_under(self.top, known, known)) if known else list(self._search())
        if self.choice:
            found = [slot for slot in found if slot.path == self.choice]
        if any(self.document.plain(slot.node) != self.document.plain(found[0].node) for slot in found[1:]):
            names = ", ".join(f"#{slot.path}" for slot in found)
            raise CheckpointError(f"It holds several schedulers. Choose one by adding its place to the path: {names}.")
        return found

    def _slots_under(self, container: Any, key: Any, path: str) -> Iterator[Slot]:
        node = container[key]
        if view(node):
            yield Slot(path, container, key, None, node)
        for index, item in _listed(node):
            yield Slot(f"{path}.{index}", container, key, index, item)

    def _search(self) -> Iterator[Slot]:
        """A script's own checkpoint, which keeps the state under some name with "sched" in it."""
        level = [("", self.top)]
        for _ in range(4):
            entries = islice(
                ((path, top, key) for path, top in level for key in top if isinstance(key, str)), _MOST_VISITS
            )
            level = []
            for path, container, key in list(entries):
                if "sched" in key.lower():
                    yield from (s for s in self._slots_under(container, key, path + key) if _is_state(view(s.node)))
                elif key not in _NOT_SEARCHED and isinstance(container[key], Mapping):
                    level.append((f"{path}{key}.", container[key]))

    @cached_property
    def optimizers(self) -> list[Mapping[Any, Any]]:
        """The state dicts that hold groups, however deep their wrappers put them."""
        root = self.document.root
        if isinstance(root, list) and any("lr" in view(item) for item in root):
            return [{"param_groups": root}]
        level = [node for key, node in self.top.items() if isinstance(key, str) and "opt" in key and "sched" not in key]
        level = root if isinstance(root, list) else level  # a chain of optimizers
        if indexes := [slot.index for slot in self.slots if slot.index is not None]:
            level = [item for node in level for index, item in _listed(node) if index in indexes]
        found = [self.top] if "param_groups" in self.top else []
        for _ in range(6):
            holders = [node for node in level if view(node).keys() & {"param_groups", "param_to_group_meta"}]
            found += map(view, holders)
            level = list(
                islice((c for n in level if all(n is not h for h in holders) for c in _children(n)), _MOST_VISITS)
            )
        return found

    @cached_property
    def groups(self) -> list[Mapping[Any, Any]]:
        lists = (optimizer.get("param_groups") or optimizer.get("param_to_group_meta") for optimizer in self.optimizers)
        return [view(group) for groups in lists for group in _children(groups) if view(group).keys() & {"lr", "max_lr"}]

    def options(self, group: Mapping[Any, Any]) -> dict[str, Any]:
        return group_options(
            [{key: self.document.plain(group[key]) for key in (*GROUP_KEYS, "betas", "default_config") if key in group}]
        )[0]

    def optimizer_steps(self) -> int | None:
        """Adam counts the updates that were really made. A parameter can miss some, so several are asked."""
        states = (state for optimizer in self.optimizers for state in islice(view(optimizer.get("state")).values(), 8))
        steps = [as_count(self.document.plain(view(state).get("step"))) for state in states]
        return max((step for step in steps if step is not None), default=None)

    def evidence(self, steps_per_epoch: int | None = None) -> Evidence:
        label = self.document.label
        evidence = Evidence(label, groups=[self.options(group) for group in self.groups])
        name = label.rpartition("/")[2]
        if self.slots:
            slot = self.slots[0]
            evidence.state = stamp.plain_state(
                self.document.plain(slot.node if isinstance(slot.node, dict) else view(slot.node))
            )
            evidence.state_origin = f"{name}: {slot.path}" if slot.path else name
            with about(label):
                skipped = as_count(stamp.stamp_of(evidence.state).get("facts", {}).get("skipped"))
            evidence.progress.skipped = skipped
            if not slot.path:
                return evidence
        arguments = view(self.value("args"))
        with about(label):
            evidence.add(launch_facts(arguments, f"{name}: args", steps_per_epoch))
            evidence.add(launch_facts(view(self.value("ds_config")), f"{name}: ds_config"))
        iteration = self.count("iteration")
        evidence.progress = Progress(
            self.count("global_steps") if iteration is None else iteration,
            as_count(arguments.get("consumed_train_samples")),
            evidence.progress.skipped or self.count("skipped_steps"),
            self.optimizer_steps(),
            arguments.get("fp16") is True or self.value("loss_scale_enabled") is True,
        )
        if evidence.state is None and "warmup_epochs" in arguments and (epoch := self.count("epoch")) is not None:
            evidence.counter, evidence.rates_trail = (
                epoch + 1,
                True,
            )  # the saved epoch is the last one finished
            evidence.state_origin = f"{name}: epoch"
        return evidence


def as_count(value: Any) -> int | None:
    value = as_number(value)
    return int(value) if is_number(value) and is_whole(value) and value >= 0 else None


def ticks_per_update(evidence: Evidence) -> Found | None:
    """The scheduler's count over Adam's, which under Accelerate is the number of processes."""
    steps = evidence.progress.optimizer_steps
    makers = registry.matching(evidence.state or {})
    if not (steps and makers and makers[0].per_process and evidence.state):
        return None
    counter = makers[0].parse(evidence.state).counter
    if counter < steps or counter % steps:
        return None
    return Found(int(counter // steps), f"{counter} ticks for the optimizer's {steps} steps", assumed=True)


def _is_state(entries: Mapping[Any, Any]) -> bool:
    return bool(registry.matching(entries))


def _listed(node: Any) -> list[tuple[int, Any]]:
    return [(index, item) for index, item in enumerate(node[:64]) if view(item)] if isinstance(node, list) else []


def _children(node: Any) -> list[Any]:
    entries = ((k, v) for k, v in view(node).items() if k not in ("state", "param_state"))
    return list(node) if type(node) in (list, tuple) else [value for _, value in entries]
