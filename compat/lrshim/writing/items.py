"""Cuts a plan into write items, and shares them among ranks by their bytes. An item is a file, or a part of one."""

from __future__ import annotations

import heapq
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from lrshim import registry
from lrshim.formats import content, edits, files
from lrshim.formats.content import Content, Framing, Remainder
from lrshim.formats.edits import NewFile, Rewrite
from lrshim.formats.plan import NOWHERE, DeriveText, Plan
from lrshim.writing import manifest

#: The sizes of a part. They are powers of two, so two machines never write to the same page of a file.
_LEAST_PART, _MOST_PART = 1 << 18, 1 << 28
_LEAST_PARTS = 24
#: A torch file under this share of the output is one item, and is parsed by the worker that writes it.
_SMALL_SHARE = 1 / 256

#: The names by which a folder is known as a checkpoint. A loader starts from the first of its format's names.
_MARKS = [mark for entry in registry.CHECKPOINT_FORMATS for mark in entry.folder_marks]


class WriteItem(NamedTuple):
    """Plain data, which any process can write."""

    #: The file, relative to the output's root.
    name: Path
    #: The pieces that the item has bytes of, or the edits that give a whole file's pieces.
    content: Content | Rewrite
    size: int
    #: For a part of a file: the part's offset in the file, and in the first of its pieces, and that piece's index.
    offset: int | None = None
    skipped: int = 0
    first_piece: int = 0
    #: An unchanged file of the input, which is hard-linked if that is possible.
    link_to: Path | None = None


class Outline(NamedTuple):
    """All that an output has."""

    #: Each file and each folder by its path in the input. A folder comes before the folders in it.
    files: dict[Path, NewFile]
    folders: list[Path]
    dangling_links: list[Path]
    unchanged: frozenset[Path]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())


def outline(plan: Plan) -> Outline:
    changed = edits.new_files(plan.edits)
    derived = {edit.path for edit in plan.edits if isinstance(edit, DeriveText)}
    kept = [path for path in _paths_to_copy(plan) if path not in changed and path not in derived]
    folders, links = [path for path in kept if path.is_dir()], list(filter(files.is_dangling, kept))
    copies = {}
    for path in sorted(set(kept) - {*folders, *links}):
        with files.opened_as_it_is(path):  # refuses a pipe or a device
            copies[path] = edits.with_content(content.copy_of(path))
    return Outline({**copies, **changed}, folders, links, frozenset(copies))


def _paths_to_copy(plan: Plan) -> list[Path]:
    def walk(folder: Path, above: set[Path]) -> Iterator[Path]:
        for path in sorted(set(folder.iterdir()) - plan.left_out - {plan.root / manifest.NAME}):
            if path.is_dir() and path.resolve() in above:
                continue  # a link back up the tree
            yield path
            if path.is_dir():
                yield from walk(path, above | {folder.resolve(), path.resolve()})

    if plan.root == NOWHERE:
        return []
    with files.reading(plan.root):
        return [plan.root, *(walk(plan.root, set()) if plan.root.is_dir() else ())]


def cut(plan: Plan, whole: Outline, link: bool, in_parts: bool) -> tuple[list[WriteItem], dict[Path, NewFile]]:
    """Return the items, and each file that is cut into parts, by its name. The cuts do not depend on the ranks."""
    total = whole.size
    part_size = min(max(1 << (total // _LEAST_PARTS).bit_length() >> 1, _LEAST_PART), _MOST_PART)
    items, parted = [], {}
    for path, file in whole.files.items():
        name = plan.placed(path)
        is_small = file.size <= part_size or (isinstance(file.content, Rewrite) and file.size < total * _SMALL_SHARE)
        if link and path in whole.unchanged:
            items.append(WriteItem(name, file.content, file.size, link_to=path))
        elif is_small or is_a_mark(name) or not in_parts:
            items.append(WriteItem(name, file.content, file.size))
        else:
            parted[name] = edits.parsed(file)
            items += _parts(name, parted[name].pieces, part_size)
    return items, parted


def is_a_mark(name: Path) -> bool:
    return name.name in _MARKS


def completion_marks(plan: Plan, items: Sequence[WriteItem]) -> list[int]:
    """Return the numbers of the items that are written last, in order, since they make the output look complete."""
    # A derived file needs the finished files of its own folder.
    needed_early = {plan.placed(edit.path).parent for edit in plan.edits if isinstance(edit, DeriveText)}
    names = {
        n: item.name for n, item in enumerate(items) if is_a_mark(item.name) and item.name.parent not in needed_early
    }
    return sorted(names, key=lambda n: (len(names[n].parts), _MARKS.index(names[n].name)), reverse=True)


def _parts(name: Path, pieces: Content, part_size: int) -> Iterator[WriteItem]:
    starts = [0, *accumulate(map(content.size_of, pieces))]
    for offset in range(0, starts[-1], part_size):
        stop = min(offset + part_size, starts[-1])
        first, last = bisect_right(starts, offset) - 1, bisect_left(starts, stop)
        yield WriteItem(name, pieces[first:last], stop - offset, offset, offset - starts[first], first)


def share(items: dict[int, WriteItem], ranks: int) -> list[dict[int, WriteItem]]:
    """Return each rank's items, by their numbers. The largest item that is left goes to the rank with the least."""
    shares: list[dict[int, WriteItem]] = [{} for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for number in sorted(items, key=lambda number: -items[number].size):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + items[number].size, rank))
        shares[rank][number] = items[number]
    return shares


def missing_bytes(pieces: Content, parts: Sequence[tuple[WriteItem, Remainder]]) -> Iterator[tuple[int, bytes]]:
    """Yield the offset and the bytes of each piece that needs checksums from several of a file's parts."""
    from zlib_ng.zlib_ng import crc32_combine

    checksums: dict[int, int] = {}
    for item, remainder in parts:
        for index, checksum, length in remainder.checksums:
            index += item.first_piece
            checksums[index] = crc32_combine(checksums.get(index, 0), checksum, length)
    starts = [0, *accumulate(map(content.size_of, pieces))]
    for index in sorted({item.first_piece + index for item, remainder in parts for index in remainder.unwritten}):
        framing = pieces[index]
        assert isinstance(framing, Framing)
        data = framing.filled(index, checksums)
        assert data
        yield starts[index], data
