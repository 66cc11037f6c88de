"""A Megatron checkpoint: per-rank torch files, `torch_dist` in both its layouts, or plain DCP."""

from __future__ import annotations

import json
import math
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lrshim.checkpoints import files, megatron_sidecars
from lrshim.checkpoints.checkpoint import (
    Checkpoint,
    Edit,
    first_missing,
    merged,
    missing_rank,
    no_scheduler,
    rewrite_file,
)
from lrshim.checkpoints.contents import Contents, as_count
from lrshim.checkpoints.megatron_dist import Distributed
from lrshim.checkpoints.torchfile.file import TorchFile
from lrshim.checkpoints.torchfile.nodes import view
from lrshim.dialects.megatron import flags, groups, saved_arguments
from lrshim.dialects.megatron.param_scheduler import PARAM_SCHEDULER
from lrshim.dialects.scheduler import Finding
from lrshim.errors import CheckpointError, InexactError
from lrshim.schedule.state import State
from lrshim.schedule.values import FrozenMap
from lrshim.translate import ongoing, releases
from lrshim.translate.evidence import Evidence
from lrshim.translate.facts import Facts

if TYPE_CHECKING:
    from lrshim.checkpoints.output import Plan
    from lrshim.translate.export import Conversion

TRACKER = "latest_checkpointed_iteration.txt"
_RANK_FILES = ("model_optim_rng.pt", "model_rng.pt", "optim.pt")
_LAYER_WISE = re.compile(r"layer_wise_optimizer_(\d{1,9})\.pt")
_ITERATION = re.compile(r"iter_\d+|release")
_CARRY = "lrshim.resume(opt_param_scheduler, SOURCE), with OptimizerParamScheduler imported from lrshim.megatron"


class Megatron(Checkpoint):
    layout = "Megatron"
    launched = knows_its_embeddings = True

    def __init__(self, path: Path, folder: Path) -> None:
        super().__init__(path)
        self.folder = folder
        self.ranks = sorted(path for path in folder.glob("mp_rank_*") if path.is_dir())

    @classmethod
    def at(cls, folder: Path) -> Checkpoint | None:
        if _is_iteration(folder):
            return cls(folder, folder)
        name = megatron_sidecars.latest(folder)
        if name is None and files.is_there(folder / TRACKER):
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
            if not any(files.is_there(rank / name) for name in _RANK_FILES):
                raise missing_rank(rank / _RANK_FILES[0], len(self.ranks))
        paths = [rank / name for rank in self.ranks for name in _RANK_FILES if files.is_there(rank / name)]
        return paths + [path for rank in self.ranks for path in _layer_wise_files(rank)]

    def _ranks_evidence(self) -> Iterator[Evidence]:
        """One file at a time, since a run can have thousands."""
        for index, path in enumerate(self._rank_files()):
            contents = Contents(TorchFile(path))
            if not index:
                self._check_ranks(view(contents.top.get("args")))
            yield contents.evidence()

    def saved(self, facts: Facts) -> Evidence:
        evidence = merged(self._ranks_evidence()) if self.ranks else Distributed(self.folder).evidence()
        megatron_sidecars.read(self.folder, evidence)
        if self._is_skipped(evidence):
            cause = "Megatron loads no scheduler from a release or a weights-only checkpoint, so the warm-up restarts."
            fix = f"Launch with the flags of `lrshim convert --fresh`, or call {_CARRY}."
            evidence.findings.append(Finding("scheduler-skipped", cause, fix))
        return evidence

    def _is_skipped(self, saved: Evidence) -> bool:
        return self.folder.name == "release" or saved.state is None

    def evidence(self, facts: Facts) -> Evidence:
        evidence = self.saved(facts)
        if evidence.state is None and facts.step is None:
            raise no_scheduler(self.path, "To go by its arguments or by --config, give --step: the updates done.")
        return evidence

    def _check_ranks(self, arguments: Mapping[Any, Any]) -> None:
        """Folders are named mp_rank_TT[_PPP][_EEE], and a part is there only if it has several ranks."""
        stated = [as_count(arguments.get(f"{kind}_model_parallel_size")) or 0 for kind in ("tensor", "pipeline")]
        present = {
            tuple(map(int, re.findall(r"\d{1,9}", rank.name)[: 1 if stated[1] == 1 else 2])) for rank in self.ranks
        }
        sizes = [max(max(seen) + 1, size) for seen, size in zip(zip(*present, strict=False), stated, strict=False)]
        if absent := first_missing(present, sizes):
            name = f"mp_rank_{absent[0]:02d}" + "".join(f"_{stage:03d}" for stage in absent[1:])
            raise missing_rank(self.folder / name / _RANK_FILES[0], math.prod(sizes))

    def prepare(self, state: State, saved: Evidence, facts: Facts) -> State:
        if state.batch_size is None and "batch_size" in saved.found and as_count(saved.found["batch_size"].value):
            state = replace(state, batch_size=saved.found["batch_size"].value)
            state = state.noting(f"The batch size, {state.batch_size}, is the target's; the source records none.")
        if self._is_skipped(saved):
            raise CheckpointError(
                f"{self.path}: It has weights and no training state, so Megatron would skip any scheduler in it. "
                f"{_fresh_advice(state)} call {_CARRY}."
            )
        state = _for_its_launch(state, saved)
        old, first = saved.state or {}, state.groups[0]
        if (
            first.weight_decay is None
            and "weight_decay" not in first.options
            and old.get("wd_incr_style") == "constant"
        ):
            return ongoing.with_facts(state, Facts.of({"weight_decay": old.get("end_wd")}))
        return state

    def rewrite(self, plan: Plan, conversion: Conversion, saved: Evidence) -> None:
        setup = conversion._setup
        iteration, arguments = flags.iteration(setup), saved_arguments.after_launch(conversion.launch, setup)
        stated = {name: value for name, value in arguments.items() if value and name != "iteration"}

        def counters(edit: Edit) -> None:
            top = edit.contents.top
            edit.update(top, {"iteration": iteration})
            if held := view(top.get("args")):
                changes = {name: value for name, value in arguments.items() if name in held or name in stated}
                edit.update(held, changes, "args.", add=True)

        for path in self._rank_files():
            rewrite_file(plan, path, conversion, counters)
        if not self.ranks:
            Distributed(self.folder).rewrite(plan, conversion, counters)
        megatron_sidecars.rewrite(plan, self.folder, setup, arguments)
        self._retrack(plan, iteration)
        if "bridge" in saved.found:
            keys = saved_arguments.bridge_keys(conversion.launch, setup)
            overrides = shlex.join(f"{key}={json.dumps(value, separators=(',', ':'))}" for key, value in keys.items())
            plan.notes.append(f"Megatron-Bridge takes keys in place of the flags: {overrides}")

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


