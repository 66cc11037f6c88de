"""Megatron's `torch` format, which has a folder for each rank."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lrshim.checkpoint import assembly, contents
from lrshim.checkpoint.assembly import first_missing, missing_rank
from lrshim.checkpoint.contents import Contents
from lrshim.formats import files
from lrshim.formats.plan import KeyPath
from lrshim.formats.scalars import as_count
from lrshim.formats.torchfile.file import TorchFile
from lrshim.formats.torchfile.nodes import at, view
from lrshim.run.saved_run import SavedRun

#: The file in a rank's folder that has the distributed optimizer's flat buffers.
FLAT = "distrib_optim.pt"
SAVE_AS_TORCH_DIST = "Resume the run in Megatron, and save it with --ckpt-format torch_dist."
_FILES = ("model_optim_rng.pt", "model_rng.pt", "optim.pt")
_LAYER_WISE = re.compile(r"layer_wise_optimizer_(\d{1,9})\.pt")


def folders(iteration: Path) -> list[Path]:
    return sorted(path for path in iteration.glob("mp_rank_*") if path.is_dir())


class Position(NamedTuple):
    """A rank folder's place in the model."""

    tensor: int
    #: "" without a pipeline, and otherwise the stage's three digits.
    stage: str
    expert: int


def expert_sizes(arguments: Mapping[Any, Any]) -> tuple[int, int]:
    """Return the expert parallelism, and the tensor parallelism within an expert."""
    sizes = (
        as_count(arguments.get(f"{kind}_parallel_size")) for kind in ("expert_model", "expert_tensor", "tensor_model")
    )
    experts, own, usual = sizes
    return experts or 1, own or usual or 1


def position(folder: Path, arguments: Mapping[Any, Any]) -> Position:
    tensor, *rest = re.findall(r"\d{1,9}", folder.name) or ["0"]
    expert = rest.pop() if rest and expert_sizes(arguments)[0] > 1 else "0"
    return Position(int(tensor), "".join(rest), int(expert))


def read(iteration: Path) -> tuple[SavedRun, tuple[KeyPath, ...]]:
    """Return the saved run, and the place of each copy of the loop's state."""
    ranks = folders(iteration)
    for rank in ranks:
        if not any(files.is_there(rank / name) for name in _FILES):
            raise missing_rank(rank / _FILES[0], len(ranks))
    paths = [rank / name for rank in ranks for name in _FILES if files.is_there(rank / name)]

    def each() -> Iterator[Contents]:
        first = TorchFile(paths[0])
        _check_grid(ranks, view(at(first.root, ["args"])))
        yield contents.scan(first, KeyPath(paths[0]))
        yield from map(contents.read, paths[1:])
        yield from (contents.read(path) for rank in ranks for path in _layer_wise_files(rank))

    return assembly.from_files(str(iteration), each()), tuple(map(KeyPath, paths))


def _check_grid(ranks: list[Path], arguments: Mapping[Any, Any]) -> None:
    """Folders are named mp_rank_TT[_PPP][_EEE], and a part is there only if it has several ranks."""
    stated = [as_count(arguments.get(f"{kind}_model_parallel_size")) or 0 for kind in ("tensor", "pipeline")]
    present = {tuple(map(int, re.findall(r"\d{1,9}", rank.name)[: 1 if stated[1] == 1 else 2])) for rank in ranks}
    sizes = [max(max(seen) + 1, size) for seen, size in zip(zip(*present, strict=False), stated, strict=False)]
    if absent := first_missing(present, sizes):
        name = f"mp_rank_{absent[0]:02d}" + "".join(f"_{stage:03d}" for stage in absent[1:])
        raise missing_rank(ranks[0].with_name(name) / _FILES[0], math.prod(sizes))
    _check_experts(ranks, arguments)


def _check_experts(ranks: list[Path], arguments: Mapping[Any, Any]) -> None:
    experts, slices = expert_sizes(arguments)
    places = [position(rank, arguments) for rank in ranks]
    for stage in dict.fromkeys(place.stage for place in places) if experts > 1 else ():
        present = {(place.expert, place.tensor % slices) for place in places if place.stage == stage}
        sizes = [experts, min(slices, max(place.tensor for place in places) + 1)]
        if absent := first_missing(present, sizes):
            name = "_".join(filter(None, (f"mp_rank_{absent[1]:02d}", stage, f"{absent[0]:03d}")))
            raise missing_rank(ranks[0].with_name(name) / _FILES[0], len(ranks) + 1)


def _layer_wise_files(rank: Path) -> list[Path]:
    """Up to 0.20, Muon loads its groups from a file for each data-parallel rank."""
    numbered = {int(found[1]): path for path in rank.iterdir() if (found := _LAYER_WISE.fullmatch(path.name))}
    if numbered and (absent := first_missing([(number,) for number in numbered], [max(numbered) + 1])):
        raise missing_rank(rank / f"layer_wise_optimizer_{absent[0]}.pt", max(numbered) + 1)
    return [numbered[number] for number in sorted(numbered)]
