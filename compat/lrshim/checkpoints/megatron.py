"""A Megatron checkpoint: per-rank torch files, `torch_dist` in both its layouts, or plain DCP."""

from __future__ import annotations

import re
import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lrshim.checkpoints import dcp, files, megatron_sidecars
from lrshim.checkpoints.checkpoint import (
    Checkpoint,
    Edit,
    merged,
    missing_rank,
    no_scheduler,
    read_file,
    rewrite_file,
)
from lrshim.checkpoints.contents import Contents, as_count
from lrshim.checkpoints.torchfile.file import TorchFile
from lrshim.checkpoints.torchfile.nodes import view
from lrshim.dialects.megatron import flags
from lrshim.errors import CheckpointError, InexactError
from lrshim.schedule.state import State
from lrshim.translate import reading
from lrshim.translate.evidence import Evidence, Finding
from lrshim.translate.facts import Facts

if TYPE_CHECKING:
    from lrshim.checkpoints.output import Plan
    from lrshim.translate.export import Conversion

TRACKER = "latest_checkpointed_iteration.txt"
_COMMON_STATE = "common_state/shard_0_1"
_RANK_FILES = ("model_optim_rng.pt", "model_rng.pt", "optim.pt")
_ITERATION = re.compile(r"iter_\d+|release")
_CARRY = "lrshim.resume(opt_param_scheduler, SOURCE), with OptimizerParamScheduler imported from lrshim.megatron"


