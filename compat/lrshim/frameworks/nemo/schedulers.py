"""NeMo 2's CosineAnnealing, whose state dict holds the whole curve. lrshim reads it, but does not export to it."""

from __future__ import annotations

from dataclasses import replace

from lrshim.errors import require
from lrshim.frameworks.torch.style import LRSchedulerFormula, LRSchedulerState
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve
from lrshim.scheduler import LiveObject, Parsed, Scheduler, Settings


def _lr_curve(settings: Settings) -> Curve:
    peak, warmup, end = (
        settings["initial_lr"],
        settings["warmup_steps"],
        settings["max_steps"] - settings["constant_steps"],
    )
    rise = phases.line(0 if settings["constant_steps"] else -1, 0, warmup, peak).through(warmup if warmup else -1)
    return Curve.of(
        rise, phases.cosine(warmup, peak, end, settings["min_lr"]).through(end), phases.constant(settings["min_lr"])
    )


class _State(LRSchedulerState):
    def matches(self, state: Settings) -> bool:
        return state.keys() >= {"last_epoch", "decay_steps", *self.formula.setting_names}

    def parse(self, state: Settings) -> Parsed:
        parsed = super().parse(state)
        settings = parsed.settings
        self.formula.check_values(settings)
        decay_steps = settings["max_steps"] - (settings["constant_steps"] + settings["warmup_steps"])
        require(
            state["decay_steps"] == decay_steps,
            "The scheduler's learning rate was reset. Give a CSV table of its learning rates",
        )
        if settings["constant_steps"]:  # NeMo then gives every group the first group's learning rate
            return replace(parsed, groups=parsed.groups[:1] * len(parsed.groups))
        return parsed


_FORMULA = LRSchedulerFormula(
    "nemo.CosineAnnealing",
    _lr_curve,
    required=("max_steps",),
    defaults={"warmup_steps": 0, "constant_steps": 0, "min_lr": 0.0},
    end_setting="max_steps",
)
SCHEDULERS = (Scheduler(_FORMULA, _State(_FORMULA), LiveObject(_FORMULA, ("nemo.",))),)
