"""A Megatron checkpoint: a run's folder with its tracker, or one iteration's in any format."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lrshim.errors import CheckpointError
from lrshim.formats import dcp, files
from lrshim.formats.plan import Assign, DataPlace, Place, Plan, WriteText
from lrshim.formats.scalars import as_count
from lrshim.frameworks.megatron import distributed, flags, groups, ranks, run_settings, saved_arguments, sidecars
from lrshim.frameworks.megatron.param_scheduler import PARAM_SCHEDULER
from lrshim.run import facts
from lrshim.run.checkpoint import Checkpoint, Groups, SkipsSchedulerError, no_scheduler
from lrshim.run.exported import Export
from lrshim.run.given import Given
from lrshim.run.rewriting import schedule_edits
from lrshim.run.snapshot import Snapshot
from lrshim.run.training import Training
from lrshim.schedule.regroup import with_weight_decay
from lrshim.schedule.state import State
from lrshim.schedule.values import FrozenMap
from lrshim.scheduler.launcher import Finding

TRACKER = "latest_checkpointed_iteration.txt"
_ITERATION = re.compile(r"iter_\d+|release")
_CARRY = "lrshim.resume(opt_param_scheduler, SOURCE), with OptimizerParamScheduler imported from lrshim.megatron"
_SKIPPED = Finding(
    "scheduler-skipped",
    "Megatron loads no scheduler from a release or a weights-only checkpoint, so the warm-up restarts.",
    f"Launch with the flags of `lrshim convert --fresh`, or call {_CARRY}.",
)


@dataclass(frozen=True, kw_only=True)
class Megatron(Checkpoint):
    #: The iteration's folder, and each copy of the dict with `iteration` and `args`.
    folder: Path
    tops: tuple[Place, ...]

    precedence = 40
    launched = knows_its_embeddings = has_independent_counters = True
    loader = "Megatron"

    @property
    def own_folder(self) -> Path:
        return self.folder

    def loaded_files(self) -> list[Path]:
        """The ranks' own files have been opened already."""
        if ranks.folders(self.folder):
            return []
        return [self.folder, *filter(files.is_there, [self.folder / "metadata.json"])]

    def launch_for(self, export: Export) -> Mapping[str, Any]:
        seed, own = export.training.data_order.get("seed"), Training.among(self.settings).data_order.get("seed")
        is_needed = export.conversion.launch and seed not in (None, own or run_settings.DEFAULT_SEED)
        return {"--seed": seed} if is_needed else {}

    @classmethod
    def at(cls, folder: Path, given: Given) -> Checkpoint | None:
        root = folder
        if not (ranks.folders(root) or distributed.is_megatrons(root)):
            if (tracked := _tracked(root)) is None:
                return None
            folder = tracked
        if ranks.folders(folder):
            snapshot, tops = ranks.read(folder)
        else:
            snapshot, top = distributed.read(folder)
            tops = (top,)
        is_skipped = folder.name == "release" or snapshot.slot.state is None
        snapshot = replace(sidecars.read(folder, snapshot), label=str(root), findings=(_SKIPPED,) if is_skipped else ())
        return cls(**vars(snapshot), root=root, folder=folder, tops=tops)

    def as_source(self, given: Given, weigh: Callable[[Snapshot], State]) -> Snapshot:
        if self.slot.state is None and given.step is None:
            raise no_scheduler(self.root, "To go by its arguments or by --config, give --step: the updates done.")
        return self

    def receive(self, state: State) -> tuple[State, Groups]:
        own, saved = facts.known(self.launch), self.slot.groups
        if state.batch_size is None and as_count(own.get("batch_size")):
            state = replace(state, batch_size=own["batch_size"])
            state = state.noting(f"The batch size, {state.batch_size}, is the target's; the source records none.")
        if _SKIPPED in self.findings:
            cause = f"{self.root}: It has weights and no training state, so Megatron would skip any scheduler in it."
            raise SkipsSchedulerError(cause, state, _CARRY)
        launcher = PARAM_SCHEDULER.launcher
        shown = launcher.releases_that_save(saved, own.get("release", launcher.releases))
        if not state.to_version and ("release" in own or len(shown) == 1):
            state = replace(state, to_version=str(shown[-1]))
        if state.clock.ramp and "--seq-length" not in state.clock.ramp_flags and "settings.seq_length" in own:
            spelled = FrozenMap({**state.clock.ramp_flags, "--seq-length": own["settings.seq_length"]})
            state = replace(state, clock=replace(state.clock, ramp_flags=spelled))
        if saved:
            state = groups.matched(state, groups.marked(saved, own.get("decoupled")))
        old, first = self.slot.state or {}, state.groups[0]
        if (
            first.weight_decay is None
            and "weight_decay" not in first.options
            and old.get("wd_incr_style") == "constant"
        ):
            state = with_weight_decay(state, old["end_wd"])
        return state, saved

    def rewrite(self, export: Export, also: Mapping[str, Any] = FrozenMap()) -> Plan:
        """`also` has more of the saved arguments to set."""
        setup, launch = export.setup, export.conversion.launch
        iteration, arguments = flags.iteration(setup), {**saved_arguments.after_launch(launch, setup), **also}
        # A release that lacks one of these gains it only if it is set.
        stated = {name: value for name, value in arguments.items() if value and name != "iteration"}
        unset = {name: value for name, value in arguments.items() if name not in stated}
        edits = list(schedule_edits(self.slot, export))
        for top in self.tops:
            args = top.below("args")
            edits += [
                Assign(top, {"iteration": iteration}),
                Assign(args, unset, "args."),
                Assign(args, stated, "args.", True),
            ]
        edits += sidecars.edits(self.root, self.folder, setup, arguments)
        notes, name = [], f"iter_{iteration:07d}"
        if self.folder == self.root:
            notes.append(f"This is one iteration's folder. Name it {name}, beside a {TRACKER} that holds {iteration}.")
        if "bridge" in self.launch:
            keys = saved_arguments.bridge_keys(launch, setup)
            overrides = shlex.join(f"{key}={json.dumps(value, separators=(',', ':'))}" for key, value in keys.items())
            notes.append(f"Megatron-Bridge takes keys in place of the flags: {overrides}")
        place = DataPlace(iteration, flags.consumed(setup))
        if self.folder == self.root:
            return Plan(self.root, tuple(edits), tuple(notes), data_place=place)
        moved = () if self.folder.name == name else (f"{self.folder.name} -> {name}",)
        edits.append(WriteText(self.root / TRACKER, str(iteration), moved))
        others = {path for path in self.root.iterdir() if _ITERATION.fullmatch(path.name)} - {self.folder}
        return Plan(self.root, tuple(edits), tuple(notes), frozenset(others), {self.folder.name: name}, place)


def _tracked(root: Path) -> Path | None:
    name = sidecars.latest(root)
    if name is None and files.is_there(root / TRACKER):
        text = files.read_text(root / TRACKER, most_mib=1).strip()
        if not re.fullmatch(r"\d{1,18}|release", text, re.ASCII):
            raise CheckpointError(
                f"{root / TRACKER}: It holds {text!r:.40}, not an iteration. Give an iteration's folder."
            )
        name = text if text == "release" else f"iter_{int(text):07d}"
    if name is None:
        return None
    folder = root / name
    if not (ranks.folders(folder) or files.is_there(folder / distributed.COMMON_FILE) or dcp.is_distributed(folder)):
        if not folder.exists() and any(root.glob("global_step_*")):
            return None  # other trainers use this tracker's name for folders of their own
        raise CheckpointError(
            f"{folder}: The tracker names it, but it holds no checkpoint. Give an iteration's folder."
        )
    return folder
