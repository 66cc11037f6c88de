"""Reads NeMo Automodel's checkpoint."""

from __future__ import annotations

from pathlib import Path

from lrshim.checkpoint import assembly, contents
from lrshim.checkpoint.reader import CheckpointReader
from lrshim.formats import dcp, files
from lrshim.frameworks.automodel.config import LAUNCH
from lrshim.frameworks.automodel.file_names import CONFIG
from lrshim.launch.arguments import Arguments, Context
from lrshim.run.overrides import Overrides


class AutomodelReader(CheckpointReader):
    @classmethod
    def open_folder(cls, folder: Path, overrides: Overrides) -> CheckpointReader | None:
        if not (files.is_there(folder / CONFIG) and dcp.is_distributed(folder / "optim")):
            return None
        from lrshim.formats import configs

        arguments = Arguments(configs.load(folder / CONFIG), Context(CONFIG))
        if not LAUNCH.recognises(arguments):
            return None
        saved = assembly.from_file(contents.read(folder / "optim")).with_config(LAUNCH.read(arguments))
        if not saved.scheduler.metadata.exported:
            saved = saved.with_scheduler(metadata=saved.scheduler.metadata._replace(by_updates=True))
        return cls(folder, saved._replace(label=str(folder)))
