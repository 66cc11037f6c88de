"""The rate and the weight decay of OptimizerParamScheduler, which its relatives are special cases of."""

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


def _one_of(s: Settings, name: str, styles: tuple[str, ...]) -> Any:
    require(s[name] in styles, f"{name} is {s[name]!r:.60}; give one of {', '.join(styles)}")
    return s[name]


def modern(s: Settings) -> dict[str, Any]:
    """The second generation's settings, under the names that OptimizerParamScheduler has for them."""
    renamed = {f"lr_{name}" if name.startswith(("warmup_", "decay_")) else name: value for name, value in s.items()}
    return {"init_lr": 0, **renamed}


def rate(s: Settings) -> Curve:
    peak, floor, warmup, end = s["max_lr"], s["min_lr"], s["lr_warmup_steps"], s["lr_decay_steps"]
    style = _one_of(s, "lr_decay_style", DECAY_STYLES)
    rise = [phases.line(0, s["init_lr"], warmup, peak).through(warmup)] if warmup > 0 else []
    if style == "constant":
        curve = Curve.of(*rise, phases.constant(peak))
    else:
        *earlier, decay = _decay(s, style)
        curve = Curve.of(*rise, *earlier, decay.through(end), phases.constant(floor))
    return curve.times(multiplier(s)) if s.get("step_lr_rescale_schedule") else curve


def _decay(s: Settings, style: str) -> list[Phase]:
    peak, floor, start, end = s["max_lr"], s["min_lr"], s["lr_warmup_steps"], s["lr_decay_steps"]
    if style == "inverse-square-root":
        decay = phases.inverse_sqrt(max(start, 1), peak, clamp=floor)
        return [phases.constant(max(peak, floor)).before(1), decay] if start < 1 else [decay]
    stable = []
    if style == "WSD":
        require(s["wsd_decay_steps"] is not None, "The WSD style needs wsd_decay_steps")
        style, start = _one_of(s, "lr_wsd_decay_style", WSD_STYLES), end - s["wsd_decay_steps"]
        stable = [phases.constant(peak).through(start)]
    if style == "exponential":
        return [*stable, phases.exponential(start, peak, 0.5, every=end - start, towards=2 * floor - peak)]
    make = {"linear": phases.line, "cosine": phases.cosine, "minus_sqrt": phases.root}[style]
    return [*stable, make(start, peak, end, floor)]  # type: ignore[operator]


def multiplier(s: Settings) -> Curve:
    """The rescale schedule: levels, each approached in a straight line from the one before."""
    entries, length = (
        rescale_entries(s["step_lr_rescale_schedule"]) or ((0, 1.0),),
        s["step_lr_rescale_warmup_samples"],
    )
    parts = []
    for (_, old), (tick, new) in pairwise(entries):
        parts += [
            phases.constant(old).before(tick),
            phases.line(tick, old, tick + length, new).before(tick + length),
        ]
    return Curve.of(*parts, phases.constant(entries[-1][1]))


def rescale_entries(schedule: Any) -> Rescale:
    """The pairs of a rescale schedule, from the constructor's text or from a saved state."""
    if schedule is None or schedule in ((), []):
        return ()
    try:
        text = isinstance(schedule, str)
        pairs = [entry.split(":") for entry in schedule.replace(",", " ").split()] if text else schedule
        entries = tuple((int(tick), float(factor)) for tick, factor in pairs)
    except (OverflowError, TypeError, ValueError):
        entries = ()
    rising = entries and entries[0][0] == 0 and all(a[0] < b[0] for a, b in pairwise(entries))
    if not (rising and all(0 < factor < math.inf for _, factor in entries)):
        raise SettingsError(f"step_lr_rescale_schedule is {schedule!r:.60}. Give positive {RESCALE}.")
    return entries


def weight_decay(s: Settings) -> Curve:
    start, end, length = s["start_wd"], s["end_wd"], s["wd_incr_steps"]
    style = _one_of(s, "wd_incr_style", WEIGHT_DECAY_STYLES)
    if style == "constant":
        require(start == end, f"A constant weight decay needs start_wd ({start}) to equal end_wd ({end})")
        return Curve.of(phases.constant(end))
    rise = phases.line(0, start, length, end) if style == "linear" else phases.cosine(0, start, length, end)
    return Curve.of(rise.through(length), phases.constant(end))
