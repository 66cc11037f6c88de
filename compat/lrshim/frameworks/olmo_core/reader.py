"""Reads OLMo-core's checkpoint: the curve is in its config, and the position in its trainer's state."""

from __future__ import annotations

from pathlib import Path

from lrshim.checkpoint import assembly, contents
from lrshim.checkpoint.reader import CheckpointReader, Loop
from lrshim.formats import dcp, files
from lrshim.formats.scalars import as_count
from lrshim.formats.torchfile.file import TorchFile
from lrshim.formats.torchfile.nodes import view
from lrshim.frameworks.olmo_core import config
from lrshim.launch.arguments import Arguments, Context
from lrshim.run.config import NO_CONFIG
from lrshim.run.overrides import Overrides
from lrshim.run.saved_run import SavedRun

_STATE, _CONFIG, _WEIGHTS = "train/rank0.pt", "config.json", "model_and_optim"


class OlmoReader(CheckpointReader):
    loop = Loop(has_independent_counters=True)

    @classmethod
    def open_folder(cls, folder: Path, overrides: Overrides) -> CheckpointReader | None:
        if not files.is_there(folder / _STATE):
            return None
        state = view(TorchFile(folder / _STATE).root)
        step, tokens, max_steps = (
            as_count(state.get(key)) for key in ("global_step", "global_train_tokens_seen", "max_steps")
        )
        if step is None:
            return None
        saved = SavedRun(str(folder))
        if dcp.is_distributed(folder / _WEIGHTS):
            saved = assembly.from_file(contents.read(folder / _WEIGHTS))
        arguments = Arguments(
            files.read_json(folder / _CONFIG) if files.is_there(folder / _CONFIG) else {}, Context(_CONFIG)
        )
        launch = NO_CONFIG
        if config.LAUNCH.recognises(arguments):
            launch = config.read(arguments, config.Counters(step, tokens, max_steps))
        saved = saved.with_scheduler(origin=_STATE)._replace(
            label=str(folder),
            config=launch,
            progress=saved.progress.with_counters(_STATE, iteration=step),
            counter=step,
            has_stock_loop=True,
            lr_trails=True,
        )
        return cls(folder, saved)

    def model_folders(self) -> tuple[Path, ...]:
        """The checkpoint's config.json is the experiment's, and not a model's as Hugging Face has it."""
        return ()
