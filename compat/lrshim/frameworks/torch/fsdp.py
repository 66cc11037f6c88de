"""Writes FSDP's files. Both forms are written, since the launch chooses between them and no file shows which."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from lrshim.checkpoint.writer import CheckpointWriter
from lrshim.formats import dcp_items
from lrshim.formats.plan import Edit, KeyPath, Plan, Replace
from lrshim.formats.weights import Weights
from lrshim.frameworks.torch import new_files
from lrshim.frameworks.torch.file_names import (
    FSDP_WEIGHTS,
    FULL_OPTIMIZER,
    FULL_WEIGHTS,
    SHARDED_OPTIMIZER,
    SHARDED_WEIGHTS,
)
from lrshim.optimizer import naming, state_dict
from lrshim.optimizer.state import OptimizerState
from lrshim.run.exported import Export
from lrshim.run.run import Run


def edits(root: Path, run: Run, export: Export, fused: bool | None) -> Iterator[Edit]:
    weights = new_files.model_state(run)
    named = naming.with_live_names(run.optimizer, run.models)
    optimizer = state_dict.new(named, new_files.group_lrs(export), fused, by_name=True)
    yield Replace(KeyPath(root / FULL_OPTIMIZER), optimizer, new_files.NEW)
    yield Replace(KeyPath(root / FULL_WEIGHTS), weights, "the weights, for FULL_STATE_DICT")
    yield from dcp_items.new_folder(root / SHARDED_OPTIMIZER, {"optimizer": optimizer}, new_files.NEW)
    yield from dcp_items.new_folder(root / SHARDED_WEIGHTS, {"model": weights}, "the weights, for SHARDED_STATE_DICT")


def paths(root: Path) -> frozenset[Path]:
    return frozenset(root / name for name in (FULL_OPTIMIZER, SHARDED_OPTIMIZER, *FSDP_WEIGHTS))


def has_its_weights(weights: Weights) -> bool:
    return bool(weights.entry and weights.entry.name in FSDP_WEIGHTS)


class FsdpWriter(CheckpointWriter):
    """Makes a checkpoint for a script's own loop around FSDP."""

    loads_by_name = loads_an_adapter_file = True

    def arrange_tensors(self, run: Run, replaced: OptimizerState | None) -> Run:
        return run

    def plan(self, run: Run, export: Export) -> Plan:
        root = self.require_a_folder()
        new = [*edits(root, run, export, None), *new_files.scheduler_file(root / "scheduler.pt", export)]
        if not has_its_weights(run.weights):
            new += self.weight_edits(run)
        return Plan(root, tuple(new), (), paths(root))
