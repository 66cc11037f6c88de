"""What every layout does: show its evidence, and take a conversion."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, ClassVar, Protocol

from lrshim.checkpoints import dcp, files
from lrshim.checkpoints.contents import Contents, Document
from lrshim.checkpoints.torchfile.file import TorchFile, write_new
from lrshim.checkpoints.torchfile.nodes import view
from lrshim.errors import CheckpointError
from lrshim.schedule.state import State
from lrshim.translate.evidence import Evidence
from lrshim.translate.facts import Facts

if TYPE_CHECKING:
    from lrshim.checkpoints.output import Plan
    from lrshim.translate.export import Conversion


class RanksDisagreeError(CheckpointError):
    """`check` reports this as a finding."""


class Editable(Document, Protocol):
    def set(self, container: Any, key: Any, value: Any) -> None: ...


class Checkpoint:
    layout: ClassVar[str]
    #: Whether a launcher builds the scheduler, so that only settings it can express will do.
    launched: ClassVar[bool] = False
    #: Whether `prepare` can tell which group has the embeddings.
    knows_its_embeddings: ClassVar[bool] = False

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def at(cls, folder: Path) -> Checkpoint | None:
        """The checkpoint in a folder, if it has this layout."""
        raise NotImplementedError

    def evidence(self, facts: Facts) -> Evidence:
        """What it shows as a source."""
        return self.saved(facts)

    def saved(self, facts: Facts) -> Evidence:
        """What is saved in it, which may not include a scheduler."""
        raise NotImplementedError

    def prepare(self, state: State, saved: Evidence, facts: Facts) -> State:
        """Adapt a source to this target, or refuse the target."""
        if saved.state is None:
            raise no_scheduler(self.path, "Give a checkpoint that was saved with its scheduler.")
        return state

    def rewrite(self, plan: Plan, conversion: Conversion, saved: Evidence) -> None:
        raise NotImplementedError


def no_scheduler(path: object, way_forward: str) -> CheckpointError:
    return CheckpointError(f"{path}: There is no scheduler state in it. {way_forward}")


def first_missing(present: Collection[tuple[int, ...]], sizes: Sequence[int]) -> tuple[int, ...] | None:
    """A rank of the grid with these sizes that is not among those present."""
    grid = product(*(range(min(size, len(present) + 1)) for size in sizes))
    return next((rank for rank in grid if rank not in present), None)


def missing_rank(path: Path, count: int) -> CheckpointError:
    return CheckpointError(
        f"{path}: This rank's file is missing; the run has {count} of them. Copy the checkpoint again."
    )


def merged(ranks: Iterable[Evidence]) -> Evidence:
    """One piece of evidence from many files, each of which may hold a scheduler, groups or both."""
    whole, with_state, with_groups = None, None, None
    for rank in ranks:
        whole = whole or rank
        if rank.state is not None:
            with_state = with_state or rank
            _agree(with_state, rank, with_state.state or {}, rank.state, "the scheduler's")
            whole.state, whole.state_origin = with_state.state, with_state.state_origin
        if rank.groups:
            with_groups = with_groups or rank
            if len(rank.groups) == len(with_groups.groups):
                for index, (one, other) in enumerate(zip(with_groups.groups, rank.groups, strict=True)):
                    _agree(with_groups, rank, _rates(one), _rates(other), f"group {index}'s")
            whole.groups = max(whole.groups, rank.groups, key=len)
        whole.add(rank.found)
        for name, value in vars(rank.progress).items():
            if getattr(whole.progress, name) in (None, False) and value is not None:
                setattr(whole.progress, name, value)
    assert whole
    return whole


def _rates(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: group.get(key) for key in ("lr", "max_lr", "min_lr")}


def _agree(first: Evidence, other: Evidence, a: Mapping[Any, Any], b: Mapping[Any, Any], whose: str) -> None:
    for key in (*a, *b):
        if a.get(key) != b.get(key) and repr(a.get(key)) != repr(b.get(key)):
            raise RanksDisagreeError(
                f"{other.label}: The ranks disagree: {whose} {key} is {b.get(key)!r:.60} here and {a.get(key)!r:.60} "
                f"in {first.label}. Use a checkpoint that every rank finished saving."
            )


def _brief(value: Any) -> str:
    return textwrap.shorten(repr(value), 70, placeholder=" ...")


class Edit:
    """Changes one document, and tells the plan what changed."""

    def __init__(self, plan: Plan, path: Path, document: Editable, choice: str = "") -> None:
        self.plan, self.path, self.document = plan, path, document
        self.contents = Contents(document, choice)

    def update(self, container: Any, values: Mapping[str, Any], prefix: str = "", add: bool = False) -> None:
        """Set the values that the container already has, or with `add` all of them."""
        entries = view(container)
        for key, value in values.items():
            old = self.document.plain(entries.get(key))
            if (add or key in entries) and (key not in entries or old != self.document.plain(value)):
                self.document.set(container, key, value)
                self.plan.changed(self.path, f"{prefix}{key}: {_brief(old)} -> {_brief(self.document.plain(value))}")

    def schedule(self, conversion: Conversion) -> None:
        """Replace the scheduler's state, and bring each optimizer group into line with it."""
        contents, setup, updates = self.contents, conversion._setup, conversion.param_groups
        listed = None
        for slot in contents.slots:
            state: Any = conversion.state_dict
            if slot.index is not None:
                state = listed = listed or self.document.plain(slot.container[slot.key])
                listed[slot.index] = conversion.state_dict
            self.document.set(slot.container, slot.key, state)
            self.plan.changed(self.path, f"{slot.path}: the state of {conversion.scheduler}")
        own = [contents.options(group) for group in contents.groups]
        if len(own) != len(updates) and all(options in self.plan.groups for options in own):
            # One optimizer of several, each of which is saved by itself.
            updates = [updates[self.plan.groups.index(options)] for options in own]
        if len(own) != len(updates) and len({update["lr"] for update in updates}) > 1 and own:
            raise CheckpointError(
                f"{self.path}: It has {len(contents.groups)} groups and another rank has {len(updates)}, so groups "
                "with different rates cannot be matched. Resume with lrshim's adapter and lrshim.resume instead."
            )
        for index, group in enumerate(contents.groups):
            changes = setup.scheduler.onto_group(setup, updates[index % len(updates)], own[index])
            self.update(group, changes, f"group {index} ", add=True)


def rewrite_file(
    plan: Plan,
    path: Path,
    conversion: Conversion,
    more: Callable[[Edit], None] = lambda edit: None,
    choice: str = "",
) -> None:
    """Plan to put a conversion into a distributed checkpoint, or a torch file, which is parsed when its turn comes."""

    if path.is_dir():
        flattened = dcp.Flattened(dcp.Index(path))
        Edit(plan, path, flattened).schedule(conversion)
        flattened.index.commit(plan)
        return

    def write(out: BinaryIO, advance: files.Advance) -> None:
        document = TorchFile(path)
        edit = Edit(plan, path, document, choice)
        if any(slot.container is None for slot in edit.contents.slots):
            plan.changed(path, f"the state of {conversion.scheduler}")
            return write_new(out, conversion.state_dict)
        edit.schedule(conversion)
        more(edit)
        return document.write(out, advance)

    plan.writers[path] = write


def read_file(path: Path, facts: Facts, choice: str = "") -> Evidence:
    document = dcp.Flattened(dcp.Index(path)) if path.is_dir() else TorchFile(path)
    return Contents(document, choice).evidence(facts.steps_per_epoch)
