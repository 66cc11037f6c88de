"""Reads ms-swift's two launchers, over Trainer and over Megatron, each with defaults of its own."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from lrshim.frameworks.megatron import config as megatron
from lrshim.frameworks.torch import processes
from lrshim.frameworks.transformers.config import KEYS, TrainerLaunch
from lrshim.launch.arguments import Arguments
from lrshim.launch.kinds import LaunchKind
from lrshim.run.config import TrainingConfig
from lrshim.run.facts import ABSENT

_DEFAULTS = {**TrainerLaunch.defaults, "lr_scheduler_type": "cosine", "per_device_train_batch_size": 1}
_TUNER = ("tuner_type", "train_type")
#: These keys schedule a loss's weight or a conversation, and not the learning rate.
_OF_ITS_OWN = ("multi_turn_scheduler", "chord_mu_warmup_steps", "chord_mu_decay_steps", *_TUNER)
#: ms-swift's own configs for DeepSpeed, none of which has a scheduler.
_PRESETS = ("zero0", "zero1", "zero2", "zero3", "zero2_offload", "zero3_offload")


def _default_lr(args: Arguments) -> float:
    return 1e-5 if "full" in map(args.text, _TUNER) else 1e-4


class _Swift(TrainerLaunch):
    defaults = _DEFAULTS
    is_plain, starts_torchrun = False, True

    def default(self, name: str) -> Any:
        return _default_lr(self.args) if name == "learning_rate" else super().default(name)

    def accumulated(self, ranks: int) -> Any:
        stated = self.args.count("gradient_accumulation_steps")
        return stated or math.ceil(16 / self.value("per_device_train_batch_size") / ranks)

    def engine_config(self) -> Arguments:
        is_preset = self.args.is_literal("deepspeed") and self.args.get("deepspeed") in _PRESETS
        return Arguments({}) if is_preset else super().engine_config()

    def skips_scheduler(self) -> str | None:
        return "resume_only_model" if self.args.is_on("resume_only_model") else super().skips_scheduler()

    def peak_lr(self) -> Any:
        return self.value("learning_rate")


def _read_megatron(args: Arguments) -> TrainingConfig:
    defaults = {"lr_decay_style": "cosine", "weight_decay": 0.1, "global_batch_size": 16, "finetune": True}
    # ms-swift's later releases have renamed Megatron's --load. With an adapter, that is what holds the training state.
    setting = next(filter(args.has, ("mcore_adapter", "adapter_load", "mcore_model")), "load")
    config = megatron.read(args.with_defaults({**defaults, "lr": _default_lr(args)}))
    ranks = args.fact(processes.started, args, reads_variables=True) if args.is_resuming else ABSENT
    return replace(config, ranks=ranks, resume=replace(config.resume, load=args.fact(args.load, setting)))


def _is_its_config(args: Arguments) -> bool:
    return args.has(*_TUNER) or (args.has("model") and args.has("dataset") and not args.is_command)


MEGATRON_LAUNCH = LaunchKind(
    "ms-swift",
    lambda args: _is_its_config(args) and args.has("lr", "global_batch_size", "train_iters"),
    _read_megatron,
    (*megatron.FLAGS, *_OF_ITS_OWN, "nccl_comm_warmup"),
    program=r"\bmegatron (pt|sft|rlhf)\b|_megatron[./](pt|sft|rlhf)\b",
)
TRAINER_LAUNCH = LaunchKind(
    "ms-swift",
    lambda args: _is_its_config(args) and args.has("learning_rate"),
    lambda args: _Swift(args).read(),
    (*KEYS, *_OF_ITS_OWN, "resume_only_model"),
    program=r"\bswift (pt|sft|rlhf)\b|swift[./]cli[./](pt|sft|rlhf)\b",
)
