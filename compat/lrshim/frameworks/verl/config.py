"""verl's Hydra configs, and the `key=value` overrides of its commands: for RL, and for both SFT trainers."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial
from typing import Any

from lrshim.errors import MissingFactError, Problem, missing
from lrshim.formats import configs
from lrshim.formats.scalars import Unresolved
from lrshim.frameworks.torch import processes, resuming
from lrshim.launch import changes
from lrshim.launch.arguments import Arguments
from lrshim.launch.kinds import LaunchKind
from lrshim.run.config import Load, ResumeFacts, TrainingConfig
from lrshim.run.facts import ABSENT

_ACTOR = "actor_rollout_ref.actor"
_OWN_PROGRAM = r"verl[./]trainer[./](main_ppo|(fsdp_)?sft_trainer)"
_OWN_CONFIG = re.compile(r"_self_|(ppo_(megatron_)?trainer|sft_trainer(_engine)?)(\.yaml)?")
#: Hydra's flags for the config's name, and for the folders in which it is looked for.
_NAME_FLAGS, _FOLDER_FLAGS = ("config_name", "cn"), ("config_path", "cp", "config_dir", "cd")
_REFERENCE = re.compile(r"\$\{([\w.]+)\}")


class _Launch:
    def __init__(self, args: Arguments) -> None:
        self.args = args
        self.is_rl = args.has("actor_rollout_ref") or "main_ppo" in args.program_name
        #: fsdp_sft_trainer builds its own scheduler, and ignores most of what the other trainers read.
        self.is_fsdp_sft = "fsdp_sft_trainer" in args.program_name or args.has(
            "optim.warmup_steps_ratio", "optim.lr_scheduler"
        )
        self.optim = f"{_ACTOR}.optim." if self.is_rl else "optim."

    def unread_config(self) -> str | None:
        """Return the config below these settings, unless it is one of verl's own, whose defaults are known."""
        args = self.args
        name = next(filter(None, map(args.text, _NAME_FLAGS)), None)
        folder = next(filter(None, map(args.text, _FOLDER_FLAGS)), None)
        if name and not _OWN_CONFIG.fullmatch(name):
            return f"the config {name:.100}"
        if folder and not (folder == "config" or folder.rstrip("/").endswith("verl/trainer/config")):
            return f"the config in {folder:.100}"
        if args.program_name and not name and not re.search(_OWN_PROGRAM, args.program_name):
            return f"the config of {args.program_name:.100}"
        listed = args.get("defaults")
        bases = [base for base in listed if isinstance(base, str)] if isinstance(listed, list) else []
        return next((f"the config {base:.100}" for base in bases if not _OWN_CONFIG.fullmatch(base)), None)

    def value(self, path: str, default: Any = None) -> Any:
        if not self.args.has(path) and (config := self.unread_config()):
            self.args.unknown(f"{path} may be set in {config}, which lrshim has not read")
        return self.args.get(path, default)

    def first(self, *names: str, default: Any) -> Any:
        """Return an optimizer setting that releases name differently."""
        paths = [self.optim + name for name in names]
        return self.value(next(filter(self.args.has, paths), paths[0]), default)

    # The schedule

    def is_on_megatron(self) -> bool:
        args = self.args
        backends = ("config_name", "cn", "model_engine", "engine", "optim", f"{_ACTOR}.strategy")
        named = (args.get(path) for path in backends if args.is_literal(path))
        return args.has(self.optim + "lr_decay_style", f"{_ACTOR}.megatron") or any(
            isinstance(name, str) and "megatron" in name for name in named
        )

    def scheduler(self) -> str:
        if self.is_fsdp_sft:
            return f"verl.{self.first('lr_scheduler', default='cosine')}"
        return f"verl.{self.first('warmup_style', 'lr_scheduler_type', default='constant')}"

    def stated_length(self) -> Any:
        stated = (self.args.count(f"{section}total_training_steps") for section in ("trainer.", self.optim))
        return next((count for count in stated if count and count > 0), None)

    def total(self) -> Any:
        overrides, stated = self.args.overrides, self.stated_length()
        if stated and not self.is_fsdp_sft:
            return stated
        if count := overrides.settings.get("num_training_steps") or (not stated and overrides.until):
            return count
        if self.is_rl:
            raise MissingFactError("trainer.total_training_steps is not set, so the length comes from the data")
        if not overrides.steps_per_epoch:
            cause = "The schedule lasts trainer.total_epochs epochs"
            cause += ", and total_training_steps only stops the run" if stated else ""
            raise missing("steps_per_epoch", cause, "the training samples over data.train_batch_size, rounded down")
        if not self.is_fsdp_sft:
            self.value("trainer.total_training_steps")
        return self.value("trainer.total_epochs", 4) * overrides.steps_per_epoch

    def warmup(self) -> Any:
        if self.is_fsdp_sft:
            steps, ratio = -1, self.first("warmup_steps_ratio", "lr_warmup_steps_ratio", default=0.1)
        else:
            steps = self.first("lr_warmup_steps", default=-1)
            ratio = 0 if _number(steps) > 0 else self.first("lr_warmup_steps_ratio", default=0.0)
        if steps == 0 and ratio:
            self.args.unknown("lr_warmup_steps is 0 beside a warm-up ratio, and releases differ in which they take")
        return steps if steps > 0 else _number(ratio) and int(ratio * self.total())

    def schedule(self) -> TrainingConfig:
        args = self.args
        if self.is_on_megatron():
            return TrainingConfig(scheduler_args={"init_lr": args.fact(self.first, "lr_warmup_init", default=0.0)})
        shape = () if self.is_fsdp_sft else ("min_lr_ratio", "num_cycles", "zero_indexed_step")
        lr = args.fact(args.number, self.optim + "lr")
        return TrainingConfig(
            scheduler=args.fact(self.scheduler),
            scheduler_args={
                "num_warmup_steps": args.fact(self.warmup),
                "num_training_steps": args.fact(self.total),
                **{name: args.fact(self.shape_setting, name) for name in shape},
            },
            lr=lr,
            # RL takes an optimizer step for each mini-batch, and one scheduler step for them all. A move to another
            # loop must ask how many that is. A resume in verl is compared one scheduler step at a time.
            steps_per_epoch=args.stated(1 if self.is_rl and args.context.is_next_launch else None),
            until=ABSENT if self.is_rl else args.fact(self.stated_length),
            resume=ResumeFacts(overwritten={"lr": lr}),
        )

    def shape_setting(self, name: str) -> Any:
        value = self.first(name, default=None)
        # An override is text, which Hydra reads as YAML.
        return {"true": True, "false": False, "null": None}.get(str(value).lower(), value)

    # The load

    def ranks(self) -> int | None:
        """The SFT trainers run under torchrun. The others start a Ray worker on each GPU that their config asks for."""
        args = self.args
        if not (self.is_rl or "sft_trainer_ray" in args.program_name):
            return processes.started(args)

        def workers() -> int | None:
            if not (args.program_name or args.has("trainer.n_gpus_per_node")):
                return None
            defaults = {"trainer.n_gpus_per_node": 8 if self.is_rl else 1, "trainer.nnodes": 1}
            per_node, nodes = (processes.whole(args, path) or self.value(path, n) for path, n in defaults.items())
            return int(per_node * nodes)

        return processes.counted(args, workers)

    def refusal(self) -> str | None:
        saved = self.args.saved.ranks_for_the_shards.value
        if saved and (ranks := self.ranks()) and ranks != saved:
            return f"it has {ranks} processes, and verl loads these shards only on the {saved} that saved them"
        return None

    def interpolated(self, path: str) -> str | None:
        """Return a setting with its references to other settings filled in, or None if one of them is not known."""
        written = dict(configs.leaves(self.args.program.values)) if self.args.program else {}
        value = written.get(path)
        if isinstance(value, Unresolved) and value.variables:
            return None
        text = value.text if isinstance(value, Unresolved) and "${" in value.text else self.args.text(path)
        if text is None:
            text = self.value(path, "checkpoints/${trainer.project_name}/${trainer.experiment_name}")
        filled = _REFERENCE.sub(lambda reference: self.args.text(reference[1]) or reference[0], text)
        return None if "${" in filled else filled

    def load(self) -> Load | None:
        args, mode = self.args, self.value("trainer.resume_mode", "auto")
        if mode == "disable":
            return Load("trainer.resume_mode", False, None)
        named = args.load("trainer.resume_from_path")
        # In auto mode, only the SFT trainers look at resume_from_path.
        if mode == "resume_path" or (named and named.is_set and named.path != "null" and not self.is_rl):
            return named
        if mode != "auto":  # up to 0.2, the mode could be the path itself
            return args.load("trainer.resume_mode")
        setting = "trainer.default_local_dir"
        return resuming.from_folder(setting, partial(self.interpolated, setting))

    def without(self, part: str) -> str | None:
        """Return the setting that leaves this part of a checkpoint unloaded, if there is one."""
        section = f"{_ACTOR}." if self.is_rl else "trainer." if self.is_fsdp_sft else ""
        written = dict(configs.leaves(self.args.program.values)) if self.args.program else {}
        for name in ("load_contents", "save_contents"):
            path = f"{section}checkpoint.{name}"
            # By default, load_contents refers to save_contents.
            if self.args.has(path) and "save_contents}" not in str(written.get(path)):
                return None if part in re.findall(r"\w+", self.args.text(path)) else f"{path} without {part}"
        return None

    def skips_scheduler(self) -> str | None:
        if self.value("trainer.resume_mode") == "disable":
            return "trainer.resume_mode=disable"
        return self.without("optimizer" if self.is_on_megatron() else "extra")

    def skipped_state(self) -> list[Problem] | None:
        setting = self.without("optimizer")
        return [changes.skipped_state(setting, resuming.OPTIMIZER)] if setting else None

    def read(self) -> TrainingConfig:
        args, config = self.args, self.schedule()
        if not args.is_resuming:
            return config
        resume = replace(
            config.resume,
            load=args.fact(self.load),
            refusal=args.fact(self.refusal),
            skips_scheduler=args.fact(lambda: resuming.skip_if(self.skips_scheduler())),
            skipped_state=args.fact(self.skipped_state),
        )
        return replace(config, ranks=args.fact(self.ranks), resume=resume)


def _number(value: Any) -> Any:
    return Arguments({"the warm-up": value}).number("the warm-up")


def _recognises(args: Arguments) -> bool:
    sft_marks = ("optim.lr_warmup_steps_ratio", "optim.warmup_steps_ratio", "trainer.default_local_dir")
    return args.has(_ACTOR) or (args.has(*sft_marks) and args.has("trainer"))


LAUNCH = LaunchKind(
    "verl",
    _recognises,
    lambda args: _Launch(args).read(),
    (
        *("actor_rollout_ref.*", "critic.*", "reward_model.*", "optim.*", "trainer.*", "global_profiler.*"),
        *("defaults", *_NAME_FLAGS, *_FOLDER_FLAGS),
    ),
    program=_OWN_PROGRAM,
)
