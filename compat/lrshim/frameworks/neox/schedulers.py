"""GPT-NeoX's AnnealingLR, which keeps the keys of Megatron's first and has changed its formula."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lrshim.errors import require
from lrshim.frameworks.megatron import annealing
from lrshim.run.launcher import Launcher
from lrshim.run.scheduler import Offers, Settings, Setup
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve
from lrshim.schedule.values import is_whole, snap, tidy

if TYPE_CHECKING:
    from lrshim.schedule.outline import Outline


class _Config(Launcher):
    def launch(self, setup: Setup) -> dict[str, Any] | None:
        s = setup.settings
        end = s["total_iters"]
        if not is_whole(end):
            return None
        warmup = s["warmup_iter"] / end
        return {
            "optimizer": {"params": {"lr": s["start_lr"]}},
            "min_lr": s["min_lr"],
            "lr_decay_style": s["decay_style"],
            "lr_decay_iters": end,
            "warmup": warmup,
            **({"train_iters": round(setup.last) + setup.lead.updates} if setup.last else {}),
            # Without this, a warm-up that the fraction misses by rounding fails the equality check.
            **({} if warmup * end == s["warmup_iter"] else {"use_checkpoint_lr_scheduler": True}),
        }


class NeoX(annealing.AnnealingV1):
    launcher = _Config()
    group_keys = ("width_mult",)
    free_form = {**annealing.AnnealingV1.free_form, "use_mup": "true or false"}  # noqa: RUF012

    def rate(self, settings: Settings, group: Settings) -> Curve:
        return self.shape(settings).scaled(width_scale(group) if settings["use_mup"] else 1)

    def stock_rate(self, setup: Setup, group: Settings) -> Curve:
        require(setup.settings["total_iters"] != setup.settings["warmup_iter"], "The stock class divides by zero")
        return self.rate(setup.settings, group)

    def settings_of(self, live: Any) -> dict[str, Any] | None:
        # The earlier formula has the same attributes, so there the saved rate or the user decides.
        return self.attributes_of(live) if hasattr(live, "use_mup") else None

    def spread(self, settings: Settings, outlines: Sequence[Outline]) -> tuple[Settings, list[dict[str, Any]]]:
        if len({shape.peak for shape in outlines}) == 1 or not all(shape.peak for shape in outlines):
            return super().spread(settings, outlines)
        widths = [{"width_mult": tidy(settings["start_lr"] / shape.peak)} for shape in outlines]
        return {**settings, "use_mup": True}, widths

    def arguments(self, setup: Setup) -> dict[str, Any]:
        return {**super().arguments(setup), "last_iter": 0}

    def state_dict(self, setup: Setup) -> dict[str, Any]:
        return {**self.saved_form(setup.settings), "num_iters": setup.counter}


def width_scale(group: Settings) -> Any:
    """What muP multiplies a group's rate by."""
    return 1 / group.get("width_mult", 1)


def _current(s: Settings) -> Curve:
    peak, floor, warmup, end = float(s["start_lr"]), s["min_lr"], s["warmup_iter"], s["total_iters"]
    decay = annealing.iteration_decay(s, warmup, end, cosine_floor=floor)
    if warmup <= 0:
        return Curve.of(decay)
    first = phases.constant(peak / warmup).through(min(1, warmup))
    return Curve.of(first, phases.line(0, 0, warmup, peak).through(warmup), decay)


def _offer(o: Outline) -> Offers:
    def settings(style: str, end: float) -> dict[str, Any]:
        floor = o.floor if o.fall else 0.0
        return {
            "start_lr": o.peak,
            "warmup_iter": o.warmup,
            "total_iters": end,
            "decay_style": style,
            "min_lr": floor,
        }

    if not o.fall:
        yield settings("constant", o.fall_end)
    yield settings("linear", o.reaches(0))
    yield settings("cosine", o.fall_end)
    yield settings("exponential", snap(o.warmup + o.half_life * annealing.HALF_LIVES))


_FIELDS: dict[str, Any] = {**annealing.V1_FIELDS, "defaults": {"min_lr": 0.0, "use_mup": False}}

ANNEALING = NeoX("neox.AnnealingLR", _current, _offer, **_FIELDS)
EARLIER = NeoX("neox.AnnealingLR_v1", annealing.v1_rate, aliases=("v1", "legacy", "earlier"), **_FIELDS)
