"""torchtitan's scheduler, whose state does not record the curve."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar

from lrshim.errors import require
from lrshim.frameworks.torch.lambda_lr import LambdaFormula, UnreadableLambda, lambda_scheduler
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve
from lrshim.schedule.values import Aside
from lrshim.scheduler import (
    Formula,
    Launcher,
    LiveObject,
    Parsed,
    Proposals,
    SavedState,
    Scheduler,
    Settings,
    Setup,
    Target,
)
from lrshim.scheduler.saved import require_number

if TYPE_CHECKING:
    from lrshim.schedule.outline import Outline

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


def _propose(outline: Outline) -> Proposals:
    # The warm-up reaches the peak on its last step, which is one step earlier than most warm-ups do.
    warmup = round(outline.rise_end) + 1 if outline.rise else 0
    if not outline.fall:
        yield {"total_steps": max(warmup, round(outline.last)), "warmup_steps": warmup, "decay_ratio": 0.0}
        return
    start, total = round(outline.fall_start), round(outline.fall_end)
    own = {"1-sqrt": "sqrt"}.get(outline.fall, outline.fall)
    for decay in [own] if own in _DECAYS else _DECAYS:
        common = {"total_steps": total, "decay_type": decay, "min_lr_factor": outline.ratio(outline.bottom)}
        yield {**common, "warmup_steps": warmup or start}
        yield {**common, "warmup_steps": warmup, "decay_ratio": (total - start) / total}


class _Target(Target):
    allows_fractional_counter = has_adapter = False

    def state_dict(self, setup: Setup) -> dict[str, Any]:
        return {"last_epoch": round(setup.counter)}

    def advice(self, setup: Setup) -> Iterable[str]:
        yield Aside("torchtitan takes these settings as LRSchedulersContainer.Config, and builds the scheduler itself.")


class _Launcher(Launcher):
    """Spells the settings as the config of torchtitan 0.4 has them."""

    CONFIG = "The settings of torchtitan's config:"
    ends_the_run = True
    inexact_advice = (
        "torchtitan has a linear warm-up that reaches the peak one step earlier than most, a plateau, and one linear, "
        "cosine or square-root decay. A checkpoint from after the warm-up may fit, and --end with --decay gives the "
        "run a decay that does."
    )

    def launch(self, setup: Setup) -> dict[str, Any] | None:
        settings = setup.settings
        # torchtitan takes a checkpoint of step 0 for a seed checkpoint, and loads only its weights.
        is_a_seed = setup.step and not setup.counter and not setup.fresh
        if is_a_seed or max(settings["min_lr_factor"], settings["decay_ratio"] or 0) > 1:
            return None
        scheduler = {name: settings[name] for name in _FORMULA.setting_names}
        optimizers = [{"lr": lr} for lr in dict.fromkeys(setup.base_lrs)]
        return {
            "optim": {"lr_scheduler": scheduler, "optimizer": {"optimizers": optimizers}},
            "training": {"steps": round(setup.last or settings["total_steps"])},
        }

    def optimizer(self, settings: Settings) -> dict[str, Any]:
        """Each of torchtitan's optimizers has settings of its own, which a load replaces with the saved ones."""
        return {}

    def iteration(self, setup: Setup) -> int:
        """The position in the data does not depend on the step, so steps that were skipped do not count."""
        return round(setup.counter)


_FORMULA = _Formula("torchtitan.LRSchedulersContainer")
_STATE = _PositionState(_FORMULA, unsaved=("warmup_steps",))
SCHEDULER = Scheduler(
    _FORMULA, _STATE, _LiveContainer(_FORMULA, ("torchtitan.",)), _Target(_STATE, _propose), _Launcher()
)
WHOLE_STATE = lambda_scheduler(
    _LambdaFormula("torchtitan.build_lr_schedulers"),
    None,
    SCHEDULER.class_name,
    modules=("torchtitan.",),
    partial_of="linear_warmup_stable_decay",
    live=UnreadableLambda,
    unsaved=("warmup_steps",),
    identified_by_keys=False,
)

SCHEDULERS = (SCHEDULER, WHOLE_STATE)
