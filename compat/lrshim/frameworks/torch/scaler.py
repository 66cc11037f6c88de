"""The state of torch's GradScaler."""

from __future__ import annotations

from pathlib import Path

from lrshim.formats import files
from lrshim.formats.plan import Place, Replace
from lrshim.formats.torchfile.file import TorchFile
from lrshim.formats.torchfile.nodes import view
from lrshim.optimizer.adam import LossScale
from lrshim.schedule.values import is_number

FILE = "scaler.pt"
#: The loss scale, and where it is.
Found = tuple[LossScale | None, Place | None]


def saved(file: TorchFile) -> Found:
    """In the file that has an optimizer, or beside it."""
    found = _inside(file)
    return found if found[1] else beside(file.path)


def beside(path: Path) -> Found:
    return _inside(TorchFile(path.with_name(FILE))) if files.is_there(path.with_name(FILE)) else (None, None)


def _inside(file: TorchFile) -> Found:
    for keys, node in [((), file.root), *(((key,), inner) for key, inner in view(file.root).items())]:
        if "growth_factor" in view(node) and is_number(scale := file.plain(view(node).get("scale"))):
            return LossScale(float(scale)), Place(file.path, keys=keys)
    return None, None


def new(folder: Path, loss_scale: LossScale) -> Replace:
    scale = loss_scale.scale
    state = {"scale": scale, "growth_factor": 2.0, "backoff_factor": 0.5, "growth_interval": 2000, "_growth_tracker": 0}
    return Replace(Place(folder / FILE), state, f"the source's loss scale, {scale:g}")
