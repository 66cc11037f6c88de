"""The learning rate and weight decay of OptimizerParamScheduler. Its relatives' curves are special cases of these."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import Any

from lrshim.errors import SettingsError, require
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve, Phase
from lrshim.scheduler import Settings

DECAY_STYLES = ("constant", "linear", "cosine", "inverse-square-root", "WSD")
WSD_STYLES = ("linear", "cosine", "exponential", "minus_sqrt")
WEIGHT_DECAY_STYLES = ("constant", "linear", "cosine")
RESCALE = 'SAMPLES:MULTIPLIER pairs that rise from sample 0, such as "0:0.5,1000:1.0"'

Rescale = tuple[tuple[int, float], ...]


def _require_style(settings: Settings, name: str, styles: tuple[str, ...]) -> Any:
    require(settings[name] in styles, f"{name} is {settings[name]!r:.60}; give one of {', '.join(styles)}")
    return settings[name]


def with_current_names(settings: Settings) -> dict[str, Any]:
    """Return the second AnnealingLR's settings under the names that OptimizerParamScheduler has for them."""
    renamed = {
        f"lr_{name}" if name.startswith(("warmup_", "decay_")) else name: value for name, value in settings.items()
    }
    return {"init_lr": 0, **renamed}


def lr_curve(settings: Settings) -> Curve:
    """Return the learning rate by samples: a linear warm-up, a decay, and `min_lr`, times any rescale schedule."""
    peak, min_lr = settings["max_lr"], settings["min_lr"]
    warmup, end = settings["lr_warmup_steps"], settings["lr_decay_steps"]
    style = _require_style(settings, "lr_decay_style", DECAY_STYLES)
    rise = [phases.line(0, settings["init_lr"], warmup, peak).through(warmup)] if warmup > 0 else []
    if style == "constant":
        curve = Curve.of(*rise, phases.constant(peak))
    else:
        *earlier, decay = _decay_phases(settings, style)
        curve = Curve.of(*rise, *earlier, decay.through(end), phases.constant(min_lr))
    return curve.times(rescale_curve(settings)) if settings.get("step_lr_rescale_schedule") else curve


def _decay_phases(settings: Settings, style: str) -> list[Phase]:
    peak, min_lr = settings["max_lr"], settings["min_lr"]
    start, end = settings["lr_warmup_steps"], settings["lr_decay_steps"]
    if style == "inverse-square-root":
        decay = phases.inverse_sqrt(max(start, 1), peak, clamp=min_lr)
        return [phases.constant(max(peak, min_lr)).before(1), decay] if start < 1 else [decay]
    stable = []
    if style == "WSD":
        require(settings["wsd_decay_steps"] is not None, "The WSD style needs wsd_decay_steps")
        style, start = _require_style(settings, "lr_wsd_decay_style", WSD_STYLES), end - settings["wsd_decay_steps"]
        stable = [phases.constant(peak).through(start)]
    if style == "exponential":
        return [*stable, phases.exponential(start, peak, 0.5, every=end - start, towards=2 * min_lr - peak)]
    make = {"linear": phases.line, "cosine": phases.cosine, "minus_sqrt": phases.root}[style]
    return [*stable, make(start, peak, end, min_lr)]  # type: ignore[operator]


def rescale_curve(settings: Settings) -> Curve:
    """Return the rescale schedule's multiplier: a series of levels, each reached by a line from the level before."""
    entries = rescale_entries(settings["step_lr_rescale_schedule"]) or ((0, 1.0),)
    length = settings["step_lr_rescale_warmup_samples"]
    parts = []
    for (_, old), (samples, new) in pairwise(entries):
        parts += [
            phases.constant(old).before(samples),
            phases.line(samples, old, samples + length, new).before(samples + length),
        ]
    return Curve.of(*parts, phases.constant(entries[-1][1]))


def rescale_entries(schedule: Any) -> Rescale:
    """Return a rescale schedule's (samples, multiplier) pairs, given the constructor's text or the saved pairs."""
    if schedule is None or schedule in ((), []):
        return ()
    try:
        is_text = isinstance(schedule, str)
        pairs = [entry.split(":") for entry in schedule.replace(",", " ").split()] if is_text else schedule
        entries = tuple((int(samples), float(factor)) for samples, factor in pairs)
    except (OverflowError, TypeError, ValueError):
        entries = ()
    rising = entries and entries[0][0] == 0 and all(earlier[0] < later[0] for earlier, later in pairwise(entries))
    if not (rising and all(0 < factor < math.inf for _, factor in entries)):
        raise SettingsError(f"step_lr_rescale_schedule is {schedule!r:.60}.", f"Give positive {RESCALE}.")
    return entries


def weight_decay_curve(settings: Settings) -> Curve:
    """Return the weight decay by samples: from `start_wd` to `end_wd` over `wd_incr_steps`, and then `end_wd`."""
    start, end, length = settings["start_wd"], settings["end_wd"], settings["wd_incr_steps"]
    style = _require_style(settings, "wd_incr_style", WEIGHT_DECAY_STYLES)
    if style == "constant":
        require(start == end, f"A constant weight decay needs start_wd ({start}) to equal end_wd ({end})")
        return Curve.of(phases.constant(end))
    rise = phases.line(0, start, length, end) if style == "linear" else phases.cosine(0, start, length, end)
    return Curve.of(rise.through(length), phases.constant(end))
