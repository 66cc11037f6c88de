"""GPT-NeoX's AnnealingLR, which keeps the keys of Megatron's first and has changed its formula."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lrshim.errors import require
from lrshim.frameworks.megatron import annealing
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve
from lrshim.schedule.values import is_whole, snap, tidy
from lrshim.scheduler import (
    Launcher,
    Proposals,
    Scheduler,
    Settings,
    Setup,
)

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


class _Formula(annealing.V1Formula):
    group_keys = ("width_mult",)
    free_form = {**annealing.V1Formula.free_form, "use_mup": "true or false"}  # noqa: RUF012

    def lr_curve(self, settings: Settings, group: Settings) -> Curve:
        return self.shape(settings).scaled(width_scale(group) if settings["use_mup"] else 1)


class _Target(annealing.MegatronTarget):
    def stock_lr_curve(self, setup: Setup, group: Settings) -> Curve:
        require(setup.settings["total_iters"] != setup.settings["warmup_iter"], "The stock class divides by zero")
        return super().stock_lr_curve(setup, group)

    def extend_to_groups(
        self, settings: Settings, outlines: Sequence[Outline]
    ) -> tuple[Settings, list[dict[str, Any]]]:
        peaks = [outline.peak for outline in outlines]
        if len(set(peaks)) == 1 or not all(peaks):
            return super().extend_to_groups(settings, outlines)
        return {**settings, "use_mup": True}, [{"width_mult": tidy(settings["start_lr"] / peak)} for peak in peaks]

    def constructor_arguments(self, setup: Setup) -> dict[str, Any]:
        return {**super().constructor_arguments(setup), "last_iter": 0}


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


def _propose(o: Outline) -> Proposals:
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


# The two formulas have the same attributes and keys, so the saved learning rate or the user decides between them.
_CURRENT = _Formula("neox.AnnealingLR", _current, use_mup=False)
_EARLIER = _Formula("neox.AnnealingLR_v1", annealing.v1_rate, use_mup=False)
_STATE = annealing.V1State(_CURRENT)

ANNEALING = Scheduler(_CURRENT, _STATE, annealing.LiveV1(_CURRENT, "use_mup"), _Target(_STATE, _propose), _Config())
EARLIER = Scheduler(
    _EARLIER,
    annealing.V1State(_EARLIER),
    annealing.LiveV1(_EARLIER, "use_mup"),
    launcher=_Config(),
    aliases=("v1", "legacy", "earlier"),
)

SCHEDULERS = (ANNEALING, EARLIER)
