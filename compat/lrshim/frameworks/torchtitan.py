"""torchtitan's scheduler, its config and its checkpoint, which does not record the curve."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from lrshim.errors import require
from lrshim.formats import dcp
from lrshim.formats.scalars import as_count
from lrshim.frameworks.torch import processes, resuming
from lrshim.frameworks.torch.lambda_lr import LambdaFactory
from lrshim.run import assembly, contents, facts
from lrshim.run.arguments import UNSET, Arguments, Load, Recipes
from lrshim.run.checkpoint import Checkpoint
from lrshim.run.facts import Fact
from lrshim.run.framework import Framework
from lrshim.run.given import Given
from lrshim.run.launch_kind import LaunchKind
from lrshim.run.scheduler import Parsed, Scheduler, Settings, amount
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve

_DECAYS = {"linear": phases.line, "sqrt": phases.root, "cosine": phases.cosine}
_DEFAULTS = {"warmup_steps": 200, "decay_ratio": None, "decay_type": "linear", "min_lr_factor": 0.0}
#: The name of min_lr_factor in 0.1.
_OLD_FLOOR = "lr_min"
_EXCLUDABLE = {"optimizer": resuming.OPTIMIZER, "dataloader": resuming.DATA, "train_state": resuming.STEP}
_STEP = "train_state.step"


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
        return {"min_lr_factor" if name == _OLD_FLOOR else name: value for name, value in settings.items()}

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
    "defaults": _DEFAULTS,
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


class _Job:
    """One launch's config. From 0.4 it has the sections `optim` and `checkpointer`."""

    def __init__(self, args: Arguments) -> None:
        self.args = args
        self.prefix = "optim." if args.has("optim.lr_scheduler", "optim.optimizer") else ""
        self.saving = "checkpointer" if args.has("checkpointer") else "checkpoint"

    def value(self, path: str, default: Any = None) -> Any:
        """From 0.3, --config names a Python function, which can set anything that the flags leave out."""
        if self.args.has_flag("module") and not self.args.has(path):
            self.args.unknown(
                f"{path} may be set by the Python function that --config names, which lrshim does not run"
            )
        return self.args.get(path, default)

    def setting(self, name: str) -> Any:
        section = f"{self.prefix}lr_scheduler."
        if name == "min_lr_factor" and self.args.has(section + _OLD_FLOOR):
            floor = self.args.number(section + _OLD_FLOOR)
            if self.args.get(section + name) not in (None, floor):
                self.args.unknown(f"{_OLD_FLOOR} and {name} differ, and each release reads only one of them")
            return floor
        value = self.value(section + name, _DEFAULTS[name])
        return UNSET if value in (None, "None") else value

    def total(self) -> Any:
        stated = self.value(f"{self.prefix}lr_scheduler.total_steps")
        return self.args.need("training.steps") if stated in (None, "None") else stated

    def batch_size(self) -> Any:
        size = self.args.count("training.global_batch_size")
        return size if size and size > 0 else None

    def switch(self, *names: str) -> bool | None:
        """Return a checkpoint setting under any of its names, or None if it is not set. `--no-NAME` turns it off."""
        own = self.args.section(self.saving)
        if own.has(*(f"no_{name}" for name in names)):
            return False
        return next((own.is_on(name) for name in names if own.has(name)), None)

    def is_enabled(self) -> bool | None:
        """None for a config file that leaves checkpoints off, since a flag may turn them on."""
        stated = True if self.saving == "checkpointer" else self.switch("enable", "enable_checkpoint")
        is_whole_command = bool(self.args.program) and not self.args.has_flag("module")
        return False if stated is None and is_whole_command else stated

    def own_folder(self) -> str:
        args = self.args
        default = "torchtitan/outputs" if args.has("checkpoint.enable_checkpoint") else "outputs"
        stated = args.text("job.dump_folder") or args.text("output_dir")
        folder = os.path.join(
            stated or str(self.value("dump_folder", default)), args.text(f"{self.saving}.folder", "checkpoint")
        )
        step = args.count("resume_step", args.count(f"{self.saving}.load_step", -1))
        return folder if step < 0 else os.path.join(folder, f"step-{step}")

    def load(self) -> Load:
        if not self.is_enabled():
            return Load(f"{self.saving}.enable", False, None)
        own = resuming.from_folder("dump_folder", self.own_folder)
        initial = self.args.load(f"{self.saving}.initial_load_path")
        names_a_step = self.args.count(f"{self.saving}.load_step", -1) >= 0
        return initial if initial and not names_a_step and resuming.takes_fallback(own, "step-*", initial) else own

    def excluded(self) -> list[str]:
        listed = self.args.get(f"{self.saving}.exclude_from_loading") or []
        return list(map(str, listed)) if isinstance(listed, list) else str(listed).replace(",", " ").split()

    def skips_scheduler(self) -> str | None:
        if self.is_enabled() is False:
            return f"{self.saving}.enable switched off"
        if "lr_scheduler" in self.excluded():
            return f"lr_scheduler in {self.saving}.exclude_from_loading"
        if self.args.count(f"{self.saving}.load_step") == 0:
            return f"{self.saving}.load_step=0"
        is_model_only = self.switch("initial_load_model_only", "initial_load_model_weights_only") is not False
        if is_model_only and self.load().setting.endswith("initial_load_path"):
            return f"{self.saving}.initial_load_path with initial_load_model_only left on"
        return None

    def skips_state(self) -> list[resuming.Skipped]:
        names = [name for name in self.excluded() if name in _EXCLUDABLE]
        return [(f"{name} in {self.saving}.exclude_from_loading", _EXCLUDABLE[name]) for name in names]

    def asked(self, name: str) -> Any:
        """Return an optimizer setting that the load replaces. From 0.3 the launch's own peak is kept."""
        if name == "lr":
            is_replaced = self.args.saved.get("scheduler") == WHOLE_STATE.name
        else:
            is_replaced = "optimizer" not in self.excluded()
        return self.args.number(f"{self.prefix}optimizer.{name}") if is_replaced else None

    def recipes(self) -> Recipes:
        args = self.args
        recipes: Recipes = {
            "scheduler": lambda: SCHEDULER.name,
            **{f"settings.{name}": partial(self.setting, name) for name in _DEFAULTS},
            "settings.total_steps": self.total,
            "until": partial(args.count, "training.steps"),
            "lr": partial(args.number, f"{self.prefix}optimizer.lr"),
            "batch_size": self.batch_size,
        }
        if not resuming.is_checked(args):
            return recipes
        return {
            **recipes,
            **{f"asks.{name}": partial(self.asked, name) for name in ("lr", "beta1", "beta2", "eps", "weight_decay")},
            "load": self.load,
            "ranks": partial(processes.started, args),
            "skips_scheduler": self.skips_scheduler,
            resuming.SKIPS_STATE: self.skips_state,
        }


