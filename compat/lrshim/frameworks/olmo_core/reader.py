"""OLMo-core's checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lrshim.errors import CheckpointError
from lrshim.formats import dcp, files
from lrshim.formats.scalars import as_count
from lrshim.formats.torchfile.file import TorchFile
from lrshim.formats.torchfile.nodes import view
from lrshim.frameworks.olmo_core.config import LAUNCH
from lrshim.run import assembly, contents, facts
from lrshim.run.arguments import Arguments
from lrshim.run.checkpoint import Checkpoint
from lrshim.run.given import Given
from lrshim.run.snapshot import Snapshot

_STATE, _CONFIG, _WEIGHTS = "train/rank0.pt", "config.json", "model_and_optim"


class _Saved(Checkpoint):
    precedence = 45
    has_independent_counters = True

    @classmethod
    def at(cls, folder: Path, given: Given) -> Checkpoint | None:
        if not files.is_there(folder / _STATE):
            return None
        file = TorchFile(folder / _STATE)
        counters = {
            key: as_count(view(file.root).get(key)) for key in ("global_step", "global_train_tokens_seen", "max_steps")
        }
        if counters["global_step"] is None:
            return None
        held = Snapshot(label=str(folder))
        if dcp.is_distributed(folder / _WEIGHTS):
            held = replace(assembly.of_one(contents.of_file(folder / _WEIGHTS)), label=str(folder))
        config: Mapping[str, Any] = files.read_json(folder / _CONFIG) if files.is_there(folder / _CONFIG) else {}
        arguments = Arguments(config, saved={key: count for key, count in counters.items() if count is not None})
        launch = facts.worked_out(LAUNCH, arguments, _CONFIG) if LAUNCH.recognises(arguments) else {}
        progress = held.progress.counting(_STATE, iteration=counters["global_step"])
        held = replace(held, slot=replace(held.slot, origin=_STATE), launch=launch, progress=progress)
        return cls(**vars(replace(held, counter=counters["global_step"], own_loop=True, rates_trail=True)), root=folder)

    def receive(self, state: Any) -> Any:
        raise CheckpointError(
            "OLMo-core takes its schedule from its config, so lrshim only reads it. Choose another --into."
        )