def _layer_wise_files(rank: Path) -> list[Path]:
    """Up to 0.20, Muon loads its groups from a file for each data-parallel rank."""
    numbered = {int(found[1]): path for path in rank.iterdir() if (found := _LAYER_WISE.fullmatch(path.name))}
    if numbered and (absent := first_missing([(number,) for number in numbered], [max(numbered) + 1])):
        raise missing_rank(rank / f"layer_wise_optimizer_{absent[0]}.pt", max(numbered) + 1)
    return [numbered[number] for number in sorted(numbered)]


def _is_iteration(folder: Path) -> bool:
    if any(path.is_dir() for path in folder.glob("mp_rank_*")) or files.is_there(folder / "common.pt"):
        return True
    return (folder / ".metadata").exists() or any(folder.glob("*.distcp"))


def _for_its_launch(state: State, saved: Evidence) -> State:
    """The source on the checkpoint's groups, for the release and the sequence length that it was saved with."""
    facts = {name: found.value for name, found in saved.found.items() if not isinstance(found.value, Exception)}
    shown = releases.of_source(PARAM_SCHEDULER, saved, Facts(), {})
    if shown and not state.to_version:
        state = replace(state, to_version=str(shown.value[-1]))
    if "--seq-length" not in state.clock.ramp_flags and state.clock.ramp and "settings.seq_length" in facts:
        spelled = FrozenMap({**state.clock.ramp_flags, "--seq-length": facts["settings.seq_length"]})
        state = replace(state, clock=replace(state.clock, ramp_flags=spelled))
    return groups.matched(state, groups.marked(saved.groups, facts.get("decoupled"))) if saved.groups else state


def _fresh_advice(state: State) -> str:
    from lrshim.translate.export import export, targets

    try:
        launch = export(state, targets("megatron.OptimizerParamScheduler"), fresh=True, launchable=True).launch
    except InexactError:
        return "No flags give the rest of this curve from iteration 0, so"
    words = shlex.join(str(word) for flag, value in launch.items() for word in (flag, value) if word is not True)
    return f"Either launch it with these flags, which --fresh prints and with which the data starts over: {words}; or"