class Megatron(Checkpoint):
    layout = "Megatron"
    launched = True

    def __init__(self, path: Path, folder: Path) -> None:
        super().__init__(path)
        self.folder = folder
        self.ranks = sorted(path for path in folder.glob("mp_rank_*") if path.is_dir())

    @classmethod
    def at(cls, folder: Path) -> Checkpoint | None:
        if _is_iteration(folder):
            return cls(folder, folder)
        name = megatron_sidecars.latest(folder)
        if name is None and (folder / TRACKER).exists():
            text = files.read_text(folder / TRACKER, most_mib=1).strip()
            if not re.fullmatch(r"\d{1,18}|release", text, re.ASCII):
                raise CheckpointError(
                    f"{folder / TRACKER}: It holds {text!r:.40}, not an iteration. Give an iteration's folder."
                )
            name = text if text == "release" else f"iter_{int(text):07d}"
        if name and not _is_iteration(folder / name):
            raise CheckpointError(
                f"{folder / name}: The tracker names it, but it holds no checkpoint. Give an iteration's folder."
            )
        return cls(folder, folder / name) if name else None

    def _rank_files(self) -> list[Path]:
        for rank in self.ranks:
            if not any((rank / name).exists() for name in _RANK_FILES):
                raise missing_rank(rank / _RANK_FILES[0], len(self.ranks))
        return [rank / name for rank in self.ranks for name in _RANK_FILES if (rank / name).exists()]

    def _common(self) -> tuple[Any, dcp.Index | None]:
        """The one document of a distributed checkpoint, and the index that it is an item of."""
        if (self.folder / "common.pt").exists():
            if (self.folder / ".metadata").exists():
                dcp.Index(self.folder)  # refuses if a rank's file is missing
            return TorchFile(self.folder / "common.pt"), None
        flattened = dcp.Flattened(self.folder)
        if _COMMON_STATE not in flattened.index.places:
            return flattened, flattened.index
        item = flattened.index.item(_COMMON_STATE)
        item.root = item.root[0] if isinstance(item.root, list) and item.root else item.root
        item.label = f"{self.folder}/common_state"
        return item, flattened.index

    def saved(self, facts: Facts) -> Evidence:
        if self.ranks:
            first, *others = self._rank_files()
            contents = Contents(TorchFile(first))
            self._check_ranks(view(contents.top.get("args")))
            evidence = contents.evidence()
            del contents
            evidence = merged(_chain(evidence, others, facts))
        else:
            evidence = Contents(self._common()[0]).evidence()
        megatron_sidecars.read(self.folder, evidence)
        self.weights_only = self.folder.name == "release" or evidence.state is None or not evidence.groups
        if self.folder.name == "release" or evidence.state is None:
            cause = (
                "Megatron loads no scheduler from a release checkpoint or from one without its state, so the "
                "warm-up restarts."
            )
            evidence.findings.append(
                Finding(
                    "scheduler-skipped",
                    cause,
                    f"Launch with the flags of `lrshim convert --fresh`, or call {_CARRY}.",
                )
            )
        return evidence

    def evidence(self, facts: Facts) -> Evidence:
        evidence = self.saved(facts)
        if evidence.state is None and facts.step is None:
            raise no_scheduler(self.path, "To go by its arguments or by --config, give --step: the updates done.")
        return evidence

    def _check_ranks(self, arguments: Any) -> None:
        present = {tuple(map(int, re.findall(r"\d+", rank.name))) for rank in self.ranks}
        tensor, pipeline = (
            as_count(arguments.get(f"{kind}_model_parallel_size")) or 0 for kind in ("tensor", "pipeline")
        )
        width = min(map(len, present))
        sizes = [max(rank[axis] for rank in present) + 1 for axis in range(min(width, 2 if pipeline != 1 else 1))]
        sizes = [max(size, stated) for size, stated in zip(sizes, (tensor, pipeline), strict=False)] or [1]
        known = {rank[: len(sizes)] for rank in present}
        for t in range(sizes[0]):
            for rest in ((p,) for p in range(sizes[1])) if len(sizes) > 1 else [()]:
                if (t, *rest) not in known:
                    name = f"mp_rank_{t:02d}" + "".join(f"_{p:03d}" for p in rest)
                    raise missing_rank(self.folder / name / _RANK_FILES[0], sizes[0] * (sizes[1:] or [1])[0])

    def prepare(self, state: State, saved: Evidence, facts: Facts) -> State:
        if state.batch_size is None and "batch_size" in saved.found and as_count(saved.found["batch_size"].value):
            state = replace(state, batch_size=saved.found["batch_size"].value)
            state = state.noting(f"The batch size, {state.batch_size}, is the target's; the source records none.")
        if self.weights_only:
            raise CheckpointError(
                f"{self.path}: It has weights but no optimizer state, so Megatron would skip any scheduler in it. "
                f"{_fresh_advice(state)} call {_CARRY}."
            )
        old, first = saved.state or {}, state.groups[0]
        if (
            first.weight_decay is None
            and "weight_decay" not in first.options
            and old.get("wd_incr_style") == "constant"
        ):
            return reading.with_facts(state, Facts.of({"weight_decay": old.get("end_wd")}))
        return state

    def rewrite(self, plan: Plan, conversion: Conversion, saved: Evidence) -> None:
        setup = conversion._setup
        iteration, arguments = flags.iteration(setup), flags.saved_arguments(conversion.launch, setup)

        def counters(edit: Edit) -> None:
            top = edit.contents.top
            decoupled = [
                index for index, group in enumerate(edit.contents.groups) if group.get("is_decoupled_lr") is True
            ]
            for bounds in (conversion.param_groups[index % len(conversion.param_groups)] for index in decoupled[:1]):
                conversion.launch.update(
                    {"--decoupled-lr": bounds.get("max_lr"), "--decoupled-min-lr": bounds.get("min_lr")}
                )
                arguments.update(decoupled_lr=bounds.get("max_lr"), decoupled_min_lr=bounds.get("min_lr"))
            edit.update(top, {"iteration": iteration})
            edit.update(top.get("args"), arguments, "args.")
            stated = {key: value for key, value in arguments.items() if value and key != "iteration"}
            if view(top.get("args")):
                edit.update(
                    top["args"],
                    {k: v for k, v in stated.items() if k not in view(top["args"])},
                    "args.",
                    add=True,
                )

        for path in self._rank_files():
            rewrite_file(plan, path, conversion, counters)
        if not self.ranks:
            document, index = self._common()
            if index is None:
                rewrite_file(plan, document.path, conversion, counters)
            else:
                edit = Edit(plan, index.file.path, document)
                edit.schedule(conversion)
                counters(edit)
                if isinstance(document, TorchFile):
                    index.replace(_COMMON_STATE, document)
                index.commit(plan)
        megatron_sidecars.rewrite(plan, self.folder, setup, arguments)
        self._retrack(plan, iteration)

    def _retrack(self, plan: Plan, iteration: int) -> None:
        name = f"iter_{iteration:07d}"
        if self.folder == self.path:
            plan.notes.append(
                f"This is one iteration's folder. Name it {name}, beside a {TRACKER} that holds {iteration}."
            )
            return
        plan.left_out |= {path for path in self.path.iterdir() if _ITERATION.fullmatch(path.name)} - {self.folder}
        plan.renamed[self.folder.name] = name
        plan.write_text(self.path / TRACKER, str(iteration))
        if self.folder.name != name:
            plan.changed(self.path / TRACKER, f"{self.folder.name} -> {name}")


def _chain(first: Evidence, paths: list[Path], facts: Facts) -> Any:
    yield first
    for path in paths:
        yield read_file(path, facts)


def _is_iteration(folder: Path) -> bool:
    if any(path.is_dir() for path in folder.glob("mp_rank_*")) or (folder / "common.pt").exists():
        return True
    return (folder / ".metadata").exists() or any(folder.glob("*.distcp"))


def _fresh_advice(state: State) -> str:
    from lrshim.translate.export import export, targets

    try:
        launch = export(state, targets("megatron.OptimizerParamScheduler"), fresh=True, launchable=True).launch
    except InexactError:
        return "No flags give the rest of this curve from iteration 0, so"
    words = shlex.join(str(word) for flag, value in launch.items() for word in (flag, value))
    return f"Either launch it with --finetune and these flags, which --fresh prints: {words}; or"
