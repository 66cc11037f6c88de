"""The names of an engine's files, and which tag in a folder is the checkpoint."""

from __future__ import annotations

import re
from pathlib import Path

from lrshim.checkpoint import assembly, contents
from lrshim.errors import CheckpointError
from lrshim.formats import files

_MODEL = re.compile(r"(?:zero_pp_rank_(\d+)_)?mp_rank_(\d+)_model_states\.pt")
_OPTIMIZER = re.compile(r"(?:(?:\w+_)?zero_pp_rank_(\d+)|expp_rank_\d+)_mp_rank_(\d+)_optim_states\.pt")
_LAYER = re.compile(r"layer_(\d+)(?:-model_(\d+))?-model_states\.pt")
UNIVERSAL = "zero/optimizer_state.pt"
#: The files that name the latest tag. The engine's config says which of them it reads.
TRACKERS = ("latest", "latest_universal")


def engine_files(folder: Path) -> list[Path]:
    """Return the files of the engine's checkpoint in a folder. The list is empty if the folder has none."""
    return [path for tag in latest_tags(folder)[0].values() for path in files_in(tag)]


def engine_paths(folder: Path) -> list[Path]:
    """Return every tag and tracker in a folder or, if the folder is itself a tag, its files."""
    tags = [*files_in(folder), folder / "zero"] if is_tag(folder) else filter(is_tag, folder.iterdir())
    return [*tags, *(folder / name for name in (*TRACKERS, "zero_to_fp32.py"))]


def is_engine_file(path: Path) -> bool:
    return bool(_MODEL.fullmatch(path.name) or _OPTIMIZER.fullmatch(path.name)) or path.match(UNIVERSAL)


def form_of(tag: Path) -> str:
    """Return the kind of engine that loads a tag."""
    if files.is_there(tag / UNIVERSAL):
        return "universal"
    if any(path.name.startswith("zero_pp") for path in model_files(tag)):
        return "stage 3"
    return "stage 1 or 2" if any(tag.glob("*zero_pp*_optim_states.pt")) else "stage 0"


def _tags(folder: Path) -> dict[str, Path]:
    if is_tag(folder):
        return {"": folder}
    tags = {}
    for tracker in (folder / name for name in TRACKERS):
        if tracker.is_file() or files.is_dangling(tracker):
            name = files.read_text(tracker, most_mib=1).strip()
            tags[tracker.name] = next((p for p in folder.iterdir() if p.name == name and is_tag(p)), None)
    if tags and not any(tags.values()):
        raise CheckpointError(
            "The tracker names no checkpoint that is there.", "Give a tag's folder.", path=folder / min(tags)
        )
    untracked = [] if tags else [path for path in folder.iterdir() if is_tag(path)]
    return {"": untracked[0]} if len(untracked) == 1 else {tracker: tag for tracker, tag in tags.items() if tag}


def latest_tags(folder: Path) -> tuple[dict[str, Path], tuple[str, ...]]:
    """Return the tags of the latest step, by the tracker that names each or by "", and any notes on that choice."""
    tags = _tags(folder)
    if len(tags) < 2:
        return tags, ()
    steps = {name: contents.read(model_files(tag)[0]).progress.iteration or 0 for name, tag in tags.items()}
    if len(set(steps.values())) == 1:
        return tags, ()
    later = max(steps, key=steps.__getitem__)
    return {later: tags[later]}, (f"The two trackers name different steps. This is the later, from `{later}`.",)


def model_files(tag: Path) -> list[Path]:
    if not (paths := _matching(tag, _MODEL)):
        raise assembly.missing_rank(tag / "mp_rank_00_model_states.pt", 1)
    return paths


def model_parallel_rank(path: Path) -> int:
    """Return the rank in the name of a model file or an optimizer's shard: stage x tensor-parallel size + slice."""
    found = _MODEL.fullmatch(path.name) or _OPTIMIZER.fullmatch(path.name)
    assert found
    return int(found[2])


def layer_files(tag: Path) -> dict[tuple[int, int], Path]:
    """Return the files of a pipeline's layers, by the layer's index and the tensor-parallel rank."""
    matches = ((_LAYER.fullmatch(path.name), path) for path in tag.iterdir())
    return dict(sorted(((int(found[1]), int(found[2] or 0)), path) for found, path in matches if found))


def is_model_parallel(tag: Path) -> bool:
    """True if a tag is a pipeline's, or has several tensor-parallel ranks."""
    return len(set(map(model_parallel_rank, model_files(tag)))) > 1 or bool(layer_files(tag))


def require_no_experts(tag: Path) -> None:
    if any(tag.glob("expp_rank_*")) or any(tag.glob("*expert_*_model_states.pt")):
        raise CheckpointError(
            "The model is split by DeepSpeed's expert parallelism, which lrshim does not join.", path=tag
        )


def files_in(tag: Path) -> list[Path]:
    return [*_matching(tag, _MODEL), *_matching(tag, _OPTIMIZER), *filter(files.is_there, [tag / UNIVERSAL])]


def require_every_rank(tag: Path, data_parallel: int, model_parallel: int) -> None:
    kinds = [
        {(int(found[1] or 0), int(found[2])): path for path in tag.iterdir() if (found := pattern.fullmatch(path.name))}
        for pattern in (_MODEL, _OPTIMIZER)
    ]
    model_parallel = max(model_parallel, *(part + 1 for ranks in kinds for _, part in ranks))
    for ranks in filter(None, kinds):
        last = ranks[max(ranks)]
        shards = max(data_parallel, max(ranks)[0] + 1) if "zero_pp_rank" in last.name else 1
        if absent := assembly.first_missing(ranks.keys(), [shards, model_parallel]):
            name = re.sub(r"zero_pp_rank_\d+", f"zero_pp_rank_{absent[0]}", last.name)
            name = re.sub(r"mp_rank_\d+", f"mp_rank_{absent[1]:02d}", name)
            raise assembly.missing_rank(last.with_name(name), shards * model_parallel)


def _matching(folder: Path, pattern: re.Pattern[str]) -> list[Path]:
    return sorted(path for path in folder.iterdir() if pattern.fullmatch(path.name))


def is_tag(folder: Path) -> bool:
    return folder.is_dir() and bool(files_in(folder))
