"""A DeepSpeed checkpoint, at any ZeRO stage or universal, as the frameworks on top of DeepSpeed also write it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

from lrshim.errors import CheckpointError
from lrshim.formats import files
from lrshim.formats.plan import Assign, DataPlace, Edit, Place, Plan, WriteText
from lrshim.formats.scalars import as_count
from lrshim.formats.torchfile.file import TorchFile
from lrshim.formats.torchfile.nodes import view
from lrshim.frameworks.deepspeed.config import saved_ranks
from lrshim.run import assembly, contents, facts
from lrshim.run.checkpoint import Checkpoint, Groups, no_scheduler
from lrshim.run.exported import Export
from lrshim.run.facts import Fact
from lrshim.run.given import Given
from lrshim.run.rewriting import schedule_edits
from lrshim.run.snapshot import Snapshot
from lrshim.schedule.state import State
from lrshim.scheduler.launcher import Finding

_MODEL = re.compile(r"(?:zero_pp_rank_(\d+)_)?mp_rank_(\d+)_model_states\.pt")
_OPTIMIZER = re.compile(r"(?:(?:\w+_)?zero_pp_rank_(\d+)|expp_rank_\d+)_mp_rank_(\d+)_optim_states\.pt")
UNIVERSAL = "zero/optimizer_state.pt"
#: The engine's config says which of them it reads.
TRACKERS = ("latest", "latest_universal")


@dataclass(frozen=True, kw_only=True)
class DeepSpeed(Checkpoint):
    #: Each tag's folder, by the tracker that names it or by "". Two are the same update, in both forms.
    tags: Mapping[str, Path]
    config: Mapping[str, Any]
    batch_size: int

    precedence = 30

    @classmethod
    def at(cls, folder: Path, given: Given) -> DeepSpeed | None:
        tags, notes = _latest(_tags(folder))
        if not tags:
            return None
        first = TorchFile(model_files(main := next(iter(tags.values())))[0])
        keys = ("ds_config", "dp_world_size", "mp_world_size", "global_steps", "global_samples")
        config, *counts = (first.plain(view(first.root).get(key)) for key in keys)
        data_parallel, model_parallel, steps, samples = map(as_count, counts)
        for tag in tags.values():
            # A universal checkpoint loads on any number of ranks, from the first one's file.
            _check_ranks(tag, 1 if files.is_there(tag / UNIVERSAL) else data_parallel or 1, model_parallel or 1)
        paths = [path for tag in tags.values() for path in _files(tag) if path != first.path]
        held = [contents.scan(first, Place(first.path), given.steps_per_epoch)]
        snapshot = assembly.of_ranks(str(folder), [*held, *(contents.of_file(p, given.steps_per_epoch) for p in paths)])
        is_universal = any(files.is_there(tag / UNIVERSAL) for tag in tags.values())
        sizes: dict[str, Any] = saved_ranks(
            {} if is_universal else view(config), data_parallel or 1, model_parallel or 1
        )
        sizes["engine_forms"] = tuple(form_of(tag) for tag in tags.values())
        beside = {**_beside(main / "configs", given), **{name: Fact(n, first.path.name) for name, n in sizes.items()}}
        scales = snapshot.progress.loss_scaling or view(view(config).get("fp16")).get("enabled") is True
        snapshot = replace(
            snapshot,
            progress=replace(snapshot.progress, loss_scaling=scales),
            launch=facts.joined(snapshot.launch, beside),
            own_loop=snapshot.slot.state is not None,
            notes=notes,
            findings=tuple(_findings(snapshot)),
        )
        batch_size = samples // steps if steps and samples else as_count(view(config).get("train_batch_size")) or 0
        details = {"tags": MappingProxyType(tags), "config": MappingProxyType(dict(view(config)))}
        return cls(**vars(snapshot), **details, root=folder, batch_size=batch_size)  # type: ignore[arg-type]

    @property
    def layout_name(self) -> str:
        return "deepspeed"

    @property
    def own_folder(self) -> Path:
        return next(iter(self.tags.values()))

    def loaded_files(self) -> list[Path]:
        """Those of a pipeline's layers and of experts. The ranks' own files have been opened already."""
        return [path for tag in self.tags.values() for path in sorted(tag.glob("layer_*model_states.pt"))]

    def training_files(self) -> list[Path]:
        return engine_paths(self.root)

    def as_source(self, given: Given, weigh: Callable[[Snapshot], State]) -> Snapshot:
        if self.slot.state is None and given.step is None:
            raise no_scheduler(
                self.root, "If the script stepped its own, describe it with --scheduler, --set and --step."
            )
        return self

    def receive(self, state: State) -> tuple[State, Groups]:
        if not self.slot.groups:
            raise CheckpointError(
                f"{self.root}: It has no optimizer state, which is where DeepSpeed takes the first rate from. Save a "
                "checkpoint from the engine first, or call lrshim.resume on a scheduler from lrshim.deepspeed."
            )
        return state, self.slot.groups

    def rewrite(self, export: Export) -> Plan:
        setup, launcher = export.setup, export.setup.scheduler.launcher
        plan = self.rewrite_at(export, step := launcher.iteration(setup), with_state=True)
        # The engine leaves the data to the loop around it, and only Megatron's goes by what is saved here.
        consumed = launcher.saved_arguments(export.conversion.launch, setup).get("consumed_train_samples")
        return plan if consumed is None else replace(plan, data_place=DataPlace(step, consumed))

    def rewrite_at(self, export: Export, step: int, with_state: bool) -> Plan:
        """Without `with_state`, the loop around the engine saves the scheduler."""
        edits = list(schedule_edits(self.slot, export))
        for tag in self.tags.values():
            for path in model_files(tag):
                edits += self._model_edits(Place(path), export, step, adds_state=with_state and not self.slot.state)
            if files.is_there(tag / UNIVERSAL):  # stage 3 reads a copy of the first group
                copy = Place(tag / UNIVERSAL, keys=("optimizer_state_dict", "param_groups", 0))
                edits.append(Assign(copy, export.conversion.param_groups[0], "group 0 "))
        if self.root in self.tags.values():
            return Plan(self.root, tuple(edits))
        left_out = {path for path in self.root.iterdir() if _is_tag(path) and path not in self.tags.values()}
        left_out |= {self.root / tracker for tracker in TRACKERS if tracker not in self.tags}
        renamed = {}
        for tracker, tag in self.tags.items():
            if (name := re.sub(r"^global_step\d+", f"global_step{step}", tag.name)) != tag.name:
                renamed[tag.name] = name
                tracker = tracker or TRACKERS[files.is_there(tag / UNIVERSAL)]
                edits.append(WriteText(self.root / tracker, name, (f"{tag.name} -> {name}",)))
        return Plan(self.root, tuple(edits), (), frozenset(left_out), renamed)

    def _model_edits(self, top: Place, export: Export, step: int, adds_state: bool) -> Iterator[Edit]:
        conversion, setup = export.conversion, export.setup
        if adds_state:
            yield Assign(top, {"lr_scheduler": conversion.state_dict}, add=True)
        samples = step * self.batch_size if export.source.samples is None else export.source.samples
        counters = {"global_steps": step, "iteration": step, "global_samples": samples}
        yield Assign(top, {**counters, "skipped_steps": setup.lead.updates})
        yield Assign(
            top.below("ds_config", "optimizer", "params"), {"lr": conversion.base_lrs[0]}, "ds_config optimizer "
        )
        if "scheduler" in conversion.launch or self.config.get("scheduler"):
            yield Assign(
                top.below("ds_config"), {"scheduler": conversion.launch.get("scheduler")}, "ds_config ", add=True
            )
        yield Assign(top.below("args"), setup.scheduler.launcher.saved_arguments(conversion.launch, setup), "args.")


def _beside(folder: Path, given: Given) -> dict[str, Fact]:
    """GPT-NeoX copies its launch files into the checkpoint."""
    if not folder.is_dir():
        return {}
    from lrshim.run.config import Config

    config = Config.at(folder, given)
    return config.facts({"steps_per_epoch": given.steps_per_epoch}) if config.is_recognised else {}


def engine_files(folder: Path) -> list[Path]:
    """Those of an engine's checkpoint in a folder; none if there is none."""
    return [path for tag in _latest(_tags(folder))[0].values() for path in _files(tag)]


