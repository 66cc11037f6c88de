"""Reads torchtitan's job config and its flags."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from lrshim.errors import Problem
from lrshim.frameworks.torch import processes, resuming
from lrshim.frameworks.torchtitan import model_settings
from lrshim.frameworks.torchtitan.schedulers import DEFAULTS, OLD_MIN_LR_KEY, SCHEDULER, WHOLE_STATE
from lrshim.launch import changes
from lrshim.launch.arguments import NONE, Arguments
from lrshim.launch.kinds import LaunchKind
from lrshim.run.config import Load, ResumeFacts, TrainingConfig
from lrshim.run.facts import ABSENT, Fact, Facts

#: torchtitan always clips, and a `max_norm` of 0 would clear every gradient. No gradient has this norm.
NO_CLIPPING = 1e15
DTYPES = {"bf16": "bfloat16", "fp32": "float32"}
_EXCLUDABLE = {"optimizer": resuming.OPTIMIZER, "dataloader": resuming.DATA, "train_state": resuming.STEP}


@dataclass(frozen=True, eq=False, repr=False)
class TitanFacts(Facts):
    #: What `model_settings.of_job` returns.
    model: Fact[Mapping[str, Any]] = ABSENT
    #: The samples of one data-parallel rank in a step, if the config leaves the global batch to the number of ranks.
    rank_batch_size: Fact[int] = ABSENT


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
        size = self.args.count("training.global_batch_size") or self.samples_in("num_tokens_per_train_step")
        return size if size and size > 0 else None

    def samples_in(self, name: str) -> Any:
        """From 0.4 a batch is a number of tokens. A sample is then one context of the full length."""
        tokens, length = (self.args.count(f"training.{key}") for key in (name, "max_context_length"))
        return tokens // length if tokens and length and tokens % length == 0 else None

    def rank_batch_size(self) -> Any:
        args = self.args
        is_pipelined = args.count("parallelism.pipeline_parallel_degree", 1) > 1
        passes = args.count("parallelism.num_pp_microbatches", 1) if is_pipelined else 1
        size = self.samples_in("num_tokens_per_microbatch_per_dp_rank")
        return None if self.batch_size() else args.count("training.local_batch_size") or (size and size * passes)

    def lr(self) -> Any:
        """From 0.3 the config lists an optimizer for each pattern of names. Only a launch's may have several peaks."""
        listed = self.args.get("optim.optimizer.optimizers") or self.args.get("optimizer.param_groups")
        if not isinstance(listed, list):
            return self.args.number(f"{self.prefix}optimizer.lr")
        entries = (Arguments(entry) for entry in listed if isinstance(entry, Mapping))
        peaks = list(dict.fromkeys(own.number("lr", own.number("optimizer_kwargs.lr")) for own in entries))
        if None in peaks or not peaks:
            return None
        return peaks[0] if len(peaks) == 1 else peaks if self.args.is_resuming else None

    @property
    def clipping_key(self) -> str:
        return "optim.max_norm" if self.prefix else "training.max_norm"

    def clipping(self) -> Any:
        norm = self.args.number(self.clipping_key)
        if norm is None and not self.is_the_recipes:
            norm = self.value(self.clipping_key, 1.0)
        return 0.0 if norm and norm >= NO_CLIPPING else norm

    def precision(self) -> str | None:
        dtype = self.value("training.mixed_precision_param", None if self.is_the_recipes else "bfloat16")
        return next((name for name, own in DTYPES.items() if own == dtype), None)

    @property
    def is_the_recipes(self) -> bool:
        """True for the settings that a conversion writes. Its recipe keeps the rest of the user's own config."""
        return self.args.has("model.n_layers")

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

    def load(self) -> Load | None:
        if self.is_the_recipes:
            return None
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
        if is_model_only and (load := self.load()) and load.setting.endswith("initial_load_path"):
            return f"{self.saving}.initial_load_path with initial_load_model_only left on"
        return None

    def skipped_state(self) -> list[Problem]:
        names = [name for name in self.excluded() if name in _EXCLUDABLE]
        names = [name for name in names if not (name == "dataloader" and changes.required(self.args).moved)]
        return [
            changes.skipped_state(f"{name} in {self.saving}.exclude_from_loading", _EXCLUDABLE[name]) for name in names
        ]

    def refusal(self) -> str | None:
        is_whole = not (self.is_the_recipes or self.args.has_flag("module"))
        if changes.required(self.args).moved and is_whole and "dataloader" not in self.excluded():
            return f"The checkpoint has no data loader's state, and {self.saving}.exclude_from_loading lacks dataloader"
        return None

    def batch_change(self) -> Problem | None:
        args, size = self.args, self.batch_size()
        setting = "training.num_tokens_per_train_step, in samples," if self.prefix else "training.global_batch_size"
        if size is None and args.saved.batch_size.is_known and self.rank_batch_size():
            args.unknown(f"The launch leaves its global batch to the number of processes. Give it {setting} too")
        return changes.batch_change(args, size, setting)

    def clipping_change(self) -> Problem | None:
        launched, wanted, key = self.clipping(), self.args.saved.clipping.value, self.clipping_key
        if self.args.number(key) == 0:
            cause = f"The launch has {key} = 0, with which torchtitan clips every gradient to 0."
            return Problem(changes.CLIPPING_CHANGED, cause, f"For no clipping, set it to {NO_CLIPPING:g}.")
        if wanted is None:
            return None
        fix = f"Set {key} to {wanted or NO_CLIPPING:g}."
        return changes.changed(changes.CLIPPING_CHANGED, "the gradient clipping", launched, wanted, fix)

    def precision_change(self) -> Problem | None:
        wanted = self.args.saved.precision.value
        if wanted not in DTYPES:
            return None
        fix = f"Set training.mixed_precision_param to {DTYPES[wanted]}."
        return changes.changed(changes.PRECISION_CHANGED, "the precision", self.precision(), wanted, fix)

    def model_change(self) -> Problem | None:
        """A load compares only shapes, which do not show the heads, the rotary embedding or the norms' epsilon."""
        wanted, launched = self.args.saved.own(TitanFacts).model.value or {}, model_settings.of_job(self.args) or {}
        found = (
            changes.changed("model-changed", f"the model's {key}", launched.get(key), value, "Build the run's model.")
            for key, value in wanted.items()
            if key != model_settings.POSITIONS
        )
        return next(filter(None, found), None)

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
            lr=args.fact(self.lr),
            batch_size=args.fact(self.batch_size),
            clipping=args.fact(self.clipping),
            precision=args.fact(self.precision),
        ).with_own(TitanFacts(args.fact(model_settings.of_job, args), args.fact(self.rank_batch_size)))
        if not args.is_resuming:
            return config
        hyperparameters = ("lr", "beta1", "beta2", "eps", "weight_decay")
        compared = (self.batch_change, self.clipping_change, self.precision_change, self.model_change)
        resume = ResumeFacts(
            load=args.fact(self.load),
            skips_scheduler=args.fact(lambda: resuming.skip_if(self.skips_scheduler())),
            skipped_state=args.fact(self.skipped_state),
            refusal=args.fact(self.refusal),
            changes={find.__name__: args.fact(find) for find in compared},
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
