"""Reads torchtitan's job config and its flags."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

from lrshim.errors import Problem
from lrshim.frameworks.torch import processes, resuming
from lrshim.frameworks.torchtitan.schedulers import DEFAULTS, OLD_MIN_LR_KEY, SCHEDULER, WHOLE_STATE
from lrshim.launch import changes
from lrshim.launch.arguments import NONE, Arguments
from lrshim.launch.kinds import LaunchKind
from lrshim.run.config import Load, ResumeFacts, TrainingConfig

_EXCLUDABLE = {"optimizer": resuming.OPTIMIZER, "dataloader": resuming.DATA, "train_state": resuming.STEP}


class _Job:
    """One launch's config. From 0.4, a config has the sections `optim` and `checkpointer`."""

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
        if name == "min_lr_factor" and self.args.has(section + OLD_MIN_LR_KEY):
            floor = self.args.number(section + OLD_MIN_LR_KEY)
            if self.args.get(section + name) not in (None, floor):
                self.args.unknown(f"{OLD_MIN_LR_KEY} and {name} differ, and each release reads only one of them")
            return floor
        value = self.value(section + name, DEFAULTS[name])
        return NONE if value in (None, "None") else value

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
        is_whole_command = bool(self.args.program_name) and not self.args.has_flag("module")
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

    def skipped_state(self) -> list[Problem]:
        names = [name for name in self.excluded() if name in _EXCLUDABLE]
        return [
            changes.skipped_state(f"{name} in {self.saving}.exclude_from_loading", _EXCLUDABLE[name]) for name in names
        ]

    def overwritten(self, name: str) -> Any:
        """Return an optimizer setting that the load replaces. From 0.3 the launch's own peak is kept."""
        if name == "lr":
            is_replaced = self.args.saved.scheduler.value == WHOLE_STATE.name
        else:
            is_replaced = "optimizer" not in self.excluded()
        return self.args.number(f"{self.prefix}optimizer.{name}") if is_replaced else None

    def read(self) -> TrainingConfig:
        args = self.args
        scheduler_args = {name: args.fact(self.setting, name) for name in DEFAULTS}
        config = TrainingConfig(
            scheduler=args.stated(SCHEDULER.name),
            scheduler_args={**scheduler_args, "total_steps": args.fact(self.total)},
            until=args.fact(args.count, "training.steps"),
            lr=args.fact(args.number, f"{self.prefix}optimizer.lr"),
            batch_size=args.fact(self.batch_size),
        )
        if not args.is_resuming:
            return config
        hyperparameters = ("lr", "beta1", "beta2", "eps", "weight_decay")
        resume = ResumeFacts(
            load=args.fact(self.load),
            skips_scheduler=args.fact(lambda: resuming.skip_if(self.skips_scheduler())),
            skipped_state=args.fact(self.skipped_state),
            overwritten={name: args.fact(self.overwritten, name) for name in hyperparameters},
        )
        return replace(config, ranks=args.fact(processes.started, args), resume=resume)


def _recognises(args: Arguments) -> bool:
    if args.has("job.config_file"):
        return True
    return args.has("training.steps") and args.has("lr_scheduler", "optim.lr_scheduler", "parallelism", "job")


_KEYS = (
    *(f"lr_scheduler.{name}" for name in (*SCHEDULER.formula.setting_names, OLD_MIN_LR_KEY)),
    "optimizer.*",
    "ema.*",
)
LAUNCH = LaunchKind(
    "torchtitan",
    _recognises,
    lambda args: _Job(args).read(),
    (*_KEYS, *(f"optim.{k}" for k in _KEYS), "training.steps", "profiler.*", "profiling.*", "parallelism.*", "config"),
    program=r"torchtitan[./]train\b",
)
