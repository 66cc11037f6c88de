"""torchtitan's scheduler, whose state does not record the curve."""

from __future__ import annotations

from typing import Any, ClassVar

from lrshim.errors import require
from lrshim.frameworks.torch import resuming
from lrshim.frameworks.torch.lambda_lr import LambdaFactory
from lrshim.run.scheduler import Parsed, Scheduler, Settings, amount
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve

_DECAYS = {"linear": phases.line, "sqrt": phases.root, "cosine": phases.cosine}
DEFAULTS = {"warmup_steps": 200, "decay_ratio": None, "decay_type": "linear", "min_lr_factor": 0.0}
#: The name of min_lr_factor in 0.1.
OLD_MIN_LR_KEY = "lr_min"


def _factor(s: Settings) -> Curve:
    total = s["total_steps"]
    warmup = min(int(s["warmup_steps"]), total)
    length = total - warmup if s["decay_ratio"] is None else min(round(total * s["decay_ratio"]), total - warmup)
    floor = s["min_lr_factor"] if length else 1.0
    rise = phases.line(-1, 0, warmup - 1, 1).before(warmup - 1)
    fall = _DECAYS[s["decay_type"]](total - length, 1, total, floor).before(total)
    return Curve.of(rise, phases.constant(1).before(total - length), fall, phases.constant(floor))


class _Titan(Scheduler):
    group_keys: ClassVar[tuple[str, ...]] = ("initial_lr",)
    choices = {"decay_type": tuple(_DECAYS)}  # noqa: RUF012
    modules = ("torchtitan.",)
    launcher = resuming.PartialLoader()

    def rate(self, settings: Settings, group: Settings) -> Curve:
        return self.shape(settings).scaled(group["initial_lr"])

    def check(self, settings: Settings) -> None:
        require(settings["total_steps"] >= 1, "total_steps must be positive")

    def normalised(self, settings: Settings) -> dict[str, Any]:
        return {"min_lr_factor" if name == OLD_MIN_LR_KEY else name: value for name, value in settings.items()}

    def settings_of(self, live: object) -> None:
        return None


class _Container(_Titan):
    """From 0.3 the container saves only its position."""

    def matches(self, state: Settings) -> bool:
        return state.keys() == {"last_epoch"}

    def parse(self, state: Settings) -> Parsed:
        return Parsed(amount(state["last_epoch"], "last_epoch"))


class _WholeState(_Titan, LambdaFactory):
    """Up to 0.2 the container saves the whole state of its first LambdaLR."""


_FIELDS: dict[str, Any] = {
    "required": ("total_steps",),
    "defaults": DEFAULTS,
    "unsaved": ("warmup_steps",),
    "ends_at": "total_steps",
}
SCHEDULER = _Container("torchtitan.LRSchedulersContainer", _factor, **_FIELDS)
WHOLE_STATE = _WholeState(
    "torchtitan.build_lr_schedulers",
    _factor,
    aliases=(SCHEDULER.class_name,),
    partial_of="linear_warmup_stable_decay",
    told_by_keys=False,
    **_FIELDS,
)
