"""GPT-NeoX's AnnealingLR, which saves the keys of Megatron's first AnnealingLR but has changed its formula."""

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


class _ConfigLauncher(Launcher):
    """GPT-NeoX's launcher, which builds the scheduler from a YAML config."""

    def launch(self, setup: Setup) -> dict[str, Any] | None:
        settings = setup.settings
        end = settings["total_iters"]
        if not is_whole(end):
            return None
        warmup = settings["warmup_iter"] / end
        config = {
            "optimizer": {"params": {"lr": settings["start_lr"]}},
            "min_lr": settings["min_lr"],
            "lr_decay_style": settings["decay_style"],
            "lr_decay_iters": end,
            "warmup": warmup,
        }
        if setup.last:
            config["train_iters"] = round(setup.last) + setup.skipped.steps
        if warmup * end != settings["warmup_iter"]:
            # The fraction misses the warm-up's length by rounding, which would fail NeoX's equality check on loading.
            config["use_checkpoint_lr_scheduler"] = True
        return config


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
    """Return the factor by which muP multiplies a group's learning rate."""
    return 1 / group.get("width_mult", 1)


def _current_lr_curve(settings: Settings) -> Curve:
    peak, min_lr = float(settings["start_lr"]), settings["min_lr"]
    warmup, end = settings["warmup_iter"], settings["total_iters"]
    decay = annealing.iteration_decay(settings, warmup, end, cosine_min_lr=min_lr)
    if warmup <= 0:
        return Curve.of(decay)
    first = phases.constant(peak / warmup).through(min(1, warmup))
    return Curve.of(first, phases.line(0, 0, warmup, peak).through(warmup), decay)


def _propose(outline: Outline) -> Proposals:
    def proposal(style: str, end: float) -> dict[str, Any]:
        min_lr = outline.floor if outline.fall else 0.0
        return {
            "start_lr": outline.peak,
            "warmup_iter": outline.warmup,
            "total_iters": end,
            "decay_style": style,
            "min_lr": min_lr,
        }

    if not outline.fall:
        yield proposal("constant", outline.fall_end)
    yield proposal("linear", outline.reaches(0))
    yield proposal("cosine", outline.fall_end)
    yield proposal("exponential", snap(outline.warmup + outline.half_life * annealing.HALF_LIVES))


# The two formulas have the same attributes and keys, so the saved learning rate or the user decides between them.
_CURRENT = _Formula("neox.AnnealingLR", _current_lr_curve, use_mup=False)
_EARLIER = _Formula("neox.AnnealingLR_v1", annealing.v1_lr_curve, use_mup=False)
_STATE = annealing.V1State(_CURRENT)

ANNEALING = Scheduler(
    _CURRENT, _STATE, annealing.LiveV1(_CURRENT, "use_mup"), _Target(_STATE, _propose), _ConfigLauncher()
)
EARLIER = Scheduler(
    _EARLIER,
    annealing.V1State(_EARLIER),
    annealing.LiveV1(_EARLIER, "use_mup"),
    launcher=_ConfigLauncher(),
    aliases=("v1", "legacy", "earlier"),
)

SCHEDULERS = (ANNEALING, EARLIER)
