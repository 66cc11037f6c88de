"""The state of torch's GradScaler."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from lrshim.formats import files
from lrshim.formats.plan import Assign, KeyPath, Replace
from lrshim.formats.scalars import as_count
from lrshim.formats.torchfile.file import TorchFile
from lrshim.formats.torchfile.nodes import view
from lrshim.optimizer.state import LossScale
from lrshim.schedule.values import is_number

FILE = "scaler.pt"
#: The loss scale, and where it is.
Found = tuple[LossScale | None, KeyPath | None]


def saved(file: TorchFile) -> Found:
    """Look in the file that has an optimizer, and then beside it."""
    found = _inside(file)
    return found if found[1] else beside(file.path)


def beside(path: Path) -> Found:
    return _inside(TorchFile(path.with_name(FILE))) if files.is_there(path.with_name(FILE)) else (None, None)


def _inside(file: TorchFile) -> Found:
    for keys, node in [((), file.root), *(((key,), inner) for key, inner in view(file.root).items())]:
        state = view(file.plain(node) if "growth_factor" in view(node) else None)
        scale, growth, backoff = (state.get(key) for key in ("scale", "growth_factor", "backoff_factor"))
        if scale is None or not is_number(scale):
            continue
        if growth == backoff == 1:
            return LossScale(float(scale), is_dynamic=False), KeyPath(file.path, keys=keys)
        found = LossScale(
            float(scale),
            growth_interval=as_count(state.get("growth_interval")),
            growth_factor=growth if is_number(growth) else None,
            backoff_factor=backoff if is_number(backoff) else None,
            steps_since_overflow=as_count(state.get("_growth_tracker")) or 0,
        )
        return found, KeyPath(file.path, keys=keys)
    return None, None


def _state(source: LossScale, target: LossScale) -> dict[str, float]:
    """What the source does not record stays as the target has it. Factors of 1 keep a static scale as it is."""
    interval = source.growth_interval or target.growth_interval or 2000
    return {
        "scale": source.scale,
        "growth_factor": (source.growth_factor or target.growth_factor or 2.0) if source.is_dynamic else 1.0,
        "backoff_factor": (source.backoff_factor or target.backoff_factor or 0.5) if source.is_dynamic else 1.0,
        "growth_interval": interval,
        # The scale grows only when the count equals the interval, so a count beyond that would stop it for good.
        "_growth_tracker": source.steps_since_overflow % interval,
    }


def new(folder: Path, loss_scale: LossScale) -> Replace:
    state = _state(loss_scale, LossScale(loss_scale.scale))
    return Replace(KeyPath(folder / FILE), state, f"the source's loss scale, {loss_scale.scale:g}")


def edits(found: Found, loss_scale: LossScale | None) -> Iterator[Assign]:
    """Put the source's loss scale in a target's own scaler, if both have one."""
    own, place = found
    if loss_scale and own and place:
        yield Assign(place, _state(loss_scale, own), "loss ")
