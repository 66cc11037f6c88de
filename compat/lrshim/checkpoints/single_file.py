"""One file: a bare state, or a script's own checkpoint with a state inside, as bmtrain, PixArt and MAE save."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from lrshim.checkpoints import files
from lrshim.checkpoints.checkpoint import Checkpoint, read_file, rewrite_file
from lrshim.checkpoints.contents import Contents, InMemory, ticks_per_update
from lrshim.errors import CheckpointError
from lrshim.translate.evidence import Evidence
from lrshim.translate.facts import Facts

if TYPE_CHECKING:
    from lrshim.checkpoints.output import Plan
    from lrshim.translate.export import Conversion


class SingleFile(Checkpoint):
    layout = "a single file"

    def __init__(self, path: Path, choice: str = "") -> None:
        super().__init__(path)
        self.choice = choice

    def saved(self, facts: Facts) -> Evidence:
        if is_json(self.path):
            return Contents(InMemory(str(self.path), files.read_json(self.path)), self.choice).evidence()
        evidence = read_file(self.path, facts, self.choice)
        if (ticks := ticks_per_update(evidence)) and ticks.value > 1:
            evidence.add({"processes": ticks})
        return evidence

    def rewrite(self, plan: Plan, conversion: Conversion, saved: Evidence) -> None:
        if is_json(self.path):
            raise CheckpointError(
                f"{self.path}: Only torch files are rewritten. Leave out --into to write a new state."
            )
        rewrite_file(plan, self.path, conversion, choice=self.choice)


def is_json(path: Path) -> bool:
    with files.opened(path) as file:
        return path.suffix.lower() == ".json" or file.read(64).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")
