"""torchtitan's scheduler, whose state does not record the curve."""

from __future__ import annotations

from typing import Any, ClassVar

from lrshim.errors import require
from lrshim.frameworks.torch.lambda_lr import LambdaFormula, UnreadableLambda, lambda_scheduler
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve
from lrshim.scheduler import Formula, LiveObject, Parsed, SavedState, Scheduler, Settings
from lrshim.scheduler.saved import require_number

_DECAYS = {"linear": phases.line, "sqrt": phases.root, "cosine": phases.cosine}
DEFAULTS = {"warmup_steps": 200, "decay_ratio": None, "decay_type": "linear", "min_lr_factor": 0.0}
#: The name of min_lr_factor in torchtitan 0.1.
OLD_MIN_LR_KEY = "lr_min"


def _factor(settings: Settings) -> Curve:
    total = settings["total_steps"]
    warmup = min(int(settings["warmup_steps"]), total)
    length = (
        total - warmup
        if settings["decay_ratio"] is None
        else min(round(total * settings["decay_ratio"]), total - warmup)
    )
    min_factor = settings["min_lr_factor"] if length else 1.0
    rise = phases.line(-1, 0, warmup - 1, 1).before(warmup - 1)
    fall = _DECAYS[settings["decay_type"]](total - length, 1, total, min_factor).before(total)
    return Curve.of(rise, phases.constant(1).before(total - length), fall, phases.constant(min_factor))


class _Formula(Formula):
    group_keys: ClassVar[tuple[str, ...]] = ("initial_lr",)
    choices = {"decay_type": tuple(_DECAYS)}  # noqa: RUF012

    def __init__(self, name: str) -> None:
        super().__init__(name, _factor, required=("total_steps",), defaults=DEFAULTS, end_setting="total_steps")

    def lr_curve(self, settings: Settings, group: Settings) -> Curve:
        return self.shape(settings).scaled(group["initial_lr"])

    def check_constraints(self, settings: Settings) -> None:
        require(settings["total_steps"] >= 1, "total_steps must be positive")

    def normalise(self, settings: Settings) -> dict[str, Any]:
        return {"min_lr_factor" if name == OLD_MIN_LR_KEY else name: value for name, value in settings.items()}


class _LambdaFormula(_Formula, LambdaFormula):
    """The same formula for torchtitan 0.2 and earlier, which saves the whole state dict of its first LambdaLR."""


class _PositionState(SavedState):
    """The state dict of torchtitan 0.3 and later, which holds only the position."""

    def matches(self, state: Settings) -> bool:
        return state.keys() == {"last_epoch"}

    def parse(self, state: Settings) -> Parsed:
        return Parsed(require_number(state["last_epoch"], "last_epoch"))


class _LiveContainer(LiveObject):
    def read_settings(self, live: object) -> None:
        return None


_FORMULA = _Formula("torchtitan.LRSchedulersContainer")
SCHEDULER = Scheduler(
    _FORMULA,
    _PositionState(_FORMULA, unsaved=("warmup_steps",)),
    _LiveContainer(_FORMULA, ("torchtitan.",)),
)
WHOLE_STATE = lambda_scheduler(
    _LambdaFormula("torchtitan.build_lr_schedulers"),
    None,
    SCHEDULER.class_name,
    modules=("torchtitan.",),
    partial_of="linear_warmup_stable_decay",
    live=UnreadableLambda,
    launcher=SCHEDULER.launcher,
    unsaved=("warmup_steps",),
    identified_by_keys=False,
)

SCHEDULERS = (SCHEDULER, WHOLE_STATE)