def engine_paths(folder: Path) -> list[Path]:
    """Every tag and tracker in a folder; or its files, if it is a tag itself."""
    tags = [*_files(folder), folder / "zero"] if _is_tag(folder) else filter(_is_tag, folder.iterdir())
    return [*tags, *(folder / name for name in (*TRACKERS, "zero_to_fp32.py"))]


def is_engine_file(path: Path) -> bool:
    return bool(_MODEL.fullmatch(path.name) or _OPTIMIZER.fullmatch(path.name)) or path.match(UNIVERSAL)


def form_of(tag: Path) -> str:
    """Which kind of engine loads it."""
    if files.is_there(tag / UNIVERSAL):
        return "universal"
    if any(path.name.startswith("zero_pp") for path in model_files(tag)):
        return "stage 3"
    return "stage 1 or 2" if any(tag.glob("*zero_pp*_optim_states.pt")) else "stage 0"


def _findings(snapshot: Snapshot) -> Iterator[Finding]:
    if "last_batch_iteration" in (snapshot.slot.state or {}) and not snapshot.slot.groups:
        cause = "There is no optimizer state, and DeepSpeed's schedulers do not set the rate when they load."
        fix = "The first update would use the warm-up's first rate. Import the scheduler from lrshim.deepspeed."
        yield Finding("first-rate", cause, fix)


