"""Makes the checkpoint that a plan describes. This is the only code that writes a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from lrshim.formats import content, edits, files
from lrshim.formats.edits import NewFile
from lrshim.formats.plan import NOWHERE, DeriveText, MakeFile, Plan
from lrshim.writing import items as write_items
from lrshim.writing import stamps, workers
from lrshim.writing.destination import Destination
from lrshim.writing.items import Outline, WriteItem
from lrshim.writing.ranks import ALONE, Ranks
from lrshim.writing.stage import Finished, Stage
from lrshim.writing.workers import Job

if TYPE_CHECKING:
    from lrshim.writing.object_store import StoreDestination

    AnyDestination = Destination | StoreDestination


class Written(NamedTuple):
    """The result of carrying out a plan."""

    #: Each change's description, and the input files that it was made in.
    changes: dict[str, list[Path]]
    notes: tuple[str, ...]
    bytes_by_rank: tuple[int, ...]
    #: The bytes that an interrupted attempt had finished.
    bytes_reused: int


def claim(out: Path, inputs: Sequence[Path], force: bool) -> AnyDestination:
    """Check that `out` may be written: it overlaps no input, and is new or may be replaced under `force`."""
    if isinstance(out, Path):
        return Destination.claim(out, [path for path in inputs if isinstance(path, Path)], force)
    from lrshim.writing.object_store import StoreDestination

    return StoreDestination.claim(out, inputs, force)


def write_file(out: AnyDestination, pieces: content.Content) -> None:
    execute(Plan(NOWHERE, (MakeFile(NOWHERE, pieces, ""),)), out)


def execute(
    plan: Plan,
    out: AnyDestination,
    link: bool = False,
    ranks: Ranks = ALONE,
) -> Written:
    """Carry out a plan into `out`. With `link`, unchanged files are hard-linked where possible, not copied."""
    whole, is_local = write_items.outline(plan), isinstance(out, Destination)
    items, parted = write_items.cut(plan, whole, link and is_local, in_parts=is_local)
    stamped = stamps.take(items, link)
    # The plan has counters and offsets from when the files were first read. A later save has the same offsets.
    stamps.require_unchanged(files.first_stamps())
    is_remote = not (is_local and all(isinstance(path, Path) for path in stamped.sources))
    marks = write_items.completion_marks(plan, items)
    with out.staged(plan, whole, items, stamped.digest) as (stage, finished):
        reused = sum(items[number].size for number in finished)
        pending = {number: item for number, item in enumerate(items) if number not in finished and number not in marks}
        jobs = [Job(stage, share, rank, is_remote) for rank, share in enumerate(write_items.share(pending, ranks.size))]
        sizes = [sum(item.size for item in job.items.values()) for job in jobs]
        with ranks.progress(sizes[0]) as advance:
            finished |= ranks.run(jobs, advance)
        _write_missing_checksums(stage, parted, items, finished)
        stamps.require_unchanged(stamped.sources)
        _write_derived_files(jobs[0], plan, whole)
        stage.before_the_marks([items[number] for number in marks])
        for number in marks:
            finished[number] = workers.write_item(jobs[0], items[number], lambda size: None)
            sizes[0] += items[number].size
    return Written(_changes(plan, whole, parted, items, finished), _notes(plan, whole, reused), tuple(sizes), reused)


def _write_missing_checksums(
    stage: Stage, parted: Mapping[Path, NewFile], items: Sequence[WriteItem], finished: Mapping[int, Finished]
) -> None:
    for name, file in parted.items():
        parts = [(item, finished[number].remainder) for number, item in enumerate(items) if item.name == name]
        if missing := list(write_items.missing_bytes(file.pieces, parts)):
            with stage.open(WriteItem(name, (), 0, offset=0)) as stream:
                for offset, data in missing:
                    stream.seek(offset)
                    stream.write(data)


def _write_derived_files(job: Job, plan: Plan, whole: Outline) -> None:
    for edit in plan.edits:
        if isinstance(edit, DeriveText):
            name = plan.placed(edit.path)
            rewritten = {path.name for path in whole.files.keys() - whole.unchanged if path.parent == edit.path.parent}
            files.forget_listings([job.stage.root])
            data = edit.text(job.stage.root / name.parent, rewritten).encode()
            workers.write_item(job, WriteItem(name, (data,), len(data)), lambda size: None)


def _changes(
    plan: Plan,
    whole: Outline,
    parted: Mapping[Path, NewFile],
    items: Sequence[WriteItem],
    finished: Mapping[int, Finished],
) -> dict[str, list[Path]]:
    by_workers = {items[number].name: result.changes for number, result in finished.items() if result.changes}
    changes = {edit.change: [edit.path] for edit in plan.edits if isinstance(edit, DeriveText)}
    for path, file in whole.files.items():
        name = plan.placed(path)
        for change in by_workers.get(name) or edits.parsed(parted.get(name, file)).changes:
            changes.setdefault(change, []).append(path)
    return changes


def _notes(plan: Plan, whole: Outline, reused: int) -> tuple[str, ...]:
    notes = [f"An interrupted attempt had finished {reused / 1e6:,.1f} MB, which were reused."] if reused else []
    copied = sorted((*whole.dangling_links, *whole.unchanged))
    if names := ", ".join(str(plan.placed(path)) for path in copied if files.is_placeholder(path)):
        notes.append(
            f"Dangling links and Git LFS pointers were copied as they are: {names:.300}. Fetch any that are needed."
        )
    return tuple(notes)
