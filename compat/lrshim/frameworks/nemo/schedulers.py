"""NeMo 2's CosineAnnealing, whose state has the whole curve. A source only."""

from __future__ import annotations

from dataclasses import replace

from lrshim.errors import require
from lrshim.frameworks.torch.style import TorchStyle
from lrshim.run.framework import Framework
from lrshim.run.scheduler import Parsed, Settings
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve


def _rate(s: Settings) -> Curve:
    peak, warmup, end = s["initial_lr"], s["warmup_steps"], s["max_steps"] - s["constant_steps"]
    rise = phases.line(0 if s["constant_steps"] else -1, 0, warmup, peak).through(warmup if warmup else -1)
    return Curve.of(rise, phases.cosine(warmup, peak, end, s["min_lr"]).through(end), phases.constant(s["min_lr"]))


class _CosineAnnealing(TorchStyle):
    modules = ("nemo.",)

    def matches(self, state: Settings) -> bool:
        return state.keys() >= {"last_epoch", "decay_steps", *self.parameters}

    def parse(self, state: Settings) -> Parsed:
        saved = super().parse(state)
        lengths = [saved.settings[name] for name in ("max_steps", "constant_steps", "warmup_steps")]
        self.check_values(saved.settings)
        require(
            state["decay_steps"] == lengths[0] - sum(lengths[1:]), "Its rate was reset. Give a CSV table of its rates"
        )
        # With constant steps, every group follows the first.
        return replace(saved, groups=saved.groups[:1] * len(saved.groups)) if lengths[1] else saved


COSINE = _CosineAnnealing(
    "nemo.CosineAnnealing",
    _rate,
    required=("max_steps",),
    defaults={"warmup_steps": 0, "constant_steps": 0, "min_lr": 0.0},
    ends_at="max_steps",
)
FRAMEWORK = Framework((COSINE,))