def _recognises(args: Arguments) -> bool:
    if args.has("job.config_file"):
        return True
    return args.has("training.steps") and args.has("lr_scheduler", "optim.lr_scheduler", "parallelism", "job")


_KEYS = (*(f"lr_scheduler.{name}" for name in (*SCHEDULER.parameters, _OLD_FLOOR)), "optimizer.*", "ema.*")
LAUNCH = LaunchKind(
    "torchtitan",
    _recognises,
    lambda args: _Job(args).recipes(),
    (*_KEYS, *(f"optim.{k}" for k in _KEYS), "training.steps", "profiler.*", "profiling.*", "parallelism.*", "config"),
    program=r"torchtitan[./]train\b",
)


class _Saved(Checkpoint):
    precedence = 47

    @classmethod
    def at(cls, folder: Path, given: Given) -> Checkpoint | None:
        if not dcp.is_distributed(folder):
            return None
        index = dcp.Index(folder)
        if not {_STEP, "lr_scheduler.last_epoch"} <= index.places.keys():
            return None
        held = assembly.of_one(contents.of_file(folder))
        step = index.item(_STEP)
        progress = held.progress.counting(_STEP, iteration=as_count(step.plain(step.root)))
        # A fork may have a scheduler of its own, so --scheduler outranks this.
        names = [scheduler.name for scheduler in (SCHEDULER, WHOLE_STATE) if scheduler.matches(held.slot.state or {})]
        named = {"scheduler": Fact(names[0], "the checkpoint's layout", assumed=True)} if names else {}
        launch = facts.joined(held.launch, named)
        return cls(**vars(replace(held, progress=progress, launch=launch, own_loop=True)), root=folder)


FRAMEWORK = Framework((SCHEDULER, WHOLE_STATE), (LAUNCH,), aliases=("titan",), layouts=lambda: (_Saved,))