def _tags(folder: Path) -> dict[str, Path]:
    if _is_tag(folder):
        return {"": folder}
    tags = {}
    for tracker in (folder / name for name in TRACKERS):
        if tracker.is_file() or files.is_dangling(tracker):
            name = files.read_text(tracker, most_mib=1).strip()
            tags[tracker.name] = next((p for p in folder.iterdir() if p.name == name and _is_tag(p)), None)
    if tags and not any(tags.values()):
        raise CheckpointError(f"{folder / min(tags)}: It names no checkpoint that is there. Give a tag's folder.")
    untracked = [] if tags else [path for path in folder.iterdir() if _is_tag(path)]
    return {"": untracked[0]} if len(untracked) == 1 else {tracker: tag for tracker, tag in tags.items() if tag}


def _latest(tags: dict[str, Path]) -> tuple[dict[str, Path], tuple[str, ...]]:
    if len(tags) < 2:
        return tags, ()
    steps = {name: contents.of_file(model_files(tag)[0]).progress.iteration or 0 for name, tag in tags.items()}
    if len(set(steps.values())) == 1:
        return tags, ()
    later = max(steps, key=steps.__getitem__)
    return {later: tags[later]}, (f"The two trackers name different updates. This is the later, from `{later}`.",)


def model_files(tag: Path) -> list[Path]:
    if not (paths := _matching(tag, _MODEL)):
        raise assembly.missing_rank(tag / "mp_rank_00_model_states.pt", 1)
    return paths


def _files(tag: Path) -> list[Path]:
    return [*_matching(tag, _MODEL), *_matching(tag, _OPTIMIZER), *filter(files.is_there, [tag / UNIVERSAL])]


def _check_ranks(tag: Path, data_parallel: int, model_parallel: int) -> None:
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


def _is_tag(folder: Path) -> bool:
    return folder.is_dir() and bool(_files(folder))
