"""A checkpoint format is a way to detect it, one reader and one writer. `registry.CHECKPOINT_FORMATS` lists them."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from lrshim import registry
from lrshim.checkpoint.reader import CheckpointReader
from lrshim.errors import CheckpointError
from lrshim.formats import files
from lrshim.registry import FormatEntry
from lrshim.run.overrides import Overrides

if TYPE_CHECKING:
    from lrshim.checkpoint.writer import CheckpointWriter


class CheckpointFormat(NamedTuple):
    entry: FormatEntry

    def read_folder(self, folder: Path, overrides: Overrides) -> CheckpointReader | None:
        """Return the checkpoint in a folder, or None. The reader is imported only if the folder has its marks."""
        if any(any(folder.glob(mark)) or files.is_there(folder / mark) for mark in self.entry.folder_marks):
            return self._reader.open_folder(folder, overrides)
        return None

    def read_file(self, path: Path, choice: str, overrides: Overrides) -> CheckpointReader | None:
        if self.entry.file_mark and re.fullmatch(self.entry.file_mark, path.name, re.DOTALL):
            return self._reader.open_file(path, choice, overrides)
        return None

    @property
    def _reader(self) -> type[CheckpointReader]:
        reader: type[CheckpointReader] = registry.load(self.entry.reader)
        return reader


FORMATS = tuple(map(CheckpointFormat, registry.CHECKPOINT_FORMATS))


def writer_of(checkpoint: CheckpointReader, replaces_the_optimizer: bool = False) -> type[CheckpointWriter]:
    """Return the writer of a checkpoint's own format."""
    from lrshim.checkpoint.writer import CheckpointWriter

    entries = [entry.writer for entry in registry.CHECKPOINT_FORMATS if registry.names(entry.reader, checkpoint)]
    if replaces_the_optimizer and not checkpoint.loop.has_launcher:
        own_files = (e for e in registry.OPTIMIZER_FILES if registry.names(e.files, checkpoint.optimizer_files))
        entries = [*(entry.writer for entry in own_files), *entries]
    entry = next(filter(None, entries), None)
    writer: type[CheckpointWriter] = registry.load(entry) if entry else CheckpointWriter
    return writer


def writer_of_a_new_checkpoint(framework: str, layout: str) -> type[CheckpointWriter]:
    """Return the writer that makes a checkpoint from weights, for the framework of --to and for --layout."""
    writers = registry.NEW_CHECKPOINT_WRITERS
    entry = writers.get((framework, layout), writers["*", layout])
    if entry is None:
        raise CheckpointError(
            "The loop that --to names does not load that layout.", "Leave out --layout, or change --to."
        )
    writer: type[CheckpointWriter] = registry.load(entry)
    return writer
