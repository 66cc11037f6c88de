"""torchtitan's scheduler and its config. Its checkpoint is a distributed one that has only the position."""

from __future__ import annotations

from functools import partial

from lrshim.errors import require
from lrshim.run.arguments import UNSET, Arguments, Recipes
from lrshim.run.framework import Framework
from lrshim.run.launch_kind import LaunchKind
from lrshim.run.scheduler import Parsed, Scheduler, Settings, amount
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve

_DECAYS = {"linear": phases.line, "sqrt": phases.root, "cosine": phases.cosine}
_DEFAULTS = {"warmup_steps": 200, "decay_ratio": None, "decay_type": "linear", "min_lr_factor": 0.0}


def _rate(s: Settings) -> Curve:
    total = s["total_steps"]
    warmup = min(int(s["warmup_steps"]), total)
    length = total - warmup if s["decay_ratio"] is None else min(round(total * s["decay_ratio"]), total - warmup)
    floor = s["min_lr_factor"] if length else 1.0
    rise = phases.line(-1, 0, warmup - 1, 1).before(warmup - 1)
    fall = _DECAYS[s["decay_type"]](total - length, 1, total, floor).before(total)
    return Curve.of(rise, phases.constant(1).before(total - length), fall, phases.constant(floor)).scaled(
        s["initial_lr"]
    )


class _Container(Scheduler):
    group_keys = ("initial_lr",)
    choices = {"decay_type": tuple(_DECAYS)}  # noqa: RUF012
    modules = ("torchtitan.",)

    def check(self, settings: Settings) -> None:
        require(settings["total_steps"] >= 1, "total_steps must be positive")

    def matches(self, state: Settings) -> bool:
        return state.keys() == {"last_epoch"}

    def parse(self, state: Settings) -> Parsed:
        return Parsed(amount(state["last_epoch"], "last_epoch"))

    def settings_of(self, live: object) -> None:
        return None


SCHEDULER = _Container(
    "torchtitan.LRSchedulersContainer",
    _rate,
    required=("total_steps",),
    defaults=_DEFAULTS,
    unsaved=("warmup_steps",),
    ends_at="total_steps",
)


def _prefix(args: Arguments) -> str:
    """From 0.4 both sections are under `optim`."""
    return "optim." if args.has("optim.lr_scheduler", "optim.optimizer") else ""


def _recipes(args: Arguments) -> Recipes:
    own = args.section(_prefix(args) + "lr_scheduler")

    def setting(name: str) -> object:
        value = own.get(name, _DEFAULTS[name])
        return UNSET if value is None else value

    def batch_size() -> object:
        size = args.count("training.global_batch_size")
        return size if size and size > 0 else None

    return {
        "scheduler": lambda: SCHEDULER.name,
        **{f"settings.{name}": partial(setting, name) for name in _DEFAULTS},
        "settings.total_steps": lambda: own.count("total_steps") or args.need("training.steps"),
        "until": partial(args.count, "training.steps"),
        "lr": partial(args.number, _prefix(args) + "optimizer.lr"),
        "batch_size": batch_size,
    }


_KEYS = (*(f"lr_scheduler.{name}" for name in SCHEDULER.parameters), "optimizer.*", "ema.*")
LAUNCH = LaunchKind(
    "torchtitan",
    lambda args: args.has("training.steps") and args.has("lr_scheduler", "optim.lr_scheduler", "parallelism", "job"),
    _recipes,
    (*_KEYS, *(f"optim.{key}" for key in _KEYS), "training.steps", "profiler.*", "profiling.*", "parallelism.*"),
)
FRAMEWORK = Framework((SCHEDULER,), (LAUNCH,), aliases=("titan",))
